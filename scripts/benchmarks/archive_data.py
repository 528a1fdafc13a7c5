"""Archives of millions of members, written in seconds. Each member holds its own number."""

from __future__ import annotations

import json
import os
import struct
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

MEMBERS_OF_AN_ARCHIVE = 50_000
_DIGITS = 9
_TOP = "images/"


def path_of(number: int) -> str:
    """As a row names it, without the archive's top folder."""
    return f"{number // 1000:06d}/{number:0{_DIGITS}d}.jpg"


def content_of(number: int) -> bytes:
    return b"%0*d" % (_DIGITS, number)


def write_tar(stem: Path, numbers: range, member_bytes: int = _DIGITS) -> None:
    """What a member has beyond its first block is a hole in the file."""
    member = tarfile.TarInfo(_TOP + path_of(0))
    member.size = member_bytes
    header = np.frombuffer(member.tobuf(tarfile.USTAR_FORMAT), np.uint8)
    blocks, names = np.zeros((len(numbers), 2 * tarfile.BLOCKSIZE), np.uint8), _names(numbers)
    blocks[:, : tarfile.BLOCKSIZE], blocks[:, : names.shape[1]] = header, names
    checksums = int(bytes(header[148:154]), 8) - int(header[: names.shape[1]].sum()) + names.sum(axis=1, dtype=int)
    blocks[:, 148:154] = _digits(checksums, 6, base=8)
    blocks[:, tarfile.BLOCKSIZE : tarfile.BLOCKSIZE + _DIGITS] = _digits(np.array(numbers), _DIGITS)
    stride = tarfile.BLOCKSIZE + member_bytes + -member_bytes % tarfile.BLOCKSIZE
    with open(f"{stem}.tar", "wb") as file:
        if stride == blocks.shape[1]:
            file.write(blocks.data)
        else:
            for place, block in enumerate(blocks):
                os.pwrite(file.fileno(), block.data, place * stride)
        file.truncate(len(numbers) * stride + 2 * tarfile.BLOCKSIZE)


def write_zip(stem: Path, numbers: range) -> None:
    names, count = _names(numbers), len(numbers)
    crcs = _words(np.fromiter((zlib.crc32(content_of(number)) for number in numbers), int))

    def same(form: str, *values: Any) -> Any:
        return np.tile(np.frombuffer(struct.pack(form, *values), np.uint8), (count, 1))

    fields = [same("<H8x", 20), crcs, same("<IIH2x", _DIGITS, _DIGITS, names.shape[1])]
    members = np.hstack([same("4s", b"PK\3\4"), *fields, names, _digits(np.array(numbers), _DIGITS)])
    starts = _words(np.arange(count) * members.shape[1])
    directory = np.hstack([same("<4sH", b"PK\1\2", 20), *fields, same("10x"), starts, names])
    end = struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, directory.size, members.size)
    stem.with_suffix(".zip").write_bytes(members.tobytes() + directory.tobytes() + end)


def write_chat_list(path: Path, count: int) -> None:
    """LLaVA's records of about 1.6 kB, as in MAmmoTH-VL's list, on one line."""
    turns = [
        {"from": "human", "value": "<image>\nWhat is it?"},
        {"from": "gpt", "value": 'A "cat" {or two}. ' * 22},
    ] * 3
    some = ", ".join(json.dumps({"id": n, "image": path_of(n), "conversations": turns}) for n in range(1000))
    with open(path, "w", encoding="utf-8") as file:
        file.writelines((", " if thousand else "[") + some for thousand in range(max(1, count // 1000)))
        file.write("]")


def _names(numbers: range) -> Any:
    values = np.array(numbers)
    names = np.tile(np.frombuffer((_TOP + path_of(0)).encode(), np.uint8), (len(values), 1))
    names[:, len(_TOP) : len(_TOP) + 6] = _digits(values // 1000, 6)
    names[:, -4 - _DIGITS : -4] = _digits(values, _DIGITS)
    return names


def _digits(values: Any, count: int, base: int = 10) -> Any:
    return (values[:, None] // base ** np.arange(count)[::-1] % base + ord("0")).astype(np.uint8)


def _words(values: Any) -> Any:
    return values.astype("<u4").view(np.uint8).reshape(-1, 4)
