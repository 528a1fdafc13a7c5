"""What `validate` tells of lengths, fields and whole passes, and the folders that it and `preview` take."""

import json
import subprocess
import sys

import pytest

from flamingo_data import Loader
from tests.support.commands import ROOT, put, run, run_json
from tests.support.vlms import make_processor
from tests.tools.inspect.published import llava, png, write_lines


@pytest.fixture(scope="module")
def saved(tokenizer, tmp_path_factory):
    tokenizer.save_pretrained(folder := tmp_path_factory.mktemp("tokenizer"))
    return str(folder)


def texts(path, count):
    return str(write_lines(path, ({"text": "a cat " * (1 + n * 7 % count)} for n in range(count))))


def config_of(folder, **keys):
    return put(folder / "config.yaml", json.dumps({"task": "text", "batch_size": 4, "workers": 0, **keys}))


@pytest.mark.parametrize("packing", [False, {"split_documents": True}])
def test_lengths_are_those_of_a_loader_that_cuts_nothing(tmp_path, saved, packing):
    keys = {"sources": texts(tmp_path / "rows.jsonl", 100), "tokenizer": saved, "epoch_mode": "pass"}
    whole = Loader.from_config(config_of(tmp_path, **keys), evaluate=True)
    lengths = sorted(length for batch in whole for length in batch["attention_mask"].sum(1).tolist())
    config = config_of(tmp_path, **keys, task={"type": "text", "max_tokens": lengths[69]}, packing=packing)
    [found] = run_json("validate", config, "--deep", "--jobs", 1)["deep"][0]["sources"]
    assert found["length"] == {
        **{f"p{rank}": lengths[rank - 1] for rank in (50, 90, 95, 99)},
        "max": lengths[-1],
        "max_tokens": lengths[69],
        "samples_cut": 0.3,
        "tokens_beyond": sum(length - lengths[69] for length in lengths[70:]) / sum(lengths),
    }
    list(cut := Loader.from_config(config))
    assert (found["tokens"], found["labels"]) == tuple(
        cut.stats()[f"{it}_by_source"]["sources[0]"] for it in ("tokens", "labels")
    )


def test_whole_passes_are_forecast_as_the_loader_makes_them(tmp_path, saved):
    small = write_lines(tmp_path / "b.jsonl", [{"text": "a cat"}] * 7 + [{"text": " "}] * 3)
    sources = [
        {"name": "a", "shards": texts(tmp_path / "a.jsonl", 20), "repeat": 0.5},
        {"name": "b", "shards": str(small), "repeat": 5},
    ]
    config = config_of(tmp_path, sources=sources, tokenizer=saved)
    [plain], [deep] = (
        run_json("validate", config, "--jobs", 1, "--steps", 24, *more)["plans"] for more in ([], ["--deep"])
    )
    loader = Loader.from_config(config)
    assert plain["passes_per_epoch"] == deep["passes_per_epoch"] == {"a": 0.5, "b": 5}
    assert (plain["batches_per_rank"], deep["batches_per_rank"]) == (15, len(list(loader)))
    assert deep["samples_per_epoch"] == loader.stats()["delivered"] == 45
    assert (deep["passes_per_run"], deep["heavily_repeated"]) == ({"a": 1, "b": 10}, ["b"])


def test_fields_are_listed_without_torch_and_unused_content_is_a_problem(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [llava(0, image="0.png", mask="1.png")] * 2)
    config = config_of(tmp_path, sources={"name": "chats", "shards": str(rows)}, task="conversation", epoch_mode="pass")
    code = "import sys; from flamingo_data.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, "validate", config], cwd=ROOT, capture_output=True, check=True)
    assert b"metadata: json[id]; unused: mask (the path of an image)" in done.stdout
    assert b"unused_content (1)" in done.stdout


def test_a_folder_and_a_processor_stand_for_a_config(tmp_path):
    make_processor("llava").save_pretrained(processor := tmp_path / "processor")
    write_lines(tmp_path / "data/chats.jsonl", (llava(n, image=f"{n}.png") for n in range(6)))
    texts(tmp_path / "data/books/0.jsonl", 3)
    for n in range(6):
        put(tmp_path / f"data/images/{n}.png", png(n))
    result = run("validate", tmp_path / "data", "--deep", "--processor", processor, "--jobs", 1)
    assert result.status == 0
    for line in "Task conversation on data: 6 of 6", "Task text on books: 3 of 3", "max_tokens 2,048 cuts 0.0%":
        assert line in result.out
    page = run_json(
        "preview", tmp_path / "data", "--processor", processor, "--batches", 3, "--output", tmp_path / "p.html"
    )
    assert page["stats"]["delivered_by_source"] == {"data": 6, "books": 3}
