"""Published layouts, written by their real writers, through the loader and the tools."""

import json
import re
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from flamingo_data import Loader
from tests.support import servers
from tests.support.commands import put, run_json
from tests.support.layouts import LAYOUTS, SAMPLES, layout_config, shade, summary, trainer, write_layouts
from tests.support.tokenizers import make_tokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    pytest.importorskip("datasets", "4.7")
    (folder := tmp_path_factory.mktemp("layouts") / "bucket").mkdir()
    write_layouts(folder)
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    """Each layout's batches."""
    batches = {}
    for name in LAYOUTS:
        with trainer(name, folder, None) as loader:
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


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_sample_arrives_with_its_own_text_and_images(folder, tokenizer, name):
    numbers = []
    with Loader(tokenizer=tokenizer, **layout_config(name, folder, evaluate=True)) as loader:
        for batch in loader:
            for labels, images, count in zip(batch["labels"], batch["images"], batch["num_images"]):
                numbers.append(int(re.search(r"cat (\d+)\.", tokenizer.decode(labels[labels >= 0]))[1]))
                shades = [int(image.median()) for image in images[:count]]
                assert shades == [shade(numbers[-1], image) for image in range(LAYOUTS[name][2])]
        assert not loader.stats()["skipped"]
    assert sorted(numbers) == list(range(SAMPLES))


@pytest.mark.timeout(400)
def test_a_killed_run_resumes_with_the_batches_of_an_unbroken_one(unbroken, store, tmp_path):
    root, options = store
    command = [sys.executable, "-m", "tests.support.layouts", root, json.dumps(options), tmp_path / "saved.json"]
    assert subprocess.run(command, cwd=Path(__file__).parents[2], check=False).returncode == -signal.SIGKILL
    for name, (before, state) in json.loads((tmp_path / "saved.json").read_text()).items():
        with trainer(name, root, options) as resumed:
            resumed.load_state_dict(state)
            assert before + list(map(summary, resumed)) == unbroken[name], name


@pytest.mark.parametrize("name", ["cauldron", "llama_factory_lines", "text_zstd"])
def test_worker_processes_change_nothing(folder, unbroken, name):
    with trainer(name, folder, None, workers=2, processes=2) as spread:
        assert list(map(summary, spread)) == unbroken[name]


@pytest.mark.parametrize("name", LAYOUTS)
def test_validate_and_preview_take_it(folder, tmp_path, name):
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    keys = layout_config(name, folder, tokenizer=str(tmp_path / "tokenizer"), batches_per_epoch=2, lanes=1)
    config = put(tmp_path / "config.json", json.dumps(keys))
    assert f'"samples": {SAMPLES},' in json.dumps(run_json("validate", config, "--deep", "--jobs", "1"))
    run_json("preview", config, "--output", tmp_path / "page.html")
    assert "cat" in (tmp_path / "page.html").read_text()
