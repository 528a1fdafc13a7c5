"""One large input is shared out, and gives the shard that one worker would write."""

import json
import shutil
from pathlib import Path

import pytest

from flamingo_data import TextEmbedder
from flamingo_data.tools.features import preparation
from tests.support.commands import put, read_samples, refusal, run_json, snapshot
from tests.support.encoders import events, save_umt5
from tests.support.preparing import watched, write_config
from tests.support.shards import jpeg, write_shards, write_tar

RELEASED = Path(__file__).parents[2] / "fixtures" / "prepared_v1"


@pytest.fixture(scope="module")
def umt5(tmp_path_factory):
    return save_umt5(tmp_path_factory.mktemp("models") / "umt5")


def photos(folder, kind="tar", count=30):
    """Every seventh has no caption."""
    members = [{"jpg": jpeg(n * 5), "txt": "a photo " * (n % 7)} for n in range(count)]
    if kind == "tar":
        return write_shards(folder, [count], members.__getitem__)
    rows = [f"{put(folder / f'{n}.jpg', each['jpg']).name},{each['txt']}" for n, each in enumerate(members)]
    return {"manifest": put(folder / "rows.csv", "\n".join(["file,caption", *rows]))}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("kind", ["tar", "manifest"])
def test_ranks_share_one_input_and_write_what_one_worker_does(tmp_path, umt5, monkeypatch, kind):
    config = write_config(tmp_path, photos(tmp_path / "raw", kind), umt5, "noisy", batch_size=2)
    with monkeypatch.context() as patch:
        patch.setattr(preparation, "_SHARDS_PER_WORKER", 0)
        alone = run_json("prepare", config, "--output-dir", tmp_path / "alone")
    assert (alone["samples"], alone["shards"], alone["skipped"]) == (25, 1, {"no_caption": 5})

    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 0, 1):
        assert not (tmp_path / "out" / "000000.tar").exists()
        monkeypatch.setenv("RANK", str(rank))
        result = run_json("prepare", config)
    assert {**result, "output_dir": ""} == {**alone, "output_dir": ""}
    assert files_in(tmp_path / "out") == files_in(tmp_path / "alone")


@pytest.mark.slow
def test_every_process_works_on_one_tar(tmp_path, umt5):
    config = write_config(tmp_path, photos(tmp_path / "raw", count=50), umt5, watched(tmp_path))
    run_json("prepare", config, "--output-dir", tmp_path / "alone")
    put(tmp_path / "log", "")
    put(tmp_path / "meet", "2")
    run_json("prepare", config, "--workers", 2)
    assert len(set(events(tmp_path, "call"))) == 2
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "alone")


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_rerun_keeps_finished_parts_unless_the_input_has_changed(tmp_path, umt5, is_changed):
    config = write_config(tmp_path, photos(tmp_path / "raw", "manifest"), umt5, watched(tmp_path))
    put(tmp_path / "fail", "15")
    assert "out of memory" in refusal("prepare", config)
    assert not list((tmp_path / "out").glob("**/000000.tar"))
    (tmp_path / "fail").unlink()
    put(tmp_path / "log", "")
    rows = tmp_path / "raw" / "rows.csv"
    put(rows, rows.read_text().replace("photo", "car" if is_changed else "photo"))

    assert run_json("prepare", config)["samples"] == 25
    assert len(events(tmp_path, "call")) == (25 if is_changed else 12)  # The first 16 rows have 13 captions.
    run_json("prepare", config, "--output-dir", tmp_path / "whole")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "whole")


def test_a_key_that_repeats_across_parts_and_a_cut_end_are_counted(tmp_path, umt5):
    def for_key(key, text):
        return [(f"{key}.jpg", jpeg()), (f"{key}.txt", text)]

    members = [member for n in range(12) for member in for_key("same", "a photo") + for_key(n, "")]
    shard = Path(write_tar(tmp_path / "raw.tar", members + for_key("last", "a car")))
    data = shard.read_bytes()
    put(shard, data[: data.index(b"last.jpg") + 600])
    result = run_json("prepare", write_config(tmp_path, shard, umt5), status=1)
    assert result["skipped"] == {"no_caption": 12, "duplicate_key": 11, "truncated_sample": 1}
    assert (result["bad_inputs"], list(read_samples(tmp_path / "out"))) == ({"damaged": 1}, ["same"])


def test_a_released_folder_is_kept_and_completed(tmp_path, umt5):
    """The first release made `out` from two tars of a clip each. The second shard was then deleted."""
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    # The text encoder's files differ between versions of transformers.
    record = json.loads((path := tmp_path / "out" / ".flamingo_data" / "settings.json").read_text())
    now = TextEmbedder(umt5).settings()
    record["settings"]["text_encoder"].update(model=now["model"], tokenizer=now["tokenizer"])
    path.write_text(json.dumps(record))

    result = run_json("prepare", write_config(tmp_path, tmp_path / "raw", umt5, clips={"short_side": 4}))
    assert (result["kept"], result["written"], result["samples"]) == (1, 1, 2)
    assert snapshot(tmp_path / "out")["000000.tar"] == snapshot(RELEASED / "out")["000000.tar"]
