"""The package, installed outside the checkout. Its dependencies are borrowed from the running environment."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]

PROGRAM = """
import json, zlib, flamingo_data
from flamingo_data.media import pixels
[batch] = flamingo_data.Loader.from_config("config.json")
print(json.dumps([flamingo_data.__file__, pixels.kernel is not None, zlib.crc32(batch["images"].numpy().tobytes())]))
"""


def install_and_use(requirement, folder, **variables):
    """Returns whether the kernel was built, and a checksum of a batch's pixels."""
    site = folder / "site"
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-cache-dir",
        "--target",
        site,
        requirement,
    ]
    subprocess.run(install, env={**os.environ, **variables}, check=True)
    assert (site / "flamingo_data" / "py.typed").exists()

    def run(*words):
        return subprocess.check_output(words, cwd=folder, env={**os.environ, "PYTHONPATH": str(site)}, text=True)

    config = {
        "task": "mmc4",
        "sources": "demo/mmc4",
        "tokenizer": "demo/tokenizer",
        "batch_size": 8,
        "batches_per_epoch": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    assert "samples/s" in run(site / "bin" / "flamingo-data", "demo", "--output", "demo")
    run(sys.executable, "-m", "flamingo_data", "preview", "config.json")
    assert "<style>" in (folder / "preview.html").read_text(encoding="utf-8")
    location, has_kernel, checksum = json.loads(run(sys.executable, "-c", PROGRAM))
    assert Path(location).is_relative_to(site)
    return has_kernel, checksum


def test_a_wheel_and_a_git_url_without_a_compiler_give_the_same_pixels(tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone"], check=True)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    has_kernel, checksum = install_and_use(wheel, tmp_path / "from-wheel")
    assert has_kernel
    assert install_and_use(f"git+{ROOT.as_uri()}", tmp_path / "from-git", CC="false") == (False, checksum)
