"""Writes the config for what `inspect` has found. Nothing that came from the data can be more than text in it."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Callable

import yaml

from flamingo_data.common.media_types import VIDEO
from flamingo_data.documents import READERS
from flamingo_data.sources.splits import TRAIN
from flamingo_data.tools.inspect.findings import DataSet, Inspection

#: What `--tokenizer` adds, unless a config has tokens of its own.
OPENFLAMINGOS_TOKENS = {"special_tokens": ["<|endofchunk|>", "<image>"], "pad_token": "<PAD>"}

_BATCH_SIZE = 4
_LONGEST_LIST = 100
# These make batches of their own kinds.
_UNMIXABLE = ("preference", "video")
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)[A-Za-z_/][\w./-]*", re.ASCII)


class DraftConfig:
    """One loader for as many of the data sets as can share it. The others stand in comments."""

    def __init__(self, inspection: Inspection, processor: str | None = None, tokenizer: str | None = None) -> None:
        self._path, self._processor, self._tokenizer = inspection.path, _located(processor), _located(tokenizer)
        #: As the config has them. Those that it leaves out have a `problem`.
        self.data_sets = self._chosen(inspection.data_sets)
        self.used = [each for each in self.data_sets if not each.problem]

    @property
    def needs_a_model(self) -> bool:
        return not (self._processor or self._tokenizer) and any(each.task in READERS for each in self.used)

    def keys(self) -> dict[str, Any]:
        return {**self._model(), "sources": list(map(self._source, self.used)), **self._epoch()}

    def text(self) -> str:
        lines = [_comment(f"Written by 'flamingo-data inspect {self._path}'.")]
        if self.needs_a_model:
            lines += ["", "# Name your model here, or pass it to Loader.from_config:", "# processor: NAME"]
        lines += ["", *_pairs(self._model())] if self._model() else []
        lines += ["", "sources:"]
        for data_set in self.data_sets:
            lines += [f"  {_comment(remark)}" for remark in _remarks(data_set)]
            entry = [f"{' ' if n else '-'} {line}" for n, line in enumerate(_pairs(self._source(data_set)))]
            lines += [f"  {'# ' * bool(data_set.problem)}{line}" for line in entry]
        if self._is_endless:
            note = "Counting these samples would download them all, so the stream is endless and mixed by weight."
        else:
            note = "An epoch has each sample once. A source's 'repeat' takes more or less of it."
        lines += ["", f"# {note}", *_pairs(self._epoch())]
        return "\n".join([*lines, "# 'flamingo-data validate --deep' gives the lengths to choose max_tokens by.", ""])

    def _chosen(self, data_sets: list[DataSet]) -> list[DataSet]:
        usable = [each for each in data_sets if not each.problem]
        if not self._processor and all(each.has_video_captions for each in usable):
            data_sets = [replace(each, task="video") if each.has_video_captions else each for each in data_sets]
        if self._tokenizer:
            data_sets = _left_out(data_sets, "Chats about videos need --processor.", _is_video_chat)
        if any(each.split == TRAIN and not each.problem for each in data_sets):
            data_sets = _left_out(data_sets, "It has no training split.", lambda each: each.split != TRAIN)
        samples: Counter[str] = Counter()
        for each in data_sets:
            samples[_kind_of_batch(each)] += 0 if each.problem else each.samples
        largest = max(samples, key=samples.__getitem__, default="")
        why = "Its batches are of another kind, so it needs a config of its own."
        return _left_out(data_sets, why, lambda each: _kind_of_batch(each) != largest)

    @property
    def _is_endless(self) -> bool:
        return any(each.is_slow_to_count for each in self.used)

    def _model(self) -> dict[str, Any]:
        if self._processor:
            return {"processor": self._processor}
        if self._tokenizer and any(each.task in READERS for each in self.used):
            return {"tokenizer": {"name": self._tokenizer, **OPENFLAMINGOS_TOKENS}}
        return {"tokenizer": self._tokenizer} if self._tokenizer else {}

    def _source(self, data_set: DataSet) -> dict[str, Any]:
        weight = {"weight": data_set.samples} if self._is_endless and len(self.used) > 1 else {}
        return {"name": data_set.name, "task": data_set.task, **data_set.source, **weight}

    def _epoch(self) -> dict[str, Any]:
        batches = math.ceil(sum(each.samples for each in self.used) / _BATCH_SIZE)
        length = {"batches_per_epoch": batches} if self._is_endless else {"epoch_mode": "pass"}
        return {**length, "batch_size": _BATCH_SIZE}


def _left_out(data_sets: list[DataSet], why: str, applies: Callable[[DataSet], bool]) -> list[DataSet]:
    return [replace(each, problem=why) if applies(each) and not each.problem else each for each in data_sets]


def _is_video_chat(data_set: DataSet) -> bool:
    return VIDEO in data_set.media and data_set.task in READERS


def _kind_of_batch(data_set: DataSet) -> str:
    return data_set.task if data_set.task in _UNMIXABLE else ""


def _located(name: str | None) -> str | None:
    """A folder's name must not depend on where the config is used."""
    return os.path.abspath(folder) if name and os.path.isdir(folder := os.path.expanduser(name)) else name


def _remarks(data_set: DataSet) -> Iterator[str]:
    others = [split for split in data_set.splits if split != data_set.split]
    yield data_set.size + (f". Not read: {', '.join(others)}." if others else ".")
    yield from cautions(data_set)


def cautions(data_set: DataSet) -> Iterator[str]:
    """What the user should check."""
    for suffix, field in data_set.source.get("members", {}).items():
        yield f"A guess: {field!r} is taken for the {'text' if suffix == 'txt' else 'media'}."
    for field, what in data_set.ignored.items():
        yield f"It ignores {field!r}, which holds {what}."
    if data_set.problem:
        yield f"Left out. {data_set.problem}"


def _pairs(keys: dict[str, Any]) -> list[str]:
    lines = []
    for key, value in keys.items():
        is_long = isinstance(value, list) and len(_flow(value)) > _LONGEST_LIST
        lines += [f"{key}:", *(f"  - {_flow(item)}" for item in value)] if is_long else [f"{key}: {_flow(value)}"]
    return lines


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {_flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return "null" if value is None else str(value)
    if _PLAIN.fullmatch(value):
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()


def _comment(text: str) -> str:
    """Any line break would end it."""
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
