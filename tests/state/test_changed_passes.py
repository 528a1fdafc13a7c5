"""A whole pass that was changed can be resumed and changed again, and still has each sample once.

Run with the code of an earlier release, this file records that release's states of the cases that have none.
"""

import json
import tempfile
from itertools import islice
from pathlib import Path

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from tests.state.test_changes import Bucketed, Named, Packed, write_source

RECORDING = Path(__file__).parents[1] / "fixtures" / "state-format-2-changed-passes.json"
KINDS = {
    "rows": {"task": Named(), "batch_size": 4},
    "shards": {"task": Named(), "batch_size": 4, "shuffle": "shards"},
    "packed": {"task": Packed(), "batch_size": 2, "packing": {"max_tokens": 7, "block_rows": 3}},
    "buckets": {"task": Bucketed()},
}
ALL = {"a": 3, "b": 2, "c": 2}
#: How many shards each source has, before and after the change.
CHANGES = {
    "shard_added": ({"a": 2, "b": 2, "c": 2}, ALL),
    "source_removed": (ALL, {"a": 3, "b": 2}),
    "shard_and_source_added": ({"a": 2, "b": 2}, ALL),
}
CASES = [f"{kind}-{change}" for kind in KINDS for change in CHANGES]


def write_data(folder):
    return {name: write_source(folder / name, [30] * count) for name, count in ALL.items()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("passes"))


def stretch(data, kind, shards, state=None, steps=None, **changes):
    """The examples of so many steps, or of the rest of the pass, and the state after them."""
    sources = [{"name": name, "shards": list(data[name])[:count]} for name, count in shards.items()]
    keys = {**KINDS[kind], "epoch_mode": "pass", "on_change": "continue", "workers": 0, **changes}
    with Loader(sources=sources, **keys) as loader:
        if state:
            loader.load_state_dict(json.loads(json.dumps([state])))
        seen = []
        for batch in islice(loader, steps):
            seen += [list(example) for example in batch[: sum("filler" not in each for each in loader.trace())]]
        return seen, loader.state_dict()


def changed_pass(data, case):
    kind, change = case.split("-")
    before, state = stretch(data, kind, CHANGES[change][0], steps=5)
    after, state = stretch(data, kind, CHANGES[change][1], state, steps=5)
    return {"seen": before + after, "state": state}


@pytest.mark.parametrize("then", ["resumed", "changed_again"])
@pytest.mark.parametrize("writer", ["this_release", "earlier_release"])
@pytest.mark.parametrize("case", CASES)
def test_a_changed_pass_goes_on_with_every_source(data, case, writer, then):
    kind, change = case.split("-")
    saved = changed_pass(data, case) if writer == "this_release" else json.loads(RECORDING.read_text())[case]
    shards, lanes = (CHANGES[change][1], {}) if then == "resumed" else (ALL, {"lanes": 2 if kind != "packed" else 1})
    middle, state = stretch(data, kind, shards, saved["state"], steps=3, **lanes)
    rest, _ = stretch(data, kind, shards, state, on_change="raise", **lanes)
    texts = [text for name in shards for own in data[name].values() for text in own]
    second_pieces = [[text, 1] for text in texts if kind == "packed" and int(text[1:]) % 4 == 0]
    seen = [example for example in saved["seen"] + middle + rest if example[0][0] in shards]
    assert sorted(seen) == sorted([[text, 0] for text in texts] + second_pieces)


def test_ranks_that_cannot_ask_each_other_refuse_a_pass_that_has_lost_a_source(data):
    _, state = stretch(data, "rows", ALL, steps=5, rank=0, world_size=2)
    with pytest.raises(ConfigError, match="after a change in mid-pass"):
        stretch(data, "rows", {"a": 3}, state, steps=1, rank=0, world_size=2)


if __name__ == "__main__":
    recorded = json.loads(RECORDING.read_text()) if RECORDING.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        written = write_data(Path(folder))
        new = {case: changed_pass(written, case) for case in CASES if case not in recorded}
    RECORDING.write_text(json.dumps({**recorded, **new}) + "\n")
