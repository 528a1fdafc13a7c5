"""The records of one slice, cut into shuffled windows."""

from __future__ import annotations

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import compress, dropwhile, islice
from typing import NamedTuple

from flamingo_data.errors import ShardError, StateError
from flamingo_data.order.counted import CountedGrid
from flamingo_data.order.passes import Order
from flamingo_data.order.portions import Portion
from flamingo_data.order.slices import ShardSlice
from flamingo_data.sources.blocks import read_block
from flamingo_data.sources.records import Record, SealedRecords
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Workers
from flamingo_data.stream.stats import Traffic, logger

_MISCOUNTED = (
    "Shard %s holds %s samples than were recorded or counted. Each still comes once if the loop runs to the end of "
    "the pass, but len(loader) is wrong. 'flamingo-data validate SHARDS' checks the recorded sizes."
)


class ShuffleWindow(NamedTuple):
    """Consecutive records of a slice, shuffled together. `records` holds those that are still to be taken."""

    records: deque[Record]
    #: Its samples, with those that an earlier run took. It is 0 after an error, and for the first of several windows,
    #: since `Order.passes_made` takes the size of a first window for that of the whole slice.
    size: int
    #: The offset of the next window; None if this one ends its slice.
    following: int | None
    error: ShardError | None
    traffic: Traffic


def read_windows(
    spec: LoaderSpec, source: int, order: Order, part: ShardSlice, reading: ReadContext, workers: Workers
) -> Generator[ShuffleWindow | int, None, None]:
    """Yield the slice's windows, from the one at `part.offset` on.

    In between it yields integers: the change in the bytes that it holds, so that the caller can bound memory.
    """
    shards, records = spec.sources[source].shards, list[Record]()
    offset, taken, size, error = part.offset, part.taken, 0, None

    def finish(following: int | None) -> Generator[ShuffleWindow | int, None, None]:
        # A window of another size is shuffled otherwise, so it is not known which of its samples were taken.
        expected = (taken and part.window_size) or max(taken, len(records))
        if len(records) != expected and not error:
            raise StateError(
                f"Cannot resume: shard {shards.label(part.shard)} has {'fewer' if len(records) < expected else 'more'} "
                "samples than when the state was saved. Restore the shard, and put new samples in shards of their own."
            )
        shuffled = order.shuffle(part, offset, len(records))
        if shards.is_local(part.shard):  # Its members are read later, by whichever worker wants them.
            reading.bytes_fetched, reading.requests = size, 0
        traffic = Traffic(reading.bytes_fetched, reading.requests, reading.retries)
        reading.bytes_fetched = reading.requests = reading.retries = 0
        yield (size if part.parts else 0) - sum(records[index].size for index in shuffled[:taken])
        known = len(records) if (offset or following is None) and not error else 0
        window = ShuffleWindow(deque([records[index] for index in shuffled[taken:]]), known, following, error, traffic)
        records.clear()
        yield window

    try:
        with closing(_records(spec, source, order, part, reading, workers)) as found:
            for record in found:
                if records and (len(records) == part.window_samples or size + record.size > part.window_bytes):
                    yield from finish(record.offset)
                    offset, taken, size = record.offset, 0, 0
                records.append(record)
                size += record.size
                if not part.parts:  # A block's window is read in one go.
                    yield record.size
    except ShardError as caught:
        error = ShardError(*caught.args)  # Without the frames, which hold buffers.
    yield from finish(None)


def _records(
    spec: LoaderSpec, source: int, order: Order, part: ShardSlice, reading: ReadContext, workers: Workers
) -> Generator[Record, None, None]:
    shards = spec.sources[source].shards
    if not (part.parts or part.stop or part.portion):
        # A later window starts at a record of its own stripe, so the cursor need not count records.
        with closing(shards.read(part.shard, part.offset, reading)) as records:
            if part.offset:
                yield from islice(records, 0, None, part.stride)
            else:
                yield from islice(_checked(records, shards, order, part), part.first, None, part.stride)
        return
    if spec.processes > 1 and part.parts and shards.is_local(part.shard):
        records = _received(*workers.run(_scan, source, part))  # Headers are much of a coordinator's work.
    else:
        records = read_block(shards, part.shard, part.part, part.parts, reading)
    with closing(records):
        found = _checked(records, shards, order, part)
        found = compress(found, Portion(*part.portion).takes()) if part.portion else found
        wanted = islice(found, part.first, part.stop or None, part.stride)
        yield from dropwhile(lambda record: record.offset < part.offset, wanted) if part.offset else wanted


def _checked(records: Iterator[Record], shards: Source, order: Order, part: ShardSlice) -> Iterator[Record]:
    """Pass the records on, and warn if the block has another number of them than was counted.

    Nothing is lost then, since a block's last slice takes all that is left, but `len(loader)` is wrong.
    """
    grid = order.grid
    if isinstance(grid, CountedGrid) and part.parts == len(grid.counts[part.shard]) * grid.is_cut:
        return _counted(records, grid.counts[part.shard][part.part], shards.label(part.shard))
    return records


def _counted(records: Iterator[Record], expected: int, shard: str) -> Iterator[Record]:
    found = 0
    for found, record in enumerate(records, 1):
        if found == expected + 1:  # At once: a loop that trusts `len` may not come to the block's end.
            logger.warning(_MISCOUNTED, shard, "more")
        yield record
    if found < expected:
        logger.warning(_MISCOUNTED, shard, "fewer")


def _scan(spec: LoaderSpec, source: int, part: ShardSlice) -> tuple[list[Record], ShardError | None]:
    """Find a block's records on a worker. Return them with the error that ended the block, if any."""
    records = SealedRecords()
    found = read_block(spec.sources[source].shards, part.shard, part.part, part.parts, ReadContext(spec.limits))
    try:
        records.extend(found)
    except ShardError as caught:
        return records, ShardError(*caught.args)
    return records, None


def _received(records: list[Record], error: ShardError | None) -> Generator[Record, None, None]:
    yield from records
    if error:
        raise error
