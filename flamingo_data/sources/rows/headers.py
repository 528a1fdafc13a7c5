"""A table's row, and the checks of headers and text that all formats share."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

from flamingo_data.errors import ConfigError

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


class TableRow(dict[str, Any]):
    """Cells by normalised column name. A text table's cells are stripped strings, or None where empty."""

    def __init__(self, cells: Iterable[tuple[str, Any]], place: str) -> None:
        super().__init__(cells)
        #: Where messages should point, such as `captions.csv, line 12`.
        self.place = place

    def take(self, names: Sequence[str]) -> Any:
        """Remove and return the cell of the first of these columns that the row has; None if it has none."""
        return next((self.pop(name) for name in names if name in self), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return TableRow, (list(self.items()), self.place)


@lru_cache(maxsize=4096)
def column_name(header: str) -> str:
    """`" File Name"` and `file-name` both become `file_name`."""
    visible = "".join(c for c in unicodedata.normalize("NFKC", header) if unicodedata.category(c) != "Cf")
    return re.sub(r"[\s-]+", "_", visible.strip().lower())


def is_text(text: str) -> bool:
    """Whether it has no NUL, and no escaped byte that was not UTF-8."""
    return "\0" not in text and (text.isascii() or not _NOT_TEXT.search(text))


def check_text(name: str, text: str, first_line: int) -> None:
    if not is_text(text) and (fault := _NOT_TEXT.search(text)):
        line = first_line + text.count("\n", 0, fault.start())
        likely = "UTF-16 without a byte-order mark" if "\0" in text else "a Windows code page"
        raise ConfigError(
            f"{name}, line {line} is not UTF-8 text; it may be {likely}. Save it as UTF-8 (in Excel: 'CSV UTF-8')."
        )


def lacking_columns(names: Iterable[str], wanted: list[list[str]]) -> list[list[str]]:
    present = set(names)
    return [choices for choices in wanted if present.isdisjoint(choices)]


def check_header(place: str, names: Sequence[str], wanted: list[list[str]]) -> None:
    named = [name for name in names if name]
    if lacking := lacking_columns(named, wanted):
        raise ConfigError(
            f"{place} has no column named {' or '.join(map(repr, lacking[0]))}; it has {', '.join(named)[:300]!r}. "
            "Rename the column, or add a header line if there is none."
        )
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise ConfigError(f"{place} has two columns named {twice!r}. Rename or remove one.")
