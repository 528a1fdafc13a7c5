"""The C kernel under sanitizers, on ARM and from an old compiler. Each build must give this machine's pixels."""

import os
import struct
import subprocess
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import simplejpeg

from flamingo_data.media.pixels import Crop, Patching
from tests.media.test_jpeg import in_kernel
from tests.support.jpegs import cases, damaged_case, sound_case

pytestmark = pytest.mark.native

NATIVE = Path(__file__).parents[2] / "flamingo_data" / "media" / "native"
SOURCES = [Path(__file__).with_name("driver.c"), *(path for path in NATIVE.glob("*.c") if path.stem != "module")]
BUILDS = {
    "sanitizers": (["gcc", "-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], []),
    "neon": (["aarch64-linux-gnu-gcc", "-O3", "-static"], ["qemu-aarch64"]),
    "gcc9": ([os.environ.get("FLAMINGO_GCC9", "gcc-9"), "-O3"], []),
}


def request(case, is_jpeg, simd=True, patch_side=0):
    box, size, crop, filter, flip = case.view.for_kernel()
    view = *box, *size, *crop, filter, flip
    return struct.pack("18i", is_jpeg, simd, patch_side, len(case.data), *case.size, *view) + case.data


def floats(image):
    return (image * np.float32(0.1) + np.float32(-3)).tobytes()


def reply(image):
    return b"\0" if image is None else b"\1" + floats(image)


@pytest.fixture(scope="module")
def exchanges():
    sound = cases(sound_case, 400, seed=1)
    pairs = [(request(case, True), reply(in_kernel(case))) for case in sound + cases(damaged_case, 3000, seed=1)]
    for number, case in enumerate(sound):
        image = simplejpeg.decode_jpeg(case.data)
        pairs.append((request(case._replace(data=image.tobytes()), False, number % 2), reply(case.view.of(image))))
    for case, (side, simd) in zip(sound, product([1, 3, 14, 16], [False, True])):
        image, size = simplejpeg.decode_jpeg(case.data), (4 * side, 6 * side)
        case = case._replace(data=image.tobytes(), view=case.view._replace(size=size, crop=Crop(0, 0, *size)))
        patches = Patching(side, 2, 2).cut((planes := case.view.of(image))[None])
        pairs.append((request(case, False, simd, side), reply(planes) + floats(patches)))
    return pairs


@pytest.mark.parametrize(("compiler", "emulator"), BUILDS.values(), ids=BUILDS)
def test_a_build_gives_the_same_pixels(compiler, emulator, exchanges, tmp_path):
    flags = ["-Wall", "-Werror", "-ffp-contract=off", f"-I{NATIVE}"]
    subprocess.run([*compiler, *flags, *SOURCES, "-lm", "-o", tmp_path / "driver"], check=True)
    requests, replies = zip(*exchanges)
    run = subprocess.run([*emulator, tmp_path / "driver"], input=b"".join(requests), stdout=subprocess.PIPE, check=True)
    position = 0
    for number, expected in enumerate(replies):
        assert run.stdout.startswith(expected, position), f"case {number} differs"
        position += len(expected)
