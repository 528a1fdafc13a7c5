"""What all stages have in common, and what passes between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

from flamingo_data.state.positions import Extent, LanePosition, SampleAddress
from flamingo_data.stream.stats import Stats

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Stage(Protocol[T_co]):
    """One step from records to batches. It takes items from the stage before it, and can save its position."""

    #: What happened on the way to the items taken so far. A stage that drains it must pass it on.
    stats: Stats

    def take(self) -> T_co | None:
        """The next item, or None at the end of a finite stream."""

    def position(self) -> LanePosition:
        """The position of this stage and all before it, from which they can be rebuilt.

        A stage that holds samples lists their addresses under `held`. If it saves an earlier position of the stage
        before it, to replay from there, it adds that stage's current one under `reached`. Resharding uses those two.
        """


class Provenance(NamedTuple):
    """The sample that an example was made from."""

    source: int
    visit: int
    offset: int
    shard: int
    #: Which part of a sample that was split.
    piece: int
    key: str
    #: None until it is packed.
    extent: Extent | None = None
    #: If it was held over a change of the run, the address that it was then made from.
    carried_as: SampleAddress | None = None

    @property
    def address(self) -> SampleAddress:
        """All that is needed to prepare the example again, as plain data for a state."""
        return self.address_without_extent if self.extent is None else (*self.address_without_extent, self.extent)

    @property
    def address_without_extent(self) -> SampleAddress:
        return self.source, self.visit, self.offset, self.shard, self.piece


class Item(NamedTuple):
    """An example, or what a stage has made of several."""

    value: Any
    origins: tuple[Provenance, ...]


class Fetched(NamedTuple):
    """The result of preparing a held example again."""

    #: Several if it is now split further. Or one, whose value is a `Skip` or an error.
    items: list[Item]
    notes: Sequence[str] = ()


class Workers(Protocol):
    """Runs the stages' jobs. Results are used in order, so timing cannot change a batch."""

    count: int

    def submit(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Run `job(spec, *arguments)`, perhaps in another process. Return a function that waits for the result."""

    def run(self, job: Callable[..., T], *arguments: Any) -> T:
        """`submit` and wait, without a thread in between."""

    def read(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """Run `job(*arguments)`, which mostly waits for a store, on a thread of this process."""
