"""Workers that are spread over processes give what one process gives."""

import os
import random
import threading

import numpy as np
import psutil
import pytest
import torch
from transformers import BatchFeature

from flamingo_data import Loader, Skip, Task
from flamingo_data.runtime.memory import SharedMemory
from tests.released.data import FIXTURES
from tests.released.streams import BUCKETS
from tests.support.streams import Numbers, frozen, number_loader, number_shards, take


@pytest.fixture
def shards(tmp_path):
    return number_shards(tmp_path, [30] * 4, is_bad=lambda number: number % 5 == 0)


def run(loader, batches=12):
    with loader:
        steps = [(frozen(take(loader, 1)), loader.state_dict()) for _ in range(batches)]
        return steps, {name: value for name, value in loader.stats().items() if name != "wait_seconds"}


@pytest.mark.parametrize("case", ["captions", "pipes", "packed", "evaluation"])
def test_batches_states_and_statistics_do_not_depend_on_the_processes(case, captions, documents, tokenizer):
    keys = {
        "captions": {"task": "caption", "sources": captions},
        "pipes": {"task": "caption", "sources": f"pipe:cat {captions}"},
        "packed": {"task": "mmc4", "sources": documents, "packing": {"split_documents": True, "block_rows": 3}},
        "evaluation": {"task": "caption", "sources": captions, "evaluate": True},
    }[case]
    keys.update(batch_size=2, batches_per_epoch=5, tokenizer=tokenizer, image_processor={"size": 64})
    assert run(Loader(**keys, workers=3, processes=2)) == run(Loader(**keys, workers=0))


def test_buckets_do_not_depend_on_the_processes(tokenizer):
    pytest.importorskip("av")
    keys = {**BUCKETS, "sources": str(FIXTURES / "shards" / "clips"), "tokenizer": tokenizer}
    assert run(Loader(**keys, workers=2, processes=2)) == run(Loader(**keys, workers=0))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_processes_start_by_any_method(method, captions, tokenizer):
    keys = {"task": "caption", "sources": captions, "batch_size": 4, "batches_per_epoch": 5, "tokenizer": tokenizer}
    assert run(Loader(**keys, workers=2, processes=2, start_method=method)) == run(Loader(**keys, workers=0))


class Whereabouts(Numbers):
    samples_per_job = 1

    def prepare(self, sample):
        return os.getpid()


@pytest.mark.parametrize(("workers", "processes", "expected"), [(4, None, 1), (3, 2, 2), (5, None, 5)])
def test_every_process_gets_work(workers, processes, expected, shards):
    with number_loader(shards, task=Whereabouts(), workers=workers, processes=processes) as loader:
        assert len({pid for batch in take(loader, 30) for pid in batch} - {os.getpid()}) == expected


class Locked(Numbers):
    def prepare(self, sample):
        return int(sample.key), threading.Lock()

    def collate(self, examples):
        return [number for number, _ in examples]


def test_examples_that_cannot_be_pickled_still_arrive(shards):
    assert run(number_loader(shards, task=Locked(), workers=6)) == run(number_loader(shards, task=Locked()))


class TooShort(Skip):
    def __init__(self):
        super().__init__("too_short")


class Picky(Numbers):
    def prepare(self, sample):
        return TooShort() if int(sample.key) % 2 else super().prepare(sample)


def test_a_users_own_kind_of_skip_is_counted(shards):
    spread = run(number_loader(shards, task=Picky(), workers=2, processes=2))
    assert spread == run(number_loader(shards, task=Picky()))
    assert spread[1]["skipped"]["too_short"]


class Features(Task):
    def prepare(self, sample):
        return torch.full((3, 100, 100), float(sample.key)).transpose(0, 2)

    def collate(self, examples):
        pixels = torch.stack(examples)
        return BatchFeature({"pixel_values": pixels, "brain": pixels.bfloat16(), "array": pixels.numpy()})


@pytest.mark.parametrize("processes", [1, 2])
def test_a_batch_feature_crosses_in_shared_memory_and_is_never_overwritten(processes, shards):
    before = set(psutil.Process().children())
    with number_loader(shards, task=Features(), workers=2, processes=processes) as loader:
        held = take(loader, 20)
        written = sum(child.io_counters().write_chars for child in set(psutil.Process().children()) - before)
    assert written < held[0]["array"].nbytes
    for batch, inline in zip(held, take(number_loader(shards, task=Features()), 20)):
        assert type(batch) is BatchFeature
        assert all(batch[name].equal(inline[name]) for name in ("pixel_values", "brain"))
        assert np.array_equal(batch["array"], inline["array"])


@pytest.mark.parametrize("seed", range(3))
def test_shared_memory_is_reused_but_never_given_out_twice(seed):
    draw, memory, held, segments = random.Random(seed), SharedMemory(), [], set()
    for step in range(1500):
        array = memory.allocate(draw.randrange(1, 400_000))
        array[:] = step % 251
        segments.add(memory.find(array)[0])
        held.append((array[draw.randrange(len(array)) :], step % 251))
        if len(held) > 20:
            view, value = held.pop(draw.randrange(len(held)))
            assert view.min() == view.max() == value
    memory.close()
    assert len(segments) == 1
