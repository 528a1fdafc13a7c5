"""A released state of a run over documents is followed by the ids, labels, positions and pixels that followed it."""

import json

import pytest

from tests.released.data import known_part, unpack
from tests.released.documents import BATCHES, CASES, DOCUMENTS, STOPS, make_loader, steps, without_rounding


@pytest.fixture(scope="module")
def documents(data):
    return unpack(data, DOCUMENTS)


@pytest.mark.parametrize("name", CASES)
def test_a_released_state_is_followed_by_the_same_batches(documents, name):
    if "processor" in CASES[name]:
        pytest.importorskip("transformers", minversion="5")
    if "videos" in name:
        pytest.importorskip("av")
    recording = json.loads((DOCUMENTS / "runs" / f"{name}.json").read_text())
    assert len(recording["states"]) == len(STOPS)
    with make_loader(documents, name, stand_ins=[]) as loader:
        for stop, state in zip(STOPS, recording["states"]):
            loader.load_state_dict(state)
            now, then = list(steps(loader, name, BATCHES - stop)), recording["steps"][stop:]
            assert len(now) == len(then)
            for ours, theirs in zip(now, then):
                assert known_part(without_rounding(ours, theirs), theirs) == theirs, f"after {stop} batches"


def test_stand_ins_move_no_sample_of_a_released_run(documents):
    pytest.importorskip("transformers", minversion="5")
    name = "chats_pass_second_rank"
    recording = json.loads((DOCUMENTS / "runs" / f"{name}.json").read_text())
    with make_loader(documents, name) as loader:
        loader.load_state_dict(recording["states"][0])
        now = [step["samples"] for step in steps(loader, name, BATCHES)]
    assert now == [step["samples"] for step in recording["steps"]]
    assert loader.stats()["stand_ins"]["image"]
