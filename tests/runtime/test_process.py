"""The worker process: errors come out of it, and nothing outlives it."""

import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from flamingo_data import FlamingoDataError, Loader, Task
from tests.support.streams import Numbers, frozen, number_loader, number_shards, numbers, take

ROOT = Path(__file__).parents[2]
WORKERS = [{"workers": 0}, {"workers": 2}, {"workers": 2, "processes": 2}]


@pytest.fixture
def shards(tmp_path):
    return number_shards(tmp_path, [20] * 4)


def started_by(action):
    """The child processes that `action` leaves running."""
    before = {child.pid for child in psutil.Process().children(recursive=True)}
    action()
    return [child for child in psutil.Process().children(recursive=True) if child.pid not in before]


def all_end(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return not any(map(alive, processes))


class Failing(Numbers):
    def prepare(self, sample):
        return 1 / 0 if sample.key == "33" else super().prepare(sample)


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_bug_in_a_task_is_raised_at_its_batch_with_shard_and_key(workers, shards):
    clean = take(number_loader(shards), 30)
    loader, received = number_loader(shards, task=Failing(), **workers, batches_per_epoch=30), []
    with pytest.raises(
        FlamingoDataError, match=r"'33' of shard .*001\.tar: ZeroDivisionError.*on_task_error"
    ) as raised:
        received.extend(loader)
    assert received == clean[: numbers(clean).index(33) // 4]
    assert "division by zero" in str(raised.value.__cause__)


def test_a_bug_in_a_task_can_be_counted_instead(shards):
    loader = number_loader(shards, task=Failing(), on_task_error="skip", evaluate=True)
    assert len(numbers(loader)) == 79
    assert loader.stats()["skipped"] == {"task_error": 1}


def test_a_bug_in_collate_names_the_batch(shards):
    class Ragged(Task):
        def prepare(self, sample):
            return np.zeros(int(sample.key))

    with pytest.raises(FlamingoDataError, match=r"Ragged\.collate failed on the batch that starts with sample"):
        list(number_loader(shards, task=Ragged(), workers=1, start_method="fork"))


def test_a_task_that_cannot_be_pickled_says_so_under_spawn(shards):
    task = Numbers()
    task.hook = lambda: None
    with pytest.raises(FlamingoDataError, match="top level of a module"):
        list(number_loader(shards, task=task, workers=1, start_method="spawn"))


@pytest.mark.parametrize(("processes", "victim"), [(1, 0), (2, 0), (2, 2)])
def test_a_killed_worker_is_an_error_and_iterating_again_continues(processes, victim, shards):
    loader = number_loader(shards, workers=2, processes=processes, batches_per_epoch=30, start_method="fork")
    received = []
    children = started_by(lambda: received.extend(take(loader, 1)))
    children[victim].kill()
    with pytest.raises(FlamingoDataError, match="killed by SIGKILL"):
        received.extend(loader)
    assert all_end(children)
    assert received + list(loader) == take(number_loader(shards), 30)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_dropped_loader_leaves_no_process_or_descriptor(processes, shards):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    loaders = [number_loader(shards, workers=2, processes=processes, start_method="fork")]
    workers = started_by(lambda: next(iter(loaders[0])))
    loaders.clear()
    gc.collect()
    assert workers
    assert all_end(workers), [worker.cmdline() for worker in workers if worker.is_running()]
    gc.collect()
    assert psutil.Process().num_fds() <= descriptors


def test_one_worker_serves_all_epochs(shards):
    for options in {}, {"epoch_mode": "restart"}, {"evaluate": True}:
        loader = number_loader(shards, workers=1, start_method="fork", **options)
        assert len(started_by(lambda: list(loader))) == 1  # noqa: B023
        for epoch in (1, 2):
            loader.set_epoch(epoch)
            assert not started_by(lambda: list(loader))  # noqa: B023


TRAINER = """
import sys, time
from tests.support.streams import number_loader
loaders = [number_loader(sys.argv[1], workers=2, processes=n, window_samples=2) for n in (1, 2)]
for _ in zip(*loaders):
    print("training", flush=True)
    if sys.stdin.readline() == "raise\\n":
        raise RuntimeError("the model diverged")
    break
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["break", "raise", "interrupt", "kill"])
def test_a_trainer_that_ends_leaves_nothing_behind(ending, tmp_path):
    shards = number_shards(tmp_path, [400] * 4)  # More than a pipe holds, so the commands are still running.
    shared_memory = set(Path("/dev/shm").glob("*flamingo*"))
    command = [sys.executable, "-c", TRAINER, f"pipe:cat {shards}; sleep 600"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    default_interrupt = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(
        command, cwd=ROOT, text=True, start_new_session=True, preexec_fn=default_interrupt, **pipes
    ) as trainer:
        assert trainer.stdout.readline() == "training\n"
        descendants = psutil.Process(trainer.pid).children(recursive=True)
        assert len(descendants) > 2
        if ending == "interrupt":
            os.killpg(trainer.pid, signal.SIGINT)
        elif ending == "kill":
            trainer.kill()
        _, errors = trainer.communicate(f"{ending}\n", timeout=60)
    assert errors.count("Traceback") == (ending in ("raise", "interrupt"))
    assert all_end(descendants)
    assert set(Path("/dev/shm").glob("*flamingo*")) == shared_memory


@pytest.mark.parametrize("workers", WORKERS, ids=str)
def test_a_batch_that_is_still_held_is_never_overwritten(workers, documents, tokenizer):
    loader = Loader(task="mmc4", sources=documents, batch_size=2, batches_per_epoch=12, tokenizer=tokenizer, **workers)
    held = []
    for step, batch in enumerate(loader):
        assert not batch["images"][0, batch["num_images"][0] :].any()
        if step % 3:
            batch["images"].fill_(9)  # A trainer may scribble on a batch before it lets go.
        else:
            parts = [batch["images"][0, :1], batch["input_ids"][1]]
            held.append((parts, frozen(parts)))
    assert all(frozen(parts) == snapshot for parts, snapshot in held)


class Assorted(Task):
    def prepare(self, sample):
        return int(sample.key)

    def collate(self, examples):
        large = np.full(examples[0] * 9000, examples[0], np.float32)
        tensors = torch.tensor(examples).to(torch.bfloat16), torch.tensor(examples)[::2], torch.empty(0, 3)
        return {"large": large, "nested": [tensors], "words": np.array(["a", "b"]), "scalar": np.array(True)}


def test_a_users_batch_arrives_as_it_was_made(shards):
    def describe(batch):
        brain, *others = batch["nested"][0]
        return brain.dtype, brain.tolist(), frozen([batch["large"], others, batch["scalar"]]), list(batch["words"])

    inline, sent = ([*map(describe, number_loader(shards, task=Assorted(), workers=n))] for n in (0, 1))
    assert inline == sent
    assert inline[0][0] == torch.bfloat16


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_batches_are_pinned(documents, tokenizer):
    [batch] = Loader(task="mmc4", sources=documents, batch_size=2, batches_per_epoch=1, tokenizer=tokenizer)
    assert batch["images"].is_pinned()
    assert batch["input_ids"].is_pinned()


UNGUARDED = """
from tests.support.streams import Numbers, number_loader
task = Numbers()
task.vocabulary = bytes(1 << 22)
list(number_loader("0.tar", task=task, workers=1, start_method="spawn"))
"""


@pytest.mark.slow
def test_a_spawned_worker_that_dies_at_once_is_an_error(tmp_path):
    (tmp_path / "train.py").write_text(UNGUARDED)
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert "belongs under if __name__ == '__main__'" in run.stderr.splitlines()[-1]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_has_begun_goes_on_in_a_forked_process(workers, shards):
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(take(loader, 60))

    loader = number_loader(shards, workers=workers, window_samples=2)
    reference = number_loader(shards, workers=workers, window_samples=2)
    take(loader, 1), take(reference, 1)
    forked = torch.utils.data.DataLoader(Wrapper(), None, num_workers=1, timeout=30, multiprocessing_context="fork")
    assert numbers(forked) == numbers(take(reference, 60))


class Arrays(Numbers):
    def collate(self, examples):
        return np.arange(len(examples))


@pytest.mark.parametrize("where", ["DataLoader", "fork after CUDA"])
def test_nothing_is_pinned_where_cuda_cannot_be_used(shards, monkeypatch, where):
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield next(iter(loader))

    def empty(*arguments, pin_memory=False, empty=torch.empty, **options):
        assert not pin_memory, "CUDA was used"
        return empty(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        loader = Loader(sources=shards, task=Arrays(), batch_size=4, batches_per_epoch=9, workers=0)
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(AssertionError, match="CUDA was used"):
        next(iter(loader))
    loader.close()
    monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: where == "fork after CUDA")
    forked = torch.utils.data.DataLoader(Wrapper(), None, num_workers=1, timeout=30, multiprocessing_context="fork")
    assert [batch.tolist() for batch in (forked if where == "DataLoader" else Wrapper())] == [[0, 1, 2, 3]]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has memfd_create")
def test_batches_pass_through_memory_in_a_python_without_memfd_create(shards, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with number_loader(shards, workers=1, start_method="fork") as loader:
        [worker] = started_by(lambda: take(loader, 1))
        files = [os.path.realpath(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]
        assert any(name.startswith("/memfd:flamingo_data") for name in files)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_that_the_trainer_handles_does_nothing_in_the_worker(number, shards, tmp_path):
    loader = number_loader(shards, workers=1, start_method="fork")
    before = signal.signal(number, lambda *_: (tmp_path / "checkpoint").touch())
    try:
        [worker] = started_by(lambda: take(loader, 1))
    finally:
        signal.signal(number, before)
    worker.send_signal(number)
    assert len(take(loader, 20)) == 20
    assert not (tmp_path / "checkpoint").exists()
