"""Runs one job: a loader on every rank, from loading a state to saving one."""

import json
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import torch
import torch.distributed as dist

from flamingo_data import Loader
from tests.support.chains.tasks import rows_of


class Step(NamedTuple):
    epoch: int
    number: int
    #: Those that are not filler.
    rows: list
    filler: int


class Outcome(NamedTuple):
    """Of one rank."""

    steps: list
    state: str


def steps_of(loader, sets_epochs=False):
    """Epoch after epoch."""
    for epoch in count(loader.epoch):
        if sets_epochs:
            loader.set_epoch(epoch)
        for batch in loader:
            rows = rows_of(batch)
            assert len(rows) == len(loader.filler)
            real = [row for row, is_filler in zip(rows, loader.filler) if not is_filler]
            yield Step(loader.epoch, loader.step, real, len(rows) - len(real))


def resumed(keys, states, rank=0, own_state=False):
    loader = Loader(**keys, rank=rank)
    if states:
        loader.load_state_dict(json.loads(states[rank]) if own_state else [*map(json.loads, states)])
    return loader


class Cluster:
    """For each world size, processes that have joined under torch.distributed. They serve one job after another."""

    def __init__(self, folder):
        self._folder, self._ranks = folder, {}

    def run(self, world_size, work):
        """`work(rank)` on all ranks at once."""
        if world_size not in self._ranks:
            store, fork = tempfile.mkdtemp(dir=self._folder), multiprocessing.get_context("fork")
            self._ranks[world_size] = [
                ProcessPoolExecutor(1, fork, _join, (store, world_size, rank)) for rank in range(world_size)
            ]
        futures = [
            process.submit(_leaving_on_failure, work, rank) for rank, process in enumerate(self._ranks[world_size])
        ]
        # A rank that fails takes the others with it, so all errors are shown.
        if errors := [error for future in futures if (error := future.exception())]:
            self.close()
            raise AssertionError("\n".join(str(error.__cause__ or error) for error in errors))
        return [future.result() for future in futures]

    def close(self):
        while self._ranks:
            for process in self._ranks.popitem()[1]:
                process.shutdown()


def _join(folder, world_size, rank):
    torch.set_num_threads(1)  # As under torchrun. The parent's OpenMP threads do not survive a fork.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=30), world_size, rank)


def _leaving_on_failure(work, rank):
    try:
        return work(rank)
    except BaseException:
        dist.destroy_process_group()
        raise


def run_job(keys, states, stint, cluster=None, until_epoch=None):
    """Without a cluster, ranks run here one after another, and so cannot ask each other anything."""
    work = partial(_run_rank, keys, states, stint, until_epoch)
    return cluster.run(keys["world_size"], work) if cluster else [*map(work, range(keys["world_size"]))]


def _run_rank(keys, states, stint, until_epoch, rank):
    with resumed({**keys, "workers": stint.workers}, states, rank, stint.own_state) as loader:
        loader.skip(stint.skipped)
        stream = steps_of(loader, stint.sets_epochs)
        steps = list(islice(stream, stint.taken))
        while until_epoch and not (steps and steps[-1].epoch >= until_epoch):
            steps.append(next(stream))
        return Outcome(steps, json.dumps(loader.state_dict()))
