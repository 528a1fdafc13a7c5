"""Records which part of its sample a packed example is, so that a changed run can prepare that part again."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Callable, NamedTuple, Optional

from flamingo_data.common.digests import digest
from flamingo_data.errors import FlamingoDataError, Skip
from flamingo_data.state.positions import Extent, SampleAddress
from flamingo_data.stream.running import Result
from flamingo_data.stream.stage import Item, Provenance
from flamingo_data.task import PackableTask, Part, Pieces, Task, lost_piece

#: Prepares one sample with a task: all of it, or a part.
Run = Callable[[Task, Optional[Part]], Result]

_WHOLE: Extent = {}


class SamplePiece(NamedTuple):
    """One of the examples that a sample gave, with its number among them and the part of the sample that it covers."""

    example: Any
    number: int
    extent: Extent


def pieces_of(task: Task, value: Any) -> list[SamplePiece]:
    """Split `value`, which `task` made of a whole sample, into its examples."""
    if not isinstance(value, Pieces):
        return [SamplePiece(value, 0, _WHOLE)]
    if len(value) == 1:
        return [SamplePiece(value[0], 0, _WHOLE)]
    if value.parts:
        return _with_parts(value, 0)
    assert isinstance(task, PackableTask)
    costs = (cost if isinstance(cost, Sequence) else [cost] for cost in map(task.cost, value))
    extent = {"costs": digest([[*map(int, amounts)] for amounts in costs], 4)}
    return [SamplePiece(example, number, extent) for number, example in enumerate(value)]


def examples_in(task: Task, item: Item) -> list[tuple[Any, Provenance]]:
    """The examples of an item that is to be packed, each with the piece of its sample that it is."""
    value, (origin,) = item
    if origin.extent is not None:  # It was held over a change of the run, and is already one piece.
        return [(value, origin)]
    return [(each, origin._replace(piece=number, extent=extent)) for each, number, extent in pieces_of(task, value)]


def address_of_whole(address: SampleAddress) -> SampleAddress:
    """The address that gives all pieces of the same sample."""
    source, visit, offset, shard, *_ = address
    return source, visit, offset, shard, 0, _WHOLE


def too_large_for_row(task: PackableTask, example: Any) -> Skip:
    return Skip("too_large_for_row", f"it costs {task.cost(example)}, and a row holds {task.budget()}")


def prepare_held_piece(task: Task, number: int, extent: Extent | None, run: Run) -> Result:
    """Prepare again the piece of a sample that a stage held, with a task whose options may have changed.

    `number` and `extent` say which piece it was. The result's value is a list of `SamplePiece`, a `Skip` or an error.
    """
    is_changed = extent is not None and "changed" in extent
    if extent and "unknown" in extent:
        before = extent["changed"]
        if isinstance(task, PackableTask) and (earlier := task.cutting_as(before)):
            if _has_failed(found := prepare_held_piece(earlier, number, None, run)):
                return found
            [(_, _, extent)] = found.value
        elif before.get("splits") is False:
            extent = _WHOLE
        elif before.get("splits"):
            return Result(lost_piece())
    if _has_failed(result := run(task, extent.get("part") if extent else None)):
        return result
    # The run that first prepared it has counted its notes, but new options may cut off more.
    return Result(_wanted(task, result.value, number, extent) or lost_piece(), result.notes if is_changed else ())


def _wanted(task: Task, value: Any, number: int, extent: Extent | None) -> list[SamplePiece]:
    """The pieces of `value` that stand for the held one; none if the task no longer cuts the sample that way."""
    if extent and "part" in extent:
        return _with_parts(value, number) if isinstance(value, Pieces) and value.parts else []
    pieces = pieces_of(task, value)
    if extent is None:
        return pieces[number : number + 1]
    if "costs" in extent:
        return [piece for piece in pieces[number : number + 1] if piece.extent.get("costs") == extent["costs"]]
    return [] if "unknown" in extent and len(pieces) > 1 else pieces


def _with_parts(examples: Pieces, first: int) -> list[SamplePiece]:
    extents: Iterable[Extent] = ({"part": [*map(int, part)]} for part in examples.parts)
    return [
        SamplePiece(example, number, extent) for number, (example, extent) in enumerate(zip(examples, extents), first)
    ]


def _has_failed(result: Result) -> bool:
    return isinstance(result.value, (Skip, FlamingoDataError))
