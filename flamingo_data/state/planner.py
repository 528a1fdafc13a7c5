"""Plans each source's order: it probes a few shards, and chooses how to cut the source into slices."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import NamedTuple

from flamingo_data.common.digests import digest
from flamingo_data.errors import ConfigError, StateError
from flamingo_data.order.blocks import BlockGrid, LaneBudget, SourceSize, choose_grid
from flamingo_data.order.counted import CountedGrid, RepeatedGrid
from flamingo_data.order.layout import Layout
from flamingo_data.order.one_pass import OnePass
from flamingo_data.order.passes import DataOrder, Order
from flamingo_data.order.shards import ShardGrid
from flamingo_data.order.slices import Grid
from flamingo_data.sources.blocks import Probe, probe, shards_to_probe, typical_sample
from flamingo_data.sources.source import Source
from flamingo_data.state.catalog import catalog_of
from flamingo_data.state.counting import count_blocks, recorded_counts
from flamingo_data.state.phases import SourcePlan
from flamingo_data.state.probing import THREADS, ProbeRequest, ShardProber

# A lane reads through a shard up to its own part of it. With more lanes than this, counting once costs less.
_MOST_LANES_TO_A_RECORDED_SHARD = 4
_MOST_SHARDS_OPEN_IN_A_LANE = 4


class NamedSource(NamedTuple):
    name: str
    shards: Source
    #: The largest part of the examples that it ever gives.
    share: float
    #: Its passes in an epoch of whole passes.
    repeat: float = 1


@dataclass
class Planner:
    sources: Sequence[NamedSource]
    window_samples: int
    window_bytes: int
    resampled: bool
    evaluates: bool
    #: Whether an epoch is one counted pass.
    counts: bool
    prober: ShardProber
    #: Off for a run that was saved, before its first batch, by a release that counted every shard.
    uses_recorded_sizes: bool = True
    _shard_counts: dict[int, Sequence[Sequence[int]]] = field(default_factory=dict)

    def plans(self, indices: Sequence[int], layout: Layout, shuffle: str) -> list[SourcePlan]:
        """Plan the sources with these indices, each from its beginning."""
        wanted = {index: {} if self.evaluates else shards_to_probe(self.sources[index].shards) for index in indices}
        plans = []
        for index, probes in self._probed(wanted, is_shared=True).items():
            name, shards, *_ = self.sources[index]
            grid = self._blocks(index, probes, layout) if shuffle == "blocks" else None
            same_named = sum(other.name == name for other in self.sources[:index])
            label = f"{name}/{same_named}" if grid else str(index)
            grid = grid or self.whole_shards(len(shards), layout.lanes, self.window_samples, self.window_bytes)
            grid = self._repeated(index, self._counted(index, grid, layout.lanes, probes)) if self.counts else grid
            marks = {shard: mark for shard, found in probes.items() if (mark := _mark(found))}
            catalog = () if self.evaluates else catalog_of(shards.paths())
            plans.append(SourcePlan(name, label, self.order(layout.lanes, grid), catalog, marks))
        return plans

    def whole_shards(self, shards: int, lanes: int, samples: int, size: int, sources: int | None = None) -> Grid:
        """A grid that does not cut shards.

        A window holds `samples`, and an equal share of `size` bytes for each source.
        """
        size = max(1, size // (sources or len(self.sources)))
        return ShardGrid(shards, lanes, samples, size, self.resampled and not self.evaluates, not self.evaluates)

    def order(self, lanes: int, grid: Grid) -> Order:
        kind: type[Order] = DataOrder if self.evaluates else OnePass if self.counts else Order
        return kind("", lanes, grid)

    def samples_by_lane(self, index: int, order: Order) -> list[int]:
        """How many samples of this source each lane gets in an evaluation pass."""
        if index not in self._shard_counts:
            self._shard_counts[index] = self._counted(index, order.grid, order.lanes, {}).counts
        samples = [0] * order.lanes
        for place in range(len(order.grid)):
            part = order.grid.slice_at("", 0, place)
            samples[place % order.lanes] += len(
                range(part.first, self._shard_counts[index][part.shard][0], part.stride)
            )
        return samples

    def first_difference(self, marks: Mapping[int, Mapping[int, str]]) -> StateError | None:
        """Compare shards with their saved marks, given by source.

        Return an error for the first that holds other data. An unreadable shard is no difference; it is counted when it
        is read.
        """
        wanted = {index: {shard: ":" in mark for shard, mark in own.items()} for index, own in marks.items()}
        for index, probes in self._probed(wanted).items():
            for shard, found in probes.items():
                pairs = zip(_mark(found).split(":"), marks[index][shard].split(":"))
                if any(len(now) == len(then) and now != then for now, then in pairs):
                    return StateError(
                        f"Cannot resume: {self.sources[index].shards.label(shard)} has the name of a shard in the "
                        "state, but holds other data. Point at the run's own data. To go on with this data from its "
                        "beginning, give the source a new name and set on_change: continue."
                    )
        return None

    def can_seek(self, index: int, shards: Iterable[int]) -> bool:
        """Whether these shards can be read from any offset.

        One that cannot be read at all does not count against it.
        """
        probes = self._probed({index: dict.fromkeys(shards, False)})[index]
        return all(found.length is not None for found in probes.values())

    def _blocks(self, index: int, probes: Mapping[int, Probe], layout: Layout) -> Grid | None:
        """A grid of blocks for this source, or None if it can only be read in whole shards."""
        lengths = {shard: found.length for shard, found in probes.items() if found.length is not None}
        if len(lengths) < len(probes) or not any(lengths.values()):
            return None
        if not (sample := typical_sample(probes)):  # The shards that were opened happen to be failed.
            readable = [shard for shard, length in lengths.items() if length][:THREADS]
            probes = self._probed({index: dict.fromkeys(readable, True)}, is_shared=True)[index]
            if not (sample := typical_sample(probes)):
                return None
        _, shards, share, _ = self.sources[index]
        grain = int(statistics.median(found.grain for found in probes.values() if found.samples))
        budget = LaneBudget(self.window_samples, self.window_bytes * share, share, layout.rows_per_lane)
        return choose_grid(SourceSize(len(shards), lengths, *sample, grain), layout.lanes, budget, self.resampled)

    def _counted(self, index: int, grid: Grid, lanes: int, probes: Mapping[int, Probe]) -> CountedGrid:
        """The grid with the sample count of each block, for a pass."""
        shards, every = self.sources[index].shards, range(grid.shards)
        recorded = self._recorded(shards, grid, lanes, probes)
        if recorded and isinstance(grid, BlockGrid):  # A shard's count does not tell those of its blocks.
            slots = min(_MOST_SHARDS_OPEN_IN_A_LANE, -(-len(shards) // lanes))
            window = -(-self.window_samples // slots), -(-self.window_bytes // slots)
            grid = self.whole_shards(len(shards), lanes, *window)
        else:
            slots = grid.slice_at("", 0, 0).slots
        parts = {n: grid.parts_of(n) if isinstance(grid, BlockGrid) else 0 for n in every if n not in recorded}
        counts = {shard: [count] for shard, count in recorded.items()} | count_blocks(shards, parts, self.prober)
        like = grid.slice_at("", 0, 0)
        return CountedGrid([counts[n] for n in every], slots, like.window_samples, like.window_bytes, like.parts > 0)

    def _repeated(self, index: int, grid: CountedGrid) -> CountedGrid:
        name, _, _, repeat = self.sources[index]
        if 0 < grid.samples * repeat < 1:
            raise ConfigError(f"repeat: {repeat:g} leaves less than one of the {grid.samples:,} samples of {name}.")
        return grid if repeat == 1 else RepeatedGrid(**asdict(grid), repeat=repeat)

    def _recorded(self, shards: Source, grid: Grid, lanes: int, probes: Mapping[int, Probe]) -> dict[int, int]:
        """The recorded counts to use in place of counting.

        They force whole shards, which mix worse than blocks, so a source in blocks uses them only to save a download.
        """
        is_cut = isinstance(grid, BlockGrid)
        saves_a_download = shards.is_remote(0) and lanes <= _MOST_LANES_TO_A_RECORDED_SHARD * len(shards)
        if not self.uses_recorded_sizes or (is_cut and not saves_a_download):
            return {}
        failed = {shard for shard, found in probes.items() if found.error}
        counts = {n: count for n, count in recorded_counts(shards, self.prober).items() if n not in failed}
        return {} if is_cut and 2 * len(counts) < len(shards) - len(failed) else counts

    def _probed(self, wanted: Mapping[int, Mapping[int, bool]], is_shared: bool = False) -> dict[int, dict[int, Probe]]:
        """Probe shards. `wanted` maps a source to its shards, each with whether to read its first samples."""
        requests = [
            ProbeRequest(self.sources[index].shards, n, (own[n],)) for index, own in wanted.items() for n in own
        ]
        probes = iter(self.prober.together(Probe, probe, requests) if is_shared else self.prober.alone(probe, requests))
        return {index: {shard: next(probes) for shard in own} for index, own in wanted.items()}


def _mark(found: Probe) -> str:
    """A digest of a shard's size and first sample.

    That of a compressed size has five characters and that of a length four, so that the two are never compared.
    """
    length = digest(found.length)[:4] if found.length else digest(found.stored_bytes)[:5] if found.stored_bytes else ""
    return f"{length}:{found.digest}" if found.digest else length
