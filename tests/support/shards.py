"""Real tars, written with the standard library, whose samples can be told apart in a batch."""

import base64
import functools
import io
import json
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def encode(image, kind="JPEG", **options):
    out = io.BytesIO()
    image.save(out, kind, **options)
    return out.getvalue()


def picture(level=128, size=(48, 40), seed=0, noise=20):
    """Noise around one grey level, brighter on the left so that a flip shows."""
    width, height = size
    pixels = np.random.default_rng(seed).integers(-noise, noise + 1, (height, width, 3))
    slope = np.linspace(10, -10, width)[None, :, None]
    return Image.fromarray((pixels + slope + level).clip(0, 255).astype(np.uint8))


@functools.cache
def jpeg(level=128, size=(48, 40), seed=0):
    return encode(picture(level, size, seed), quality=90)


@functools.cache
def large_jpeg(level=128):
    """Past MMC4's floor of 11 kB."""
    data = encode(picture(level, (128, 112)), quality=100)
    assert len(data) > 11_000
    return data


def tar_bytes(members, dialect=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and bytes, text or a JSON value. A name that ends in / is a folder."""
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w", format=dialect) as archive:
        for name, value in members:
            text = value if isinstance(value, (bytes, str)) else json.dumps(value)
            data = text.encode() if isinstance(text, str) else text
            info = tarfile.TarInfo(name)
            info.size, info.type = len(data), tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            archive.addfile(info, io.BytesIO(data))
    return out.getvalue()


def write_tar(path, members, dialect=tarfile.PAX_FORMAT):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(tar_bytes(members, dialect))
    return str(path)


def write_shards(folder, sizes, members_of):
    """One shard for each size, and their brace pattern. `members_of(number)` gives a sample's members by suffix.

    Samples are numbered through all shards, and the number is the key.
    """
    first = 0
    for index, size in enumerate(sizes):
        numbers = range(first, first + size)
        members = [(f"{n}.{suffix}", value) for n in numbers for suffix, value in members_of(n).items()]
        write_tar(Path(folder) / f"{index:03d}.tar", members)
        first += size
    return f"{folder}/{{000..{len(sizes) - 1:03d}}}.tar"


def caption_members(number):
    return {"jpg": jpeg(40 + number % 16 * 10), "txt": f"photo {number}"}


def caption_shards(folder, sizes=(20, 20, 20, 20)):
    return write_shards(folder, sizes, caption_members)


def b64(data):
    return base64.b64encode(data).decode()


def level_at(sentence):
    """The grey level of the image that belongs to a sentence of `document`."""
    return 40 + sentence % 8 * 25


def document(sentences=("A.", "B.", "C."), matches=(1, 2), **changes):
    """An MMC4 document in which image i matches sentence `matches[i]` and no other."""
    return {
        "text_list": list(sentences),
        "image_info": [{"image_base64": b64(large_jpeg(level_at(at)))} for at in matches],
        "similarity_matrix": [[0.3 if j == at else 0.1 for j in range(len(sentences))] for at in matches],
        **changes,
    }


def mmc4_members(number):
    sentences = [f"page {number}", *(f"part {i} " + "and more " * (number % 3) for i in range(1 + number % 4))]
    return {"json": document(sentences, matches=range(len(sentences))[::-1])}


def mmc4_shards(folder, sizes=(10, 10, 10, 10)):
    return write_shards(folder, sizes, mmc4_members)
