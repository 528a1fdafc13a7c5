"""Runs `flamingo-data` in the test's own process, and reads what it wrote with the standard library."""

from __future__ import annotations

import io
import json
import tarfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from flamingo_data.cli import main
from flamingo_data.common.files import atomic_write
from flamingo_data.tools.writing.writer import write_tar

ROOT = Path(__file__).parents[2]


class Result(NamedTuple):
    status: int
    out: str
    err: str


def run(*words) -> Result:
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(word) for word in words])
    return Result(status, out.getvalue(), err.getvalue())


def run_json(*words, status=0) -> dict:
    result = run(*words, "--json")
    assert result.status == status, result
    return json.loads(result.out)


def refusal(*words) -> str:
    """The message of a command that must refuse to work."""
    result = run(*words)
    assert (result.status, result.out) == (2, ""), result
    return result.err


def read_samples(folder: Path) -> dict[str, dict[str, bytes]]:
    samples: dict[str, dict[str, bytes]] = {}
    for path in sorted(folder.glob("*.tar")):
        with tarfile.open(path) as tar:
            for member in tar:
                key, _, suffix = member.name.partition(".")
                assert suffix not in samples.setdefault(key, {})
                samples[key][suffix] = tar.extractfile(member).read()
    return samples


def snapshot(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def put(path: Path, content: bytes | str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(shade: int, kind: str = "JPEG") -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (16, 12), (shade * 8 % 256, 90, 30)).save(file, kind)
    return file.getvalue()


def write_shard(path, samples):
    """A shard as the commands write it, from pairs of a key and its members."""
    with atomic_write(path) as file:
        write_tar(file, samples)
