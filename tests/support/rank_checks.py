"""What the ranks of test_groups.py run. An assertion that fails becomes an exit code."""

import os
from contextlib import suppress
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint
from torch.distributed.device_mesh import init_device_mesh

from flamingo_data import Loader, gather_states
from flamingo_data.errors import ConfigError, StateError, StoreError
from flamingo_data.integrations.torch_checkpoint import LoaderState
from flamingo_data.runtime.ranks import all_ranks, can_communicate
from tests.state.test_changes import Packed
from tests.support.streams import number_loader, numbers, take

ALONE = {"world_size": 1, "evaluate": True, "equal_steps": False}


def refusals(shards):
    rank = int(os.environ.pop("RANK"))
    del os.environ["WORLD_SIZE"]  # As under torch.multiprocessing.spawn.
    early, own = number_loader(shards), number_loader(shards, world_size=1)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    with pytest.raises(ConfigError, match="after init_process_group"):
        take(early, 1)
    take(own, 1)

    if rank == 0:  # Neither waits for the other rank, nor is mistaken for one of its loaders.
        take(number_loader(shards, seed=5), 1)
    two = [{"shards": shards}, {"shards": shards.replace("000..", "001.."), "weight": 1 + rank}]
    for name, keys in ("seed", {"seed": rank}), ("shards", two[rank]), ("weight", {"shards": two}):
        loader = number_loader(**{"shards": shards, **{key: keys[key] for key in keys if key != "weight"}})
        if rank == 0:
            take(loader, 1)
        dist.barrier()
        if rank == 1:
            with pytest.raises(ConfigError, match=f"disagree on .*{name}"):
                take(loader, 1)
        with pytest.raises(ConfigError, match=f"disagree on .*{name}"):
            gather_states(loader)
    take(number_loader(shards), 1)


def outlive_rank_0(shards):
    """Rank 0 hosts the group's store, as in any job that torchrun did not start."""
    expected = list(number_loader(shards, evaluate=True))
    dist.init_process_group("gloo")
    loader, processes = number_loader(shards, evaluate=True), gather_states(os.getpid())
    if dist.get_rank() == 0:
        assert list(loader) == expected
        return
    with suppress(psutil.NoSuchProcess):
        psutil.Process(processes[0]).wait()
    with pytest.warns(UserWarning, match="could not compare its settings") as caught:
        assert list(loader) == expected != []
    assert [warning.filename for warning in caught] == [__file__]


def wait_for_an_absent_rank():
    """`accelerator` is gloo under another name, so that the loader takes it for one like NCCL."""
    dist.Backend.register_backend("accelerator", dist.ProcessGroupGloo, devices=["cpu"])
    dist.init_process_group("gloo")
    job = dist.new_group(backend="accelerator", timeout=timedelta(seconds=4))
    assert all_ranks(True, job)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out waiting 4000ms"):
            all_ranks(True, job)
    dist.barrier()


def model_parallel(shards):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    replica = dist.get_rank() // 2
    for group in mesh, mesh["dp"], mesh.get_group("dp"):
        loader, expected = number_loader(shards, group=group), number_loader(shards, rank=replica, world_size=2)
        assert take(loader, 3) == take(expected, 3)
        states = gather_states(loader)
        assert len(states) == 2
        assert states[replica] == loader.state_dict() != states[1 - replica]
        assert can_communicate(group, 2)
        assert all_ranks(dist.get_rank() != 3, group) == (dist.get_rank() % 2 == 0)
    assert not can_communicate(None, 2)
    with pytest.raises(ConfigError, match=r"mesh\['dp'\]"):
        number_loader(shards, group=mesh["tp"])


def count_in_groups(shards):
    """Rank 0 draws a share of the counting, and fails in it."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    loader = number_loader(shards, group=mesh, epoch_mode="pass", batches_per_epoch=None)
    if dist.get_rank() == 0:
        os.environ["READER"] = "no-such-program"
        with pytest.raises(StoreError, match="PATH"):
            len(loader)
        del os.environ["READER"]
    dist.barrier()
    assert gather_states(len(loader)) == [12] * 4


def whole_passes(sources, keys):
    """Two epochs with a collective in the loop, and a resume at each step of the first."""
    dist.init_process_group("gloo")
    keys = {"sources": sources, "task": Packed(), "batch_size": 2, "workers": 0, **keys}

    def epoch(loader, states):
        batches = []
        for batch in loader:
            real = [each for each in loader.trace() if "filler" not in each]
            batches.append((batch[: len(real)], loader.filler))
            states.append(gather_states(loader))
        return batches

    loader, states = Loader(**keys), []
    first, second = epoch(loader, states), epoch(loader, [])
    every = [example for batch in Loader(**{**keys, **ALONE}) for example in batch]
    for batches in first, second:
        ranks = gather_states(batches)
        assert len(ranks[0]) == len(ranks[1])
        assert {len(filler) for rank in ranks for _, filler in rank} == {2}
        assert sorted(example for rank in ranks for batch, _ in rank for example in batch) == sorted(every)
    assert (first == second) == ("evaluate" in keys)
    assert any(gather_states(any(all(filler) for _, filler in first + second)))  # One rank ran dry before the other.

    for done, state in enumerate(states[:-1], 1):
        resumed = Loader(**keys)
        resumed.load_state_dict(state)
        assert epoch(resumed, []) == first[done:]


def save_checkpoint(shards, folder):
    dist.init_process_group("gloo")
    loader, resumed, bare = (number_loader(shards) for _ in range(3))
    take(loader, 3)
    checkpoint.save({"data": LoaderState(loader), "bare": loader}, checkpoint_id=folder)
    checkpoint.load({"data": LoaderState(resumed), "bare": bare}, checkpoint_id=folder)
    batches = take(loader, 4)
    assert take(resumed, 4) == take(bare, 4) == batches
    steps = [sorted(numbers(step)) for step in zip(*gather_states(batches))]
    if dist.get_rank() == 0:
        torch.save(steps, f"{folder}/steps")


def load_checkpoint(shards, folder):
    dist.init_process_group("gloo")
    loader = number_loader(shards, batch_size=2)
    checkpoint.load({"data": LoaderState(loader)}, checkpoint_id=folder)
    steps = [sorted(numbers(step)) for step in zip(*gather_states(take(loader, 4)))]
    assert steps == torch.load(f"{folder}/steps", weights_only=True)


def load_bare_checkpoint(shards, folder):
    with pytest.raises(StateError, match="LoaderState"):
        checkpoint.load({"bare": number_loader(shards, batch_size=8)}, checkpoint_id=folder)


def over_nccl(shards):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", rank=rank, world_size=ranks, **({} if ranks > 1 else {"store": dist.HashStore()}))
    loader, resumed = number_loader(shards), number_loader(shards)
    take(loader, 3)
    states = gather_states(loader)
    assert (len(states), states[rank]) == (ranks, loader.state_dict())
    resumed.load_state_dict(states)
    assert take(resumed, 3) == take(loader, 3)
    assert (all_ranks(True), all_ranks(rank != 0)) == (True, False)
    dist.destroy_process_group()
