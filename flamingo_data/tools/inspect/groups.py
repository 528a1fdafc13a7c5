"""Sorts files into groups that may each be a data set, by their folders and names."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Callable

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.formats import format_of
from flamingo_data.sources.sizes import INFO_FILE, recorded_splits
from flamingo_data.sources.splits import SPLIT_OF_WORD, TRAIN, Splits, splits_by_path
from flamingo_data.stores.locations import label_of, name_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tools.inspect.listing import parent_of

#: More names or folders than this, side by side, are parts of one data set.
MOST_SEPARATE = 16

_WORD = re.compile(r"[^\W\d_]+")
_HASH = re.compile(r"(?<![a-z0-9])(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[a-f]*\d)[0-9a-f]{8,})(?![a-z0-9])")


@dataclass
class FileGroup:
    name: str
    #: Those that name no split count as `train`.
    by_split: dict[str, list[str]] = field(default_factory=dict)

    @property
    def split(self) -> str:
        """The one to read."""
        return TRAIN if TRAIN in self.by_split else min(self.by_split)

    @property
    def files(self) -> list[str]:
        return self.by_split[self.split]

    @property
    def every_file(self) -> list[str]:
        return [file for files in self.by_split.values() for file in files]


def group_files(files: Sequence[str], root: str, infos: Iterable[str], limits: Limits) -> list[FileGroup]:
    """Files of one format go together if their paths differ only in splits, and their names also in numbers.

    `infos` are the locations of any `_info.json`.
    """
    splits = _splits(files, infos, limits)
    by_folder: dict[tuple[str, ...], list[str]] = {}
    for file in files:
        parts = (_without_splits(part) for part in label_of(file)[len(label_of(root)) :].split("/")[:-1])
        by_folder.setdefault(tuple(filter(None, parts)), []).append(file)
    alike = Counter(map(_numberless, by_folder))
    places: dict[tuple[tuple[str, ...], type], list[str]] = {}
    for folder, own in by_folder.items():
        for file in own:
            place = _numberless(folder) if alike[_numberless(folder)] > MOST_SEPARATE else folder
            places.setdefault((place, format_of(file)), []).append(file)
    groups = []
    for (folder, _), own in places.items():
        by_words: dict[str, list[str]] = {}
        for file in own:
            by_words.setdefault(words_of(file, splits[file]), []).append(file)
        title = "/".join(folder[:-1] if folder[-1:] == ("data",) else folder)
        for members in by_words.values() if len(by_words) <= MOST_SEPARATE else [own]:
            stem = _common_stem(members) if len(members) < len(own) else ""
            groups.append(group := FileGroup("/".join(filter(None, [title, stem])) or name_of(label_of(root))))
            for file in sorted(members):
                split = TRAIN if TRAIN in splits[file] else min(splits[file], default=TRAIN)
                group.by_split.setdefault(split, []).append(file)
    return groups


def words_of(location: str, splits: Collection[str] = ()) -> str:
    """The words of its name, without numbers, hashes and splits."""
    words = _WORD.findall(_HASH.sub("", name_of(location).lower()))
    return " ".join(word for word in words if word not in SPLIT_OF_WORD and word not in splits)


def stem_of(location: str) -> str:
    return name_of(location).partition(".")[0]


def short_form(files: Sequence[str], expand: Callable[[str], Sequence[str]]) -> list[str]:
    """A range or a glob that `expand` turns into exactly these files, or else all of their names."""
    levels = [file.split("/") for file in files]
    if len(files) > 1 and len(set(map(len, levels))) == 1:
        for form in (_as_range, _as_glob):
            pattern = "/".join(names[0] if len(set(names)) == 1 else form(names) for names in zip(*levels))
            with suppress(ConfigError):
                if sorted(expand(pattern)) == sorted(files):
                    return [pattern]
    return list(files)


def _as_range(names: Sequence[str]) -> str:
    head, tail = _ends(names)
    numbers = [name[len(head) : len(name) - len(tail)] for name in names]
    if not all(map(str.isdecimal, numbers)):
        return _as_glob(names)
    return f"{head}{{{min(numbers, key=int)}..{max(numbers, key=int)}}}{tail}"


def _as_glob(names: Sequence[str]) -> str:
    return "*".join(_ends(names))


def _ends(names: Sequence[str]) -> tuple[str, str]:
    """What they all begin and end with, up to any number."""
    head = _common_start(names).rstrip("0123456789")
    return head, _common_start([name[len(head) :][::-1] for name in names])[::-1].lstrip("0123456789")


def _common_start(texts: Sequence[str]) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are no paths)


def _common_stem(files: Sequence[str]) -> str:
    stems = sorted({stem_of(file) for file in files})
    return _without_splits((stems[0] if len(stems) == 1 else _ends(stems)[0]) or stems[0])


def _splits(files: Sequence[str], infos: Iterable[str], limits: Limits) -> dict[str, Splits]:
    splits = dict(zip(files, splits_by_path(list(map(label_of, files)), None))) if files else {}
    for info in (each for each in infos if name_of(each) == INFO_FILE):
        for split, names in (recorded_splits(info, ReadContext(limits)) or {}).items():
            listed = (f"{parent_of(info)}/{name}" for name in names)
            splits.update({file: Splits([SPLIT_OF_WORD.get(split, split)]) for file in listed if file in splits})
    return splits


def _without_splits(name: str) -> str:
    """Empty for a name such as `val2017` or `split=train`."""
    rest = _WORD.sub(lambda word: "" if word[0].lower() in SPLIT_OF_WORD else word[0], name.removeprefix("split="))
    return rest.strip("-_. ") if rest == name or _WORD.search(rest) else ""


def _numberless(folder: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(re.sub(r"\d+", "N", _HASH.sub("0", part)) for part in folder)
