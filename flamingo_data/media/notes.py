"""Lets a decoder say what it guessed or left out, so that `stats()` counts it for the sample being prepared."""

from __future__ import annotations

from collections.abc import Hashable
from contextvars import ContextVar

_current: ContextVar[dict[tuple[str, int], str] | None] = ContextVar("notes", default=None)


class Noting:
    """A context manager that collects this thread's calls of `note`, and adds them to `notes` when it exits."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._found: dict[tuple[str, int], str] = {}

    def __enter__(self) -> None:
        self._token = _current.set(self._found)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        self._notes += self._found.values()


def note(what: str, file: Hashable) -> None:
    """Count `what` once for this file, however often it is decoded. Outside a loader it does nothing."""
    if (found := _current.get()) is not None:
        found[what, hash(file)] = what
