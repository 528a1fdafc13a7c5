"""Loaders in real process groups."""

import os

import pytest
import torch

from tests.state.test_changes import write_source
from tests.support.jobs import launcher
from tests.support.streams import number_shards


@pytest.fixture(scope="module")
def run():
    with launcher("tests.support.rank_checks") as run:
        yield run


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return number_shards(tmp_path_factory.mktemp("numbers"), [12] * 8)


@pytest.mark.distributed
def test_a_loader_made_too_early_and_ranks_that_disagree_are_refused(run, shards):
    assert run("refusals", 2, shards=shards) == [0] * 2


@pytest.mark.distributed
def test_a_rank_reads_its_share_after_rank_0_has_finished(run, shards):
    assert run("outlive_rank_0", 2, shards=shards) == [0] * 2


@pytest.mark.distributed
def test_ranks_wait_for_each_other_as_long_as_the_job_does(run):
    assert run("wait_for_an_absent_rank", 2) == [0] * 2


@pytest.mark.distributed
def test_the_data_parallel_group_gives_the_rank_and_the_states(run, shards):
    assert run("model_parallel", 4, shards=shards) == [0] * 4


@pytest.mark.distributed
def test_groups_share_the_counting_and_do_not_wait_for_a_rank_that_has_failed(run, tmp_path):
    shards, log = number_shards(tmp_path, [1] * 96), tmp_path / "runs"
    (tmp_path / "get.sh").write_text(f'${{READER:-cat}} "$1" && echo >> {log}')
    assert run("count_in_groups", 4, shards=f"pipe:sh {tmp_path}/get.sh {shards}") == [0] * 4
    assert 96 <= len(log.read_text()) <= 96 + 3 * 16  # Each rank may do the dropped share.


@pytest.mark.distributed
def test_a_distributed_checkpoint_resumes_on_another_world_size(run, shards, tmp_path):
    assert run("save_checkpoint", 2, shards=shards, folder=tmp_path) == [0] * 2
    assert run("load_checkpoint", 4, shards=shards, folder=tmp_path) == [0] * 4
    assert run("load_bare_checkpoint", 1, shards=shards, folder=tmp_path) == [0]


@pytest.mark.distributed
@pytest.mark.parametrize(
    "keys", [{"epoch_mode": "pass"}, {"evaluate": True, "equal_steps": True}], ids=["pass", "eval"]
)
def test_a_packed_pass_with_a_collective_in_its_loop_has_every_sample_once(run, keys, tmp_path):
    sources = list(write_source(tmp_path / "a", [47, 9, 5]))
    assert run("whole_passes", 2, sources=sources, keys={**keys, "packing": {"max_tokens": 7}}) == [0] * 2


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_states_are_gathered_over_nccl(shards):
    ranks = min(2, torch.cuda.device_count())  # NCCL allows one rank on a device.
    with launcher("tests.support.rank_checks", CUDA_VISIBLE_DEVICES=os.getenv("CUDA_VISIBLE_DEVICES", "0,1")) as run:
        assert run("over_nccl", ranks, shards=shards) == [0] * ranks
