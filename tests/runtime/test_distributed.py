"""Real jobs under torchrun and horovodrun, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from torch.distributed import checkpoint

from flamingo_data.tools.demo import write_demo_data
from tests.support.shards import caption_shards
from tests.support.streams import number_loader, take

ROOT = Path(__file__).parents[2]
LAUNCHERS = [pytest.param("torch", marks=pytest.mark.slow), pytest.param("horovod", marks=pytest.mark.horovod)]


def launch(launcher, ranks, *words):
    if launcher == "horovod":
        command = ["horovodrun", "-np", ranks, "-H", f"localhost:{ranks}", sys.executable]
    elif launcher == "torch":
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *address]
    else:
        command = [sys.executable]
    loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    variables = {**os.environ, **loopback, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.Popen([str(word) for word in (*command, *words)], cwd=ROOT, env=variables)


def kill(job):
    for process in [*psutil.Process(job.pid).children(), job]:
        process.kill()
    job.wait()


def run(launcher, ranks, *words):
    job = launch(launcher, ranks, *words)
    try:
        assert job.wait() == 0
    finally:
        if job.returncode is None:
            kill(job)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_ranks_get_equal_counts_and_disjoint_samples(launcher, tmp_path):
    layouts = {"even": [12] * 8, "uneven": [8, 64, 24], "single": [96]}
    patterns = [caption_shards(tmp_path / name, sizes) for name, sizes in layouts.items()]
    run(launcher, 2, "-m", "tests.support.rank_program", launcher, tmp_path, *patterns)
    ranks = json.loads((tmp_path / "results.json").read_text())
    for shards in patterns:
        assert [[len(epoch) for epoch in rank[shards]] for rank in ranks] == [[3] * 4] * 2
        seen = [text for rank in ranks for epoch in rank[shards] for batch in epoch for text in batch]
        assert sorted(seen) == sorted(f"photo {number}" for number in range(96))

    if launcher == "torch":
        (first, first_resumed), (second, second_resumed) = (rank["checkpoint"] for rank in ranks)
        assert first == first_resumed != second == second_resumed
        alone = number_loader(patterns[0], batch_size=8, lanes=8)
        checkpoint.load({"data": alone}, checkpoint_id=tmp_path / "checkpoint")
        assert [sorted(map(list, batch)) for batch in take(alone, 6)] == [sorted(a + b) for a, b in zip(first, second)]


def training(folder, name, *words):
    demo = write_demo_data(folder / "demo")
    data = ["--laion_shards", demo.laion, "--mmc4_shards", demo.mmc4, "--tokenizer", demo.tokenizer]
    return "scripts/train_example.py", *data, "--trace", folder / f"{name}.log", *words


def logged(folder, name):
    path = folder / f"{name}.log"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return {entry["step"]: entry for entry in map(json.loads, lines)}


@pytest.mark.parametrize(
    "launcher", [pytest.param("alone", marks=pytest.mark.slow), pytest.param("horovod", marks=pytest.mark.horovod)]
)
def test_the_example_trains(launcher, tmp_path):
    run(launcher, 2, "scripts/train_example.py", "--steps", 15, "--trace", tmp_path / "run.log")
    steps = logged(tmp_path, "run")
    assert list(steps) == list(range(1, 31))
    assert len(steps[1]["samples_by_rank"]) == (2 if launcher == "horovod" else 1)
    assert steps[30]["loss"] < steps[1]["loss"] / 2


@pytest.mark.distributed
@pytest.mark.timeout(600)
def test_a_killed_job_resumes_to_the_same_losses_and_on_other_world_sizes(tmp_path):
    def samples(steps):
        return {step: sorted(one for rank in entry["samples_by_rank"] for one in rank) for step, entry in steps.items()}

    run("torch", 2, *training(tmp_path, "whole"))
    whole = logged(tmp_path, "whole")
    assert whole[50]["loss"] < whole[1]["loss"] / 2

    job = launch("torch", 2, *training(tmp_path, "killed", "--epochs", 1000, "--checkpoint", tmp_path / "killed.pt"))
    while 13 not in logged(tmp_path, "killed") and job.poll() is None:
        time.sleep(0.01)
    kill(job)

    for ranks in (2, 1, 4):
        shutil.copy(tmp_path / "killed.pt", tmp_path / f"{ranks}.pt")
        run("torch", ranks, *training(tmp_path, ranks, "--checkpoint", tmp_path / f"{ranks}.pt"))
        resumed = logged(tmp_path, ranks)
        rest = {step: entry for step, entry in whole.items() if step >= min(resumed)}
        assert 10 < min(resumed) < 50
        assert samples(resumed) == samples(rest)
        if ranks == 2:
            assert resumed == rest
        assert resumed[50]["loss"] == pytest.approx(whole[50]["loss"], rel=0.02)
