"""Splits the planning of an order among a loader's ranks, and compares what they planned.

One rank may plan long before the others, or alone, as when only rank 0 asks for `len(loader)`. So nothing here is a
blocking collective: a rank waits only for work that another has begun, and does itself whatever nobody has.
"""

from __future__ import annotations

import json
import logging
import time
from contextlib import suppress
from typing import Any, Callable

import torch
import torch.distributed as dist

from flamingo_data.common.limits import Limits
from flamingo_data.runtime import ranks
from flamingo_data.runtime.membership import name_by_caller, store_key
from flamingo_data.state.format2 import from_text, to_text
from flamingo_data.state.probing import THREADS

logger = logging.getLogger("flamingo_data")

Work = Callable[[range], list[Any]]

_PARTS_PER_RANK, _MOST_PARTS = 4, 512
_SECONDS_BETWEEN_POLLS = 0.05
# No key has this value, so `compare_set` with it changes nothing. For a key that is not set, it gives it back.
_UNSET = "?"
_SECONDS_BEFORE_A_WAIT_IS_LOGGED = 30
# Horovod does not tell whether the other ranks have begun.
_SECONDS_FOR_LATE_RANKS = 3


class DistributedExchange:
    """The `RankExchange` for torch.distributed and Horovod. Without either, each rank does all the work itself."""

    def __init__(self, group: Any, size: int, limits: Limits, is_one_pass: bool) -> None:
        self.size, self._group, self._limits, self._is_one_pass = size, group, limits, is_one_pass
        self._name = name_by_caller() if size > 1 else ""
        #: Horovod allows one pending operation of a name.
        self._gathers: dict[str, _HorovodExchange] = {}

    def share(self, question: str, count: int, work: Work) -> tuple[list[Any], bool]:
        if self.size == 1:
            return work(range(count)), True
        if ranks.can_communicate(self._group, self.size):
            if not ranks.horovod_for(self._group):
                # Also across groups, whose ranks hold parts of one model and must get the same batches.
                parts = _parts(count, min(-(-count // THREADS), _PARTS_PER_RANK * self.size, _MOST_PARTS))
                return _StoreExchange(store_key(self._name, question), self._limits.outage_seconds).share(parts, work)
            if self._is_one_pass:  # Otherwise the others may never come, and Horovod would complain for ever.
                if question not in self._gathers:
                    self._gathers[question] = _HorovodExchange(f"flamingo_data/{self._name}/{question}")
                return self._gathers[question].share(_parts(count, self.size), work)
        return work(range(count)), False

    def others(self, topic: str, own: Any, is_first: bool) -> list[Any]:
        if self.size == 1 or not ranks.can_communicate(self._group, self.size):
            return []
        if ranks.horovod_for(self._group):  # In a pass, all ranks meet at each step anyway.
            return ranks.gather_states(own) if self._is_one_pass and is_first else []
        key = store_key(ranks.name_of_group(self._group), self._name, topic)
        with suppress(RuntimeError):  # The store is gone, of which `Membership` has warned.
            return [json.loads(dist.distributed_c10d._get_default_store().compare_set(key, "", json.dumps(own)))]
        return []


class _StoreExchange:
    """Shares work through torch.distributed's key-value store.

    Ranks claim parts by number, and the first answer for a part is used by all.
    """

    def __init__(self, key: str, timeout_seconds: float) -> None:
        self._store = dist.PrefixStore(key, dist.distributed_c10d._get_default_store())
        self._timeout_seconds, self._is_gone = timeout_seconds, False

    def share(self, parts: list[range], work: Work) -> tuple[list[Any], bool]:
        answers: dict[int, list[Any]] = {}
        began = time.monotonic()
        while (drawn := self._ask("add", "drawn", 1)) and drawn <= len(parts):
            answers[drawn - 1] = self._answer(drawn - 1, parts[drawn - 1], work)
        self._timeout_seconds += time.monotonic() - began
        for number, part in enumerate(parts):
            if number not in answers:
                answers[number] = self._awaited(number) or self._answer(number, part, work)
        return [each for number in range(len(parts)) for each in answers[number]], not self._is_gone

    def _answer(self, number: int, part: range, work: Work) -> list[Any]:
        try:
            own = work(part)
        except BaseException:
            self._ask("set", f"{number}/dropped", "1")
            raise
        return _unpacked(self._ask("compare_set", str(number), "", to_text(own))) or own

    def _awaited(self, number: int) -> list[Any] | None:
        """Wait for another rank's answer. Return None if that rank has failed, or seems to hang."""
        began, has_logged = time.monotonic(), False
        while not (answer := self._value(str(number))):
            waited = time.monotonic() - began
            if self._is_gone or waited > self._timeout_seconds or self._value(f"{number}/dropped"):
                return None
            if waited > _SECONDS_BEFORE_A_WAIT_IS_LOGGED and not has_logged:
                has_logged = True
                logger.info("Waiting for another rank to look at its share of the shards.")
            time.sleep(_SECONDS_BETWEEN_POLLS)
        return _unpacked(answer)

    def _value(self, key: str) -> bytes | None:
        """None if it is not set. `get` would wait for it, and torch 2.1 has no `check`."""
        value = self._ask("compare_set", key, _UNSET, _UNSET)
        return None if value == _UNSET.encode() else value

    def _ask(self, method: str, *arguments: Any) -> Any:
        """Call a method of the store, or return None if it is gone. Without torchrun it ends when rank 0 exits."""
        if not self._is_gone:
            try:
                return getattr(self._store, method)(*arguments)
            except RuntimeError:
                self._is_gone = True
        return None


class _HorovodExchange:
    """Shares work by an asynchronous allgather. A rank does its own part, and the others' too if they are late."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: int | None = None
        self._gathered: list[Any] | None = None

    @property
    def _horovod(self) -> Any:
        return ranks.horovod_for(None)  # A loader that held the module could not be pickled.

    def share(self, parts: list[range], work: Work) -> tuple[list[Any], bool]:
        rank, began = self._horovod.rank(), time.monotonic()
        answers = {rank: work(parts[rank])}
        if self._handle is None:
            line = torch.frombuffer(bytearray(to_text(answers[rank]) + "\n", "ascii"), dtype=torch.uint8)
            self._handle = self._horovod.allgather_async(line, self._name)
        deadline = 2 * time.monotonic() - began + _SECONDS_FOR_LATE_RANKS
        while not self._is_complete() and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_POLLS)
        for number, part in enumerate(parts):
            if number != rank and not self._is_complete():
                answers[number] = work(part)
        if self._is_complete():
            return self._gathered or [], True
        return [each for number in range(len(parts)) for each in answers[number]], False

    def _is_complete(self) -> bool:
        if self._gathered is None and self._horovod.poll(self._handle):
            lines = self._horovod.synchronize(self._handle).numpy().tobytes().splitlines()
            self._gathered = [each for line in lines for each in _unpacked(line) or ()]
        return self._gathered is not None


def _parts(count: int, parts: int) -> list[range]:
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _unpacked(text: bytes | None) -> list[Any] | None:
    return from_text(text.decode()) if text else None
