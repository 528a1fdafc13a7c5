"""Reads some rows of a record batch, which may hold hundreds of megabytes, without fetching the others' bytes.

pyarrow is given the batch in memory that is all zeros at first, and that takes no room until it is written. It copies
nothing, so its arrays show where each column lies, and only what the wanted rows need is filled in.
"""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from flamingo_data.common.limits import MB
from flamingo_data.sources.rows.arrow.messages import ArrowMessage
from flamingo_data.stores.streams import ByteSource

_BYTES_WORTH_SKIPPING = 64 * 1024
_OFFSET_TYPES = {"binary": np.int32, "string": np.int32, "large_binary": np.int64, "large_string": np.int64}


class SparseBatch:
    """`preamble` is the messages that must come before this one: the schema, and any dictionaries."""

    def __init__(self, source: ByteSource, preamble: bytes, message: ArrowMessage) -> None:
        self._source, self._preamble, self._message = source, preamble, message
        #: By their offsets in the file, the bytes that all rows need.
        self._shared = dict([self._fetch(range(message.start, message.body))])
        #: The long runs of texts and files.
        self._holes = [] if message.is_compressed else self._find_holes()
        edges = [message.body, *(edge for hole in self._holes for edge in (hole.start, hole.stop)), message.end]
        self._shared.update(self._fetch(range(*pair)) for pair in zip(edges[::2], edges[1::2]))

    @property
    def rows_at_once(self) -> int:
        """So many are about worth a call of `rows`."""
        enough_bytes = max(MB, sum(map(len, self._shared.values())))
        return max(1, self._message.rows * enough_bytes // max(1, sum(map(len, self._holes))))

    def rows(self, first: int, count: int, columns: Sequence[str]) -> Any:
        memory, batch, base = self._opened()
        wanted = batch.select(columns).slice(first, count)
        for leaf in _leaves(wanted.columns, follows_offsets=True):
            _, offsets, data = leaf.buffers()
            ends = np.frombuffer(offsets, _OFFSET_TYPES[str(leaf.type)], len(leaf) + 1 + leaf.offset)
            start = data.address - base if data else 0
            for hole in (hole for hole in self._holes if hole.start == start):
                self._write(memory, *self._fetch(hole[int(ends[leaf.offset]) : int(ends[-1])]))
        wanted.validate(full=True)  # pyarrow would follow a corrupt offset out of the memory.
        return wanted

    def _find_holes(self) -> list[range]:
        _, batch, base = self._opened(is_empty=True)
        buffers = (leaf.buffers()[-1] for leaf in _leaves(batch.columns, follows_offsets=False))
        starts = sorted(
            (each.address - base, each.size) for each in buffers if each and each.size >= _BYTES_WORTH_SKIPPING
        )
        return [range(start, start + size) for start, size in starts]

    def _opened(self, is_empty: bool = False) -> tuple[mmap.mmap, Any, int]:
        """The memory, the batch in it, and the address that the file's first byte would have."""
        import pyarrow.ipc

        memory = mmap.mmap(-1, len(self._preamble) + self._message.end - self._message.start, mmap.MAP_PRIVATE)
        memory.write(self._preamble)
        for offset, data in self._shared.items():
            self._write(memory, offset, data)
        buffer, options = pyarrow.py_buffer(memory), pyarrow.ipc.IpcReadOptions(use_threads=False)
        batch = pyarrow.ipc.open_stream(buffer, options=options).read_next_batch()
        if not is_empty:
            batch.validate()
        return memory, batch, buffer.address + len(self._preamble) - self._message.start

    def _write(self, memory: mmap.mmap, offset: int, data: bytes) -> None:
        at = len(self._preamble) + offset - self._message.start
        memory[at : at + len(data)] = data

    def _fetch(self, span: range) -> tuple[int, bytes]:
        return span.start, self._source.read(span.start, len(span)) if span else b""


def _leaves(arrays: Sequence[Any], follows_offsets: bool) -> Iterator[Any]:
    """The arrays of texts and of bytes inside these. With `follows_offsets`, only the parts that their rows hold."""
    import pyarrow

    for array in (getattr(array, "storage", array) for array in arrays if len(array)):
        if str(array.type) in _OFFSET_TYPES:
            yield array
        elif pyarrow.types.is_struct(array.type):
            yield from _leaves(list(map(array.field, range(array.type.num_fields))), follows_offsets)
        elif pyarrow.types.is_list(array.type) or pyarrow.types.is_large_list(array.type):
            inner = (
                array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()] if follows_offsets else array.values
            )
            yield from _leaves([inner], follows_offsets)
