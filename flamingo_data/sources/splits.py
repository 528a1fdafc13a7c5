"""Which split a file's path says that it belongs to, by the rules of the Hugging Face hub."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from flamingo_data.sources.media_root import common_folder

TRAIN = "train"

_SPLITS = {
    TRAIN: (TRAIN, "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
SPLIT_OF_WORD = {word: split for split, words in _SPLITS.items() for word in words}
_SHARDED = re.compile(r"(\w+(?:\.\w+)*)-\d{5}-of-\d{5}.*\.")

#: The splits that one file belongs to.
Splits = frozenset[str]


def splits_by_path(paths: Sequence[str], asked: str | None) -> list[Splits]:
    """Each file's splits, which may be none. Besides the hub's names, the one that is `asked` for is recognised.

    A name such as `restval-00000-of-00002.parquet` decides first, then a folder, and then a word in the file's name.
    Of the folders that hold all the files, only the innermost counts, and only if a split is its whole name.
    """
    words = _Words(asked)
    by_folder: dict[str, list[str]] = {}
    for folder, _, name in (path.rpartition("/") for path in paths):
        by_folder.setdefault(folder, []).append(name)
    base = common_folder(list(by_folder)).rstrip("/")
    found = {
        f"{folder}/{name}": splits
        for folder, names in by_folder.items()
        for name, splits in zip(names, _in_folder(folder[len(base) :].split("/"), names, words))
    }
    own = words.whole(base.rpartition("/")[2])
    is_asked_inside = asked not in own and any(asked in splits for splits in found.values())
    if own and not is_asked_inside and not _is_divided(found.values()):
        return [own] * len(paths)
    return [found[path] for path in paths]


def _in_folder(folders: Sequence[str], names: Sequence[str], words: _Words) -> list[Splits]:
    by_name = [words.within(name) for name in names]
    by_folder = next(filter(None, map(words.whole, folders)), Splits())
    if not (by_folder or _is_divided(by_name)):  # `training_v2/` may well hold both `train.jsonl` and `test.jsonl`.
        by_folder = next(filter(None, map(words.within, folders)), Splits())
    sharded = [match[1] if (match := _SHARDED.match(name)) else "" for name in names]
    # Without the usual name among them, such names more likely tell subsets apart.
    if TRAIN in sharded or words.asked in sharded:
        by_sharded = [words.whole(name) or Splits([name] if name else []) for name in sharded]
    else:
        by_sharded = [words.within(name) for name in sharded]
    return [first or by_folder or last for first, last in zip(by_sharded, by_name)]


def _is_divided(found: Collection[Splits]) -> bool:
    """Whether there are files both for training and held out."""
    return any(TRAIN in splits for splits in found) and any(splits and TRAIN not in splits for splits in found)


class _Words:
    """Finds the words that name splits. `val` stands for `validation`, unless it is the very name asked for."""

    def __init__(self, asked: str | None) -> None:
        self.asked = asked
        self._splits = {word: Splits([split]) for word, split in SPLIT_OF_WORD.items()}
        if asked:
            self._splits[asked.lower()] = self._splits.get(asked.lower(), Splits()) | {asked}
        choices = "|".join(map(re.escape, sorted(self._splits, key=len, reverse=True)))
        self._word = re.compile(rf"(?<![^-._ 0-9])(?:{choices})(?![^-._ 0-9])")

    def whole(self, name: str) -> Splits:
        """Also of a folder such as `split=train`, which Spark and pyarrow write."""
        return self._splits.get(name.lower().removeprefix("split="), Splits())

    def within(self, name: str) -> Splits:
        return Splits().union(*map(self._splits.__getitem__, self._word.findall(name.lower())))
