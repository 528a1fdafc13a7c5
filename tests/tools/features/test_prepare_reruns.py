"""`flamingo-data prepare` run again, interrupted, and split over ranks."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.clips import clip
from tests.support.commands import put, read_samples, refusal, run, run_json, snapshot
from tests.support.encoders import events, save_umt5
from tests.support.preparing import members_of, mixed_shards, watched, write_config
from tests.support.shards import jpeg, write_shards, write_tar


@pytest.fixture(scope="module")
def umt5(tmp_path_factory):
    return save_umt5(tmp_path_factory.mktemp("models") / "umt5")


@pytest.fixture
def configure(tmp_path, umt5):
    """Three input shards of four samples, and an encoder that logs."""
    mixed_shards(tmp_path / "raw")
    defaults = {"source": tmp_path / "raw", "text_encoder": umt5, "visual_encoder": watched(tmp_path)}
    return lambda **keys: write_config(tmp_path, **{**defaults, **keys})


def test_models_load_once_and_a_rerun_does_only_what_is_missing(tmp_path, configure):
    out = tmp_path / "out"
    run_json("prepare", configure())
    whole = snapshot(out)
    assert (len(events(tmp_path, "load")), len(events(tmp_path, "call"))) == (1, 12)
    assert json.loads(whole["sizes.json"]) == {"000000.tar": 4, "000001.tar": 4, "000002.tar": 4}

    assert run_json("prepare", configure(batch_size=2, device="cpu"))["kept"] == 3
    assert len(events(tmp_path, "load")) == 1

    (out / "000000.tar").unlink()
    (out / "000002.tar").write_bytes(whole["000002.tar"][:1000])
    result = run_json("prepare", configure())
    assert (result["written"], result["kept"], result["samples"]) == (2, 1, 12)
    assert len(events(tmp_path, "call")) == 12 + 8
    assert snapshot(out) == whole


def test_a_failure_leaves_only_whole_shards_and_the_rerun_completes_them(tmp_path, configure):
    run_json("prepare", configure(), "--output-dir", tmp_path / "whole")
    put(tmp_path / "fail", "7")
    message = refusal("prepare", configure())
    assert all(part in message for part in ("sample '6'", "001.tar", "out of memory", "lower batch_size"))
    assert list(snapshot(tmp_path / "out")) == ["000000.tar"]
    (tmp_path / "fail").unlink()
    assert run_json("prepare", configure())["kept"] == 1
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "whole")


def test_other_settings_are_refused_by_name(tmp_path, configure, umt5):
    run_json("prepare", configure())
    before = snapshot(tmp_path / "out")
    changes = {
        "seed was 0 and is now 1": {"seed": 1},
        "dtype was 'bfloat16'": {"dtype": "float32"},
        "clips.num_frames was 5": {"clips": {"num_frames": 9, "short_side": 32}},
        "visual_encoder.callable": {"visual_encoder": "noisy"},
        "text_encoder.cleaning": {"text_encoder": {"name": umt5, "cleaning": "lower"}},
        "text_encoder.max_length": {"text_encoder": {"name": umt5, "max_length": 77}},
        "text_encoder.model": {"text_encoder": save_umt5(tmp_path / "retrained" / "umt5", seed=1)},
    }
    for message, keys in changes.items():
        assert message in refusal("prepare", configure(**keys))
    assert snapshot(tmp_path / "out") == before
    assert run_json("prepare", configure(seed=1), "--overwrite")["written"] == 3


def test_input_may_move_grow_or_go_but_not_change(tmp_path, configure, umt5):
    run_json("prepare", configure())
    raw = shutil.move(tmp_path / "raw", tmp_path / "moved")
    (raw / "000.tar").unlink()
    write_tar(raw / "003.tar", [("new.jpg", jpeg()), ("new.txt", "a photo")])
    config = configure(source=f"{raw}/{{000..003}}.tar", text_encoder=shutil.copytree(umt5, tmp_path / "umt5"))
    result = run_json("prepare", config)
    assert (result["written"], result["kept"], result["samples"]) == (1, 3, 13)

    write_tar(raw / "003.tar", [("new.jpg", jpeg()), ("new.txt", "a phase")])
    assert "000003.tar, made from other input" in refusal("prepare", config)
    assert run_json("prepare", config, "--overwrite")["written"] == 1

    fewer = configure(source=f"{raw}/{{000..001}}.tar")
    assert "000002.tar and 1 more" in refusal("prepare", fewer)
    run_json("prepare", fewer, "--overwrite")
    assert sorted(snapshot(tmp_path / "out")) == ["000000.tar", "000001.tar", "sizes.json"]


@pytest.mark.parametrize("changed", ["rows.csv", "2.mp4", "3.mp4"], ids=["caption", "clip", "clip that was missing"])
def test_a_change_behind_a_manifest_replaces_only_its_shard(tmp_path, configure, changed):
    rows = "file,captions\n" + "".join(f"{number}.mp4,clip {number}\n" for number in range(4))
    for number in range(3):
        put(tmp_path / f"{number}.mp4", clip(20))
    config = configure(source={"manifest": put(tmp_path / "rows.csv", rows), "rows_per_shard": 2})
    run_json("prepare", config)
    put(tmp_path / changed, rows.replace("clip 2", "a car") if changed == "rows.csv" else clip(30))
    assert "000001.tar, made from other input" in refusal("prepare", config)
    assert run_json("prepare", config, "--overwrite")["written"] == 1


def test_a_mistake_with_overwrite_deletes_nothing(tmp_path, configure):
    run_json("prepare", configure())
    before, raw = snapshot(tmp_path / "out"), snapshot(tmp_path / "raw")
    assert "cannot be imported" in refusal("prepare", configure(visual_encoder="mistyped"), "--overwrite")
    assert "nothing was overwritten" in refusal("prepare", configure(source=tmp_path / "mistyped.tar"), "--overwrite")
    assert "holds the input shards" in refusal("prepare", configure(output_dir=tmp_path / "raw"), "--overwrite")
    assert (snapshot(tmp_path / "out"), snapshot(tmp_path / "raw")) == (before, raw)


def test_a_damaged_input_gives_its_whole_samples_and_is_tried_again(tmp_path, configure):
    raw, config = snapshot(tmp_path / "raw"), configure(source=f"{tmp_path}/raw/{{000..002}}.tar")
    put(tmp_path / "raw" / "001.tar", raw["001.tar"][: raw["001.tar"].index(b"6.mp4") + 600])
    (tmp_path / "raw" / "002.tar").unlink()
    result = run_json("prepare", config, status=1)
    assert (result["samples"], result["bad_inputs"]) == (6, {"damaged": 1, "missing": 1})
    assert result["skipped"] == {"truncated_sample": 1}
    assert "002.tar: there is no such file" in run("prepare", config).out

    for name, data in raw.items():
        put(tmp_path / "raw" / name, data)
    result = run_json("prepare", config)
    assert (result["samples"], result["kept"], result["skipped"]) == (12, 1, {})


def test_nothing_usable_is_a_failure_that_gives_the_reasons(tmp_path, configure):
    shards = write_shards(tmp_path / "bare", [3, 3, 3], lambda number: {"jpg": jpeg()})
    result = run("prepare", configure(source=shards))
    assert (result.status, "9  no_caption" in result.out) == (1, True)
    message = refusal("prepare", configure(source=shards, limits={"skips_at_start": 5}))
    assert "6  no_caption" in message
    assert "limits.skips_at_start" in message


def test_ten_rows_on_four_ranks_split_evenly_and_give_the_same_shards(tmp_path, configure, monkeypatch):
    for number in range(10):
        put(tmp_path / f"{number}.jpg", members_of(2 * number + 1)["jpg"])
    rows = put(tmp_path / "rows.csv", "file,captions\n" + "".join(f"{n}.jpg,photo {n}\n" for n in range(10)))
    config = configure(source={"manifest": rows, "rows_per_shard": 1})
    run_json("prepare", config, "--output-dir", tmp_path / "alone")
    monkeypatch.setenv("WORLD_SIZE", "4")
    results = {}
    for rank in (2, 0, 3, 1):
        monkeypatch.setenv("RANK", str(rank))
        results[rank] = run_json("prepare", config, "--overwrite")
    assert [results[rank]["written"] for rank in range(4)] == [3, 3, 2, 2]
    assert [result["unfinished"] for result in results.values()] == [8, 5, 3, 0]
    assert list(read_samples(tmp_path / "out")) == [f"{number:06d}" for number in range(10)]
    assert snapshot(tmp_path / "out") == snapshot(tmp_path / "alone")


@pytest.mark.slow
def test_a_folder_goes_on_with_the_hubs_commit_that_it_began_with(tmp_path, configure):
    """The hub is a cache without a network, whose `main` moves to other weights."""
    repository, config = tmp_path / "hub/models--someone--umt5", configure(text_encoder="someone/umt5")
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}

    def prepared_after_commit(commit, seed):
        save_umt5(repository / "snapshots" / commit, seed=seed)
        put(repository / "refs/main", commit)
        subprocess.run([sys.executable, "-m", "flamingo_data", "prepare", config], env=environment, check=True)
        return snapshot(tmp_path / "out")

    whole = prepared_after_commit("a" * 40, seed=0)
    commits = json.loads((tmp_path / "out/.flamingo_data/commits.json").read_text())
    assert commits == {"someone/umt5@main": "a" * 40}
    (tmp_path / "out/000001.tar").unlink()
    assert prepared_after_commit("b" * 40, seed=1) == whole
