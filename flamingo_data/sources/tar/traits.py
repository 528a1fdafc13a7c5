"""Tells a shard's own samples from those of a tar inside one of its members, by what its first samples share."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from flamingo_data.sources.tar.grouping import key_of
from flamingo_data.sources.tar.members import Member

_DIGITS = re.compile(r"\d+")


class Outline(NamedTuple):
    """What the headers say about a sample."""

    key: str
    members: int


class Traits:
    """The shape of the key, that no key is lower than the first, and the number of members.

    A trait that proves to vary in a source is not asked for again, so it costs a process at most one needless walk.
    """

    def __init__(self) -> None:
        self.telling, self.lock = frozenset({"shape", "order", "members"}), threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Traits, (), {"telling": self.telling}

    def lacking(self, usual: Outline, run: Sequence[Outline]) -> frozenset[str]:
        """Those that no sample of a run has. Its first and its last may be cut."""
        pattern = _pattern(usual.key)
        has = {
            "shape": any(pattern.fullmatch(each.key) for each in run),
            "order": any((len(each.key), each.key) >= (len(usual.key), usual.key) for each in run),
            "members": len(run) < 3 or any(each.members == usual.members for each in run[1:-1]),
        }
        return frozenset(trait for trait in self.telling if run and not has[trait])

    def learn(self, usual: Outline, own: Iterable[Outline]) -> None:
        """From whole samples that are known to be the shard's own."""
        for each in own:
            self.telling -= self.lacking(usual, [each] * 3)


def outlines(members: Iterable[Member]) -> Iterator[Outline]:
    keys = filter(None, (key_of(member.name) for member in members))
    return (Outline(key, sum(1 for _ in run)) for key, run in groupby(keys))


@lru_cache(256)
def _pattern(key: str) -> re.Pattern[str]:
    """Any number may stand for another, but one with zeros in front keeps its width."""
    return re.compile(
        _DIGITS.sub(lambda run: rf"\d{{{len(run[0])}}}" if re.match(r"0\d", run[0]) else r"\d+", re.escape(key))
    )
