"""A released state, or a released seed, is followed by the batches that followed it then."""

import json
import shutil

import pytest

from tests.released.data import FIXTURES, known_part, recorded
from tests.released.streams import CASES, FOLDER_CASES, resume, run_epochs, start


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
        assert known_part(ours["states"], theirs["states"]) == theirs["states"]


def saved_at(recording, stop):
    return [rank["states"][stop] for rank in recording["start"]]


def test_a_fresh_start(data, name):
    assert_same_runs(start(data, CASES[name]), recorded(f"streams/{name}")["start"])


def test_a_released_state_resumes(data, name):
    recording = recorded(f"streams/{name}")
    for stop, then in enumerate(recording["resumed"]):
        assert_same_runs(resume(data, CASES[name], saved_at(recording, stop)), then)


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
def test_a_state_folder_is_written_as_released(data, tmp_path, kind):
    run_epochs(data, kind, tmp_path, [0, 1], 2)
    now, then = (
        {file.name: json.loads(file.read_bytes()) for file in folder.glob(f"{kind}-*")}
        for folder in (tmp_path, FIXTURES / "state_dir")
    )
    assert then
    assert known_part(now, then) == then
