"""A row's paths stay inside `media_root`, in every kind of source."""

import json
import logging

import pyarrow
import pyarrow.parquet
import pytest
import yaml

from flamingo_data import Loader, Task
from flamingo_data.errors import ConfigError
from flamingo_data.media.decoding import image_format
from tests.support.commands import put, read_samples, run_json
from tests.support.servers import Server, files
from tests.support.shards import jpeg

KINDS = ["jsonl", "parquet", "manifest"]


class Files(Task):
    def prepare(self, sample):
        return sample["jpg"]

    def collate(self, examples):
        return list(examples)


def table(kind, folder, paths):
    rows = [{"file_name": str(path), "text": "A wall"} for path in paths]
    path = put(folder / f"rows.{kind}", "\n".join(map(json.dumps, rows)))
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    return {"manifest" if kind == "manifest" else "shards": str(path)}


def read(source, task=None):
    with Loader(sources=[source], task=task or Files(), batch_size=4, workers=0, evaluate=True) as loader:
        return [each for batch in loader for each in batch], loader.stats()["skipped"]


def advised(source):
    with pytest.raises(ConfigError, match="outside its media_root") as error:
        Loader(sources=[source], task=Files(), batch_size=4, evaluate=True)
    return yaml.safe_load(str(error.value).rpartition(" set ")[2])


@pytest.fixture
def data(tmp_path):
    put(tmp_path / "data2/me.jpg", b"private")  # Its folder's name starts like the root's.
    put(tmp_path / "data/a.jpg", b"a")
    return tmp_path / "data"


@pytest.mark.parametrize("kind", KINDS)
def test_later_paths_that_leave_are_counted(data, kind):
    ways_out = ["../data2/me.jpg", "..\\data2\\me.jpg", "x/../../data2/me.jpg", data / "../data2/me.jpg"]
    ways_out += [data.parent / "data2/me.jpg", f"/{data.parent}/data2/me.jpg"]
    ways_in = ["a.jpg", "./a.jpg", "../data/a.jpg", data / "a.jpg"] * 10
    assert read(table(kind, data, ways_in + ways_out)) == ([b"a"] * 40, {"outside_media_root": 6})


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("style", ["absolute", "relative", "mixed"])
def test_the_error_at_the_start_gives_a_root_that_works(data, kind, style):
    paths = [put(data.parent / f"images/{number // 40}/{number}.jpg", b"%d" % number) for number in range(120)]
    wanted = [path.read_bytes() for path in paths]
    if style == "relative":
        paths = [f"../{path.relative_to(data.parent)}" for path in paths]
    if style == "mixed":
        paths, wanted = ["a.jpg", *paths], [b"a", *wanted]
    source = table(kind, data, paths)
    advice = advised(source)
    assert advice["media_root"] in (str(data.parent / "images"), [str(data), str(data.parent / "images")])
    assert read(source | advice) == (wanted, {})


def test_shards_in_several_folders_keep_their_own_start(data):
    shared = put(data.parent / "shared/s.jpg", b"s")
    for name in ("de", "en"):
        put(data / name / "a.jpg", name.encode())
        table("jsonl", data / name, ["a.jpg", shared])
    source = {"shards": f"{data}/*/rows.jsonl"}
    assert sorted(read(source | advised(source))[0]) == [b"de", b"en", b"s", b"s"]


@pytest.mark.parametrize("kind", KINDS)
def test_links_inside_are_followed_but_not_climbed(data, kind):
    put(data.parent / "blobs/sub/1f", b"blob")
    put(data.parent / "blobs/a.jpg", b"above the link")
    (data / "b.jpg").symlink_to("../blobs/sub/1f")
    (data / "sub").symlink_to("../blobs/sub")
    (data.parent / "alias").symlink_to(data)
    paths = ["b.jpg", "sub/../a.jpg", data.parent / "alias/b.jpg"]
    assert read(table(kind, data, paths)) == ([b"blob", b"a", b"blob"], {})


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_is_asked_for_nothing_outside(data, kind):
    source = table(kind, data, ["a.jpg", "/a.jpg", "../data2/me.jpg", "%2e%2e/data2/me.jpg"])
    server = Server(files(data.parent))
    try:
        remote = {"shards": f"{server.url}/data/rows.{kind}"}
        found = read(source | {"data_folder": f"{server.url}/data"} if kind == "manifest" else remote)
        assert found == ([b"a", b"a"], {"outside_media_root": 1, "missing_file": 1})
        assert not [each for each in server.requests if each.path.startswith(("/data2", "/data/.."))]
    finally:
        server.stop()


def test_a_task_that_reads_no_file_is_not_held_up(data):
    class Texts(Files):
        def prepare(self, sample):
            return sample.text()

    assert read(table("jsonl", data, ["a.jpg", "../data2/me.jpg"]), Texts()) == (["A wall"] * 2, {})


@pytest.mark.parametrize("line", ["../data2,rows.jsonl", "{other},rows.jsonl", "{other},{other}/rows.jsonl"])
def test_a_combine_list_stays_inside_too(data, line):
    for folder in (data, data.parent / "data2"):
        table("jsonl", folder, ["me.jpg"])
    source = {"manifest": put(data / "list.txt", line.format(other=data.parent / "data2"))}
    assert read(source | advised(source)) == ([b"private"], {})


def test_no_byte_of_a_file_that_is_no_image_is_shown(data, caplog):
    class Decodes(Files):
        def prepare(self, sample):
            return image_format(sample["jpg"])

    put(data / "token.jpg", b"hf_secret_of_the_user")
    put(data / "b.jpg", jpeg())
    with caplog.at_level(logging.DEBUG):
        assert read(table("jsonl", data, ["token.jpg", "b.jpg"]), Decodes()) == (["JPEG"], {"corrupt_image": 1})
    assert "corrupt_image" in caplog.text
    assert "hf_" not in caplog.text


def test_a_converter_follows_the_links_of_the_hubs_cache(tmp_path):
    snapshot = tmp_path / "datasets--a--b/snapshots/1f"
    put(tmp_path / "datasets--a--b/blobs/1", jpeg(1))
    put(tmp_path / "datasets--a--b/blobs/2", jpeg(2))
    source = table("jsonl", snapshot, ["a.jpg", "../../blobs/2"])
    (snapshot / "a.jpg").symlink_to("../../blobs/1")
    result = run_json("convert", "pairs", "--input", source["shards"], "--output", tmp_path / "out")
    assert result["skipped"] == {"outside_image_dir": 1}
    assert [sample["jpg"] for sample in read_samples(tmp_path / "out").values()] == [jpeg(1)]
