"""What every converter promises about its output folder: whole shards, resume, and no loss of other data."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from flamingo_data.errors import ConfigError
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.writing.output import OutputFolder, unwritten_shards
from tests.support.commands import ROOT, picture, put, read_samples, refusal, run_json, snapshot, write_shard


@pytest.fixture
def table(tmp_path):
    for n in range(10):
        put(tmp_path / f"in/{n}.jpg", picture(n))
    return put(tmp_path / "in/t.csv", "image,caption\n" + "".join(f"{n}.jpg,number {n}\n" for n in range(11)))


def words(table, output, *more):
    options = ["--output-dir", output, "--samples-per-shard", 3, "--workers", 1, *more]
    return ["convert", "pairs", "--input", table, *options]


def test_bytes_do_not_depend_on_workers_or_start_method(table, tmp_path):
    run_json(*words(table, tmp_path / "one"))
    command = [sys.executable, "-m", "flamingo_data", *map(str, words(table, tmp_path / "forked", "--workers", 3))]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    with ThreadPoolExecutor(1) as second_thread:
        second_thread.submit(run_json, *words(table, tmp_path / "spawned", "--workers", 2)).result()
    assert snapshot(tmp_path / "one") == snapshot(tmp_path / "forked") == snapshot(tmp_path / "spawned")
    sizes = json.loads((tmp_path / "one/sizes.json").read_text())
    assert sizes == {"00000.tar": 3, "00001.tar": 3, "00002.tar": 3, "00003.tar": 1}


def test_a_rerun_writes_only_what_is_lost_even_after_a_move(table, tmp_path):
    out = tmp_path / "out"
    first, before = run_json(*words(table, out)), snapshot(out)
    inode = (out / "00000.tar").stat().st_ino
    (out / "00001.tar").unlink()
    put(out / "00002.tar", before["00002.tar"][:700])
    put(out / ".00001.tar.0123abcd.partial", "left by a killed writer")
    table.parent.rename(tmp_path / "moved")
    assert run_json(*words(tmp_path / "moved/t.csv", out)) == {**first, "kept": 2}
    assert snapshot(out) == before
    assert (out / "00000.tar").stat().st_ino == inode


# Stops each writer inside shard 2, so that the signal always arrives in the middle of a file.
STALLING = """
import signal, sys, time
from flamingo_data.cli import main
from flamingo_data.tools.convert.images import ImageFolder
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job inherits it as ignored.
read = ImageFolder.read
ImageFolder.read = lambda self, *names: time.sleep(600) if names == ("7.jpg",) else read(self, *names)
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the stall reaches the workers by fork")
@pytest.mark.parametrize(("victim", "status"), [("interrupt", 130), ("parent", -signal.SIGKILL), ("worker", 2)])
def test_an_interrupted_run_leaves_whole_shards_and_continues(table, tmp_path, victim, status):
    out = tmp_path / "out"
    command = [sys.executable, "-c", STALLING, *map(str, words(table, out, "--workers", 2))]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not (len(list(out.glob("0*.tar"))) == 3 and list(out.glob(".00002*"))):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.02)
        if victim == "interrupt":
            os.killpg(process.pid, signal.SIGINT)
        else:
            (process if victim == "parent" else psutil.Process(process.pid).children()[0]).kill()
        assert "Traceback" not in process.stderr.read()  # It ends only once every worker has ended.
    assert process.returncode == status
    assert len(read_samples(out)) == 7
    assert not (out / "sizes.json").exists()
    report = run_json("validate", out, "--jobs", 1, "--write-sizes", status=1)
    assert (report["unfinished"], len(report["problems"])) == ([str(out)], 1)
    assert "1 of its shards to go, first 00002.tar" in report["problems"][0]["detail"]
    assert run_json("validate", out, "--jobs", 1, status=1)["unfinished"]  # A sizes.json does not hide it.
    assert run_json(*words(table, out))["kept"] == 3
    assert run_json("validate", out, "--jobs", 1)["ok"]
    run_json(*words(table, tmp_path / "clean"))
    assert snapshot(out) == snapshot(tmp_path / "clean")


@pytest.mark.parametrize("name", ["00000.tar", "other.tar.gz", "sizes.json"])
def test_someone_elses_data_is_replaced_only_when_asked(table, tmp_path, name):
    out = put(tmp_path / "out" / name, "precious").parent
    put(out / "notes.txt", "mine")
    assert f"already holds {name}" in refusal(*words(table, out))
    assert (sorted(os.listdir(out)), snapshot(out)[name]) == (sorted([name, "notes.txt"]), b"precious")
    assert run_json(*words(table, out, "--overwrite"))["samples"] == 10
    assert b"precious" not in snapshot(out).values()
    assert snapshot(out)["notes.txt"] == b"mine"


@pytest.mark.parametrize("change", ["caption", "image", "arrival", "fewer rows", "settings"])
def test_changed_input_is_neither_mixed_in_nor_passed_over(table, tmp_path, change):
    out = tmp_path / "out"
    run_json(*words(table, out))
    before, more = snapshot(out), ["--samples-per-shard", 5] if change == "settings" else []
    if change == "caption":
        put(table, table.read_text().replace("number 4", "number X"))
    elif change == "fewer rows":
        put(table, table.read_text().partition("9.jpg")[0])
    elif change != "settings":
        put(table.parent / ("4.jpg" if change == "image" else "10.jpg"), picture(20, "PNG"))
    assert "--overwrite" in refusal(*words(table, out, *more))
    assert snapshot(out) == before
    assert run_json(*words(table, out, *more, "--overwrite"))["kept"] == (0 if more else 3)
    run_json(*words(table, tmp_path / "clean", *more))
    assert snapshot(out) == snapshot(tmp_path / "clean")


@pytest.mark.parametrize(("output", "message"), [("s3://bucket/out", "local folder"), ("in/0.jpg", "Cannot write to")])
def test_an_unusable_output_is_refused(table, tmp_path, monkeypatch, output, message):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*words(table, output))


def test_a_failing_writer_leaves_the_old_shard(tmp_path):
    write_shard(tmp_path / "0.tar", [("a", {"txt": b"old"})])
    with pytest.raises(ValueError, match="would not read back"):
        write_shard(tmp_path / "0.tar", [("a", {"txt": b"new"}), ("b.c", {"txt": b"dotted"})])
    assert (os.listdir(tmp_path), read_samples(tmp_path)) == (["0.tar"], {"a": {"txt": b"old"}})


@pytest.mark.parametrize("beside_others", [False, True])
def test_a_finished_run_speaks_for_an_earlier_one_only_if_it_replaces_it(tmp_path, beside_others):
    folder = OutputFolder(tmp_path, {})
    folder.claim()
    folder.begin(["0.tar"], beside_others)
    folder.begin(["1.tar", "2.tar"], beside_others)
    folder.write("1.tar", [("a", {"txt": b"a"})], Stats())
    folder.finish(["1.tar", "2.tar"])
    assert unwritten_shards(tmp_path) == ["0.tar"] * beside_others + ["2.tar"]
    folder.finish(["1.tar", "2.tar"], given_up=["2.tar"])
    assert unwritten_shards(tmp_path) == (["0.tar"] if beside_others else None)


def test_a_folder_in_format_1_is_continued_and_a_later_format_is_refused(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/output_folder_1", tmp_path / "out")
    folder = OutputFolder(out, {"format": "pairs"})
    folder.claim()
    [receipt] = folder.finish(["00000.tar", "00001.tar"])
    assert (receipt.samples, receipt.skipped, folder.receipt("00001.tar")) == (1, {"missing_image": 1}, None)
    put(out / ".flamingo_data/settings.json", '{"format": 2}')
    with pytest.raises(ConfigError, match="another version"):
        folder.claim()
