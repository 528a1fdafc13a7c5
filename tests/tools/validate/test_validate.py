"""`validate` without a task: counts, problems and sizes.json."""

import gzip
import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from flamingo_data.tools.validate.survey import PROBLEM_KINDS, survey_shards
from tests.support.commands import ROOT, put, refusal, run, run_json, write_shard

SIZES = {"0.tar": 3, "1.tar": 4, "2.tar": 5}


def write(path, count, prefix=None):
    write_shard(path, ((f"{prefix or path.stem}_{n}", {"jpg": bytes(20_000), "txt": b"text"}) for n in range(count)))
    return path


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    for name, count in SIZES.items():
        write(tmp_path / "data" / name, count)
    return tmp_path / "data"


@pytest.fixture
def url(data):
    class Quiet(SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=data)) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def problems(result):
    return {kind: [name.rpartition("/")[2] for name in result[kind]] for kind in PROBLEM_KINDS if result[kind]}


@pytest.mark.parametrize("pattern", ["{0}", "{0}/*.tar", "{0}/{{0..2}}.tar", "pipe:cat {0}/{{0..2}}.tar"])
def test_whole_shards_pass(data, pattern):
    result = run_json("validate", pattern.format(data), "--jobs", 2)
    assert (result["ok"], result["shards"], result["samples"], result["bytes"]) == (True, 3, 12, 12 * 20_004)
    assert (result["missing"], result["damaged"], result["members"]) == ([], [], {"jpg+txt": 12})
    assert list(result["sizes"].values()) == [3, 4, 5]


def test_workers_alone_ask_for_no_plan(data):
    assert run_json("validate", data, "--workers", 2)["plans"] == []


def test_every_kind_of_fault_is_listed_and_whole_samples_still_count(data):
    put(data / "1.tar", (data / "1.tar").read_bytes()[:50_000])
    put(data / "3.tar", "")
    put(data / "4.tar", "<html>Access denied</html>")
    put(data / "5.tar", gzip.compress((data / "0.tar").read_bytes()))
    write_shard(data / "6.tar", [("a", {"jpg": b"1"}), ("b", {"jpg": b"2"}), ("a", {"txt": b"3"})])
    words = ["validate", data / "{0..7}.tar", data / "2.tar", "--jobs", 1]
    result = run_json(*words, status=1)
    assert problems(result) == {
        "missing": ["7.tar"],
        "empty": ["3.tar"],
        "damaged": ["1.tar", "4.tar"],
        "unsorted": ["6.tar"],
        "repeated": ["2.tar", "5.tar"],
    }
    assert (result["shards"], result["samples"]) == (9, 3 + 2 + 5 + 3 + 3 + 5)
    text = run(*words).out
    assert all(f"{problem['where']}: {problem['detail']}" in text for problem in result["problems"])


def test_a_cut_anywhere_is_noticed(tmp_path):
    write_shard(tmp_path / "whole.tar", [(key, {"jpg": bytes(600), "txt": b"text"}) for key in "ab"])
    whole = (tmp_path / "whole.tar").read_bytes()
    for length in range(1, len(whole) - 512, 128):
        survey = survey_shards(put(tmp_path / "cut.tar", whole[:length]))
        assert [problem.kind for problem in survey.problems] == ["damaged"], length


def test_shards_that_differ_in_one_byte_are_not_repeats(tmp_path):
    for name in "xy":
        write_shard(tmp_path / f"{name}.tar", [(str(n), {"npy": text.encode()}) for n, text in enumerate(f"a{name}b")])
    assert survey_shards(tmp_path, workers=1).problems == []


def test_sizes_are_compared_and_can_be_corrected(data):
    put(data / "sizes.json", json.dumps({"0.tar": 3, "1.tar": 40}))
    result = run_json("validate", data, "--jobs", 1, status=1)
    assert [problem["detail"] for problem in result["problems"]] == [
        "it holds 4 samples, but sizes.json says 40",
        "it holds 5 samples, but sizes.json does not list it",
    ]
    assert run_json("validate", data / "{1,2}.tar", "--write-sizes", "--jobs", 1)["sizes_written"] == [
        f"{data}/sizes.json"
    ]
    assert json.loads((data / "sizes.json").read_text()) == SIZES


def test_a_broken_sizes_file_is_a_problem_that_writing_fixes(data):
    put(data / "sizes.json", '{"0.tar": ')
    assert problems(run_json("validate", data, "--jobs", 1, status=1)) == {"wrong_size": ["sizes.json"]}
    run_json("validate", data, "--write-sizes", "--jobs", 1)
    assert json.loads((data / "sizes.json").read_text()) == SIZES


def test_sizes_reveal_a_shard_that_a_folder_has_lost(data):
    put(data / "sizes.json", json.dumps(SIZES))
    (data / "2.tar").unlink()
    for pattern in (data, data / "*.tar", data / "{0..2}.tar"):
        assert problems(run_json("validate", pattern, "--jobs", 1, status=1)) == {"missing": ["2.tar"]}
    assert run_json("validate", data / "{0..1}.tar", "--jobs", 1)["ok"]


def test_each_folder_gets_its_own_sizes(data, tmp_path):
    other = write(put(tmp_path / "other/0.tar", ""), 7, "other").parent
    run_json("validate", data, other, "--write-sizes", "--jobs", 1)
    assert [json.loads((each / "sizes.json").read_text()) for each in (data, other)] == [SIZES, {"0.tar": 7}]
    assert "Two shards are named 0.tar" in refusal("validate", data, other, "--sizes-file", tmp_path / "s", "--jobs", 1)


def test_remote_shards(data, url, tmp_path):
    put(data / "sizes.json", json.dumps({**SIZES, "1.tar": 9}))
    pattern = url + "/{0..3}.tar?signature=secret"
    result = run_json("validate", pattern, "--sizes-file", tmp_path / "counted.json", status=1)
    assert problems(result) == {"missing": ["3.tar"], "wrong_size": ["1.tar"]}
    assert json.loads((tmp_path / "counted.json").read_text()) == SIZES
    assert "secret" not in json.dumps(result)
    assert "--sizes-file" in refusal("validate", pattern, "--write-sizes")


def test_names_from_data_cannot_steer_the_terminal(data):
    put(data / "\x1b[2J.tar", "")
    assert "\\x1b[2J.tar" in run("validate", data, "--jobs", 1).out


def test_the_script_runs_from_anywhere_without_torch(data):
    shutil.copy(data / "0.tar", data / "3.tar")
    command = [sys.executable, "-X", "importtime", ROOT / "scripts/validate_shards.py", ".", "--json"]
    done = subprocess.run(command, cwd=data, capture_output=True, text=True)
    assert (done.returncode, json.loads(done.stdout)["samples"]) == (1, 15)
    assert "flamingo_data.sources.tar" in done.stderr
    assert "torch" not in done.stderr
