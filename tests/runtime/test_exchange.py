"""Ranks plan one order between them, under torchrun and horovodrun."""

import json
import threading

import pytest

from tests.runtime.test_distributed import run
from tests.support.counting import SAMPLES, SHARDS, Meter, epoch_of, one_pass, write_data

EVERY = list(range(SHARDS * SAMPLES))


@pytest.fixture(
    scope="module",
    params=[pytest.param("torch", marks=pytest.mark.distributed), pytest.param("horovod", marks=pytest.mark.horovod)],
)
def job(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    size = write_data(folder / "a")
    write_data(folder / "b", [SAMPLES * 4] + [SAMPLES] * (SHARDS - 1))
    server, counting, failed = Meter(folder), [threading.Event(), threading.Event()], set()

    def fault(asked):
        name, rank = asked.target.partition("?")[2][:-1], int(asked.target[-1])
        is_counting = asked.headers["Range"] == "bytes=0-0"
        if name == "counted" and is_counting:  # So that a quick rank cannot finish before the other begins.
            counting[rank].set()
            counting[1 - rank].wait(30)
        fails = name == "blip" or (name == "fault" and is_counting)
        if fails and asked.path.endswith("003.tar") and name not in failed:
            failed.add(name)
            return 404
        return None

    server.fault = fault
    try:
        run(request.param, 2, "-m", "tests.support.counting", request.param, server.url, folder)
    finally:
        server.stop()
    assert "fault" in failed
    return json.loads((folder / "found.json").read_text()), server.bytes(), size, folder


def samples(ranks, name):
    assert len(ranks[0][name]) == len(ranks[1][name])
    return sorted(number for rank in ranks for batch in rank[name] for number in batch)


def test_the_job_counts_once_and_the_next_does_not(job):
    ranks, served, size, _ = job
    assert [[rank["counted"], rank["kept"]] for rank in ranks] == [[len(EVERY) // 8] * 2] * 2
    assert min(served["counted0"], served["counted1"]) > size / 5
    assert size < served["counted0"] + served["counted1"] < 2 * size
    assert served["kept0"] + served["kept1"] < size / 5


def test_the_order_is_that_of_ranks_which_count_for_themselves(job):
    ranks, _, _, folder = job
    alone = [epoch_of(one_pass(str(folder / "a"), rank=rank, world_size=2)) for rank in (0, 1)]
    assert [rank["epoch"] for rank in ranks] == [rank["after_alone"] for rank in ranks] == alone
    assert samples(ranks, "epoch") == EVERY


def test_one_rank_can_ask_for_the_length_and_the_state_by_itself(job):
    assert job[0][0]["alone"] == [len(EVERY) // 8, 0]


def test_a_fault_that_one_rank_meets_leaves_the_ranks_agreed(job):
    ranks = job[0]
    assert samples(ranks, "after_a_fault") == EVERY
    assert ranks[0].get("plan") == ranks[1].get("plan")


def test_ranks_that_find_other_data_under_the_same_names_are_refused(job):
    assert any("The ranks disagree on the size of" in rank.get("refusal", "") for rank in job[0])
