"""Packs a lane's examples into rows of like cost.

It holds about a block of rows: those that are dealt, and a pool of examples for the next block, which grows as they
leave. Its position lists them all with their costs. So a resume deals nothing again, and prepares an example again only
when its row is due.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from operator import add, le
from typing import Any, Callable, NamedTuple

from flamingo_data.common.limits import MB
from flamingo_data.order.balancing import deal, fullness, rows_to_choose_from, turn_of
from flamingo_data.order.packing import Amounts
from flamingo_data.state.positions import LanePosition, SampleAddress
from flamingo_data.stream.pieces import address_of_whole, examples_in, too_large_for_row
from flamingo_data.stream.spec import Lane
from flamingo_data.stream.stage import Fetched, Item, Provenance, Stage
from flamingo_data.task import PackableTask, Planned, lost_piece

_BLOCK_BYTES = 256 * MB
#: The unit in which a lane's memory is counted, as a part of all that it may hold.
_MEMORY_PARTS = 1 << 14
#: Rows of very many examples are even by themselves, so a shorter block does, and keeps the state small.
_BLOCK_EXAMPLES_PER_ROW = 16
#: A stream starts with so many, and holds as many more with each row, so that its first batch waits for no whole block.
_EXAMPLES_AT_START = 64
_FEWEST_ROWS_HELD = 2


class _Facts(NamedTuple):
    """What a state says of a held example, besides its address."""

    cost: Amounts
    #: Its part of `_MEMORY_PARTS`.
    memory: int
    #: How often it was left over.
    waits: int
    #: See `Provenance`.
    carried_as: SampleAddress | None


@dataclass
class _Held:
    address: SampleAddress
    facts: _Facts
    #: None after a resume. Then `fetch` starts, once, to prepare its sample again.
    item: Item | None = None
    fetch: Callable[[], Callable[[], Fetched]] | None = None


class Balancer:
    """A stage whose items are rows. Each has a list of examples as its value, of which some may be skips or errors."""

    def __init__(self, examples: Stage[Item], lane: Lane, *, task: PackableTask, block_rows: int) -> None:
        self._examples, self._lane, self._task, self.stats = examples, lane, task, examples.stats
        self._budget, self._block_rows, self._watchdog = task.budget(), block_rows, lane.late_watchdog("pack", 0)
        self._most_rows = rows_to_choose_from(block_rows)
        _, *self._most_decoded = task.block_budget(self._most_rows)
        self._given, lengths, columns = lane.saved.get("balance", (0, (), ()))
        self._first_row, self._first_step = self._given, lane.step
        held = self._restored(lane.saved.get("held", ()), columns)
        self._count, self._memory = len(held), sum(each.facts.memory for each in held)
        waiting = iter(held)
        self._rows = deque([*islice(waiting, length)] for length in lengths)
        self._set_pool(waiting)

    def take(self) -> Item | None:
        if not self._rows:
            self._deal()
        if not self._rows:
            return None
        row = self._rows.popleft()
        self._given, self._count = self._given + 1, self._count - len(row)
        self._memory -= sum(each.facts.memory for each in row)
        fetches = [None if self._lane.spec.is_dry_run else each.fetch and each.fetch() for each in row]
        self._fill_pool()
        items = [each.item or _found(each.address, fetch) for each, fetch in zip(row, fetches)]
        return Item([item.value for item in items], tuple(item.origins[0] for item in items))

    def position(self) -> LanePosition:
        held = [*chain.from_iterable(self._rows), *self._pool]
        own = self._given, [*map(len, self._rows)], [*zip(*(each.facts for each in held))]  # Columns zip better.
        return {**self._examples.position(), "balance": own, "held": [each.address for each in held]}

    def _deal(self) -> None:
        has_ended = not self._fill_pool()
        if not self._pool:
            return
        whole_rows = fullness(self._total, self._budget)
        # All lanes' blocks end together, also where memory has cut one short.
        rows = min(self._block_rows - self._given % self._block_rows, whole_rows + 1 if has_ended else whole_rows - 1)
        costs, _, waits, _ = zip(*(each.facts for each in self._pool))
        dealt = deal(costs, waits, self._budget, rows)
        if self._lane.spec.training:
            turns = range(self._given, self._given + len(dealt))
            dealt = [dealt.pop(turn_of(len(dealt), self._lane.spec.seed, number)) for number in turns]
        else:
            dealt.sort()
        self._rows += ([self._pool[index] for index in row] for row in dealt)
        placed = set(chain.from_iterable(dealt))
        self._set_pool(each for index, each in enumerate(self._pool) if index not in placed)
        for each in self._pool:
            each.facts = each.facts._replace(waits=each.facts.waits + 1)

    def _set_pool(self, held: Iterable[_Held]) -> None:
        self._pool = list(held)
        self._total = [*map(sum, zip([0] * len(self._budget), *(each.facts.cost for each in self._pool)))]

    def _fill_pool(self) -> bool:
        """Take examples while there is room. Return False at the end of a finite stream."""
        # Rows may be taken ahead, so the step at which the next block begins is counted and not read off the lane.
        rows_before = self._given - self._first_row + len(self._rows)
        self._lane.step = self._first_step + rows_before // self._lane.layout.rows_per_lane
        while self._has_room():
            if not (item := self._examples.take()):
                return False
            for example, origin in examples_in(self._lane.spec.sources[item.origins[0].source].task, item):
                self._hold(example, origin)
        return True

    def _has_room(self) -> bool:
        rows = len(self._rows) + fullness(self._total, self._budget)
        most_examples = min(_BLOCK_EXAMPLES_PER_ROW * self._block_rows, _EXAMPLES_AT_START * max(1, self._given))
        is_small = self._count < most_examples and self._memory < _MEMORY_PARTS
        return rows < (self._most_rows if is_small else _FEWEST_ROWS_HELD)

    def _hold(self, example: Any, origin: Provenance) -> None:
        cost = amounts_of(self._task, example)
        if not all(map(le, cost, self._budget)):
            skipped = too_large_for_row(self._task, example), self._lane.spec.label(origin), origin.key
            self.stats.skip(*skipped)
            self._watchdog.skipped(*skipped)
            return
        self._watchdog.accepted()
        if isinstance(example, Planned):
            memory = example.held_bytes * _MEMORY_PARTS // _BLOCK_BYTES
        else:
            memory = max((own * _MEMORY_PARTS // most for own, most in zip(cost[1:], self._most_decoded)), default=0)
        self._pool.append(_Held(origin.address, _Facts(cost, memory, 0, origin.carried_as), Item(example, (origin,))))
        self._total = [*map(add, self._total, cost)]
        self._count, self._memory = self._count + 1, self._memory + memory

    def _restored(self, addresses: Sequence[SampleAddress], columns: Sequence[Sequence[Any]]) -> list[_Held]:
        """The pieces of one sample share a fetch, which makes them just as they were first made."""
        held = [_Held(address, _Facts(*facts)) for address, *facts in zip(addresses, *columns)]
        fetches: dict[str, Callable[[], Callable[[], Fetched]]] = {}
        for each in held:
            made_from = each.facts.carried_as or address_of_whole(each.address)
            each.fetch = fetches.setdefault(repr(made_from), cache(partial(self._lane.fetch, made_from)))
        self._lane.expect(addresses)
        return held


def amounts_of(task: PackableTask, example: Any) -> Amounts:
    """What an example takes of a row, in as many amounts as the budget has."""
    cost, amounts = task.cost(example), len(task.budget())
    return (*map(int, cost if isinstance(cost, Sequence) else [cost]), *[0] * amounts)[:amounts]


def _found(address: SampleAddress, fetch: Callable[[], Fetched] | None) -> Item:
    """The held example among those of its sample. Without a fetch, in a dry run, only its origin."""
    source, visit, offset, shard, piece, extent = address
    origin = Provenance(source, visit, offset, shard, piece, "", extent)
    if not fetch:
        return Item(None, (origin,))
    for value, (found,) in fetch().items:
        origin = origin._replace(key=found.key)
        if found.piece == piece or isinstance(value, Exception):
            return Item(value, (origin,))
    return Item(lost_piece(), (origin,))
