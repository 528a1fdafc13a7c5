"""One Arrow file: where its batches lie, and its rows."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.rows.arrow.batches import SparseBatch
from flamingo_data.sources.rows.arrow.messages import BATCH, SCHEMA, read_messages_of
from flamingo_data.sources.rows.arrow_values import holds_media, rows_of
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.records import ByteColumns
from flamingo_data.stores.streams import ByteSource

# Each part of a batch reads its offsets and numbers again, or all of it if it is compressed.
_PARTS_OF_A_BATCH = 16
_MOST_ROWS_CONVERTED_AT_ONCE = 256


class ArrowShard:
    def __init__(self, source: ByteSource, size: int, mapping: RowMapping) -> None:
        import pyarrow.ipc

        messages = list(read_messages_of(source, size))
        if [message.kind for message in messages[:1]] != [SCHEMA]:
            raise ValueError("it does not start with a schema")
        self._batches = [message for message in messages if message.kind == BATCH and message.rows > 0]
        if not self._batches:
            raise ShardError("empty", "it has no rows")
        #: The schema and the dictionaries, by their offsets.
        self._preamble = {
            each.start: source.read(each.start, each.end - each.start) for each in messages if each.kind != BATCH
        }
        self.starts = [0, *itertools.accumulate(batch.rows for batch in self._batches)]
        self.bytes = sum(batch.end - batch.body for batch in self._batches)

        schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(self._preamble[messages[0].start]))
        media = [each.name for each in schema if holds_media(each.type)]
        self.byte_columns = ByteColumns(media, {each.name for each in schema if "binary" in str(each.type)} - {*media})
        wanted = mapping.needed(schema.names, media)
        self._columns = [name for name in schema.names if name in wanted]

    def cut(self, row: int) -> int:
        return min(row, self.starts[-1])

    def grain(self, ranges: int) -> int:
        """A compressed batch is cut into few parts, since each of them reads all of it."""
        choose = min if self._batches[0].is_compressed else max
        parts = choose(_PARTS_OF_A_BATCH, math.ceil(ranges / len(self._batches)))
        return math.ceil(max(batch.rows for batch in self._batches) / parts)

    def rows(self, source: ByteSource, start: int, end: int, limits: Limits) -> Iterator[tuple[dict[str, Any], int]]:
        """A row's size is an equal share of its batch, so that the order does not depend on which columns are read."""
        for number in range(bisect.bisect(self.starts, start) - 1, bisect.bisect_left(self.starts, end)):
            message, base = self._batches[number], self.starts[number]
            if not (wanted := range(message.rows)[max(0, start - base) : end - base]):
                continue
            preamble = b"".join(data for offset, data in self._preamble.items() if offset < message.start)
            batch, batch_bytes = SparseBatch(source, preamble, message), message.end - message.body
            for first in wanted[:: batch.rows_at_once]:
                some = batch.rows(first, min(batch.rows_at_once, wanted.stop - first), self._columns)
                may_exceed = some.nbytes > limits.member_bytes
                for offset in range(0, some.num_rows, _MOST_ROWS_CONVERTED_AT_ONCE):
                    for row in rows_of(some.slice(offset, _MOST_ROWS_CONVERTED_AT_ONCE)):
                        yield _within_limit(row, limits) if may_exceed else row, batch_bytes // message.rows


def _within_limit(row: dict[str, Any], limits: Limits) -> dict[str, Any]:
    problem = BadSample("member_too_large", limits.exceeded("member_bytes", "a value is large"))
    return {name: problem if _most_bytes(value) > limits.member_bytes else value for name, value in row.items()}


def _most_bytes(value: Any) -> int:
    if isinstance(value, (list, dict)):
        return max(map(_most_bytes, value.values() if isinstance(value, dict) else value), default=0)
    return len(value) if isinstance(value, bytes) else 0
