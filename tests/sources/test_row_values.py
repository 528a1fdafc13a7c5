"""What a row's columns become, alike in shards, manifests and converters."""

import base64
import bz2
import json
import shutil
import unicodedata

import pytest
from PIL import Image

from flamingo_data import Loader, Task
from flamingo_data.common.limits import Limits
from flamingo_data.config.sources import ManifestSourceConfig, TarSourceConfig, TaskConfig
from flamingo_data.errors import BadSample
from flamingo_data.sources.blocks import probe
from flamingo_data.sources.rows.tables import read_table
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import picture, put, read_samples, run_json

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

RED, BLUE = picture(10), picture(200, "PNG")
WAV = b"RIFF\0\0\0\0WAVEfmt "


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))


def lines(folder, *rows):
    return put(folder / "rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def parquet(folder, *rows):
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), folder / "rows.parquet")
    return folder / "rows.parquet"


def opened(shards, task="caption"):
    return TarSourceConfig(shards=shards).open(Limits(), None, TaskConfig(type=task))


def members(source):
    return [record.read() for record in source.read(0, 0, ReadContext())]


class Captions(Task):
    def prepare(self, sample):
        return sample.text()

    def collate(self, examples):
        return examples


def captions(source, **keys):
    with Loader(task=Captions(), sources=[source], batch_size=1, workers=0, **keys) as loader:
        return [text for batch in loader for text in batch], loader.stats()["skipped"]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ({"text": "An article", "caption": "A wall"}, b"A wall"),
        ({"caption": "", "text": "A wall"}, b"A wall"),
        ({"text": "An article", "cap": "A wall"}, b"A wall"),
        ({"txt": "A wall"}, b"A wall"),
    ],
)
@pytest.mark.parametrize("write", [lines, parquet])
def test_shards_manifests_and_the_converter_take_the_same_caption(tmp_path, write, texts, expected):
    put(tmp_path / "a.mpo", RED)
    table = write(tmp_path, {"image": "a.mpo", **texts})
    run_json("convert", "pairs", "--input", table, "--output-dir", tmp_path / "out", "--workers", "1")
    manifest = ManifestSourceConfig(manifest=table).open(Limits(), None)
    samples = [*members(opened(table)), *members(manifest), *read_samples(tmp_path / "out").values()]
    assert [(sample["txt"], sample["jpg"]) for sample in samples] == [(expected, RED)] * 3


def test_the_text_task_takes_the_text(tmp_path):
    [sample] = members(opened(lines(tmp_path, {"image": "a.jpg", "caption": "A wall", "text": "An article"}), "text"))
    assert sample["txt"] == b"An article"


def test_a_folder_s_images_are_told_by_their_content(tmp_path):
    for name, content in {"a.mpo": RED, "a.txt": "A", "b": BLUE, "b.txt": "B", "notes.md": "No image"}.items():
        put(tmp_path / "in" / name, content)
    report = run_json(
        "convert", "pairs", "--input", tmp_path / "in", "--output-dir", tmp_path / "out", "--workers", "1"
    )
    assert read_samples(tmp_path / "out") == {"a": {"jpg": RED, "txt": b"A"}, "b": {"png": BLUE, "txt": b"B"}}
    assert not report["skipped"]


@pytest.mark.parametrize("origin", ["file_name", "image_path", "img_file"])
@pytest.mark.parametrize("column", ["image", "photo"])
def test_an_embedded_image_beats_the_column_of_its_origin(tmp_path, origin, column):
    table = parquet(tmp_path, {origin: "/gone/1.jpg", column: {"bytes": RED, "path": None}, "text": "A wall"})
    [sample] = members(opened(table).with_every_column())
    assert (set(sample), sample["jpg"]) == ({"jpg", "txt", "json"}, RED)
    assert json.loads(sample["json"]) == {origin: "/gone/1.jpg", column: "jpg", "text": "A wall"}


def test_a_mask_does_not_take_the_place_of_the_image(tmp_path):
    put(tmp_path / "1.jpg", RED)
    [sample] = members(opened(parquet(tmp_path, {"image_path": "1.jpg", "mask": BLUE, "text": "A wall"})))
    assert sample["jpg"] == RED


@pytest.mark.parametrize("spell", [str, "data:image/png;base64,{}".format, lambda text: {"bytes": text, "path": "x"}])
def test_base64_becomes_a_member(tmp_path, spell):
    red, blue = (spell(base64.b64encode(image).decode()) for image in (RED, BLUE))
    one, two = members(opened(lines(tmp_path, {"image": red, "text": "A"}, {"images": [blue, red]})))
    assert (one["jpg"], two["0.png"], two["1.jpg"]) == (RED, BLUE, RED)
    assert json.loads(two["json"]) == {"images": ["0.png", "1.jpg"]}


def test_nested_bytes_become_members_and_binary_text_is_text(tmp_path):
    parts = [{"image": {"bytes": RED, "path": None}, "text": None}, {"image": None, "text": "Café?".encode()}]
    row = {"messages": [{"content": parts}], "audio": {"bytes": WAV}, "answer": b"Red.", "caption": b"A wall"}
    [sample] = members(opened(parquet(tmp_path, row), "conversation"))
    parts = [{"image": "messages.0.jpg", "text": None}, {"image": None, "text": "Café?"}]
    named = {"messages": [{"content": parts}], "audio": "audio.wav", "answer": "Red.", "caption": "A wall"}
    assert json.loads(sample["json"]) == named
    assert (sample["messages.0.jpg"], sample["audio.wav"], sample["txt"]) == (RED, WAV, b"A wall")


def test_a_row_of_lines_shows_its_other_columns(tmp_path):
    plain, more = {"id": 1, "image": "a.jpg", "text": "A"}, {"id": 2, "text": "B", "video_clip": "b.mp4"}
    first, second = members(opened(lines(tmp_path, plain, more)))
    assert ("json" in first, json.loads(second["json"])) == (False, more)


def test_a_parquet_source_can_be_read_with_every_column(tmp_path):
    source = opened(parquet(tmp_path, {"image": RED, "text": "A", "options": ["a", "b"]}))
    assert json.loads(members(source.with_every_column())[0]["json"])["options"] == ["a", "b"]


def test_a_first_row_has_the_digest_that_stored_states_hold(tmp_path):
    row = {"id": 1, "caption": "A wall", "text": "An article", "imgs": ["a.jpg"]}
    row |= {"image": b"\xff\xd8red", "parts": [{"x": b"\x89PNG"}]}
    assert probe(opened(parquet(tmp_path, row)), 0, True, ReadContext()).digest == "2050416d"


def test_a_value_that_python_cannot_hold_costs_no_row(tmp_path):
    times = pa.array([1_700_000_000_000_000, 0], pa.timestamp("ms"))
    table = pa.table({"text": ["One", "Two"], "meta": pa.StructArray.from_arrays([times], ["at"]), "at": times})
    pq.write_table(table, path := tmp_path / "rows.parquet")
    assert captions({"shards": path}, evaluate=True) == (["One", "Two"], {})
    assert [row["text"] for row in read_table(path)] == ["One", "Two"]


def test_a_name_that_is_too_long_costs_its_row(tmp_path):
    put(tmp_path / unicodedata.normalize("NFD", "café.jpg"), RED)
    first, second = members(opened(lines(tmp_path, {"image": "x" * 300 + ".jpg"}, {"image": "café.jpg"})))
    assert second["jpg"] == RED
    with pytest.raises(BadSample, match="too long"):
        first["jpg"]


@pytest.mark.parametrize("field", ["alts", "json[alts]", "join[alts]"])
def test_a_list_of_captions_gives_one_of_them(tmp_path, field):
    shards = lines(tmp_path, *({"id": n, "image": "a.jpg", "alts": ["A", None, "B"]} for n in range(12)))
    table = put(tmp_path / "new.csv", "Alts\n\nkey,alts\n" + "".join(f"{n},\"['A', 'B']\"\n" for n in range(12)))
    source = {"shards": shards, "members": {"txt": field}, **({"join": table} if "join" in field else {})}
    assert captions(source, evaluate=True) == (["A"] * 12, {})
    drawn, again = (captions(source, batches_per_epoch=12)[0] for _ in range(2))
    assert (set(drawn), drawn) == ({"A", "B"}, again)


def test_a_named_column_gives_its_text_or_nothing(tmp_path):
    rows = ({"body": body} for body in ('["a", "b"]', float("nan"), [], {"en": "A"}))
    source = {"shards": lines(tmp_path, *rows), "members": {"txt": "body"}}
    assert captions(source, evaluate=True) == (['["a", "b"]'], {"no_txt": 2, "wrong_type:body": 1})


def test_a_folder_with_a_table_s_name_gives_its_parts(tmp_path):
    part = parquet(tmp_path / "out.parquet", {"text": "A"})
    put(part.with_name("_SUCCESS"), "")
    for spec in part.parent, f"{tmp_path}/*.parquet":
        assert opened(spec).locations == [str(part)]


@pytest.mark.skipif(not shutil.which("bzip2"), reason="needs bzip2")
def test_the_advised_pipe_reads_bzip2(tmp_path):
    path = put(tmp_path / "rows.jsonl.bz2", bz2.compress(b'{"text": "A"}\n'))
    [record] = opened(f"pipe:bzip2 -dc {path}").read(0, 0, ReadContext())
    assert (record.key, record.members["txt"]) == ("rows/0", b"A")


@pytest.mark.parametrize("suffix", ["webp", "png"])
def test_an_animation_in_a_manifest_does_not_pass_for_a_still(tmp_path, suffix):
    first, *others = (Image.new("RGB", (32, 32), (level,) * 3) for level in (0, 100, 200))
    first.save(tmp_path / f"still.{suffix}")
    first.save(tmp_path / f"moving.{suffix}", save_all=True, append_images=others)
    source = {"manifest": put(tmp_path / "clips.csv", f"video,text\nmoving.{suffix},Moves\nstill.{suffix},Stays\n")}
    task = {"type": "video", "num_frames": 4, "size": 32}
    with Loader(task=task, sources=[source], batch_size=1, workers=0, evaluate=True) as loader:
        assert ([batch["text"] for batch in loader], loader.stats()["skipped"]) == ([["Stays"]], {"no_video": 1})
