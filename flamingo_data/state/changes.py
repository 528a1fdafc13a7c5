"""Finds out what differs between a saved run and the loader that resumes it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from flamingo_data.errors import StateError
from flamingo_data.order.slices import REMOVED
from flamingo_data.state.catalog import new_numbers
from flamingo_data.state.fingerprint import Fields, mixture_of
from flamingo_data.state.manifests import keep_shards, trying_shards
from flamingo_data.state.phases import SourcePlan
from flamingo_data.state.planner import Planner

_UNNAMED = re.compile(r"sources\[\d+\]")
_FIXED_FOR_A_RUN = ("seed", "resampled", "epoch_mode")


class Match(NamedTuple):
    """Which saved source one of the loader's sources continues."""

    saved: int
    #: Each saved shard's number in the loader's list; None if the list is the same.
    new_numbers: Sequence[int] | None


def match_sources(saved: Sequence[SourcePlan], fields: Sequence[Fields], planner: Planner) -> list[Match | None]:
    """For each of the loader's sources, find the saved source that it continues, or None if it is new.

    Sources are matched by name, then by their shards, then by their place in the list. It raises `StateError` if
    matched shards hold other data now.
    """
    matches: list[Match | None] = [None] * len(fields)

    def is_named(index: int, plan: SourcePlan) -> bool:
        return plan.name == planner.sources[index].name and not _UNNAMED.fullmatch(planner.sources[index].name)

    def has_its_shards(index: int, plan: SourcePlan) -> bool:
        if plan.settings.get("shards") != fields[index]["shards"]:
            return False
        with trying_shards(plan, planner.sources[index].shards):
            return is_in_place(index, plan) or not planner.first_difference({index: plan.marks})

    def is_in_place(index: int, plan: SourcePlan) -> bool:
        return plan.name == planner.sources[index].name or (plan.name is None and plan.label == str(index))

    def has_both(index: int, plan: SourcePlan) -> bool:
        return is_in_place(index, plan) and has_its_shards(index, plan)

    free = dict(enumerate(saved))
    for fits in is_named, has_both, has_its_shards, is_in_place:
        for index in (index for index, match in enumerate(matches) if match is None):
            if (found := next((place for place, plan in free.items() if fits(index, plan)), None)) is not None:
                matches[index] = Match(found, _renumbered(free.pop(found), fields[index], planner, index))
    marks = {index: _moved(saved[match.saved].marks, match) for index, match in enumerate(matches) if match}
    if error := planner.first_difference(marks):
        raise error
    for index, match in enumerate(matches):
        is_cut = match and saved[match.saved].order.grid.slice_at("", 0, 0).parts
        if is_cut and not planner.can_seek(index, [*marks[index], 0][:1]):
            raise StateError(
                f"Cannot resume: the run read {planner.sources[index].name} in blocks, and its shards can now only be "
                "read from their start. Read them as plain tars, and not through a pipe or gzip."
            )
    return matches


def differences(saved: Fields, now: Fields, prefix: str = "", is_lenient: bool = False) -> Iterator[str]:
    """Yield a description of each field that differs, and raise for one that can never change.

    With `is_lenient`, a task option that the state lacks is no difference, since an earlier release did not have it.
    """
    for name in {**saved, **now}:
        then, value = saved.get(name), now.get(name)
        if then == value or (is_lenient and name not in saved and name.startswith("task.")):
            continue
        if name == "ignore" and name not in saved:  # Release 0.1 passed over every field that it did not know.
            continue
        if name == "weights" and mixture_of(then) == mixture_of(value):
            continue
        what = " (the list of shard names, as count:hash)" if name == "shards" else ""
        difference = f"{prefix}{name}{what}: the state has {then!r}, this loader has {value!r}"
        if name in _FIXED_FOR_A_RUN:
            raise StateError(
                f"Cannot resume with another {difference}. Go back to the saved setting, or start without the state."
            )
        yield difference


def source_differences(
    saved: Sequence[SourcePlan],
    active: int,
    matches: Sequence[Match | None],
    fields: Sequence[Fields],
    names: list[str],
) -> Iterator[str]:
    """Yield a description of each source that is new, gone or changed.

    The first `active` of `saved` were in use, and the rest were set aside.
    """
    for index, match in enumerate(matches):
        if not match or match.saved >= active:
            yield f"{names[index]} is {'back' if match else 'new'}"
        if match:
            plan, prefix = saved[match.saved], f"{names[index]}." if len(names) > 1 else ""
            for difference in differences(dict(plan.settings), fields[index], prefix, plan.name is None):
                is_of_shards = difference.startswith(f"{prefix}shards ") and match.new_numbers
                yield f"{difference} ({_counted(match)})" if is_of_shards else difference
    places = [match.saved for match in matches if match and match.saved < active]
    yield from (f"{saved[place].name or f'sources[{place}]'} is gone" for place in range(active) if place not in places)
    if places != sorted(places):
        yield "the sources are in another order"


def earlier_task_options(saved: Fields, now: Fields) -> Fields:
    """The saved values of the task options that have changed."""
    names = (name for name in {**saved, **now} if name.startswith("task.") and saved.get(name) != now.get(name))
    return {name.removeprefix("task."): saved.get(name) for name in names}


def _renumbered(plan: SourcePlan, fields: Fields, planner: Planner, index: int) -> Sequence[int] | None:
    kept = keep_shards(plan, planner.sources[index].shards)
    if plan.settings.get("shards") == fields["shards"]:
        return None
    if kept:
        return range(kept)
    return new_numbers(plan.catalog, planner.sources[index].shards.paths()) if plan.catalog else []


def _moved(marks: Mapping[int, str], match: Match) -> Mapping[int, str]:
    numbers = match.new_numbers
    if numbers is None:
        return marks
    return {numbers[shard]: mark for shard, mark in marks.items() if numbers and numbers[shard] != REMOVED}


def _counted(match: Match) -> str:
    numbers = list(match.new_numbers or ())
    return f"{len(numbers) - numbers.count(REMOVED):,} kept, {numbers.count(REMOVED):,} removed"
