"""Gives random image transforms their draws from the sample that is being prepared."""

from __future__ import annotations

import os
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Callable

import numpy as np
import torch
from PIL import Image

from flamingo_data.randomness import uniform

_current: ContextVar[DrawingFrom | None] = ContextVar("draws", default=None)
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class DrawingFrom:
    """While it is entered, this thread's transforms take their seeds from `draw`, a sample's `random`."""

    def __init__(self, draw: Callable[[str, int], float] = uniform) -> None:
        self._draw, self._taken = draw, 0

    def __enter__(self) -> None:
        self._token = _current.set(self)

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)

    def seed(self) -> int:
        self._taken += 1
        return int(self._draw("transform", self._taken) * 2**53)


def next_seed() -> int:
    """Another for each image of a sample. Outside a loader it comes from torch, as torchvision's draws do."""
    draws = _current.get()
    return draws.seed() if draws else int(torch.randint(2**53, (), device="cpu"))


@contextmanager
def seeded_generators() -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch, and put them back afterwards. Threads take turns."""
    seed = next_seed()
    with _lock:
        python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
        # All three are Mersenne twisters, so equal seeds could give equal draws.
        random.seed(seed)
        np.random.seed([*divmod(seed, 2**32), 1])
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(tensors)


def is_random(function: Callable[[Any], Any], *arguments: Any) -> bool:
    """Whether it draws from one of those generators, for any of these arguments."""

    def next_draws(arguments: tuple[Any, ...]) -> tuple[float, ...]:
        with DrawingFrom(), seeded_generators():
            for argument in arguments:
                with suppress(Exception):  # Whoever calls it in earnest reports that.
                    function(argument)
            return random.random(), np.random.random(), float(torch.rand((), dtype=torch.float64, device="cpu"))

    return next_draws(arguments) != next_draws(())


class Seeded:
    """A random transform, seeded for each call."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with seeded_generators():
            return self._transform(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Unpickling asks before there is a transform.
            raise AttributeError(name)
        return getattr(self._transform, name)


def seeded_if_random(processor: Any) -> Any:
    """An image processor that gives the same result for the same sample."""
    images = [Image.new("RGB", size) for size in ((97, 120), (640, 600))]
    return Seeded(processor) if is_random(processor, *images) else processor
