"""A released state, or a released seed, is followed by the batches that followed it then."""

import json
import shutil

import pytest

from tests.released.data import FIXTURES, known_part, recorded
from tests.released.streams import CASES, FOLDER_CASES, _run, make_loader, resume, run_epochs, start

#: The recorded states are of format 1. Today's formats hold the positions in another form, and these fields alike.
COMMON_FIELDS = ("epoch", "epoch_length", "batches_done", "global_batch", "num_lanes", "fingerprint")


@pytest.fixture(params=CASES)
def name(request):
    if "buckets" in request.param:
        pytest.importorskip("av")
    return request.param


def assert_same_runs(now, then):
    assert len(now) == len(then)
    for ours, theirs in zip(now, then):
        # The states come last, so that a change of their format cannot hide a change of the batches.
        for part in "batches", "steps":
            assert known_part(ours[part], theirs[part]) == theirs[part]
        # A later release may keep more totals and note more losses, but has no other sources or skips to count.
        counters = {
            name: count
            for name, count in ours["counters"].items()
            if name.startswith(("delivered_by_source/", "skipped/", "shard_errors/")) or name in theirs["counters"]
        }
        assert counters == theirs["counters"]
        assert_same_common_fields(ours["states"], theirs["states"])


def assert_same_common_fields(now, then):
    then = [{field: state[field] for field in COMMON_FIELDS} for state in then]
    assert known_part(now, then) == then


def saved_at(recording, stop):
    return [rank["states"][stop] for rank in recording["start"]]


def test_a_fresh_start(data, name):
    assert_same_runs(start(data, CASES[name]), recorded(f"streams/{name}")["start"])


def test_a_released_state_resumes(data, name):
    recording = recorded(f"streams/{name}")
    for stop, then in enumerate(recording["resumed"]):
        assert_same_runs(resume(data, CASES[name], saved_at(recording, stop)), then)


@pytest.mark.parametrize("batches", [0, 2])
def test_a_released_state_is_saved_again_in_format_3_and_resumes_exactly(data, name, batches):
    case, recording = CASES[name], recorded(f"streams/{name}")
    keys = {"world_size": case.world_size, **case.resumed}
    for rank, then in enumerate(recording["resumed"][0]):
        first, second = (make_loader(data, case.keys, rank=rank, **keys) for _ in range(2))
        first.load_state_dict(saved_at(recording, 0))
        before = _run(first, batches)["batches"] if batches else []
        state = json.loads(json.dumps(first.state_dict()))
        assert state["format"] == 3
        if left := len(then["batches"]) - len(before):
            second.load_state_dict(state)
            assert known_part(before + _run(second, left)["batches"], then["batches"]) == then["batches"]


@pytest.mark.parametrize("name", ["gzip", "mix", "packed", "buckets", "evaluation_packed"], indirect=True)
def test_a_released_state_resumes_in_a_worker_process(data, name):
    recording = recorded(f"streams/{name}")
    now = resume(data, CASES[name], saved_at(recording, 0), workers=2, start_method="fork")
    assert_same_runs(now, recording["resumed"][0])


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("kind", FOLDER_CASES)
def test_a_released_state_folder_resumes(data, tmp_path, kind, world_size):
    folder = shutil.copytree(FIXTURES / "state_dir", tmp_path / "states")
    then = recorded("state_dir")[kind][str(world_size)]
    assert known_part(run_epochs(data, kind, folder, [2, 3], world_size), then) == then


@pytest.mark.parametrize("kind", FOLDER_CASES)
def test_a_state_folder_has_the_released_files(data, tmp_path, kind):
    run_epochs(data, kind, tmp_path, [0, 1], 2)
    now, then = (
        {file.name: json.loads(file.read_bytes()) for file in folder.glob(f"{kind}-*")}
        for folder in (tmp_path, FIXTURES / "state_dir")
    )
    assert then
    assert now.keys() == then.keys()
    assert_same_common_fields([now[file] for file in then], then.values())
