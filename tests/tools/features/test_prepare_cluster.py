"""The same shards from one process, several, torchrun and Dask, with Wan's autoencoder and umT5 at a tiny size."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.support.commands import ROOT, put, read_samples, refusal, run_json, snapshot
from tests.support.encoders import events, save_umt5, save_video_autoencoder
from tests.support.preparing import mixed_shards, train_from, watched, write_config

pytestmark = pytest.mark.servers

SHARDS, PER_SHARD = 8, 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepare")
    mixed_shards(folder / "raw", [PER_SHARD] * SHARDS)
    write_config(folder, folder / "raw", save_umt5(folder / "umt5"), save_video_autoencoder(folder / "vae"))
    return folder


@pytest.fixture(scope="module")
def local(folder):
    run_json("prepare", folder / "prepare.yaml")
    assert list(read_samples(folder / "out")) == [str(number) for number in range(SHARDS * PER_SHARD)]
    return snapshot(folder / "out")


def cluster(workers, threads=1, processes=True):
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        processes=processes,
        protocol="tcp://",
        host="127.0.0.1",
        scheduler_port=0,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
    )


def python(*words, **variables):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_processes_write_the_same_shards(folder, local, tmp_path):
    python("-m", "flamingo_data", "prepare", folder / "prepare.yaml", "--output-dir", tmp_path, "--workers", 2)
    assert snapshot(tmp_path) == local


def test_two_torchrun_ranks_write_the_same_shards(folder, local, tmp_path):
    # The ranks meet through a file, because torch's TCP store listens on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'meeting'}"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    command = ["-m", "flamingo_data", "prepare", folder / "prepare.yaml", "--output-dir", tmp_path / "out"]
    printed = python(*torchrun, *command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    assert all(line in printed for line in ("Rank 0 of 2 made 4", "Rank 1 of 2 made 4", "32 samples in 8 shards"))
    assert snapshot(tmp_path / "out") == local


def test_a_cluster_shares_one_tar(folder, tmp_path):
    config = write_config(tmp_path, mixed_shards(tmp_path / "raw", [24]), folder / "umt5", "noisy")
    run_json("prepare", config, "--output-dir", tmp_path / "alone")
    with cluster(2, processes=False) as running:
        run_json("prepare", config, "--scheduler", running.scheduler_address)
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "alone")


def watch_worker(folder, victim, dask_worker):
    """Log which copy of the text encoder each call uses. The victim kills itself halfway through its second shard."""
    calls = []

    def hook(module, inputs, output):
        if type(module).__name__ == "UMT5EncoderModel":
            calls.append(module)
            put(Path(folder, f"copy-{os.getpid()}-{id(module)}"), "")
            if dask_worker.address == victim and len(calls) == PER_SHARD + 3:
                put(Path(folder, "killed"), " ".join(os.listdir(Path(folder, "out"))))
                os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_hook(hook)


def test_dask_writes_the_same_shards_though_a_worker_is_killed_and_they_train(folder, local, tmp_path):
    with cluster(workers=2) as dask, dask.get_client() as client:
        client.run(watch_worker, tmp_path, min(client.nthreads()))
        where = ["--output-dir", tmp_path / "out", "--scheduler", dask.scheduler_address]
        assert run_json("prepare", folder / "prepare.yaml", *where)["samples"] == SHARDS * PER_SHARD
    assert ".partial" in (tmp_path / "killed").read_text()
    assert snapshot(tmp_path / "out") == local
    processes = [path.name.split("-")[1] for path in tmp_path.glob("copy-*")]
    assert len(processes) == len(set(processes)) == 2
    losses = train_from(tmp_path / "out", steps=30)
    assert sum(losses[-5:]) < sum(losses[:5]) / 2


def test_a_workers_threads_share_one_model_and_its_error_reaches_the_user(folder, tmp_path):
    config = write_config(tmp_path, folder / "raw", folder / "umt5", watched(tmp_path))
    with cluster(workers=1, threads=3) as dask:
        run_json("prepare", config, "--scheduler", dask.scheduler_address)
        assert (len(events(tmp_path, "load")), len(events(tmp_path, "call"))) == (1, SHARDS * PER_SHARD)
        (tmp_path / "out" / "000003.tar").unlink()
        put(tmp_path / "fail", "2")
        assert "sample '13'" in refusal("prepare", config, "--scheduler", dask.scheduler_address)


def test_a_cluster_without_workers_is_an_error_not_a_hang(folder, tmp_path):
    with cluster(workers=0) as dask:
        where = ["--output-dir", tmp_path, "--scheduler", dask.scheduler_address, "--wait-seconds", 1]
        assert "There was no worker" in refusal("prepare", folder / "prepare.yaml", *where)


def test_a_scheduler_that_is_lost_or_absent_is_an_error(folder, tmp_path):
    import dask

    command = ["prepare", folder / "prepare.yaml", "--output-dir", tmp_path, "--scheduler"]
    with dask.config.set({"distributed.comm.timeouts.connect": "2s"}), socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "Cannot reach the Dask scheduler" in refusal(*command, f"tcp://127.0.0.1:{deaf.getsockname()[1]}")

        with cluster(workers=0) as doomed:

            def close_once_there_is_work():
                while not doomed.scheduler.tasks:
                    time.sleep(0.05)
                doomed.close()

            closer = threading.Thread(target=close_once_there_is_work, daemon=True)
            closer.start()
            assert "Lost the Dask scheduler" in refusal(*command, doomed.scheduler_address)
            closer.join()
