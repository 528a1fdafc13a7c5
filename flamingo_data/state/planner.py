"""Looks at a few shards of each source, and cuts it into slices."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Callable, NamedTuple, TypeVar

from flamingo_data.digests import digest
from flamingo_data.errors import StateError
from flamingo_data.limits import Limits
from flamingo_data.order.blocks import Allowance, BlockGrid, Extent, choose_grid
from flamingo_data.order.layout import Layout
from flamingo_data.order.one_pass import CountedGrid, OnePass
from flamingo_data.order.passes import DataOrder, Order
from flamingo_data.order.shards import ShardGrid
from flamingo_data.order.slices import Grid
from flamingo_data.sources.blocks import Probe, count_block, probe, shards_to_probe, typical_sample
from flamingo_data.sources.source import Source
from flamingo_data.state.catalog import catalog_of
from flamingo_data.state.phases import SourcePlan
from flamingo_data.stores.local import close_files
from flamingo_data.stores.streams import ReadContext

T = TypeVar("T")

_PROBING_THREADS = 16


class NamedSource(NamedTuple):
    name: str
    shards: Source
    #: The largest part of the examples that it ever gives.
    share: float


@dataclass
class Planner:
    sources: Sequence[NamedSource]
    window_samples: int
    window_bytes: int
    resampled: bool
    evaluates: bool
    #: Whether an epoch is one counted pass.
    counts: bool
    limits: Limits
    #: What the looks at stores have cost, until the statistics take it.
    readings: list[ReadContext] = field(default_factory=list)
    _shard_counts: dict[int, Sequence[Sequence[int]]] = field(default_factory=dict)

    def plans(self, indices: Sequence[int], layout: Layout, shuffle: str) -> list[SourcePlan]:
        """For these sources, from their beginning."""
        wanted = {index: {} if self.evaluates else shards_to_probe(self.sources[index].shards) for index in indices}
        plans = []
        for index, probes in self._probed(wanted).items():
            name, shards, _ = self.sources[index]
            grid = self._blocks(index, probes, layout) if shuffle == "blocks" else None
            namesakes = sum(other.name == name for other in self.sources[:index])
            label = f"{name}/{namesakes}" if grid else str(index)
            grid = grid or self.whole_shards(len(shards), layout.lanes, self.window_samples, self.window_bytes)
            grid = self._counted(index, grid) if self.counts else grid
            marks = {shard: mark for shard, found in probes.items() if (mark := _mark(found))}
            catalog = () if self.evaluates else catalog_of(shards.paths())
            plans.append(SourcePlan(name, label, self.order(layout.lanes, grid), catalog, marks))
        return plans

    def whole_shards(self, shards: int, lanes: int, samples: int, size: int, sources: int | None = None) -> Grid:
        """Sources share a window's bytes equally."""
        size = max(1, size // (sources or len(self.sources)))
        return ShardGrid(shards, lanes, samples, size, self.resampled and not self.evaluates, not self.evaluates)

    def order(self, lanes: int, grid: Grid) -> Order:
        kind: type[Order] = DataOrder if self.evaluates else OnePass if self.counts else Order
        return kind("", lanes, grid)

    def samples_by_lane(self, index: int, order: Order) -> list[int]:
        """In an evaluation pass."""
        if index not in self._shard_counts:
            self._shard_counts[index] = self._counted(index, order.grid).counts
        samples = [0] * order.lanes
        for place in range(len(order.grid)):
            part = order.grid.slice_at("", 0, place)
            samples[place % order.lanes] += len(
                range(part.first, self._shard_counts[index][part.shard][0], part.stride)
            )
        return samples

    def first_difference(self, marks: Mapping[int, Mapping[int, str]]) -> StateError | None:
        """For a shard of these sources that no longer holds what it did. One that cannot be read is counted later."""
        wanted = {index: {shard: ":" in mark for shard, mark in own.items()} for index, own in marks.items()}
        for index, probes in self._probed(wanted).items():
            for shard, found in probes.items():
                pairs = zip(_mark(found).split(":"), marks[index][shard].split(":"))
                if any(now and then and now != then for now, then in pairs):
                    return StateError(
                        f"Cannot resume: {self.sources[index].shards.label(shard)} has the name of a shard in the "
                        "state, but holds other data. Point at the run's own data. To go on with this data from its "
                        "beginning, give the source a new name and set on_change: continue."
                    )
        return None

    def can_enter(self, index: int, shards: Iterable[int]) -> bool:
        """Whether these shards, if they can be read at all, can be read from anywhere."""
        probes = self._probed({index: dict.fromkeys(shards, False)})[index]
        return all(found.length is not None for found in probes.values())

    def _blocks(self, index: int, probes: Mapping[int, Probe], layout: Layout) -> Grid | None:
        lengths = {shard: found.length for shard, found in probes.items() if found.length is not None}
        if len(lengths) < len(probes) or not any(lengths.values()):
            return None
        if not (sample := typical_sample(probes)):  # The shards that were opened happen to be faulty.
            readable = [shard for shard, length in lengths.items() if length][:_PROBING_THREADS]
            probes = self._probed({index: dict.fromkeys(readable, True)})[index]
            if not (sample := typical_sample(probes)):
                return None
        _, shards, share = self.sources[index]
        grain = int(statistics.median(found.grain for found in probes.values() if found.samples))
        allowance = Allowance(self.window_samples, self.window_bytes * share, share, layout.rows_per_lane)
        return choose_grid(Extent(len(shards), lengths, *sample, grain), layout.lanes, allowance, self.resampled)

    def _counted(self, index: int, grid: Grid) -> CountedGrid:
        parts = [grid.parts_of(shard) if isinstance(grid, BlockGrid) else 0 for shard in range(grid.shards)]
        blocks = [(index, shard, part, of) for shard, of in enumerate(parts) for part in range(of or 1)]
        counts, like = iter(self._looked_at(count_block, blocks)), grid.slice_at("", 0, 0)
        by_shard = [[next(counts) for _ in range(of or 1)] for of in parts]
        return CountedGrid(by_shard, like.slots, like.window_samples, like.window_bytes, like.parts > 0)

    def _probed(self, wanted: Mapping[int, Mapping[int, bool]]) -> dict[int, dict[int, Probe]]:
        probes = iter(self._looked_at(probe, [(index, *each) for index, own in wanted.items() for each in own.items()]))
        return {index: {shard: next(probes) for shard in own} for index, own in wanted.items()}

    def _looked_at(self, function: Callable[..., T], calls: Sequence[Sequence[Any]]) -> list[T]:
        """`function(source, shard, ..., reading)` for each call, which begins with the numbers of source and shard."""
        cancelled = ReadContext().cancelled

        def look(call: Sequence[Any]) -> T:
            shards, reading = self.sources[call[0]].shards, ReadContext(self.limits, cancelled=cancelled)
            if not shards.is_local(call[1]):
                self.readings.append(reading)
            return function(shards, *call[1:], reading)

        pool = ThreadPoolExecutor(_PROBING_THREADS, "flamingo_data.probe")
        try:
            return list(pool.map(look, calls))
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
            close_files()


def _mark(found: Probe) -> str:
    length = digest(found.length)[:4] if found.length else ""
    return f"{length}:{found.digest}" if found.digest else length
