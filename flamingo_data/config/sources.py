"""A config's `sources`. A new kind is a `SourceConfig` with an entry in `KINDS`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Optional, Union

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Flag, Model, NonNegative, Number, Object, PathText, Text, option
from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from flamingo_data.config.curation import CurationConfig
from flamingo_data.config.media_root import MediaRootSetting, check_folder
from flamingo_data.errors import ConfigError
from flamingo_data.sources.energon import EnergonFolder
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.manifest import ManifestSource
from flamingo_data.sources.manifest_rows import manifest_rows
from flamingo_data.sources.media_root import MediaRoot
from flamingo_data.sources.rows.headers import column_name
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.source import Source
from flamingo_data.sources.vocabulary import MEDIA_FILE_FIELDS
from flamingo_data.stores.cache import Cache, storage_of
from flamingo_data.stores.locations import beside, label_of, scheme_of


class TaskConfig(Model, extra="allow"):
    """A task's `type` and options. The task checks them when it is built."""

    type: Any = None
    buckets: Any = None


def _location(text: str) -> str:
    text = text.removeprefix("file://")
    return os.path.abspath(os.path.expanduser(text)) if scheme_of(text) == "file" else text


# Any other task may read any column of a table.
_MEMBERS_OF_TASKS = {
    "caption": frozenset({"jpg", "txt"}),
    "clip": frozenset({"jpg", "txt"}),
    "text": frozenset({"txt"}),
}

TaskSetting = Annotated[
    Union[Object, TaskConfig, None], BeforeValidator(lambda task: {"type": task} if isinstance(task, str) else task)
]
StorageOptions = Optional[dict[str, Any]]
_Location = Annotated[PathText, AfterValidator(_location)]
_MediaRoot = Union[_Location, Annotated[list[Optional[_Location]], Field(min_length=1)], None]
_Patterns = Annotated[
    Any,
    BeforeValidator(lambda patterns: list(patterns) if isinstance(patterns, Iterator) else patterns),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
_Weight = Annotated[Number, Field(ge=0), WithJsonSchema({"type": "number", "minimum": 0})]
# JSON's keys are text.
_Step = Annotated[NonNegative, BeforeValidator(lambda step: int(step) if str(step).isdecimal() else step)]
_Schedule = Annotated[
    dict[_Step, _Weight], Field(min_length=1), AfterValidator(lambda weights: dict(sorted(weights.items())))
]


class SourceConfig(CurationConfig):
    """The keys that every kind of source has."""

    name: Optional[Text] = option(None, "What statistics and messages call it.")
    weight: Union[_Weight, _Schedule] = option(
        1.0, "Its share of the delivered samples; 0 leaves it out. A mapping of steps to weights is a schedule."
    )
    repeat: Annotated[Number, Field(gt=0, le=1000)] = option(
        1.0, "In whole passes, how often each sample comes in an epoch. 0.5 gives half, and the other half in the next."
    )
    task: TaskSetting = option(None, "Its own task, in place of the loader's.")
    storage_options: StorageOptions = option(None, "In place of the loader's.", repr=False)
    cache: Optional[Cache] = option(None, "In place of the loader's.")

    def open(self, limits: Limits, storage_options: StorageOptions, task: TaskSetting = None) -> Source:
        raise NotImplementedError

    @property
    def peak_weight(self) -> float:
        return max(self.weight.values()) if isinstance(self.weight, dict) else self.weight

    @property
    def patterns(self) -> list[str]:
        """Its shards as the user wrote them, if it names any."""
        return []


class TarSourceConfig(SourceConfig):
    """WebDataset tars, Parquet, Arrow, JSON or CSV."""

    shards: _Patterns = Field(description="Brace patterns, globs, folders, URLs, pipes or a file that lists shards.")
    split: Optional[Text] = option(None, "The split to read, by _info.json or by the files' names; by default train.")
    media_root: _MediaRoot = option(
        None, "The folders or archives that hold a row's files. Paths start at the first; by default beside the shard."
    )

    def open(self, limits: Limits, storage_options: StorageOptions, task: TaskSetting = None) -> Source:
        media = MediaRootSetting(self.media_root)
        mapping = self._row_mapping(task, media)
        source = open_shards(self.shards, limits, storage_options, self.split, mapping)
        if not isinstance(source, RowSource):
            if media.is_set:
                raise ConfigError("media_root is for the paths in rows. A tar shard holds its images; leave it out.")
            return source
        if mapping.task_members == _MEMBERS_OF_TASKS["text"]:
            return source
        homes = {beside(location, "") for location in source.locations}
        start = media.start or (homes.pop() if len(homes) == 1 else None)
        return media.applied(source, [start, *media.others], limits, storage_options)

    def _row_mapping(self, task: TaskSetting, media: MediaRootSetting) -> RowMapping:
        fields = self.fields()
        kind = task.type if isinstance(task, TaskConfig) and isinstance(task.type, str) else ""
        aliases = self._aliases()
        files = (each.inner or each for suffix in IMAGE_SUFFIXES + VIDEO_SUFFIXES for each in aliases.get(suffix, ()))
        return RowMapping(
            media.start,
            other_roots=media.others,
            task_members=_MEMBERS_OF_TASKS.get(kind),
            fields=frozenset(str(field.path[0]).lower() for field in fields if field.member == "json" and field.path),
            members=frozenset(field.member for field in fields if field.member != "json"),
            is_read_whole=self.runs_code or any(field.member == "json" and not field.path for field in fields),
            files=frozenset((path[0] if member == "json" and path else member).lower() for member, path in files),
            keeps_paths=bool(getattr(task, "prompts_only", False)),
            image_suffix=next((suffix for suffix in IMAGE_SUFFIXES if suffix in aliases), None),
        )

    @property
    def patterns(self) -> list[str]:
        return [pattern for pattern in checks.as_list(self.shards) if isinstance(pattern, str)]


class EnergonSourceConfig(SourceConfig):
    """A folder prepared for Megatron-Energon."""

    energon: PathText = Field(description="The folder that holds .nv-meta.")
    split: Text = option("train", "The part of the split file to read.")
    dataset_config: Text = option("dataset.yaml", "The file in .nv-meta that names the sample type.")
    split_config: Optional[Text] = option(None, "The file in .nv-meta that lists the splits.")
    run_sample_loader: Flag = option(False, "Allow the folder's sample_loader, which is code, to run.")

    def open(self, limits: Limits, storage_options: StorageOptions, task: TaskSetting = None) -> Source:
        from flamingo_data.config.energon import open_energon  # Its sample types import torch.

        return open_energon(
            EnergonFolder(self.energon, limits, storage_options),
            split=self.split,
            dataset_config=self.dataset_config,
            split_config=self.split_config,
            run_sample_loader=self.run_sample_loader,
        )


class ManifestSourceConfig(SourceConfig):
    """A table of loose clips or images, with their captions."""

    manifest: _Location = Field(description="A local CSV, JSON, JSONL or Parquet file, or a list of such files.")
    data_folder: Optional[_Location] = option(None, "Where relative paths start; by default media_root, or beside it.")
    media_root: _MediaRoot = option(None, "The folders or archives that hold a row's files, besides data_folder.")
    file_column: Optional[Text] = option(None, "The column of paths, if it has an unusual name.")
    rows_per_shard: Count = option(256, "Rows that are dealt to a lane together.")

    def open(self, limits: Limits, storage_options: StorageOptions, task: TaskSetting = None) -> Source:
        """Read the whole manifest now, so that a fault in it shows before training starts."""
        path, folder = self.manifest, self.data_folder
        if scheme_of(path) != "file":
            raise ConfigError(f"manifest must be a local file, not {label_of(path)}. Copy it here; its clips may stay.")
        check_folder("data_folder", folder)
        columns = MEDIA_FILE_FIELDS if self.file_column is None else [column_name(self.file_column)]
        media = MediaRootSetting(self.media_root)
        start = folder or media.start or os.path.dirname(path)
        root = MediaRoot([start, media.start or start, *media.others])
        rows = manifest_rows(path, start, columns, limits, root)
        source = ManifestSource(path, rows, self.rows_per_shard, root, storage_options)
        return media.applied(source, root.folders, limits, storage_options, keeps_folders=bool(folder))


#: By the key that tells the kind.
KINDS: dict[str, type[SourceConfig]] = {
    "shards": TarSourceConfig,
    "energon": EnergonSourceConfig,
    "manifest": ManifestSourceConfig,
}


def _of_its_kind(setting: Any) -> Any:
    if not isinstance(setting, Mapping):
        return TarSourceConfig(shards=setting) if isinstance(setting, (str, os.PathLike)) else setting
    kinds = [KINDS[key] for key in setting if key in KINDS]
    if not kinds:
        checks.refuse_unknown(setting, [*KINDS, *SourceConfig.model_fields])
    if len(kinds) != 1:
        raise ValueError(f"needs exactly one of the keys {', '.join(KINDS)}.")
    unset = [key for key in SourceConfig.model_fields if setting.get(key) is None]
    return kinds[0].model_validate({key: value for key, value in setting.items() if key not in unset})


def _listed(setting: Any) -> list[Any]:
    """A plain list is a list of shards, not so many sources of equal weight."""
    settings = checks.as_list(setting)
    is_plain = len(settings) > 1 and all(isinstance(each, (str, os.PathLike)) for each in settings)
    return [{"shards": settings}] if is_plain else settings


Sources = Annotated[list[Annotated[SourceConfig, BeforeValidator(_of_its_kind)]], BeforeValidator(_listed)]


def open_sources(
    configs: Sequence[SourceConfig], limits: Limits, storage_options: StorageOptions, task: TaskSetting = None
) -> Iterator[tuple[str, SourceConfig, Source]]:
    """Each source whose weight is above 0, after its place in the config, such as `sources[0]`."""
    if not any(config.peak_weight for config in configs):
        raise ConfigError("sources needs at least one entry with a weight above 0, such as {shards: data/*.tar}.")
    for index, config in enumerate(configs):
        if config.peak_weight:
            options = storage_of(config.storage_options, config.cache, storage_options)
            yield f"sources[{index}]", config, config.open(limits, options, config.task or task)
