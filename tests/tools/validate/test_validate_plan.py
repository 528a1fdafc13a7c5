"""`validate` with a cluster's numbers: what it predicts is what the loaders do."""

import json
from types import SimpleNamespace

import pytest

from flamingo_data import Loader, get_data
from flamingo_data.errors import FlamingoDataError
from tests.support.commands import put, refusal, run, run_json
from tests.support.shards import caption_shards


def validate(*words, **expected):
    return run_json("validate", *words, "--jobs", 1, **expected)


def config_file(folder, **keys):
    return put(folder / "config.yaml", json.dumps(keys))


def test_an_epoch_worked_out_by_hand(captions):
    words = [captions, "--world-size", 3, "--workers", 4, "--batch-size", 8, "--samples-per-epoch", 100]
    (plan,) = validate(*words)["plans"]
    assert (plan["batches_per_rank"], plan["samples_per_epoch"], plan["lanes"]) == (8, 192, 12)
    assert plan["passes_per_epoch"] == {"the data": 192 / 80}
    assert plan["resume_world_sizes"] == [1, 2, 3, 4, 6, 12]
    assert plan["fewer_shards_than_lanes"] == {"the data": 4}
    assert "world sizes 1, 2, 3, 4, 6, 12" in run("validate", *words, "--jobs", 1).out


@pytest.mark.parametrize(
    ("world_size", "workers", "batch_size", "samples"), [(1, 0, 7, 80), (2, 3, 4, 1000), (5, 2, 6, 1)]
)
def test_batches_are_those_of_get_data(captions, tokenizer, world_size, workers, batch_size, samples):
    flags = {"laion_shards": captions, "batch_size_laion": batch_size, "train_num_samples_laion": samples}
    flags.update(world_size=world_size, workers=workers)
    loader = get_data(SimpleNamespace(**flags, rank=0), None, tokenizer, "image_text").dataloader
    (plan,) = validate(*(f"--{name}={value}" for name, value in flags.items()))["plans"]
    assert (plan["batches_per_rank"], plan["samples_per_epoch"]) == (loader.num_batches, loader.num_samples)


def test_a_state_loads_on_exactly_the_listed_world_sizes(captions, tokenizer, tmp_path):
    sources = {"shards": captions}
    config = config_file(tmp_path, task="caption", sources=sources, batch_size=6, batches_per_epoch=2, workers=0)
    states = [Loader.from_config(config, tokenizer, rank=rank, world_size=2).state_dict() for rank in range(2)]

    def resumes(world_size):
        try:
            Loader.from_config(config, tokenizer, rank=0, world_size=world_size).load_state_dict(states)
        except FlamingoDataError:
            return False
        return True

    assert validate(config, "--world-size", 2)["plans"][0]["resume_world_sizes"] == list(filter(resumes, range(1, 9)))


def test_unequal_loaders_fail_and_the_suggested_number_makes_them_equal():
    words = ["--batch-size-laion", 64, "--batch-size-mmc4", 32, "--train-num-samples-mmc4", 125_000]
    words += ["--world-size", 64, "--workers", 4, "--train-num-samples-laion"]
    result = validate(*words, 500_000, status=1)
    assert (result["equal_batches"], [plan["batches_per_rank"] for plan in result["plans"]]) == (False, [124, 64])
    assert "--train_num_samples_laion 262144" in result["problems"][0]["detail"]
    assert validate(*words, 262_144)["equal_batches"] is True


def test_a_config_is_planned_by_weight_without_its_tokenizer(captions, documents, tmp_path):
    sources = [
        {"name": "captions", "shards": captions, "weight": 3},
        {"name": "pages", "shards": documents, "task": "mmc4"},
        {"shards": "/nowhere/0.tar", "weight": 0},
    ]
    config = config_file(tmp_path, task="caption", sources=sources, batch_size=4, batches_per_epoch=10, workers=3)
    result = validate("--config", config, "--world-size", 2)
    assert (result["shards"], result["samples"], result["plans"][0]["batches_per_rank"]) == (8, 120, 10)
    assert result["plans"][0]["passes_per_epoch"] == {"captions": 60 / 80, "pages": 20 / 40}


def test_a_config_without_an_epoch_length_needs_sizes(tokenizer, tmp_path):
    sources = [{"shards": caption_shards(tmp_path, (5, 4))}]
    config = config_file(tmp_path, task="caption", sources=sources, batch_size=2, workers=4)
    assert validate(config, status=1)["problems"][0]["kind"] == "no_epoch_length"
    (plan,) = validate(config, "--write-sizes")["plans"]
    assert plan["batches_per_rank"] == len(Loader.from_config(config, tokenizer)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--world-size 4", "--batch-size"),
        ("--batch-size 4 --world-size 2 --lanes 3", "Valid lanes: 2, 4, 8"),
        ("--batch-size 4 --workers -1", "at least 0"),
        ("--sample 5", "Add --deep"),
        ("config.yaml", "exactly one of"),
        ("--batch-size-mmc4 2", "--train-num-samples-mmc4"),
    ],
)
def test_settings_that_do_not_fit_are_refused(captions, options, message):
    assert message in refusal("validate", captions, *options.split())


def test_a_mistyped_config_key_gets_the_nearest(captions, tmp_path):
    assert "Did you mean 'batch_size'" in refusal("validate", config_file(tmp_path, sources=captions, batchsize=2))


def test_a_configs_processes_do_not_stand_in_the_way(captions, tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    config = config_file(tmp_path, task="caption", sources=captions, batch_size=2, batches_per_epoch=1, processes=4)
    assert validate(config, "--workers", 2, "--deep", "--sample", 2, "--tokenizer", tmp_path / "tokenizer")["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(("mix_by", "packing"), [("samples", True), ("tokens", False), ("tokens", True)])
def test_the_passes_of_a_run_follow_its_schedule_and_its_tokens(tmp_path, tokenizer, mix_by, packing):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    sources = []
    for name, words, weight in ("short", 3, {0: 9, 100: 1}), ("long", 30, 1):
        lines = "\n".join([json.dumps({"text": "cat " * words})] * 100)
        sources.append({"name": name, "shards": str(put(tmp_path / f"{name}.jsonl", lines)), "weight": weight})
    keys = {"sources": sources, "task": {"type": "text", "max_tokens": 100}, "tokenizer": str(tmp_path / "tokenizer")}
    keys |= {"batch_size": 4, "batches_per_epoch": 300, "workers": 0, "mix_by": mix_by}
    config = config_file(tmp_path, **keys, packing=packing and {"block_rows": 4})
    (plan,) = validate(config, "--deep", "--steps", 300)["plans"]
    with Loader.from_config(config) as loader:
        list(loader)
        assert plan["passes_per_run"] == pytest.approx(loader.progress(), rel=0.15)
    assert "short" in plan["heavily_repeated"]
