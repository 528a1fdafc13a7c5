"""What holds for every command."""

import fcntl
import os
import pkgutil
import pty
import shlex
import struct
import subprocess
import sys
import termios

import pytest

import flamingo_data
from flamingo_data import cli
from tests.support.commands import ROOT, picture, put, refusal, run

COMMANDS = [module.name for module in pkgutil.iter_modules(cli.__path__) if not module.name.startswith("_")]
FORMATS = [f"convert {name}" for name in ("mmc4", "pairs", "llava", "obelics")]
PROGRAM = [sys.executable, "-m", "flamingo_data"]


@pytest.mark.parametrize("command", ["", *COMMANDS, *FORMATS])
def test_help_has_an_example_that_parses_and_loads_nothing_heavy(command):
    words = [sys.executable, "-X", "importtime", *PROGRAM[1:], *command.split(), "--help"]
    done = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported
    assert imported.isdisjoint({"torch", "transformers", "webdataset"})
    assert not command or "--json" in done.stdout
    lines = done.stdout.replace("\\\n", " ").splitlines()
    examples = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"  flamingo-data {command}")]
    assert examples
    for example in examples:
        cli._parser(example[0]).parse_args([cli._with_hyphens(word) for word in example])


def test_no_arguments_show_the_commands_and_version_the_version():
    assert all(name in run().out for name in COMMANDS)
    assert run("--version") == (0, f"flamingo-data {flamingo_data.__version__}\n", "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("valdate", "invalid choice"),
        ("validate", "SHARDS"),
        ("validate . --jobs 0", "at least 1"),
        ("validate .", "holds no .tar"),
        ("validate {0..9.tar", "do not pair up"),
        ("validate {0..99999999999}.tar", "past the limit"),
        ("convert", "FORMAT"),
        ("convert pairs --input .", "--output-dir"),
        ("convert llava --input none.json --image-dir . --output-dir out", "none.json"),
        ("convert mmc4 --zip-files s3://bucket/shard_0.zip --image-dir . --output-dir out", "local file"),
    ],
)
def test_a_mistake_gets_a_short_message(tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    error = refusal(*words.split())
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not os.listdir()


@pytest.mark.slow
def test_progress_shows_on_a_terminal_only(tmp_path):
    put(tmp_path / "a.jpg", picture(1))
    put(tmp_path / "a.txt", "a caption")
    for words, title in (
        (["convert", "pairs", "--input", tmp_path, "--output-dir", tmp_path / "out"], b"Converting"),
        (["validate", tmp_path / "out"], b"Counting"),
    ):
        ours, theirs = pty.openpty()
        with open(ours, "rb", buffering=0) as screen, open(theirs, "wb") as terminal:
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
            subprocess.run([*PROGRAM, *words], cwd=ROOT, stdout=terminal, stderr=terminal, check=True)
            assert title in screen.read(4096)
        assert run(*words).err == ""


def test_a_closed_pipe_ends_quietly(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        done = subprocess.run(
            [*PROGRAM, "validate", tmp_path / "0.tar"], cwd=ROOT, stdout=closed, stderr=subprocess.PIPE
        )
    assert (done.returncode, done.stderr) == (141, b"")
