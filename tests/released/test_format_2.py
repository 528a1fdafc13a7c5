"""States of format 2, and the batches that follow them."""

import json

import pytest

from flamingo_data import Loader
from tests.released.data import FIXTURES, known_part, tokenizer
from tests.released.streams import BUCKETS, CAPTIONS, MIX, PACKED, _run

RECORDING = FIXTURES.parent / "state-format-2.json"
FEWER = {**MIX, "sources": [{**MIX["sources"][0], "shards": "$data/captions/{1..4}.tar"}, MIX["sources"][2]]}
SCHEDULED = [{**MIX["sources"][0], "weight": {"0": 9, "6": 1}}, *MIX["sources"][1:]]
#: Each is the keys of one phase after another.
CASES = {
    "captions": [CAPTIONS],
    "packed": [PACKED],
    "buckets": [BUCKETS],
    "changed": [MIX, {**FEWER, "batch_size": 3}],
    "changed_while_packing": [PACKED, {**PACKED, "batch_size": 3}],
    "tokens_on_a_schedule": [{**MIX, "sources": SCHEDULED, "mix_by": "tokens"}],
    "pass": [{**CAPTIONS, "epoch_mode": "pass", "batches_per_epoch": None}],
}


def loader_at(data, keys, state):
    keys = json.loads(json.dumps(keys).replace("$data", json.dumps(str(data))[1:-1]))
    shared = {"image_processor": {"size": 8, "mean": 0.5, "std": 0.5}, "workers": 0, "on_change": "continue"}
    loader = Loader(tokenizer=tokenizer(), **shared, **keys)
    if state:
        loader.load_state_dict(state)
    return loader


@pytest.mark.parametrize("name", CASES)
def test_a_state_of_format_2_resumes(data, name):
    if name == "buckets":
        pytest.importorskip("av")
    then = json.loads(RECORDING.read_text())[name]
    assert then["state"]["format"] == 2
    now = _run(loader_at(data, CASES[name][-1], then["state"]), 12)
    assert (known_part(now["batches"], then["batches"]), now["steps"]) == (then["batches"], then["steps"])
