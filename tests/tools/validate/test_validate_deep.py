"""`validate --deep`, on every kind of task and source, and on what the converters write."""

import json
import random
import zipfile

import pytest

from flamingo_data import Loader, Task
from flamingo_data.tools.validate.yields import select
from tests.support.commands import put, refusal, run, run_json
from tests.support.shards import caption_members, document, jpeg, large_jpeg, write_shards


@pytest.fixture(scope="module")
def saved_tokenizer(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def deep(saved_tokenizer, tmp_path):
    def deep(data, *options, **expected):
        if isinstance(data, dict):
            data = put(tmp_path / "config.yaml", json.dumps({"batch_size": 2, "batches_per_epoch": 10, **data}))
        result = run_json("validate", data, "--deep", "--tokenizer", saved_tokenizer, "--jobs", 1, *options, **expected)
        (trial,) = result["deep"]
        return {**result, **trial, **trial["sources"][0]}

    return deep


def test_skips_equal_those_of_a_pass_of_the_loader(deep, tokenizer, saved_tokenizer, tmp_path):
    faults = {
        3: {"txt": "no image"},
        4: {"jpg": b"junk", "txt": "x"},
        8: {"txt": "nor here"},
        9: {"jpg": jpeg(), "txt": " "},
    }
    shards = write_shards(tmp_path, (6, 4), lambda n: faults.get(n) or caption_members(n))
    found = deep(shards, "--batch-size", 2, "--samples-per-epoch", 12)
    loader = Loader(sources=shards, task="caption", tokenizer=tokenizer, batch_size=2, workers=0, evaluate=True)
    assert (found["task"], found["yield"], len(list(loader))) == ("caption", 0.6, 3)
    assert found["skipped"] == loader.stats()["skipped"] == {"no_image": 2, "corrupt_image": 1, "empty_caption": 1}
    assert found["skipped_examples"]["no_image"]["key"] == "3"
    assert found["plans"][0]["passes_per_epoch"] == {"the data": 2.0}
    result = run("validate", shards, "--deep", "--tokenizer", saved_tokenizer, "--jobs", 2)
    assert "6 of 10 accepted (60.0%)" in result.out
    assert f"corrupt_image, first 4 in {tmp_path}/000.tar" in result.out


def page(number):
    """Its two images match at 0.19 + 0.04 * number and at 0.25."""
    return {"json": document(similarity_matrix=[[0, 0.19 + 0.04 * number, 0], [0, 0, 0.25]])}


def test_each_threshold_gives_what_a_run_with_it_gives(deep, tmp_path):
    shards = write_shards(tmp_path, (4,), page)
    task = "{type: mmc4, min_num_images: 2, sim_threshold: %s}"
    rows = deep(shards, "--task", task % 0.21)["thresholds"]
    expected = {0.15: 1, 0.2: 0.75, 0.21: 0.75, 0.22: 0.75, 0.24: 0.5, 0.26: 0, 0.28: 0, 0.3: 0, 0.35: 0}
    assert {row["threshold"]: row["yield"] for row in rows} == expected
    assert rows[0]["images_per_document"] == 2
    assert deep(shards, "--task", task % 0.24)["yield"] == 0.5


def test_a_threshold_of_30_is_a_problem_with_advice(documents, saved_tokenizer):
    words = ["--mmc4_shards", documents, "--mmc4_textsim_threshold", 30, "--tokenizer", saved_tokenizer, "--jobs", 1]
    result = run("validate", *words, "--deep")
    assert result.status == 1
    assert all(text in result.out for text in ("nothing_usable", "0.24", "<- in use", "low_similarity"))


def test_padding_is_that_of_real_batches_and_packing_lowers_it(deep, tokenizer, tmp_path):
    sources = [{"shards": write_shards(tmp_path, (12,), lambda n: {"json": document()})}]
    batch = next(
        iter(Loader(sources=sources, task="mmc4", tokenizer=tokenizer, batch_size=1, workers=0, evaluate=True))
    )
    tokens = int(batch["attention_mask"].sum())
    config = {"task": "mmc4", "sources": sources}
    assert deep(config)["padding"] == pytest.approx({"tokens": 1 - tokens / 256, "image_slots": 4 / 6})
    packed = deep({**config, "packing": {"block_rows": 2}})
    assert packed["padding"] == pytest.approx({"tokens": 1 - 3 * tokens / 256, "image_slots": 0})
    assert packed["plans"][0]["samples_per_epoch"] == 10 * 2 * 3


def test_each_source_of_a_mix_is_tried_with_its_own_task(deep, captions, documents):
    sources = [{"shards": captions, "task": "caption"}, {"shards": documents, "task": "mmc4"}]
    found = deep({"sources": sources}, "--sample", 7)["sources"]
    assert [(each["task"], each["samples"], bool(each["thresholds"])) for each in found] == [
        ("caption", 7, False),
        ("mmc4", 7, True),
    ]


def test_a_selection_has_the_size_asked_for_and_is_not_just_heads():
    chance = random.Random(0)
    for seed in range(200):
        sizes = [chance.choice([0, 1, 5, 300]) for _ in range(chance.randint(1, 40))]
        most = chance.randint(1, 2000)
        selection = select(sizes, most, seed)
        assert sum(len(set(places)) for places in selection.values()) == min(most, sum(sizes))
        assert all(0 <= place < sizes[shard] for shard, places in selection.items() for place in places)
    assert list(select([1000] * 100, 32, 0).values()) == [[250, 750]] * 16


class Fragile(Task):
    def prepare(self, sample):
        return 1 / len(sample.text("label"))


def test_a_users_task_with_renamed_members_and_a_bug(deep, tmp_path):
    sources = [{"shards": write_shards(tmp_path, (4,), lambda n: {"cls": "x" * n}), "members": {"label": "cls"}}]
    config = {"task": f"{__name__}:Fragile", "sources": sources}
    found = deep(config, status=1)
    assert (found["task"], found["skipped"], found["padding"]) == ("Fragile", {"task_error": 1}, {})
    assert "ZeroDivisionError" in found["skipped_examples"]["task_error"]["detail"]
    assert deep({**config, "on_task_error": "skip"})["ok"]


def test_a_damaged_shard_is_tried_up_to_its_fault(deep, tmp_path):
    shards = write_shards(tmp_path, (3, 8), caption_members)
    (tmp_path / "000.tar").unlink()
    put(tmp_path / "001.tar", (tmp_path / "001.tar").read_bytes()[:8000])
    found = deep(shards, "--batch-size", 1, status=1)
    assert (len(found["missing"]), len(found["damaged"]), found["accepted"]) == (1, 1, 2)


def test_what_is_needed_and_missing_is_named(captions, saved_tokenizer, tmp_path):
    assert "--tokenizer" in refusal("validate", captions, "--deep")
    unknown = write_shards(tmp_path, (2,), lambda n: {"npy": b"1"})
    assert "Pass --task" in refusal("validate", unknown, "--deep", "--tokenizer", saved_tokenizer)
    assert "Did you mean 'caption'" in refusal("validate", captions, "--deep", "--task", "captions")


TURNS = [{"from": "human", "value": "<image>\n<image>\nWhat is in this image?"}, {"from": "gpt", "value": "A cat."}]
PAGE = {**document(), "image_info": [{"image_name": "a.jpg"}, {"image_name": "b.jpg"}]}


@pytest.mark.parametrize(
    ("kind", "task", "record"),
    [
        ("pairs", "caption", {"image": "0/a.jpg", "caption": "a cat"}),
        ("mmc4", "mmc4", PAGE),
        ("llava", "conversation", {"image": ["0/a.jpg", "0/b.jpg"], "conversations": TURNS}),
        ("obelics", "interleaved", {"images": ["http://0/a.jpg", None] * 2, "texts": [None, "A cat."] * 2}),
    ],
)
def test_every_converter_writes_what_its_task_reads(deep, tmp_path, kind, task, record):
    for name in ("a", "b"):
        put(tmp_path / f"0/{name}.jpg", large_jpeg())
    source = ["--input", put(tmp_path / "rows.jsonl", f"{json.dumps(record)}\n" * 3)]
    if kind == "mmc4":
        with zipfile.ZipFile(tmp_path / "shard_0.zip", "w") as archive:
            archive.write(source[1], "rows.jsonl")
        source = ["--zip-files", archive.filename]
    run_json("convert", kind, *source, "--image-dir", tmp_path, "--output-dir", tmp_path / "out")
    found = deep(tmp_path / "out", "--batch-size", 1)
    assert (found["task"], found["accepted"], found["notes"], found["batches"]) == (task, 3, {}, 3)


@pytest.mark.parametrize(
    "shape", [{"num_frames": 5, "size": 32}, {"buckets": {"240p": {5: [1.0, 2]}}}], ids=["fixed", "buckets"]
)
def test_video_from_a_manifest(deep, tmp_path, shape):
    pytest.importorskip("av")
    from tests.support.clips import clip

    put(tmp_path / "good.mp4", clip(12, 256, 448))
    put(tmp_path / "cut.mp4", b"not a clip")
    rows = "".join(f"{name}.mp4,a cat,12,256,448,24\n" for name in ("good", "cut", "gone", "good"))
    manifest = put(tmp_path / "clips.csv", "file,caption,num_frames,height,width,fps\n" + rows)
    found = deep({"task": {"type": "video", **shape}, "sources": [{"manifest": str(manifest)}]}, status=1)
    assert (found["samples"], found["accepted"], found["skipped"]["missing_file"]) == (4, 2, 1)
    assert [problem["kind"] for problem in found["problems"]] == ["bad_samples"]
    assert (found["padding"]["video"], found["plans"][0]["samples_per_epoch"]) == (0, 20)


def test_an_energon_folder_with_exclusions(deep, tmp_path):
    write_shards(tmp_path, (4,), caption_members)
    put(tmp_path / "sizes.json", '{"000.tar": 4}')
    sample_type = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    dataset = {"sample_type": sample_type, "field_map": {"image": "jpg", "caption": "txt"}}
    put(tmp_path / ".nv-meta/dataset.yaml", json.dumps(dataset))
    put(tmp_path / ".nv-meta/split.yaml", json.dumps({"split_parts": {"train": ["000.tar"]}, "exclude": ["000.tar/1"]}))
    found = deep({"task": "conversation", "sources": [{"energon": str(tmp_path)}]})
    assert (found["samples"], found["accepted"]) == (3, 3)
