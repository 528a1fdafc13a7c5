"""Where the rows of a JSON list or a CSV file start, which only reading it through can tell.

A large file is read once on a machine, in chunks on all cores. Each chunk is split from a guess at its first row. That
result is used only from where the rows of the chunk before lead into it, so a wrong guess costs time and nothing else.
"""

from __future__ import annotations

import logging
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.indexes.folder import IndexFolder, IndexFolderError, announce, map_file
from flamingo_data.sources.indexes.progress import on_all_cores
from flamingo_data.sources.rows.text_files import pieces_of
from flamingo_data.stores.locations import label_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ByteSource, ObjectFacts, ReadContext

logger = logging.getLogger("flamingo_data")

_FORMAT, _FILE = 1, "starts"
_LEAST_KEPT_BYTES, _CHUNK_BYTES = 4 * MB, 64 * MB
_MOST_GUESSES = 64
# It follows the last row, or the last before a fault.
_END = 2**63 - 1


class Dialect(Protocol):
    """How one file is split into rows."""

    @property
    def start(self) -> int:
        """The offset from which all rows are found."""

    @property
    def before_row(self) -> re.Pattern[bytes]:
        """Its matches end where a row may well start."""

    def rows(self, pieces: Iterator[bytes], offset: int, limits: Limits) -> Iterator[Any]:
        """Each has an `offset`, and the rest do not depend on which of them is first. May raise `ShardError`."""


class _Guessed(NamedTuple):
    chunk: range
    #: With the first one past the chunk, or `_END`.
    starts: array[int]


@dataclass(frozen=True)
class RowScanner:
    """One version of one file, which can be entered."""

    location: str
    storage_options: Mapping[str, Any] | None
    facts: ObjectFacts
    dialect: Dialect
    limits: Limits

    def starts(self, source: ByteSource, size: int) -> array[int] | Path:
        """The offsets of the rows before any fault, or the file that holds them, for `read_starts`."""
        if size >= _LEAST_KEPT_BYTES and any(self.facts.change_marks):
            try:
                return self._kept(source, size)
            except IndexFolderError as error:
                logger.warning(f"{error} Until then, every process reads the file through.")
        starts = array("q")
        with suppress(ShardError):
            starts.extend(self._offsets(source, self.dialect.start, size))
        return starts

    def _kept(self, source: ByteSource, size: int) -> Path:
        label = label_of(self.location)
        folder = IndexFolder(["rows", label, self.limits.text_bytes], digest([_FORMAT, self.facts.version], 16), label)
        with folder.locked():
            if not folder.is_made:
                with folder.making() as partial, open(partial / _FILE, "wb") as file:
                    if size > _CHUNK_BYTES:
                        announce(label, partial)
                    file.writelines(self._joined(source, size))
        return folder.path / _FILE

    def _joined(self, source: ByteSource, size: int) -> Iterator[array[int]]:
        chunks = [range(start, min(start + _CHUNK_BYTES, size)) for start in range(0, size, _CHUNK_BYTES)]
        guesses = dict(on_all_cores("Indexing", self._guess, chunks, size))
        following = self.dialect.start
        for chunk in chunks:
            if following < chunk.stop:
                starts = self._from(source, following, chunk, guesses[chunk])
                following = starts.pop()
                yield starts

    def _from(self, source: ByteSource, offset: int, chunk: range, guessed: array[int]) -> array[int]:
        """Like a `_Guessed`'s starts, from one that is known."""
        starts = array("q")
        with suppress(ShardError):
            for start in self._offsets(source, offset, offset):
                if (place := bisect_left(guessed, start)) < len(guessed) and guessed[place] == start:
                    return starts + guessed[place:]
                starts.append(start)
                if start >= chunk.stop:
                    return starts
        starts.append(_END)
        return starts

    def _guess(self, chunk: range) -> Iterator[_Guessed | int]:
        options = dict(self.storage_options or {})  # Without the cache, whose disk this would fill.
        with closing(open_bytes(self.location, ReadContext(self.limits), options, self.facts)) as source:
            yield _Guessed(chunk, self._first_unbroken(source, chunk))
        yield len(chunk)

    def _first_unbroken(self, source: ByteSource, chunk: range) -> array[int]:
        """The starts from the first guess that meets no fault in the chunk. Empty if there is none."""
        head, reached = source.read(chunk.start, MB), -1
        guesses = (chunk.start + match.end() for match in self.dialect.before_row.finditer(head))
        for guess in islice(filter(lambda guess: guess > reached, guesses), _MOST_GUESSES):
            starts = array("q")
            try:
                for start in self._offsets(source, guess, guess):
                    starts.append(start)
                    if start >= chunk.stop:
                        return starts
            except ShardError:
                reached = starts[-1] if starts else guess
            else:
                starts.append(_END)
                return starts
        return array("q")

    def _offsets(self, source: ByteSource, offset: int, likely_end: int) -> Iterator[int]:
        return (row.offset for row in self.dialect.rows(pieces_of(source, offset, likely_end), offset, self.limits))


def read_starts(starts: array[int] | Path) -> Sequence[int]:
    """A file is mapped anew for each use, since a mapping keeps it open, and there may be thousands."""
    return memoryview(map_file(starts)).cast("q") if isinstance(starts, Path) else starts
