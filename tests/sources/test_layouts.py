"""Published layouts, written by their real writers, through the loader and the tools."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.clips import numbers_of
from tests.support.commands import put, run_json
from tests.support.layout_runs import RUNS, UNLISTED, loader_of, run_config, summary, trainer, write_runs
from tests.support.layouts import SAMPLES, shade
from tests.support.tokenizers import make_tokenizer
from tests.support.vlms import processor_of

pytestmark = pytest.mark.slow

OF_IMAGES = [name for name, run in RUNS.items() if run.images is not None]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("datasets", "4.7")
    (folder := tmp_path_factory.mktemp("layouts") / "bucket").mkdir()
    write_runs(folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    """Each layout's batches."""
    batches = {}
    for name in RUNS:
        with trainer(name, folder, folder, None) as loader:
            batches[name] = list(map(summary, loader))
    return batches


@pytest.fixture(params=["file", "http", pytest.param("s3", marks=pytest.mark.servers)])
def store(request, folder):
    """The root of the layouts, and its storage options."""
    with ExitStack() as stack:
        if request.param == "file":
            yield str(folder), None
        elif request.param == "http":
            stack.callback((web := servers.Server(servers.files(folder))).stop)
            yield web.url, None
        else:
            stack.callback((s3 := servers.S3(folder.parent)).stop)
            stack.callback((proxy := servers.Server(s3.forward)).stop)
            yield "s3://bucket", {"endpoint_url": proxy.url, "key": servers.S3_KEY, "secret": servers.S3_SECRET}


@pytest.mark.parametrize("name", OF_IMAGES)
def test_each_sample_arrives_with_its_own_text_and_images(folder, tokenizer, name):
    numbers = []
    with loader_of(name, folder, evaluate=True) as loader:
        for batch in loader:
            for labels, images, count in zip(batch["labels"], batch["images"], batch["num_images"]):
                numbers.append(int(re.search(r"cat (\d+)\.", tokenizer.decode(labels[labels >= 0]))[1]))
                shades = [int(image.median()) for image in images[:count]]
                assert shades == [shade(numbers[-1], image) for image in range(RUNS[name].images)]
        assert loader.stats()["skipped"] == ({"not_included": UNLISTED} if name == "datacomp" else {})
    assert sorted(numbers) == list(range(SAMPLES))


@pytest.mark.parametrize("name", ["openvid", "openvid_manifest"])
def test_each_clip_arrives_with_its_own_caption(folder, name):
    with loader_of(name, folder, evaluate=True) as loader:
        found = {text: numbers_of(video) for batch in loader for text, video in zip(batch["text"], batch["video"])}
    assert found == {f'A "grey", plain cat {n}.': [10 * n, 10 * n + 1] for n in range(SAMPLES)}


def test_each_video_chat_arrives_with_a_clip(folder):
    with loader_of("llava_video", folder, evaluate=True) as loader:
        batches = list(loader)
    texts = [processor_of("qwen2").decode(labels[labels >= 0]) for batch in batches for labels in batch["labels"]]
    assert sorted(int(re.search(r"cat (\d+)\.", text)[1]) for text in texts) == list(range(SAMPLES))
    assert all(len(batch["video_grid_thw"]) == len(batch["labels"]) for batch in batches)


@pytest.mark.timeout(400)
def test_a_killed_run_resumes_with_the_batches_of_an_unbroken_one(folder, unbroken, store, tmp_path):
    root, options = store
    command = [
        sys.executable,
        "-m",
        "tests.support.layout_runs",
        root,
        folder,
        json.dumps(options),
        tmp_path / "saved.json",
    ]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL
    for name, (before, state) in json.loads((tmp_path / "saved.json").read_text()).items():
        with trainer(name, root, folder, options) as resumed:
            resumed.load_state_dict(state)
            assert before + list(map(summary, resumed)) == unbroken[name], name


@pytest.mark.parametrize("name", ["cauldron", "llama_factory_lines", "text_zstd", "nemotron", "openvid", "saved_arrow"])
def test_worker_processes_change_nothing(folder, unbroken, name):
    with trainer(name, folder, folder, None, workers=2, processes=2) as spread:
        assert list(map(summary, spread)) == unbroken[name]


@pytest.mark.parametrize("name", OF_IMAGES)
def test_validate_and_preview_take_it(folder, tmp_path, name):
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    keys = run_config(name, folder, tokenizer=str(tmp_path / "tokenizer"), batches_per_epoch=2, lanes=1)
    config = put(tmp_path / "config.json", json.dumps(keys))
    report = run_json("validate", config, "--deep", "--jobs", "1")
    assert report["samples"] == SAMPLES + (UNLISTED if name == "datacomp" else 0)
    run_json("preview", config, "--output", tmp_path / "page.html")
    assert "cat" in (tmp_path / "page.html").read_text()
