"""A source that names a folder prepared for Megatron-Energon."""

from __future__ import annotations

import reprlib
from typing import Any

from flamingo_data.common import checks
from flamingo_data.documents.energon.fields import FieldMap, SampleLoader
from flamingo_data.documents.energon.sample_types import SAMPLE_TYPES, SampleType, Translator
from flamingo_data.errors import ConfigError
from flamingo_data.sources.energon import EnergonFolder, EnergonSource
from flamingo_data.sources.source import Source


def open_energon(
    folder: EnergonFolder, *, split: str, dataset_config: str, split_config: str | None, run_sample_loader: bool
) -> Source:
    """One split of the folder, with its samples translated for our tasks. The keywords are the source's keys."""
    settings, where = folder.required_settings(dataset_config), folder.label(dataset_config)
    type_name = _type_name(settings, where)
    field_map, loader_file = settings.get("field_map"), settings.get("sample_loader")
    if (field_map is None) == (loader_file is None):
        raise ConfigError(f"{where} must have either a field_map or a sample_loader, and not both.")
    fields = (
        _field_map(field_map, SAMPLE_TYPES[type_name], where)
        if loader_file is None
        else _sample_loader(loader_file, folder, run_sample_loader, where)
    )
    return EnergonSource(folder, split, split_config, Translator(type_name, fields))


def _type_name(settings: dict[str, Any], where: str) -> str:
    """Older files name a class such as `CaptioningWebdataset`, at the top level. No named module is imported."""
    named = settings["sample_type"] if isinstance(settings.get("sample_type"), dict) else settings
    module, name = named.get("__module__"), named.get("__class__")
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ConfigError(f"{where} needs a sample_type with __module__ and __class__.")
    type_name = name.replace("Webdataset", "Sample")
    if not f"{module}.".startswith("megatron.energon.") or type_name not in SAMPLE_TYPES:
        raise ConfigError(
            f"{where} names the sample type {module}.{name}. The types that can be read are megatron.energon's "
            f"{', '.join(SAMPLE_TYPES)}. Give the tars of any other as 'shards', with a task of your own."
        )
    return type_name


def _field_map(field_map: Any, sample_type: SampleType, where: str) -> FieldMap:
    if not isinstance(field_map, dict):
        raise ConfigError(f"field_map in {where} must map fields to members, such as 'image: jpg'.")
    used = sample_type.required + sample_type.optional
    checks.known_keys(f"field_map in {where}", field_map, used + sample_type.unread)
    if missing := [name for name in sample_type.required if name not in field_map]:
        raise ConfigError(f"The key {missing[0]!r} is missing in field_map in {where}.")
    media = {name: field_map[name] for name in ("audio", "video") if name in field_map}
    return FieldMap({name: field_map[name] for name in used if name in field_map}, where, optional=media)


def _sample_loader(name: Any, folder: EnergonFolder, may_run: bool, where: str) -> SampleLoader:
    if not may_run:
        raise ConfigError(
            f"{where} names a sample_loader, which is Python code in the data folder, and it was not run. "
            "Replace it with a field_map, or read the file and then give this source 'run_sample_loader: true'."
        )
    source = folder.text(name) if isinstance(name, str) else None
    if source is None:
        raise ConfigError(f"{where} names the sample_loader {reprlib.repr(name)}, and .nv-meta holds no such file.")
    return SampleLoader(source, folder.label(name))
