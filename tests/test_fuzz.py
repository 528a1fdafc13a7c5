"""Spoilt input gives examples, counted skips and shard errors, and nothing else.

FUZZ_SEEDS=first:last runs other rounds than the usual ones.
"""

import functools
import gzip
import json
import math
import os
import random
import tarfile

import pytest
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from tests.support.passes import read_pass
from tests.support.shards import b64, document, encode, jpeg, large_jpeg, picture, tar_bytes, write_tar

pytestmark = [
    pytest.mark.parametrize("seed", range(*map(int, os.environ.get("FUZZ_SEEDS", "0:2").split(":")))),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning"),
]

SAMPLES_PER_ROUND = 500
TELLING_BYTES = [b"\0", b"\xff", b"\x80", b"\xff" * 4, b"\0" * 4, b"\x7f\xff\xff\xff", b"7" * 11, b"-1", b'"', b"\\"]


def spoilt(data, rng, reach=None):
    """With a few bytes changed, added or removed, within the first `reach`."""
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        at = rng.randrange(min(reach or len(data), len(data)) or 1)
        piece = rng.choice([rng.choice(TELLING_BYTES), rng.randbytes(1), rng.choice([b"x", b"L", b"S", b"g", b"5"])])
        removed = rng.choices([len(piece), 0, rng.randrange(600), len(data)], [20, 2, 2, 1])[0]
        data[at : at + removed] = piece
    return bytes(data)


def spoilt_tar(rng):
    """Mostly with its checksums put right again, or no change would get past them."""
    members = [(f"{'é' * rng.choice([1, 30])}/{'k' * 60}{n // 2}.{n % 2}", rng.randbytes(n * 150)) for n in range(6)]
    data = tar_bytes(members, rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
    if rng.random() < 0.2:
        return spoilt(data, rng)
    start = rng.choice([at for at in range(0, len(data), 512) if data[at + 257 : at + 262] == b"ustar"])
    header, body = bytearray(data[start : start + 512]), data[start + 512 :]
    for at in rng.sample([0, 124, 124, 130, 156, 156, 257, 345, 482], 2):
        header[at : at + 12] = (spoilt(header[at : at + 12], rng, rng.choice([1, 12])) + bytes(12))[:12]
    header[148:156] = b" " * 8
    header[148:156] = b"%06o\0 " % sum(header)
    return data[:start] + header + (spoilt(body, rng, 40) if rng.random() < 0.3 else body)


def read_all(path, offset=0):
    records, reason = [], None
    try:
        records.extend(TarSource([str(path)]).read(0, offset, ReadContext(Limits(member_bytes=1 << 20))))
    except ShardError as error:
        reason = error.reason
    return [(each.offset, each.key, None if each.problem else dict(each.read())) for each in records], reason


def test_tar_reader(tmp_path, seed):
    rng, path, reasons = random.Random(seed), tmp_path / "shard.tar", set()
    for _ in range(SAMPLES_PER_ROUND):
        path.write_bytes(data := spoilt_tar(rng))
        records, reason = read_all(path)
        reasons.add(reason)
        path.write_bytes(gzip.compress(data, 1))
        assert read_all(path) == (records, reason), "a stream must read like a file"
        if records:
            index = rng.randrange(len(records))
            assert read_all(path, records[index][0])[0] == records[index:]
    assert reasons >= {None, "damaged"}


def test_gzip(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "shard.tar.gz"
    words = [rng.randbytes(5) for _ in range(50)]
    packed = gzip.compress(tar_bytes([(f"{n}.bin", b"".join(rng.choices(words, k=2000))) for n in range(20)]), mtime=0)
    path.write_bytes(packed)
    whole = read_all(path)
    for _ in range(SAMPLES_PER_ROUND // 2):
        path.write_bytes(spoilt(packed, rng))
        records, reason = read_all(path)
        assert reason or (records, reason) == whole, "a change must not pass in silence"
        if records:
            index = rng.randrange(len(records))
            assert read_all(path, records[index][0])[0] == records[index:]


def check_account(result, count):
    stats = result.stats
    assert stats["delivered"] + sum(stats["skipped"].values()) == count
    assert 0 < stats["delivered"] < count
    assert [text.count("<image>") for text in result.texts] == [len(images) for images in result.images]
    json.dumps(stats, ensure_ascii=False).encode()


@functools.cache
def images():
    plain, exif = picture(size=(24, 16)), Image.Exif()
    exif[0x0112] = 6
    frames = {"save_all": True, "append_images": [plain.rotate(9)]}
    kinds = [
        ("JPEG", ["RGB", "L", "CMYK"], [{}, {"progressive": True}, {"exif": exif}]),
        ("PNG", ["RGB", "RGBA", "P", "1", "I;16"], [{}, {"exif": exif}]),
        ("GIF", ["P"], [{"transparency": 0}, frames]),
        ("WEBP", ["RGB", "RGBA"], [{"exif": exif}, {"lossless": True}, frames]),
        ("BMP", ["RGB", "P"], [{}]),
        ("TIFF", ["RGB", "F", "I"], [{}, {"compression": "tiff_lzw"}]),
        ("MPO", ["RGB"], [frames]),
    ]
    return [
        encode(plain.convert("L" if mode == "I;16" else "RGB").convert(mode), kind, **options)
        for kind, modes, choices in kinds
        for mode in modes
        for options in choices
    ]


def test_images_and_captions(tmp_path, seed):
    rng, members = random.Random(seed), []
    for key in range(SAMPLES_PER_ROUND):
        caption = "a <image> café".encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))
        members.append((f"{key}.jpg", spoilt(rng.choice(images()), rng, rng.choice([40, 200, None]))))
        members.append((f"{key}.txt", spoilt(caption, rng) if rng.random() < 0.2 else caption))
    check_account(read_pass(write_tar(tmp_path / "0.tar", members), limits={"pixels": 4_000_000}), SAMPLES_PER_ROUND)


ODD_VALUES = [
    *(None, True, 0, -1, 0.3, 1e308, -1e308, 10**400, math.nan, math.inf, [], {}, [[]], [None], {"\ud800": 1}),
    *("", " ", "0.3", "\0", "\ud800", "\x7f0", "\\", '"image_base64": "', "data:", "data:,", "=" * 20_000),
    *("<image>", "<ima", "ge>", "<|endofchunk|>", "<PAD>", "_!_IMAGE1_!_", "_!_IMAGE9_!_" * 9, "word " * 300),
    *(b64(jpeg()), b64(large_jpeg()[:11_200]), {"image_base64": b64(large_jpeg())}),
]


def spoilt_value(value, rng):
    """With one part, at any depth, replaced, removed or repeated."""
    if not (value and isinstance(value, (dict, list))) or rng.random() < 0.08:
        odd = rng.choice(ODD_VALUES)
        return rng.choice([value + odd, odd + value]) if isinstance(value, str) and isinstance(odd, str) else odd
    value, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if (draw := rng.random()) < 0.08:
        del value[key]
    elif draw < 0.16 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = spoilt_value(value[key], rng)
    return value


def test_documents(tmp_path, seed):
    pictures = {f"_!_IMAGE{n}_!_": {"base64_image": b64(jpeg())} for n in (1, 2)}
    chat = {"is_gpt": True, "example": "A. _!_IMAGE1_!_ B. _!_IMAGE2_!_ C.", "image_map": pictures}
    rng, members = random.Random(seed), []
    for key in range(SAMPLES_PER_ROUND):
        value = rng.choice([document(), document(matches=[0]), chat])
        for _ in range(rng.randrange(4)):
            value = spoilt_value(value, rng)
        data = json.dumps(value).encode(rng.choice(["utf-8"] * 5 + ["utf-16"]))
        members.append((f"{key}.json", spoilt(data, rng, rng.choice([100, None])) if rng.random() < 0.3 else data))
    shard = write_tar(tmp_path / "0.tar", members)
    check_account(read_pass(shard, "mmc4", limits={"pixels": 4_000_000}), SAMPLES_PER_ROUND)
