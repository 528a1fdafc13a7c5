"""libFuzzer on the C JPEG reader, for about a minute. With `-s`, pytest shows how many inputs each path ran."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.jpegs import cases, sound_case

pytestmark = pytest.mark.native

NATIVE = Path(__file__).parents[2] / "flamingo_data" / "media" / "native"
HARNESS = Path(__file__).with_name("fuzz_jpeg.c")
FUZZ_SECONDS = 50  # The replay under qemu takes the rest of the minute.
LONGEST_INPUT = 2048
MOST_MB = 2048
CHECKED = ["-g", "-Wall", "-Werror", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
FUZZER = ["clang", "-O2", "-fsanitize=fuzzer", "-fno-sanitize-coverage=trace-cmp"]  # Tracing is slow in pixel loops.
REPLAY = ["clang", "-O1", "-DREPLAY"]
NEON_REPLAY = ["aarch64-linux-gnu-gcc", "-O1", "-DREPLAY"]
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]


def build(compiler, program, native=NATIVE):
    sources = [HARNESS, native / "jpeg.c", native / "resize.c"]
    subprocess.run([*compiler, *CHECKED, f"-I{native}", *sources, "-lm", "-o", program], check=True)
    return program


def run(*command):
    # The search for leaks needs ptrace, which qemu and many containers lack.
    environment = {**os.environ, "ASAN_OPTIONS": f"detect_leaks=0:hard_rss_limit_mb={MOST_MB}"}
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment)


def counts(finished):
    assert finished.returncode == 0, finished.stderr[-6000:]
    line = re.search(r"\w+: inputs=.*", finished.stderr)[0]
    print(line)
    return {name: int(number) for name, number in re.findall(r"(\w+)=(\d+)", line)}


@pytest.fixture
def corpus(tmp_path):
    """Small sound files of every layout. Half of the views take the whole image."""
    (folder := tmp_path / "corpus").mkdir()
    rng = np.random.default_rng(0)
    for number, case in enumerate(case for case in cases(sound_case, 300) if len(case.data) < LONGEST_INPUT // 2):
        view = (rng.bytes(8) if number % 2 else bytes(8)) + bytes(rng.integers(0, 40, 2).tolist()) + rng.bytes(1)
        (folder / f"seed-{number}").write_bytes(view + case.data)
    return folder


@pytest.mark.timeout(600)
def test_no_input_breaks_a_path_or_makes_two_differ(corpus, tmp_path):
    seeds = len(list(corpus.iterdir()))
    limits = [f"-max_total_time={FUZZ_SECONDS}", f"-max_len={LONGEST_INPUT}", "-timeout=30"]
    # libFuzzer's own limit reads a peak that Linux hands down from pytest's process. The sanitizer's does not.
    limits += ["-rss_limit_mb=0", f"-malloc_limit_mb={MOST_MB}"]
    fuzzed = counts(run(build(FUZZER, tmp_path / "fuzzer"), *limits, f"-artifact_prefix={tmp_path}/", corpus))
    assert fuzzed["inputs"] > fuzzed["decoded"] >= fuzzed["portable"] > 2 * seeds

    files = sorted(corpus.iterdir())
    here = run(build(REPLAY, tmp_path / "replay"), *files)
    on_arm = run(*QEMU, build(NEON_REPLAY, tmp_path / "neon"), *files)
    assert counts(here) == counts(on_arm)
    assert len(on_arm.stdout.split()) == len(files) > seeds
    assert dict(zip(files, on_arm.stdout.split())) == dict(zip(files, here.stdout.split()))


@pytest.mark.parametrize(
    ("file", "right", "wrong", "complaint"),
    [
        ("jpeg.c", "channel->memory + VECTOR", "channel->memory", "heap-buffer-overflow"),
        ("resize.c", "allocate_vectors(length)", "allocate_vectors(length - 1)", "AddressSanitizer"),
        ("resize.c", "(1 << (bits - 1))) >> bits", "0) >> bits", "Failed: !memcmp"),
    ],
    ids=["before a plane", "past a row", "portable rounding"],
)
def test_the_harness_finds_a_planted_bug(corpus, tmp_path, file, right, wrong, complaint):
    native = shutil.copytree(NATIVE, tmp_path / "native")
    (native / file).write_text((native / file).read_text().replace(right, wrong))
    finished = run(build([*REPLAY, "-O0"], tmp_path / "replay", native), *corpus.iterdir())
    assert finished.returncode != 0
    assert complaint in finished.stderr
