"""What `inspect` says of a folder, and what it does with data that is odd."""

import gzip
import json
import random
import subprocess
import sys

import psutil
import pytest

from flamingo_data import Loader
from flamingo_data.config.files import read_config
from tests.support.archives import write_archive
from tests.support.commands import ROOT, put, refusal, run, run_json
from tests.support.counting import Meter
from tests.support.shards import caption_members, write_shards
from tests.tools.inspect.published import llava, png, write_lines


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def chats(path, count=3, prefix="", **more):
    return write_lines(path, ({**llava(n, image=f"{prefix}{n}.png"), **more} for n in range(count)))


def pictures(folder, count=3):
    return [put(folder / f"{n}.png", png(n)) for n in range(count)]


def delivered(tokenizer):
    with Loader.from_config("data.yaml", tokenizer, workers=0, image_processor={"size": 28}) as loader:
        list(loader)
        assert not loader.stats()["skipped"]
        return loader.stats()["delivered_by_source"]


def test_it_tells_what_it_found_and_what_to_do_next_without_torch(data, tokenizer):
    chats(data / "chats/train.jsonl")
    chats(data / "chats/val.jsonl")
    pictures(data / "chats/images")
    write_shards(data / "laion", [5, 5, 5], caption_members)
    put(data / "subset.npy", b"")
    put(data / "README.md", "")
    code = "import sys; from flamingo_data.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"
    words = [sys.executable, "-c", code, "inspect", data, "--output", data.parent / "data.yaml"]
    out = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    for line in (
        "chats: task conversation, 3 samples in 1 file",
        "splits: train (1 file), validation (1 file)",
        f"images: 1 in a sample, loose in {data}/chats/images",
        "| user: [image 0.png] What?\n  | assistant: cat 0.",
        "laion: task caption, 15 samples in 3 files",
        f"Not placed:\n  {data}/subset.npy\n    No source reads such files.\n\n",
        "processor: HuggingFaceTB",
        "flamingo-data preview",
    ):
        assert line in out
    assert read_config("data.yaml")["sources"][1]["shards"] == f"{data}/laion/{{000..002}}.tar"
    assert delivered(tokenizer) == {"chats": 3, "laion": 15}
    assert "--processor" in refusal("preview", "data.yaml")


def test_it_writes_only_where_it_is_told_to(data):
    write_shards(data, [2], caption_members)
    assert "task: caption" in run("inspect", "data").out
    mine = put(data.parent / "data.yaml", "mine")
    assert "--overwrite" in refusal("inspect", "data", "--output", mine)
    assert mine.read_text() == "mine"
    assert run_json("inspect", "data", "--output", mine, "--overwrite")["config"] == read_config(mine)
    assert "hf://datasets/owner/name" in refusal("inspect", "owner/name")
    assert run("inspect", put(data / "empty/README.md", "").parent, "--output", "none.yaml").status == 1
    assert sorted(path.name for path in data.parent.iterdir()) == ["data", "data.yaml"]


NAMES = ["no", "1e6", "a: b #c", "x\nseed: 1", "y\u2028seed: 1", "{0..1}", "[a]*", "${HOME}", "a::b", "é '\"\\"]


def test_names_from_the_data_stay_text_and_unused_content_is_ignored_in_words(data, tokenizer):
    for name in NAMES:
        field = name.replace("[", "").replace("]", "")
        for part in 0, 1:
            chats(data / name / f"{part}.jsonl", **{field: "mask.png"})
        pictures(data / name)
    found = run_json("inspect", "data", "--output", "data.yaml")
    assert read_config("data.yaml") == found["config"]
    assert "# It ignores 'no', which holds the path of an image." in (data.parent / "data.yaml").read_text()
    assert delivered(tokenizer) == dict.fromkeys(NAMES, 6)


@pytest.mark.parametrize(
    ("row", "task", "members"),
    [
        ({"content": "Some words.", "lang": "en"}, "text", {"txt": "json[content]"}),
        ({"Shot": "0.png", "text": "A cat."}, "caption", {"jpg": "shot"}),
        ({"filepath": "0.png", "title": "A cat."}, "caption", {"jpg": "filepath", "txt": "json[title]"}),
        ({"image": "0.png", "caption": "A cat.", "question": "What?", "answer": "A cat"}, "conversation", None),
    ],
)
def test_the_task_follows_from_the_fields_and_a_guess_is_named(data, tokenizer, row, task, members):
    write_lines(data / "rows.jsonl", [row] * 3)
    pictures(data)
    [source] = run_json("inspect", "data", "--output", "data.yaml")["config"]["sources"]
    assert (source["task"], source.get("members")) == (task, members)
    assert ("# A guess" in (data.parent / "data.yaml").read_text()) == bool(members)
    assert delivered(tokenizer) == {"data": 3}


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (json.dumps({"URL": "https://a.test/1.jpg?w=3", "TEXT": "A cat."}), "URLs"),
        (json.dumps({"images": ["https://a.test/1.png", None], "texts": [None, "A cat."]}), "convert obelics"),
        (json.dumps({"riddle": "What is it?", "key_word": "A cat."}), "No task reads samples of riddle, key_word"),
        (json.dumps({"conversations": [{"from": "nobody", "value": "x"}]}), "wrong_roles"),
        ("not JSON", "cannot be read"),
        ("", "empty"),
    ],
)
def test_what_no_task_reads_is_not_placed(data, content, why):
    put(data / "rows.jsonl", content)
    found = run_json("inspect", "data", status=1)
    assert (found["data_sets"], found["config"]) == ([], None)
    assert why in found["unplaced"][0]["why"]


def test_sets_that_cannot_be_used_stand_in_comments(data, tokenizer):
    write_shards(data / "good", [2], caption_members)
    write_shards(data / "bench/test", [2], caption_members)
    chats(data / "lost/rows.jsonl", prefix="gone/")
    chats(data / "nosy/rows.jsonl", prefix=f"{data.parent}/private/")
    pictures(data.parent / "private")
    for image in pictures(data / "photos"):
        put(image.with_suffix(".txt"), "A cat.")
    found = run_json("inspect", "data", "--output", "data.yaml")
    problems = {each["name"]: each["problem"] for each in found["data_sets"]}
    assert ("training" in problems["bench"], "'gone/0.png'" in problems["lost"], "trust" in problems["nosy"]) == (
        True,
    ) * 3
    assert "convert pairs" in found["unplaced"][0]["why"]
    assert "  # - name: nosy\n" in (data.parent / "data.yaml").read_text()
    assert delivered(tokenizer) == {"good": 2}


def test_numbered_files_with_media_of_their_own_are_sets_of_their_own(data, tokenizer):
    for part in 1, 2:
        chats(data / f"ocr_{part}.jsonl")
        pictures(data / f"ocr_{part}_images")
    sources = run_json("inspect", "data", "--output", "data.yaml")["config"]["sources"]
    assert [each["media_root"] for each in sources] == [f"{data}/ocr_{part}_images" for part in (1, 2)]


@pytest.mark.parametrize("video", ["clip", ["clip/0.png", "clip/1.png"]])
def test_the_frames_of_a_video_are_found(data, video):
    write_lines(data / "labels/license_plates.jsonl", [llava(0, video=video)])
    pictures(data / "frames/clip")
    [source] = run_json("inspect", "data")["config"]["sources"]
    assert source["media_root"] == f"{data}/frames"


def test_a_held_out_archive_with_the_same_names_is_left_out_and_none_is_unpacked(data, tokenizer):
    chats(data / "train.jsonl")
    for split in "train", "val":
        write_archive(data / f"{split}.tar.gz", {f"{n}.png": png(n) for n in range(3)})
    [source] = run_json("inspect", data / "train.jsonl", "--output", "data.yaml")["config"]["sources"]
    assert source["media_root"] == f"{data}/train.tar.gz"
    assert not (data.parent / "indexes").exists()
    assert delivered(tokenizer) == {"data": 3}


def test_an_energon_folder_is_one_source(data, tokenizer):
    write_shards(data / "parts", [2, 3], caption_members)
    sample_type = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    put(
        data / ".nv-meta/dataset.yaml",
        json.dumps({"sample_type": sample_type, "field_map": {"image": "jpg", "caption": "txt"}}),
    )
    put(data / ".nv-meta/split.yaml", json.dumps({"split_parts": {"train": ["parts/001.tar"]}}))
    assert run_json("inspect", "data", "--output", "data.yaml")["config"]["sources"][0]["energon"] == str(data)
    assert delivered(tokenizer) == {"data": 3}


@pytest.mark.slow
def test_a_large_set_is_estimated_from_a_little_of_it(data, monkeypatch):
    rows = "".join(json.dumps({"text": f"{n:05} " + "word " * 200}) + "\n" for n in range(20_000))
    put(data / "0.jsonl", rows)
    for shard in range(1, 40):
        (data / f"{shard}.jsonl").symlink_to("0.jsonl")
    monkeypatch.setattr("flamingo_data.tools.inspect.data_sets._MOST_BYTES_TO_COUNT", len(rows))
    server = Meter(data)
    try:
        found = run_json("inspect", f"{server.url}/{{0..39}}.jsonl")
    finally:
        server.stop()
    assert (found["data_sets"][0]["samples"], found["data_sets"][0]["is_exact"]) == (800_000, False)
    assert found["config"]["batches_per_epoch"] == 200_000


@pytest.mark.parametrize("name", ["rows.json", "rows.jsonl", "rows.csv", "rows.jsonl.gz"])
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts the bytes that the process reads")
def test_a_large_file_is_not_read_through(data, name):
    chance = random.Random(0)
    texts = [f"A {chance.randbytes(200).hex()}" for _ in range(400)] * 150
    rows = [f'{{"text": "{text}"}}' for text in texts]
    content = {"json": f"[{','.join(rows)}]", "csv": "\n".join(["text", *texts])}.get(
        name[5:], "\n".join(rows)
    ).encode()
    if name.endswith("gz"):
        content = gzip.compress("\n".join([*rows[:400], ""]).encode()) * 150
    put(data / name, content)
    before = psutil.Process().io_counters().read_chars
    [found] = run_json("inspect", "data")["data_sets"]
    assert psutil.Process().io_counters().read_chars - before < len(content) / 2
    assert found["samples"] == pytest.approx(60_000, rel=0.2)


def test_validate_takes_a_folders_tars_for_the_files_of_its_rows(data, tmp_path, tokenizer):
    chats(data / "chats.jsonl")
    write_archive(data / "images.tar", {f"{n}.png": png(n) for n in range(3)})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert "3 of 3 accepted" in run("validate", data, "--deep", "--jobs", 1, "--tokenizer", "tokenizer").out
