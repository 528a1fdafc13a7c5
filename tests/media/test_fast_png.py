"""A PNG gives the same pixels, or the same error, with the extra `png` and without it."""

import random
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media import fast_png
from flamingo_data.media.decoding import decode_image
from tests.media.test_odd_images import chunk
from tests.support.shards import encode, picture

pytest.importorskip("imagecodecs")


def outcome(data):
    try:
        pixels = decode_image(data, Limits()).pixels
    except BadSample as error:
        return str(error)
    return pixels.shape, pixels.tobytes()


def compare(files, monkeypatch):
    """Returns how many of the files the fast path took."""
    decode, results = fast_png.decode, []
    monkeypatch.setattr(fast_png, "decode", lambda *arguments: results.append(decode(*arguments)) or results[-1])
    fast = list(map(outcome, files))
    taken = sum(result is not None for result in results)
    monkeypatch.setattr(fast_png, "codecs", lambda: None)
    for number, data in enumerate(files):
        assert outcome(data) == fast[number], number
    return taken


def test_every_kind_of_8_bits_is_taken(monkeypatch):
    files, turned = [], Image.Exif()
    turned[0x0112] = 6
    for size in (37, 23), (1, 5), (3, 1), (4, 4):
        photo = picture(size=size, noise=60)
        faded = photo.copy()
        faded.putalpha(photo.getchannel("G"))
        palette = photo.convert("P")
        images = [photo, photo.convert("RGBA"), photo.convert("L"), faded, faded.convert("LA"), palette]
        files += [encode(image, "PNG", **options) for image in images for options in ({}, {"exif": turned})]
        for image in photo, photo.convert("L"), palette:
            files.append(encode(image, "PNG", transparency=image.getpixel((0, 0))))
        files.append(encode(palette, "PNG", transparency=bytes(range(256))))
    assert compare(files, monkeypatch) == len(files)


def odd_png(rng):
    """Random rows under every filter, and most often one flaw."""
    (colour_type, channels), width, height = rng.choice([(0, 1), (2, 3), (3, 1), (4, 2), (6, 4)]), 9, 7
    flaw = rng.choice(["none", "filter", "short", "long", "bit", "cut", "checksum", "tail", "parted", "endless"])
    rows = [bytes([rng.randrange(5 + (flaw == "filter"))]) + rng.randbytes(width * channels) for _ in range(height)]
    packed = bytearray(zlib.compress(b"".join(rows[flaw == "short" :]) + rows[0] * (flaw == "long")))
    if flaw in ("bit", "checksum"):
        packed[rng.randrange(len(packed)) if flaw == "bit" else -1] ^= 1 << rng.randrange(8)
    packed = bytes(packed) + b"junk" * (flaw == "tail")
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, 8, colour_type))
    palette = chunk(b"PLTE", rng.randbytes(3 * rng.choice([256, 20])))
    middle = rng.randrange(len(packed))
    pixels = chunk(b"IDAT", packed[:middle]) + palette * (flaw == "parted") + chunk(b"IDAT", packed[middle:])
    data = fast_png.MAGIC + header + palette * (rng.random() < 0.8) + pixels + chunk(b"IEND", b"") * (flaw != "endless")
    return data[: -rng.randint(1, 40)] if flaw == "cut" else data


def test_damage_is_left_to_pillow(monkeypatch, capfd, caplog):
    rng = random.Random(0)
    files = [odd_png(rng) for _ in range(600)]
    assert 60 < compare(files, monkeypatch) < 300
    assert not capfd.readouterr().err
    assert not caplog.records


def test_the_samples_are_those_that_were_stored():
    samples = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8)
    packed = zlib.compress(b"".join(b"\0" + row.tobytes() for row in samples))
    assert np.array_equal(fast_png.decode(packed, 300, 200, 3), samples)
