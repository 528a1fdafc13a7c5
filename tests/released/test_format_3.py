"""States of format 3, and the batches that follow them. `python -m tests.released.test_format_3` records new cases."""

import json
import tempfile
from pathlib import Path

import pytest

from tests.released import documents
from tests.released.data import FIXTURES, known_part, unpack
from tests.released.streams import BUCKETS, CAPTIONS, MIX, PACKED, _run
from tests.released.test_format_2 import loader_at

RECORDING = FIXTURES.parent / "state-format-3.json"
SHORTER = {**PACKED, "task": {**PACKED["task"], "max_tokens": 16}}
#: Each is the keys of one phase after another.
CASES = {
    "captions": [CAPTIONS],
    "balanced": [PACKED],
    "balanced_mix": [{**MIX, "packing": {"max_tokens": 256, "block_rows": 4}}],
    "balanced_with_pieces_cut_again": [PACKED, SHORTER],
    "unbalanced": [{**PACKED, "balance": False}],
    "balanced_buckets": [{**BUCKETS, "lanes": 2}],
}
#: Of `documents.CASES`. Their examples are planned, and some prove broken.
PLANNED = ("chats_packed_pass", "mix_split")


def recorded(name):
    then = json.loads(RECORDING.read_text())[name]
    assert then["state"]["format"] == 3
    return then


@pytest.mark.parametrize("name", CASES)
def test_a_state_of_format_3_resumes(data, name):
    if "buckets" in name:
        pytest.importorskip("av")
    then = recorded(name)
    now = _run(loader_at(data, CASES[name][-1], then["state"]), len(then["batches"]))
    assert (known_part(now["batches"], then["batches"]), now["steps"]) == (then["batches"], then["steps"])


@pytest.mark.parametrize("name", PLANNED)
def test_a_state_with_planned_examples_resumes(data, name):
    pytest.importorskip("transformers", minversion="5")
    then = recorded(name)
    with documents.make_loader(unpack(data, documents.DOCUMENTS), name) as loader:
        loader.load_state_dict(then["state"])
        assert rows_of(loader, name) == then["rows"]


def rows_of(loader, name):
    return [[step[part] for part in ("step", "samples", "input_ids")] for step in documents.steps(loader, name, 8)]


def record(data, name):
    if name in PLANNED:
        with documents.make_loader(data, name) as loader:
            next(iter(loader))
            return {"state": loader.state_dict(), "rows": rows_of(loader, name)}
    state = None
    for keys in CASES[name]:
        [state] = _run(loader := loader_at(data, keys, state), 3 if state is None else 1)["states"]
    following = _run(loader, 40 if "buckets" in name else 10)
    return {"state": state, "batches": following["batches"], "steps": following["steps"]}


if __name__ == "__main__":
    known = json.loads(RECORDING.read_text()) if RECORDING.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        shards = unpack(unpack(Path(folder)), documents.DOCUMENTS)
        new = {name: record(shards, name) for name in (*CASES, *PLANNED) if name not in known}
    RECORDING.write_text(json.dumps({**known, **new}) + "\n")
