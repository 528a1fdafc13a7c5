"""Seeds random image transforms from the sample that is being prepared, so that a run can be repeated."""

from __future__ import annotations

import copy
import os
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from typing import Any, Callable

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.randomness import hash64, permutation, uniform
from flamingo_data.errors import ConfigError
from flamingo_data.media.generators import Generator, private_generators, reseed

# An unseeded coin passes this many trials once in 65,536 times.
_TRIALS = 16

_current: ContextVar[DrawingFrom | None] = ContextVar("draws", default=None)
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class DrawingFrom:
    """A context manager in which this thread's transforms get their seeds from `draw`, a sample's `random`."""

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
    """A new seed for each image of the current sample.

    Outside a loader it comes from torch, as torchvision's draws do.
    """
    draws = _current.get()
    return draws.seed() if draws else int(torch.randint(2**53, (), device="cpu"))


@contextmanager
def seeded_generators(*transforms: Any) -> Iterator[None]:
    """Seed the generators of Python, NumPy and torch and those of `transforms`, and put them back afterwards."""
    found = enumerate(_generators_of(_ByIdentity(each)) for each in transforms)
    with _seeded(next_seed(), {f"{number}{path}": each for number, own in found for path, each in own.items()}):
        yield


class _ByIdentity:
    """A cache's key for an object that may have no hash."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


@lru_cache(maxsize=32)
def _generators_of(transform: _ByIdentity) -> dict[str, Generator]:
    """`private_generators`, cached, since the search takes milliseconds."""
    return private_generators(transform.value)


@contextmanager
def _seeded(seed: int, private: Mapping[str, Generator]) -> Iterator[None]:
    """Seed the global generators and `private`, and restore them afterwards. A lock lets one thread in at a time."""
    with _lock:
        python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
        # All three are Mersenne twisters, so equal seeds could give equal draws.
        random.seed(seed)
        np.random.seed([*divmod(seed, 2**32), 1])
        torch.default_generator.manual_seed(seed)
        undo_steps = [reseed(generator, hash64(seed, path)) for path, generator in private.items()]
        try:
            yield
        finally:
            for undo in reversed(undo_steps):
                undo()
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_rng_state(tensors)


class Seeded:
    """A random transform, seeded for each call."""

    def __init__(self, transform: Any) -> None:
        self._transform = transform
        self._process = 0
        self._private: dict[str, Generator] = {}

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        seed = next_seed()
        with _lock:
            if self._process != os.getpid():
                # Some transforms only make their generator at their first call in a process.
                with DrawingFrom(), _seeded(0, private_generators(self._transform)), suppress(Exception):
                    self._transform(*copy.deepcopy(arguments), **options)
                self._private, self._process = private_generators(self._transform), os.getpid()
            with _seeded(seed, self._private):
                return self._transform(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Seeded, (self._transform,)  # A generator in a global variable is another one after unpickling.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._transform, name)


def seeded_if_random(transform: Any, probes: Sequence[Any] | None = None, name: str = "image processor") -> Any:
    """`transform`, wrapped in `Seeded` if it is random. Raises `ConfigError` if seeding does not make it repeat.

    It is tried on `probes`, which are by default a small and a large image.
    """
    probes = probes or [Image.fromarray(noise(size)) for size in ((97, 120), (640, 600))]
    is_random = _draws_from_shared(transform, probes) or private_generators(transform)
    result = Seeded(transform) if is_random else transform

    def outcome(trial: int) -> Any:
        with DrawingFrom(partial(uniform, trial)), _seeded(trial, {}):
            try:
                return _contents(result(copy.deepcopy(probes[trial if trial < len(probes) else 0])))
            except Exception as error:  # Whoever calls it in earnest reports that.
                return type(error)

    # The second round runs backwards, which shows a transform that counts its calls.
    first = [outcome(trial) for trial in range(_TRIALS)]
    if any(outcome(trial) != first[trial] for trial in reversed(range(_TRIALS))):
        raise ConfigError(
            f"The {name} gives different results for the same input and seed, so no run could be repeated or resumed "
            "exactly. It may make an unseeded generator in each call, read the clock, or count its calls. Let it draw "
            "from random, numpy.random or torch, or from a generator that it makes once and keeps."
        )
    return result


def noise(size: tuple[int, int]) -> NDArray[np.uint8]:
    """(H, W, 3) pixels in which a shift by one pixel or another filter shows."""
    tile = (permutation(61 * 67 * 3, "probe") % 256).astype(np.uint8).reshape(61, 67, 3)
    height, width = size
    return np.ascontiguousarray(np.tile(tile, (height // 61 + 1, width // 67 + 1, 1))[:height, :width])


def _draws_from_shared(transform: Any, probes: Sequence[Any]) -> bool:
    def next_draws(probes: Sequence[Any]) -> tuple[float, ...]:
        with DrawingFrom(), _seeded(0, private_generators(transform)):
            for probe in probes:
                with suppress(Exception):
                    transform(copy.deepcopy(probe))
            return random.random(), np.random.random(), float(torch.rand((), dtype=torch.float64, device="cpu"))

    return next_draws(probes) != next_draws(())


def _contents(result: Any) -> Any:
    """The numbers in what a transform returned, in a small form that can be compared."""
    if isinstance(result, Mapping):
        return {name: _contents(part) for name, part in result.items()}
    if isinstance(result, (list, tuple)):
        return [_contents(part) for part in result]
    if isinstance(result, torch.Tensor):
        result = result.detach().cpu().double().numpy()
    if isinstance(result, (np.ndarray, np.generic, Image.Image, int, float)):
        values = np.asarray(result)
        return _contents(values.tolist()) if values.dtype == object else (values.shape, hash(values.tobytes()))
    return type(result)
