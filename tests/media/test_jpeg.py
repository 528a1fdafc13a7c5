"""The kernel's JPEG reader against libjpeg-turbo."""

from itertools import permutations

import numpy as np
import pytest
import simplejpeg
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media import decoding, pixels
from flamingo_data.media.jpeg import LazyJpeg, decode_together
from flamingo_data.media.pixels import Crop, View
from flamingo_data.media.recipes import Recipe
from flamingo_data.media.transform import ImageTransform
from tests.support.jpegs import cases, damaged_case, sound_case
from tests.support.shards import encode, picture

pytestmark = pytest.mark.skipif(not (pixels.kernel and pixels.kernel.instructions()), reason="needs AVX2 or NEON")


def in_kernel(case):
    out = np.empty(case.view.shape, np.uint8)
    [is_done] = pixels.kernel.resize_jpegs((case.data, case.size, case.view.for_kernel(), out))
    return out if is_done else None


def test_every_baseline_jpeg_is_taken_and_gives_libjpeg_turbos_pixels():
    for case in cases(sound_case, 400):
        assert np.array_equal(in_kernel(case), case.view.of(simplejpeg.decode_jpeg(case.data))), case[1:]


@pytest.mark.parametrize("count", [400, pytest.param(4000, marks=pytest.mark.native)])
def test_a_damaged_jpeg_is_only_taken_if_libjpeg_turbo_takes_it_too(count):
    taken = [(case, ours) for case in cases(damaged_case, count) if (ours := in_kernel(case)) is not None]
    assert 0.1 * count < len(taken) < 0.9 * count
    for case, ours in taken:
        assert np.array_equal(ours, case.view.of(simplejpeg.decode_jpeg(case.data))), case[1:]


def test_a_header_gives_the_same_size_without_the_kernel(monkeypatch):
    def size(data):
        try:
            return decoding.plain_jpeg_size(data, Limits())
        except BadSample as bad:
            return bad.reason

    turned = Image.Exif()
    turned[0x0112] = 6
    files = [encode(picture(), exif=turned), b"", *(case.data for case in cases(damaged_case, 400))]
    assert 100 < sum(map(bool, map(pixels.kernel.upright_jpeg_size, files))) < 400
    with_kernel = list(map(size, files))
    monkeypatch.setattr(decoding, "kernel", None)
    assert list(map(size, files)) == with_kernel


def test_a_job_comes_out_the_same_without_the_kernel(monkeypatch):
    rare = [encode(picture(), progressive=True), encode(picture(), keep_rgb=True), encode(picture(size=(3, 9)))]
    files = [*rare, encode(picture(), "PNG"), *(case.data for case in cases(damaged_case, 60))]
    transform = ImageTransform(Recipe(16, (16, 16)))

    def attempt(step, *arguments):
        try:
            return step(*arguments)
        except BadSample as bad:
            return str(bad)

    def outcomes():
        images = [attempt(transform.load_lazily, data, Limits()) for data in files]
        decode_together(images)
        return [np.array(attempt(image) if callable(image) else image).tolist() for image in images]

    with_kernel = outcomes()
    monkeypatch.setattr(pixels, "kernel", None)
    assert outcomes() == with_kernel
    assert {type(outcome) for outcome in with_kernel} == {str, list}


def test_views_of_one_image_come_out_of_a_job_as_they_do_alone():
    data, size = encode(picture(size=(64, 48))), (48, 64)
    view = View(Crop(0, 0, 48, 64), (30, 40), Crop(2, 3, 24, 24))
    changes = [{}, {"flip": True}, {"filter": "bilinear"}, {"size": (31, 41)}, {"box": Crop(0, 0, 47, 63)}]
    changes += [{"box": Crop(1, 1, 47, 63)}, {"crop": Crop(3, 4, 24, 24)}, {"crop": Crop(2, 3, 25, 25)}]
    views = [view._replace(**change) for pair in permutations(changes, 2) for change in pair]
    images = [LazyJpeg(data, size, Limits(), each) for each in views]
    decode_together(images)
    for image in images:
        assert np.array_equal(image.result, image.view.of(simplejpeg.decode_jpeg(data))), image.view


def test_a_view_outside_the_image_is_refused():
    [case] = cases(sound_case, 1)
    with pytest.raises(ValueError, match="do not fit"):
        in_kernel(case._replace(view=case.view._replace(box=pixels.Crop(1, 0, *case.size))))
