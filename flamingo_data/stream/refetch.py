"""Prepares samples again from their addresses, for the stages that held them when a state was saved."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Callable, Union

from flamingo_data.errors import BadSample, ShardError
from flamingo_data.order.passes import Order
from flamingo_data.sources.records import Record
from flamingo_data.state.positions import SampleAddress
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.pieces import prepare_held_piece
from flamingo_data.stream.prepare import run_source_task
from flamingo_data.stream.running import Result, TaskInput
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stage import Fetched, Item, Provenance, Workers
from flamingo_data.task import Part, Task

#: A source, a visit and its shard.
_Slice = tuple[int, int, int]
_Records = dict[int, Union[Record, ShardError]]


class Refetcher:
    def __init__(self, spec: LoaderSpec, orders: Sequence[Order], workers: Workers) -> None:
        self._spec, self._orders, self._workers = spec, orders, workers
        self._expected: defaultdict[_Slice, set[int]] = defaultdict(set)
        self._readings: dict[tuple[_Slice, int], Callable[[], _Records]] = {}

    def expect(self, addresses: Iterable[SampleAddress]) -> None:
        """Those of one slice will be read in one go. Each alone could cost a Parquet page, or a gzipped shard."""
        for source, visit, offset, shard, *_ in addresses:
            self._expected[source, visit, shard].add(offset)

    def fetch(self, address: SampleAddress) -> Callable[[], Fetched]:
        """Start to prepare the sample at `address` again. Return a function that waits for the result."""
        source, visit, offset, shard, piece, *extent = address
        origin, where = Provenance(source, visit, offset, shard, piece, "", *extent), (source, visit, shard)
        if (where, offset) not in self._readings:
            offsets = {offset, *self._expected.pop(where, ())}
            reading = self._workers.read(self._read, source, shard, offsets)
            self._readings.update({(where, each): reading for each in offsets})
        records = self._readings.pop((where, offset))

        def submit() -> Callable[[], Fetched]:
            if isinstance(record := records().pop(offset), ShardError):
                if self._spec.on_shard_error == "raise":
                    raise record
                lost = Fetched([Item(BadSample("lost_with_shard", str(record)), (origin,))])
                return lambda: lost
            random_key = self._orders[source].random_key(visit, shard)
            return self._workers.submit(_prepare_again, record, origin._replace(key=record.key), random_key)

        wait_for_record = self._workers.read(submit)
        return lambda: wait_for_record()()

    def _read(self, source: int, shard: int, offsets: set[int]) -> _Records:
        shards, found, last = self._spec.sources[source].shards, _Records(), max(offsets)
        error = ShardError("changed", "a sample is not where it was when the state was saved", shards.label(shard))
        try:
            with closing(shards.read(shard, min(offsets), ReadContext(self._spec.limits))) as records:
                for record in records:
                    if record.offset in offsets:
                        found[record.offset] = record
                    if record.offset >= last:
                        break
        except ShardError as caught:
            error = ShardError(*caught.args)  # Without the frames, which hold buffers.
        return {offset: found.get(offset, error) for offset in offsets}


def _prepare_again(spec: LoaderSpec, record: Record, origin: Provenance, random_key: str) -> Fetched:
    """Prepare the held piece that `origin` names, on a worker."""

    def run(task: Task, part: Part | None) -> Result:
        given = TaskInput(record, spec.label(origin), f"{random_key}/{record.offset}", part)
        return run_source_task(spec, origin.source, task, [given])[0]

    value, notes, _ = prepare_held_piece(spec.sources[origin.source].task, origin.piece, origin.extent, run)
    if not isinstance(value, list):
        return Fetched([Item(value, (origin,))])
    items = [Item(example, (origin._replace(piece=number, extent=extent),)) for example, number, extent in value]
    return Fetched(items, notes)
