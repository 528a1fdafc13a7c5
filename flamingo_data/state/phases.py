"""A phase is a stretch of a run in which nothing changes. It holds each source's order."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from flamingo_data.order.passes import Cursor, Order
from flamingo_data.state.positions import Position, SampleAddress


class SourcePlan(NamedTuple):
    """One source's order in a phase, and what is needed to recognise the source when a state is loaded."""

    #: None in a state that did not record it.
    name: str | None
    #: Keys its order, with the seed and `order_epoch`. It stays when the source is renamed or moved.
    label: str
    order: Order
    #: Its shards' names; empty in a state that did not record them.
    catalog: Sequence[Any] = ()
    #: For some shards, a digest of their size and first sample, to notice other data under the same name.
    marks: Mapping[int, str] = {}
    #: Its part of the fingerprint, where its lanes stood, and what they held. Saved only once it is set aside.
    settings: Mapping[str, Any] = {}
    cursors: Mapping[int, Cursor] = {}
    held: Mapping[int, Sequence[SampleAddress]] = {}


@dataclass(frozen=True, eq=False)
class Phase:
    #: How many changes came before it.
    number: int
    shuffle: str
    #: In the order of the config.
    sources: Sequence[SourcePlan]
    #: Sources that were removed. They go on from where they were if they come back.
    set_aside: Sequence[SourcePlan] = ()

    def orders(self, seed: int, position: Position, plans: Sequence[SourcePlan] | None = None) -> list[Order]:
        """Each source's order, keyed by the seed and the position's `order_epoch`."""
        epoch, orders = position.order_epoch, []
        for plan in plans or self.sources:
            key = f"{seed}/{epoch}/{plan.label}"
            order = plan.order.keyed(key) if position.inherits else plan.order.afresh(key)
            orders.append(order.in_epoch(f"{seed}/{plan.label}", epoch))
        return orders
