"""`flamingo-data prepare` notices any change of its input, wherever that lies, and takes no copy for a change."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from flamingo_data.tools.features import preparation
from tests.support.commands import put, refusal, run_json, snapshot
from tests.support.encoders import events
from tests.support.preparing import read_features, watched, write_config
from tests.support.servers import Server, files
from tests.support.shards import encode, write_tar

FIXTURE = Path(__file__).parents[2] / "fixtures" / "prepared_latents"
COUNT = 20


def photo(shade):
    """All have the same size."""
    return encode(Image.new("RGB", (8, 8), (shade,) * 3), "BMP")


def write_input(folder, changed=None):
    """The same photos as a tar, and as files that rows name. Blank members spread the tar over some megabytes."""
    photos = [photo(255 if number == changed else number) for number in range(COUNT)]
    members = [[(f"{n}.bin", bytes(300_000)), (f"{n}.png", data)] for n, data in enumerate(photos)]
    folder.mkdir(exist_ok=True)
    write_tar(folder / "0.tar", [member for sample in members for member in sample])
    for number, data in enumerate(photos):
        put(folder / f"{number}.png", data)
    write_tar(folder / "media/0.tar", [(f"{number}.png", data) for number, data in enumerate(photos)])
    put(folder / "rows.csv", "file\n" + "".join(f"{number}.png\n" for number in range(COUNT)))
    put(folder / "rows.jsonl", "".join(f'{{"image": "{number}.png"}}\n' for number in range(COUNT)))


@pytest.fixture
def server(tmp_path):
    server = Server(files(tmp_path / "raw"))
    yield server
    server.stop()


SOURCES = {
    "tar": lambda folder, url: folder / "0.tar",
    "remote tar": lambda folder, url: f"{url}/0.tar",
    "piped tar": lambda folder, url: f"pipe:cat {folder}/0.tar",
    "manifest": lambda folder, url: {"manifest": folder / "rows.csv"},
    "remote files": lambda folder, url: {"manifest": folder / "rows.csv", "media_root": url},
    "archive": lambda folder, url: {"manifest": folder / "rows.csv", "media_root": folder / "media/0.tar"},
    "rows": lambda folder, url: folder / "rows.jsonl",
}


@pytest.fixture
def configure(tmp_path, server):
    write_input(tmp_path / "raw")
    return lambda kind: write_config(tmp_path, SOURCES[kind](tmp_path / "raw", server.url), None, watched(tmp_path))


def shades(folder):
    return [round((each["latent"].float().mean().item() + 1) * 127.5) for each in read_features(folder).values()]


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize("kind", SOURCES)
def test_a_copy_is_kept_and_another_image_of_the_same_size_is_not(tmp_path, configure, monkeypatch, kind, in_parts):
    monkeypatch.setattr(preparation, "_SHARDS_PER_WORKER", int(in_parts))
    config = configure(kind)
    run_json("prepare", config)
    write_input(tmp_path / "raw")
    assert run_json("prepare", config)["kept"] == 1

    write_input(tmp_path / "raw", changed=7)
    assert "files that have changed" in refusal("prepare", config)
    assert run_json("prepare", config, "--overwrite")["written"] == 1
    assert shades(tmp_path / "out") == [255 if number == 7 else number for number in range(COUNT)]


def test_input_is_fetched_once_to_encode_it_and_once_after_it_has_moved(tmp_path, configure, server, monkeypatch):
    monkeypatch.setattr(preparation, "_SHARDS_PER_WORKER", 0)
    served, respond, size = [], server.respond, (tmp_path / "raw/0.tar").stat().st_size
    server.respond = lambda request: served.append(answer := respond(request)) or answer

    def times_fetched(kind, *options):
        served.clear()
        run_json("prepare", configure(kind), *options)
        return sum(len(body) for _, _, body in served) / size

    run_json("prepare", configure("tar"))
    assert times_fetched("remote tar") == pytest.approx(1, abs=0.01)
    assert times_fetched("remote tar") < 0.01
    assert len(events(tmp_path, "call")) == COUNT
    (tmp_path / "raw/0.tar").unlink()
    assert run_json("prepare", configure("remote tar"))["kept"] == 1

    times_fetched("remote files", "--output-dir", tmp_path / "other")
    assert sum(len(body) == len(photo(0)) for _, _, body in served) == COUNT


@pytest.mark.parametrize("kind", ["remote tar", "manifest"])
def test_a_part_that_another_rank_left_is_not_joined_once_its_image_has_changed(tmp_path, configure, monkeypatch, kind):
    config = configure(kind)
    monkeypatch.setenv("WORLD_SIZE", "2")

    def as_rank(rank):
        monkeypatch.setenv("RANK", str(rank))
        return run_json("prepare", config)["unfinished"]

    assert as_rank(0) == 1
    write_input(tmp_path / "raw", changed=2)
    assert (as_rank(1), as_rank(0)) == (1, 0)
    assert shades(tmp_path / "out") == [255 if number == 2 else number for number in range(COUNT)]


def as_released(receipt, inputs):
    record = json.loads(receipt.read_text())
    receipt.write_text(json.dumps({**record, "inputs": inputs(record["inputs"])}))


def test_a_shard_without_a_checksum_is_kept_and_gets_one(tmp_path, configure):
    config = configure("manifest")
    run_json("prepare", config)
    as_released(tmp_path / "out/.flamingo_data/000000.tar.json", lambda inputs: inputs.partition("/")[0] + "/")
    assert run_json("prepare", config)["kept"] == 1
    write_input(tmp_path / "raw", changed=7)
    assert "files that have changed" in refusal("prepare", config)


def test_parts_without_a_checksum_are_kept(tmp_path, configure):
    config = configure("manifest")
    put(tmp_path / "fail", "18")
    refusal("prepare", config)
    (tmp_path / "fail").unlink()
    put(tmp_path / "log", "")
    for receipt in tmp_path.glob("out/.parts-*/.flamingo_data/*.tar.json"):
        as_released(receipt, lambda inputs: "")
    run_json("prepare", config)
    assert (len(events(tmp_path, "call")), shades(tmp_path / "out")) == (4, list(range(COUNT)))


def test_a_stored_folder_with_checksums_is_kept_until_an_image_changes(tmp_path):
    """`out` was made from the two rows of `raw/rows.csv`, without a text encoder."""
    shutil.copytree(FIXTURE, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = write_config(tmp_path, {"manifest": tmp_path / "raw/rows.csv"}, None, clips={"short_side": 4})
    shutil.copytree(tmp_path / "out", tmp_path / "other")
    assert run_json("prepare", config)["kept"] == 1
    assert snapshot(tmp_path / "out") == snapshot(FIXTURE / "out")
    put(tmp_path / "raw/1.png", photo(9))
    assert "files that have changed" in refusal("prepare", config, "--output-dir", tmp_path / "other")
