import csv
import functools
import json
import pickle
import shutil
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pyarrow
import pyarrow.parquet
import pytest

from flamingo_data.common import checks
from flamingo_data.common.limits import Limits
from flamingo_data.config.sources import ManifestSourceConfig
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import put

ROWS = [
    {"file": "a.mp4", "captions": ["A café, at night", 'It\'s "late"'], "fps": 29.97, "height": 1080, "cut": [0, 9]},
    {"file": "sub/b c.MOV", "captions": ["[music] 猫"], "fps": 24.0, "height": 720, "cut": [5, 20]},
]


def source(path, **options):
    return checks.validate(ManifestSourceConfig, {"manifest": path, **options}).open(Limits(), None)


def records(shards):
    return [record for shard in range(len(shards)) for record in shards.read(shard, 0, ReadContext())]


def rows(shards):
    return [json.loads(record.read()["json"]) for record in records(shards)]


def write_csv(path, table, encoding="utf-8", **dialect):
    with open(path, "w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(table[0]), **dialect)
        writer.writeheader()
        writer.writerows(table)
    return path


@pytest.fixture
def folder(tmp_path):
    for row in ROWS:
        put(tmp_path / "data" / row["file"], b"clip")
    return tmp_path / "data"


def test_every_format_gives_the_same_records(folder):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "m.parquet")
    put(folder / "m.json", json.dumps(ROWS, indent=2))
    put(folder / "m.jsonl", "\n".join(map(json.dumps, ROWS)))
    write_csv(folder / "m.csv", ROWS)
    write_csv(folder / "m.txt", ROWS, "utf-16", delimiter="\t")
    for name in ("m.parquet", "m.json", "m.jsonl", "m.csv", "m.txt"):
        shards = pickle.loads(pickle.dumps(source(folder / name)))
        assert rows(shards) == ROWS
        found = [(record.key, record.problem, record.read()["path"].path()) for record in records(shards)]
        assert found == [("000000", None, folder / "a.mp4"), ("000001", None, folder / "sub/b c.MOV")]


def test_a_spreadsheets_numbers_headers_and_paths(folder):
    text = "\ufeffPath; Num Frames ;FPS;Text\r\nsub\\b c.MOV ;1.080;29,97;[music] plays\r\n;;;\r\na.mp4;9.0;50/2;12\r\n"
    shards = source(put(folder / "m.csv", text))
    assert [(row["num_frames"], row["fps"], row["text"]) for row in rows(shards)] == [
        (1080, 29.97, "[music] plays"),
        (9, 25, "12"),
    ]
    assert not any(record.problem for record in records(shards))


def test_numbers_written_as_text(folder):
    row = {"file": "a.mp4", "fps": "２９．９７", "cut": ["0", "9"], "resolution": {"height": "1 080"}, "width": "wide"}
    (read,) = rows(source(put(folder / "m.json", json.dumps([row]))))
    assert read == {**row, "fps": 29.97, "cut": [0, 9], "resolution": {"height": 1080}}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_combine_list_joins_tables_with_their_folders(folder, tmp_path, encoding):
    put(tmp_path / "one.json", json.dumps([{"path": "a.mp4", "cap": ["x"], "resolution": {"height": 4, "width": 6}}]))
    put(tmp_path / "two, too.jsonl", json.dumps({"path": "b c.MOV", "cap": "y"}))
    text = f'data, one.json\r\n\r\n{folder}/sub,"two, too.jsonl"'
    shards = source(put(tmp_path / "data.txt", text.encode(encoding)))
    assert [record.read()["path"].path() for record in records(shards)] == [folder / row["file"] for row in ROWS]
    assert rows(shards)[0] == {"file": "a.mp4", "cap": ["x"], "resolution": {"height": 4, "width": 6}}


def test_runs_of_rows_are_shards_that_resume_at_any_record(folder):
    shards = source(write_csv(folder / "m.csv", [{"id": "a.mp4"}] * 10), rows_per_shard=4, file_column="ID")
    assert (len(shards), shards.count_samples(ReadContext())) == (3, 10)
    assert [int(record.key) for record in records(shards)] == list(range(10))
    assert shards.label(2).endswith("m.csv (rows 8-9)")
    third = list(shards.read(1, 0, ReadContext()))[2]
    assert [record.key for record in shards.read(1, third.offset, ReadContext())] == ["000006", "000007"]


def test_the_fingerprint_follows_the_order_and_not_the_folder(folder, tmp_path):
    first = source(write_csv(folder / "m.csv", ROWS))
    moved = source(shutil.copytree(folder, tmp_path / "moved") / "m.csv")
    assert first.fingerprint() == moved.fingerprint()
    assert [record.size for record in records(first)] == [record.size for record in records(moved)]
    assert first.fingerprint() != source(folder / "m.csv", rows_per_shard=1).fingerprint()
    assert first.fingerprint() != source(write_csv(folder / "m.csv", ROWS[::-1])).fingerprint()


def test_a_rows_file_is_only_ever_a_name(folder):
    names = ["gone.mp4", None, "sub", 7, "a\0.mp4", "\ud83d.mp4", "x" * 5000, f"pipe:touch {folder}/ran #.jpg"]
    table = [*({"file": name} for name in names), {"file": "a.mp4", "file_rejected": "gone.mp4"}]
    found = records(source(put(folder / "m.json", json.dumps(table))))
    assert [record.problem.reason for record in found] == ["missing_file"] * len(table)
    assert all(record.read() for record in found)
    assert not (folder / "ran").exists()


def test_an_image_row_reads_like_a_tars_sample(folder, tmp_path):
    put(folder / "c.JPG", b"image")
    (record,) = records(source(put(tmp_path / "m.csv", "path,text\nc.JPG,a cat"), data_folder=folder))
    assert (record.read()["jpg"], record.read()["txt"]) == (b"image", b"a cat")


def test_clips_may_be_in_a_store(folder, tmp_path):
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            manifest = put(tmp_path / "m.csv", "file\nsub/b c.MOV\ngone.mp4")
            there, gone = records(source(manifest, data_folder=f"http://127.0.0.1:{server.server_port}"))
            assert there.read()["mov"] == b"clip"
            with pytest.raises(BadSample, match="missing_file"):
                gone.read()["mp4"]
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("name,text\na.mp4,x", {}, "no column named 'file' or 'path'"),
        ("file,text\n", {}, "has no rows"),
        ("data,gone.json", {}, "Cannot read .*gone.json"),
        ("a,b,gone.json", {}, "line 1 must be 'folder,annotation_file'"),
        ("file\na.mp4", {"data_folder": "no/such/folder"}, "is not a folder"),
        ("file\na.mp4", {"data_folder": "pipe:cat"}, "not a pipe"),
    ],
)
def test_a_wrong_manifest_is_refused_at_once(tmp_path, text, options, message):
    with pytest.raises(ConfigError, match=message):
        source(put(tmp_path / "m.csv", text), **options)
