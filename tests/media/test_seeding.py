"""Transforms that keep generators of their own give the same batches for the same seed, or are refused."""

import itertools
import os
import random
import threading
import time
from functools import partial

import numpy as np
import pytest
import torch

from flamingo_data import Loader, Task
from flamingo_data.errors import ConfigError
from tests.support.shards import jpeg, write_shards
from tests.support.streams import frozen, take

GLOBAL = np.random.default_rng()


def filled(value, image=None):
    return torch.full((3, 2, 2), float(value() if callable(value) else value), dtype=torch.float64)


class Keeps:
    def __init__(self, generator):
        self.steps = {"noise": [generator]}

    def __call__(self, image):
        [generator] = self.steps["noise"]
        is_torch = isinstance(generator, torch.Generator)
        return filled(torch.rand((), generator=generator) if is_torch else generator.random())


class Slotted:
    __slots__ = ("__draw",)

    def __init__(self):
        self.__draw = random.Random().random

    def __call__(self, image):
        return filled(self.__draw)


class OnePerProcess:
    process = None

    def __call__(self, image):
        if self.process != os.getpid():
            self.process, self.generator = os.getpid(), np.random.default_rng()
        return filled(self.generator.random)


class InItsClass:
    generator = random.Random()

    def __call__(self, image):
        return filled(self.generator.random)


def one_for_each_thread(local):
    return vars(local).setdefault("generator", random.Random()).random()


def uses_a_global(image):
    return filled(GLOBAL.random)


def closure():
    generator = np.random.default_rng()
    return lambda image: filled(generator.random)


def albumentations():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(os.path.join(os.environ["FLAMINGO_PEERS"], "albumentations"))
        patch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # Its import would ask the network for a newer version.
        import albumentations as library
    steps = [library.RandomResizedCrop((16, 16)), library.OneOf([library.GaussNoise(), library.ColorJitter()], p=1)]
    pipeline = library.Compose([*steps, library.HorizontalFlip(), library.CoarseDropout(), library.ToTensorV2()])
    return lambda image: pipeline(image=np.asarray(image))["image"]


MAKERS = {
    "random.Random": lambda: Keeps(random.Random()),
    "numpy Generator": lambda: Keeps(np.random.default_rng()),
    "Philox": lambda: Keeps(np.random.Generator(np.random.Philox())),
    "RandomState": lambda: Keeps(np.random.RandomState()),
    "torch.Generator": lambda: Keeps(torch.Generator().manual_seed(time.time_ns())),
    "slot": Slotted,
    "made late": OnePerProcess,
    "class": InItsClass,
    "global": lambda: uses_a_global,
    "closure": closure,
    "partial": lambda: partial(filled, random.Random().random),
    "Albumentations": pytest.param(albumentations, marks=pytest.mark.peers),
}
each_maker = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)


class Calls(Task):
    def __init__(self, image_processor):
        self.transform = image_processor

    def prepare(self, sample):
        return {"images": self.transform(sample.image())}


class Seeds(Calls):
    def prepare(self, sample):
        with sample.seeded(self.transform):
            return super().prepare(sample)


@pytest.fixture(scope="module")
def loader_of(tmp_path_factory, tokenizer):
    shards = write_shards(tmp_path_factory.mktemp("seeding"), [6, 6], lambda _: {"jpg": jpeg(), "txt": "a cat"})
    options = {"task": "clip", "batch_size": 4, "batches_per_epoch": 4, "workers": 0}
    return partial(Loader, sources=shards, tokenizer=tokenizer, **options)


def assert_repeats(build, **resumed):
    whole = list(build())
    assert len({image.numpy().tobytes() for batch in whole for image in batch["images"]}) == 16
    with build() as first, build(**resumed) as second:
        start = take(first, 1)
        second.load_state_dict(first.state_dict())
        assert frozen(start + list(second)) == frozen(whole)
    assert frozen(take(build(seed=1), 1)[0]["images"]) != frozen(whole[0]["images"])


@each_maker
def test_a_private_generator_follows_the_sample(loader_of, make):
    assert_repeats(lambda **options: loader_of(image_processor=make(), **options))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "start_method", "processes"),
    [
        (closure, "fork", 1),
        (OnePerProcess, "fork", 2),
        (MAKERS["global"], "spawn", 1),
        pytest.param(albumentations, "fork", 2, marks=pytest.mark.peers),
    ],
)
def test_workers_change_nothing(loader_of, make, start_method, processes):
    resumed = {"workers": 2, "processes": processes, "start_method": start_method}
    assert_repeats(lambda **options: loader_of(image_processor=make(), **options), **resumed)


def test_in_a_task_of_ones_own(loader_of):
    assert_repeats(lambda **options: loader_of(task=f"{__name__}:Calls", image_processor=closure(), **options))
    assert_repeats(lambda **options: loader_of(task=Seeds(closure()), **options))


def test_the_users_generator_stays_as_it_was(loader_of):
    list(loader_of(image_processor=Keeps(generator := random.Random(5))))
    assert generator.random() == random.Random(5).random()


@pytest.mark.parametrize("task", ["clip", f"{__name__}:Calls"])
@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng().random(),
        lambda: random.SystemRandom().randrange(4),
        time.perf_counter,
        partial(one_for_each_thread, threading.local()),
        partial(next, itertools.cycle([0, 1])),
    ],
    ids=["new generator", "system's", "clock", "thread's", "counter"],
)
def test_what_cannot_be_seeded_is_refused(loader_of, task, draw):
    with pytest.raises(ConfigError, match="different results for the same input and seed"):
        loader_of(task=task, image_processor=partial(filled, draw))
