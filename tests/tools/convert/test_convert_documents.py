"""`convert mmc4`, `convert llava` and `convert obelics`: the layouts that tasks rely on."""

import base64
import hashlib
import io
import json
import os
import random
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from PIL import Image

from tests.support.commands import picture, put, read_samples, refusal, run_json


def convert(folder, kind, source, *options, **expected):
    flag = "--zip_files" if kind == "mmc4" else "--input"
    words = [flag, folder / source, "--image_dir", folder / "images", "--output_dir", folder / "out", "--workers", 1]
    return run_json("convert", kind, *words, *options, **expected), read_samples(folder / "out")


def document(*names):
    return {
        "url": "http://example.com/page",
        "text_list": [f"Sentence é {n}." for n in range(len(names))],
        "image_info": [{"image_name": name, "matched_sim": 0.3} for name in names],
        "similarity_matrix": [[0.3 if a == b else 0.1 for a in names] for b in names],
    }


def put_zip(folder, number, *lines):
    name = f"docs_no_face_shard_{number}_v2.jsonl"
    with zipfile.ZipFile(folder / f"{name}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"__MACOSX/._{name}", "resource fork")
        archive.writestr(name, "\r\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines))
    return folder / f"{name}.zip"


def test_mmc4_takes_the_number_from_the_name_and_keeps_the_bytes(tmp_path):
    for number in (0, 2, 10):
        put_zip(tmp_path, number, document("a.jpg", "gone.jpg"), "", document("b.gif"))
        put(tmp_path / f"images/{number}/a.jpg", picture(number))
        put(tmp_path / f"images/{number}/b.gif", picture(number, "GIF"))
    result, samples = convert(tmp_path, "mmc4", "docs_no_face_shard_{0..10}_v2.jsonl.zip")
    assert list(samples) == [f"{number:05d}_{line:06d}" for number in (0, 2, 10) for line in (0, 2)]
    expected = document("a.jpg", "gone.jpg")
    expected["image_info"][0]["image_base64"] = base64.b64encode(picture(10)).decode()
    assert json.loads(samples["00010_000000"]["json"]) == expected
    assert base64.b64encode(picture(2, "GIF")) in samples["00002_000002"]["json"]
    assert (result["missing_images"], result["skipped"], len(result["missing_inputs"])) == (3, {}, 8)
    assert json.loads((tmp_path / "out/sizes.json").read_text()) == {"00000.tar": 2, "00002.tar": 2, "00010.tar": 2}


def test_mmc4_counts_bad_lines_and_names_that_leave_the_folder(tmp_path):
    put(tmp_path / "images/0/a.jpg", picture(1))
    put(tmp_path / "private.txt", "private")
    odd = {**document("a.jpg"), "text_list": ["\ud83d"]}
    put_zip(tmp_path, 0, "\ufeff" + json.dumps(odd), '{"cut', "[1]", document("../../private.txt"))
    result, samples = convert(tmp_path, "mmc4", "*.zip")
    assert result["skipped"] == {"bad_json": 1, "bad_record": 1}
    assert result["skipped_images"] == {"outside_image_dir": 1}
    assert json.loads(samples["00000_000000"]["json"])["text_list"] == ["\ud83d"]
    assert b"image_base64" not in samples["00000_000003"]["json"]


def test_mmc4_goes_past_a_damaged_zip_and_later_runs_add_to_the_folder(tmp_path):
    for number in range(3):
        put(tmp_path / f"images/{number}/a.jpg", picture(number))
    put_zip(tmp_path, 0, document("a.jpg"))
    damaged = put_zip(tmp_path, 1, document("a.jpg"))
    put(damaged, damaged.read_bytes()[:-30])
    result, samples = convert(tmp_path, "mmc4", ".", status=1)
    assert list(samples) == ["00000_000000"]
    assert damaged.name in result["damaged_inputs"][0]

    put_zip(tmp_path, 1, document("a.jpg"))
    put(tmp_path / "shard_2.jsonl", json.dumps(document("a.jpg")))
    convert(tmp_path, "mmc4", damaged.name)
    convert(tmp_path, "mmc4", "shard_2.jsonl")
    assert json.loads((tmp_path / "out/sizes.json").read_text()) == {f"0000{n}.tar": 1 for n in range(3)}


def test_mmc4_notices_images_that_arrive_later(tmp_path):
    put(tmp_path / "images/0/a.jpg", picture(1))
    source = put_zip(tmp_path, 0, document("a.jpg", "b.jpg"))
    assert convert(tmp_path, "mmc4", source)[0]["missing_images"] == 1
    put(tmp_path / "images/0/b.jpg", picture(2))
    words = ["--zip-files", source, "--image-dir", tmp_path / "images", "--output-dir", tmp_path / "out"]
    assert "--overwrite" in refusal("convert", "mmc4", *words)
    assert convert(tmp_path, "mmc4", source, "--overwrite")[0]["missing_images"] == 0


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["docs.zip"], "Cannot tell the shard number"),
        (["shard_1_v2.zip", "shard_01_v3.zip"], "both shard 1"),
        (["mmc4_7_v2.zip"], "belong in"),
        ([], "Check the path"),
    ],
)
def test_mmc4_refuses_what_it_cannot_number_or_find(tmp_path, names, message):
    put(tmp_path / "images/1/a.jpg", picture(1))
    for name in names:
        put(tmp_path / name, "")
    words = ["--zip-files", tmp_path / "*.zip", "--image-dir", tmp_path / "images", "--output-dir", tmp_path / "out"]
    assert message in refusal("convert", "mmc4", *words)
    assert not (tmp_path / "out").exists()


def test_llava_keeps_turns_and_the_order_of_images(tmp_path):
    put(tmp_path / "images/coco/a.jpg", picture(1))
    put(tmp_path / "images/b.jpg", picture(2, "PNG"))
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": " That. "}]
    named = ["coco/a.jpg", ["b.jpg", "coco/a.jpg"], None, ["b.jpg", "gone.jpg"], [[]], "../chats.json"]
    records = [{"id": "same", "image": image, "conversations": turns} for image in named]
    records += [{"id": 7, "conversations": "text"}, {"video": "a.mp4", "conversations": turns}]
    result, samples = convert(tmp_path, "llava", put(tmp_path / "chats.json", json.dumps(records)))
    assert [json.loads(members.pop("json")) for members in samples.values()] == records[:3]
    assert list(samples.values()) == [{"0.jpg": picture(1)}, {"0.png": picture(2, "PNG"), "1.jpg": picture(1)}, {}]
    assert result["skipped"] == {"bad_record": 2, "missing_image": 1, "outside_image_dir": 1, "video_record": 1}


TURNS = [{"role": "user", "content": "<image>What?"}, {"role": "assistant", "content": "That."}]


@pytest.mark.parametrize("name", ["chats.jsonl", "chats.csv", "chats.parquet", "again.csv"])
def test_llava_reads_mixed_records_as_pandas_saves_them(tmp_path, name):
    pandas, _ = pytest.importorskip("pandas"), pytest.importorskip("pyarrow")
    put(tmp_path / "images/a.jpg", picture(1))
    extras = [
        {"images": ["a.jpg"] * 2, "system": "Be brief."},
        {"videos": []},
        {"videos": ["a.mp4"]},
        {"audio": "a.wav"},
    ]
    table = pandas.DataFrame([{"messages": TURNS, **extra} for extra in extras])
    put(tmp_path / "chats.jsonl", "\n".join(map(json.dumps, table.to_dict("records"))))
    table.to_csv(tmp_path / "chats.csv")
    table.to_parquet(tmp_path / "chats.parquet")
    pandas.read_parquet(tmp_path / "chats.parquet").to_csv(tmp_path / "again.csv", na_rep="nan")
    result, samples = convert(tmp_path, "llava", name)
    assert [list(members) for members in samples.values()] == [["json", "0.jpg", "1.jpg"], ["json"]]
    records = [json.loads(members["json"]) for members in samples.values()]
    fields = [(record["conversations"], record["system"], record["videos"]) for record in records]
    assert fields == [(TURNS, "Be brief.", None), (TURNS, None, [])]
    assert result["skipped"] == {"video_record": 1, "audio_record": 1}


@pytest.mark.parametrize("column", ["img", "image_path", "image_file", "image_paths", "file_name"])
def test_llava_finds_an_image_under_its_other_names(tmp_path, column):
    put(tmp_path / "images/a.jpg", picture(1))
    records = [{column: "a.jpg", "texts": [{"user": "What?", "assistant": "That."}]}]
    _, samples = convert(tmp_path, "llava", put(tmp_path / "chats.json", json.dumps(records)))
    assert [members["0.jpg"] for members in samples.values()] == [picture(1)]


def test_llava_never_turns_a_chat_about_a_file_into_plain_text(tmp_path):
    put(tmp_path / "images/a.jpg", picture(1))
    extras = [{"video_path": "a.mp4"}, {"file_name": "a.MP4"}, {"audio_path": "a.wav"}, {"image_url": "http://x/a.jpg"}]
    extras += [{"messages": [{**TURNS[0], **own}]} for own in ({"images": ["a.jpg"]}, {"content": "<img>a.jpg</img>"})]
    records = [{"messages": TURNS, **extra} for extra in [*extras, {"file_name": "notes.pdf"}, {"img": "a.jpg"}]]
    result, samples = convert(tmp_path, "llava", put(tmp_path / "chats.json", json.dumps(records)))
    assert [list(members) for members in samples.values()] == [["json"], ["json", "0.jpg"]]
    assert result["skipped"] == {"video_record": 2, "audio_record": 1, "missing_image": 1, "bad_record": 2}


def test_llava_gives_the_task_a_tables_flags_and_tools_as_values(tmp_path):
    (tmp_path / "images").mkdir()
    rows = ["messages\tkto_tag\ttools", f"{TURNS}\tFalse\t[{{'name': 'f'}}]", f"{TURNS}\tTRUE\tnan"]
    _, samples = convert(tmp_path, "llava", put(tmp_path / "chats.tsv", "\n".join(rows)))
    records = [json.loads(members["json"]) for members in samples.values()]
    assert [(each["kto_tag"], each["tools"]) for each in records] == [(False, [{"name": "f"}]), (True, None)]


def test_llava_finds_the_images_that_parts_name(tmp_path):
    put(tmp_path / "images/a.jpg", picture(1))
    parts = [
        {"type": "image", "image": "a.jpg"},
        {"type": "image_url", "image_url": {"url": "a.jpg"}},
        {"type": "video"},
    ]
    records = [{"messages": [{"role": "user", "content": [part]}, TURNS[1]]} for part in parts]
    result, samples = convert(tmp_path, "llava", put(tmp_path / "chats.json", json.dumps(records)))
    assert [members["0.jpg"] for members in samples.values()] == [picture(1)] * 2
    assert result["skipped"] == {"video_record": 1}


@pytest.mark.parametrize("folder", ["images", "images/docs_no_face_shard_3_v2_images"])
def test_mmc4_finds_images_where_its_downloader_puts_them(tmp_path, folder):
    put(tmp_path / folder / "a.jpg", picture(1))
    _, samples = convert(tmp_path, "mmc4", put_zip(tmp_path, 3, document("a.jpg")))
    assert base64.b64encode(picture(1)) in samples["00003_000000"]["json"]


def test_obelics_reads_lists_as_pandas_writes_them(tmp_path):
    put(tmp_path / "images/a.jpg", picture(1))
    rows = "images,texts\n['http://x/a.jpg' None ''],[nan 'First.' 1984]\n"
    _, samples = convert(tmp_path, "obelics", put(tmp_path / "rows.csv", rows))
    stored = json.loads(samples["000000000"]["json"])
    assert (stored["images"], stored["texts"]) == (["0.jpg", None, None], [None, "First.", "1984"])


URLS = ["https://a.example/x/one%20.jpg", "http://b.example/gone.jpg", "https://b.example/two.png?w=2"]
ROW = {
    "images": [URLS[0], None, URLS[1], None, URLS[2]],
    "texts": [None, "First.", None, "Second.", None],
    "metadata": json.dumps([{"src": URLS[0]}, None, {"src": URLS[1]}, None, {"src": URLS[2]}]),
    "general_metadata": '{"url": "https://a.example/"}',
}
FILES = {
    "sha256": [hashlib.sha256(url.encode()).hexdigest() + ".jpg" for url in URLS[::2]],
    "md5": [hashlib.md5(url.encode()).hexdigest() for url in URLS[::2]],
    "path": ["a.example/x/one .jpg", "b.example/two.png?w=2"],
    "name": ["one .jpg", "two.png"],
    "img2dataset": ["00000/000000000.jpg", "00000/000000002.jpg"],
    "table": ["p.jpg", "q.jpg"],
}


@pytest.mark.parametrize("naming", FILES)
def test_obelics_finds_downloads_and_closes_gaps(tmp_path, naming):
    for url, name, image in zip(URLS[::2], FILES[naming], (picture(1), picture(2, "PNG"))):
        path = put(tmp_path / "images" / name, image)
        if naming == "img2dataset":
            put(path.with_suffix(".json"), json.dumps({"url": url}))
    table = put(tmp_path / "files.csv", f"URL,path\n{URLS[0]},p.jpg\n{URLS[2]},q.jpg\n")
    options = ["--image-table", table] if naming == "table" else []
    result, samples = convert(tmp_path, "obelics", put(tmp_path / "rows.jsonl", json.dumps(ROW)), *options)
    stored = json.loads(samples["000000000"].pop("json"))
    assert samples == {"000000000": {"0.jpg": picture(1), "1.png": picture(2, "PNG")}}
    assert json.loads(stored.pop("metadata")) == [{"src": URLS[0]}, None, {"src": URLS[2]}]
    assert stored == {
        "images": ["0.jpg", None, "1.png"],
        "texts": [None, "First.\n\nSecond.", None],
        "urls": [URLS[0], None, URLS[2]],
        "general_metadata": ROW["general_metadata"],
    }
    assert result["skipped_images"] == {"missing_image": 1}


def test_obelics_reads_parquet_and_never_guesses_between_equal_names(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for name in ("logo.png", "only.png"):
        put(tmp_path / "images" / name, picture(1, "PNG"))
    rows = [
        {"images": ["http://a/logo.png", None, "http://a/only.png"], "texts": [None, "A", None]},
        {"images": ["http://b/logo.png"], "texts": [None]},
        {"images": [None], "texts": [None]},
        {"images": [None], "texts": ["A", "B"]},
    ]
    parquet.write_table(arrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    result, samples = convert(tmp_path, "obelics", "*.parquet")
    assert [json.loads(members["json"])["urls"] for members in samples.values()] == [[None, "http://a/only.png"]]
    assert result["skipped"] == {"bad_record": 2, "empty_document": 1}


def test_obelics_says_how_it_looked_for_images(tmp_path):
    put(tmp_path / "images/unrelated.jpg", picture(1))
    rows = put(tmp_path / "rows.jsonl", json.dumps(ROW))
    words = [
        "convert",
        "obelics",
        "--input",
        rows,
        "--image-dir",
        tmp_path / "images",
        "--output-dir",
        tmp_path / "out",
    ]
    assert "--image-table" in refusal(*words)
    assert "Did you mean 'sha256'" in refusal(*words, "--image-names", "sha265")


PEER = """
import json, sys, types
import torch
import data

class Tokenizer:
    eos_token, additional_special_tokens, additional_special_tokens_ids = "", ["<image>"], [1]
    def __call__(self, text, **options):
        rows = [[1 if word == "<image>" else 2 for word in each.replace("<image>", " <image> ").split()]
                for each in ([text] if isinstance(text, str) else text)]
        ids = torch.tensor([row + [0] * (256 - len(row)) for row in rows])
        return {"input_ids": ids, "attention_mask": ids > 0}

def redness(image):
    return torch.full((3, 224, 224), float(image.resize((1, 1)).getpixel((0, 0))[0]))

args = types.SimpleNamespace(
    laion_shards=sys.argv[1], mmc4_shards=sys.argv[2], batch_size_laion=2, batch_size_mmc4=2, workers=1, seed=0,
    world_size=1, train_num_samples_laion=4, train_num_samples_mmc4=4, mmc4_textsim_threshold=0.24,
    mmc4_min_num_images=1, mmc4_max_num_images=2,
)
found = {"sizes": data.get_dataset_size(args.laion_shards)}
for kind in ("image_text", "mmc4"):
    batches = data.get_data(args, redness, Tokenizer(), kind).dataloader
    found[kind] = sorted(round(red / 40) for images, _ in batches for red in images[..., 0, 0, 0].flatten().tolist())
print(json.dumps(found))
"""


@pytest.mark.peers
def test_openflamingo_reads_converted_shards(tmp_path):
    peer = Path(os.environ["FLAMINGO_PEERS"]) / "of"
    for n in range(4):  # Noisy, because OpenFlamingo drops images under 10 kB.
        noise, file = Image.frombytes("L", (200, 200), random.Random(n).randbytes(40_000)), io.BytesIO()
        Image.merge("RGB", (Image.new("L", (200, 200), 40 * (n + 1)), noise, noise)).save(file, "PNG" if n else "JPEG")
        put(tmp_path / f"images/3/{n}.jpg", file.getvalue())
        put(tmp_path / f"images/3/{n}.txt", f"caption {n}")
    put_zip(tmp_path, 3, *(document(f"{n}.jpg", "gone.jpg", "0.jpg" if n else "1.jpg") for n in range(4)))
    convert(tmp_path, "mmc4", "*.zip")
    run_json(
        "convert", "pairs", "--input", tmp_path / "images", "--output-dir", tmp_path / "pairs", "--samples-per-shard", 2
    )

    command = [sys.executable, "-c", PEER, "{00000..00001}.tar", f"{tmp_path}/out/00003.tar"]
    path = os.pathsep.join([str(peer), str(peer / "open_flamingo/train")])
    # OpenFlamingo looks for sizes.json in the working directory.
    done = subprocess.run(
        command, cwd=tmp_path / "pairs", env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "sizes": [4, 2],
        "image_text": [1, 2, 3, 4],
        "mmc4": [1, 1, 1, 1, 2, 2, 3, 4],
    }
