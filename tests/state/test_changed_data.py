"""Data that grows, shrinks or changes under the same name: the run goes on right, or is refused.

Run with the code of an earlier release, this file records that release's state.
"""

import gzip
import json
import tempfile
from itertools import islice
from pathlib import Path

import pytest

from flamingo_data import Loader
from flamingo_data.errors import StateError
from tests.state.test_changes import Named, Packed
from tests.support.shards import tar_bytes

RECORDING = Path(__file__).parents[1] / "fixtures" / "state-format-2-manifest.json"


def manifest(folder, rows, file="m.csv", **keys):
    """A row's caption and file tell it from all others."""
    for row in rows:
        (folder / f"{row}.jpg").touch()
    (folder / file).write_text("path,caption\n" + "".join(f"{row}.jpg,m{row}\n" for row in rows))
    return {"name": "m", "manifest": str(folder / file), "rows_per_shard": 16, **keys}


def loader_of(source, state=None, **changes):
    keys = {"task": Named(), "batch_size": 2, "epoch_mode": "pass", "on_change": "continue", "workers": 0, **changes}
    loader = Loader(sources=source if isinstance(source, list) else [source], **keys)
    if state:
        loader.load_state_dict(json.loads(json.dumps([state])))
    return loader


def run(loader, steps=None):
    seen = []
    with loader:
        for batch in islice(loader, steps):
            real = batch[: sum("filler" not in each for each in loader.trace())]
            seen += [text for text, piece in real if not piece]
        return seen, loader.state_dict()


def texts(rows):
    return sorted(f"m{row}" for row in rows)


@pytest.mark.parametrize("shuffle", ["blocks", "shards"])
@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"epoch_mode": "continue", "batches_per_epoch": 999, "batch_size": 1},
        {"task": Packed(), "packing": {"max_tokens": 7, "block_rows": 3}},
    ],
    ids=["pass", "continue", "packed"],
)
def test_rows_that_are_appended_join_the_pass(tmp_path, shuffle, keys):
    stretches = [(41, {}), (46, {}), (46, {"name": "renamed"}), (70, {"name": "renamed", "rows_per_shard": 7})]
    seen, state = [], None
    for rows, source in stretches:
        more, state = run(loader_of(manifest(tmp_path, range(rows), **source), state, shuffle=shuffle, **keys), 3)
        seen += more
    last = loader_of(manifest(tmp_path, range(rows), **source), state, on_change="raise", **keys)
    seen += run(last, 70 - len(seen) if "epoch_mode" in keys else None)[0]
    assert sorted(seen) == texts(range(70))
    assert sorted(run(last, 70)[0]) == texts(range(70))


def test_a_grown_manifest_is_the_same_in_other_processes_and_under_another_file_name(tmp_path):
    _, state = run(loader_of(manifest(tmp_path, range(41))), 5)
    wanted, _ = run(loader_of(manifest(tmp_path, range(60)), state))
    assert run(loader_of(manifest(tmp_path, range(60), "v2.csv"), state, workers=2, processes=2))[0] == wanted


def test_a_manifest_may_grow_while_its_source_is_set_aside(tmp_path):
    other = manifest(tmp_path, range(100, 130), "other.csv", name="other")
    first, state = run(loader_of([manifest(tmp_path, range(41)), other]), 5)
    second, state = run(loader_of(other, state), 2)
    third, _ = run(loader_of([manifest(tmp_path, range(60)), other], state))
    assert sorted(first + second + third) == texts([*range(60), *range(100, 130)])


def test_a_released_state_goes_on_with_appended_rows(tmp_path):
    before, state = json.loads(RECORDING.read_text())
    assert sorted(before + run(loader_of(manifest(tmp_path, range(60)), state))[0]) == texts(range(60))


@pytest.mark.parametrize(
    "rows",
    [range(40), range(1, 41), [*range(19), 77, *range(20, 50)], [*range(37), 38, 37, 39, 40], [77, *range(41)]],
    ids=["last_removed", "first_removed", "replaced", "swapped", "inserted"],
)
def test_other_changes_to_a_manifests_rows_are_refused(tmp_path, rows):
    _, state = run(loader_of(manifest(tmp_path, range(41))), 5)
    with pytest.raises(StateError, match="does not begin with the 41 rows"):
        loader_of(manifest(tmp_path, rows), state)
    assert sorted(run(loader_of(manifest(tmp_path, rows, name="new"), state))[0]) == texts(rows)


def test_a_refused_state_leaves_a_grown_manifest_as_it_was(tmp_path):
    before, state = run(loader_of(manifest(tmp_path, range(41))), 5)
    _, foreign = run(loader_of(manifest(tmp_path, range(1, 30))), 5)
    loader = loader_of(manifest(tmp_path, range(60)), state)
    with pytest.raises(StateError):
        loader.load_state_dict(foreign)
    assert sorted(before + run(loader)[0]) == texts(range(60))


def shard(folder, kind, rows):
    if "tar" in kind:
        data = tar_bytes([(f"{row}.txt", f"m{row}") for row in rows])
    else:
        data = "".join(json.dumps({"text": f"m{row}"}) + "\n" for row in rows).encode()
    path = folder / f"0.{kind.removeprefix('pipe_')}"
    path.write_bytes(gzip.compress(data) if kind.endswith("gz") else data)
    return {"name": "m", "shards": f"pipe:cat {path}" if kind.startswith("pipe") else str(path)}


@pytest.mark.parametrize("lanes", [2, 1], ids=["resumed", "changed"])
@pytest.mark.parametrize("rows", [39, 50], ids=["shrunk", "grown"])
@pytest.mark.parametrize("steps", [3, 18], ids=["first_window", "last_window"])
@pytest.mark.parametrize("kind", ["tar", "jsonl", "tar.gz", "jsonl.gz", "pipe_tar"])
def test_a_shard_that_grows_or_shrinks_repeats_and_loses_nothing(tmp_path, kind, steps, rows, lanes):
    before, state = run(loader_of(shard(tmp_path, kind, range(44)), window_samples=16, lanes=2), steps)
    changed = shard(tmp_path, kind, range(rows))
    if not kind.startswith("pipe") or steps > 16:
        with pytest.raises(StateError, match=r"holds other data|samples than when the state was saved"):
            run(loader_of(changed, state, window_samples=16, lanes=lanes))
    else:
        after, _ = run(loader_of(changed, state, window_samples=16, lanes=lanes))
        assert sorted(before + after) == texts(range(rows))


@pytest.mark.parametrize("kind", ["jsonl", "jsonl.gz"])
def test_a_row_that_is_taken_out_of_a_shard_is_refused(tmp_path, kind):
    _, state = run(loader_of(shard(tmp_path, kind, range(44)), window_samples=16), 3)
    with pytest.raises(StateError, match="holds other data"):
        loader_of(shard(tmp_path, kind, [*range(5), *range(9, 44)]), state, window_samples=16)


if __name__ == "__main__" and not RECORDING.exists():
    with tempfile.TemporaryDirectory() as folder:
        RECORDING.write_text(json.dumps(run(loader_of(manifest(Path(folder), range(41))), 5)) + "\n")
