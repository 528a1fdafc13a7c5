"""`validate --deep` foresees how uneven the steps of a planned run are."""

import json
import random

import numpy as np
import pytest

from flamingo_data import Loader
from flamingo_data.loader import LoaderControl
from flamingo_data.tools.validate.imbalance import estimate_imbalance
from tests.stream.test_balance import Shaped, imbalance
from tests.support.commands import put, run, run_json
from tests.support.shards import write_shards
from tests.support.streams import take


@pytest.mark.slow
@pytest.mark.parametrize("balance", [True, False])
def test_the_estimate_is_near_what_the_ranks_get(tmp_path, tokenizer, balance):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    rng = random.Random(0)
    lines = [json.dumps({"text": "cat " * round(1 + rng.lognormvariate(2.8, 1))}) for _ in range(1500)]
    keys = {"sources": str(put(tmp_path / "texts.jsonl", "\n".join(lines))), "tokenizer": str(tmp_path / "tokenizer")}
    keys |= {"task": {"type": "text", "max_tokens": 256}, "packing": True, "balance": balance, "workers": 0}
    config = put(tmp_path / "config.yaml", json.dumps({**keys, "batch_size": 1, "batches_per_epoch": 192}))
    words = ["validate", config, "--deep", "--jobs", 1, "--world-size", 4]
    (trial,) = run_json(*words)["deep"]

    def attention(rank):
        loader = Loader.from_config(config, rank=rank, world_size=4)
        costs = [sum((stop - start) ** 2 for _, start, stop in batch.info.spans) for batch in loader]
        return costs[64:]  # The estimate is for after the short blocks that a run starts with.

    assert trial["imbalance"] == {"attention": pytest.approx(imbalance(np.array([*map(attention, range(4))])), abs=0.1)}
    assert f"estimated: {trial['imbalance']['attention']:.2f} for attention" in run(*words).out


def test_buckets_are_estimated_too(tmp_path):
    shards = write_shards(tmp_path, [199], lambda number: {"txt": "."})
    keys = {
        "sources": shards,
        "task": Shaped(),
        "batches_per_epoch": 64,
        "workers": 0,
        "world_size": 4,
        "balance": False,
    }
    loaders = [Loader(**keys, rank=rank) for rank in range(4)]
    control = LoaderControl(loaders[0])
    real = imbalance(np.array([[batch[0][0] for batch in take(loader, 64)] for loader in loaders]))
    assert estimate_imbalance(control, control.layout, 199) == {"pixels": pytest.approx(real, abs=0.15)}
