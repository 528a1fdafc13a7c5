"""What small but costly inputs take, each in a fresh process whose memory is capped. Linux only."""

from __future__ import annotations

import io
import json
import multiprocessing
import re
import resource
import struct
import tarfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.setting import SIDE, Rows, Setting, load_tokenizer
from flamingo_data.common.limits import MB

_CAP_MB = 4096
_GIANT_SIDE = 12_000


def measure(setting: Setting) -> Rows:
    photo = _saved(Image.new("RGB", (320, 240), "red"), "JPEG")
    word = b"photo" * 1_600_000
    turns = [{"from": "human", "value": "What?"}, {"from": "gpt", "value": word.decode()}]
    giant = {"png": _giant_png(), "txt": b"A photo"}
    cases = {
        "a caption of 8 MB with no space": ("caption", [{"jpg": photo, "txt": word}]),
        "an answer of 8 MB with no space": ("conversation", [{"json": json.dumps({"conversations": turns}).encode()}]),
        "JSON of 30 MB, empty lists": ("conversation", [{"json": b"[" + b"[]," * 10_000_000 + b"[]]"}]),
        "JSON of 30 MB, one text": ("conversation", [{"json": json.dumps({"notes": "a, b. " * 5_000_000}).encode()}]),
        "JSON just within json_values": ("conversation", [{"json": b"[" + b"[]," * 1_249_000 + b"[]]"}]),
        "a PNG of 144 megapixels": ("caption", [giant]),
        "two such PNGs, on two threads": ("caption", [giant, giant]),
    }
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["flamingo_data.loader", "transformers.models.auto.tokenization_auto"])
    plain = _write(setting.scratch / "plain.tar", {"jpg": photo, "txt": b"A photo"})
    rows = []
    for name, (task, samples) in cases.items():
        shards = [_write(setting.scratch / f"costly{number}.tar", members) for number, members in enumerate(samples)]
        with ProcessPoolExecutor(1, mp_context=context) as pool:
            rows.append({"input": name, **pool.submit(_cost, task, shards, plain, setting.tokenizer).result()})
    return rows


def _cost(task: str, shards: list[str], plain: str, tokenizer: str) -> dict[str, Any]:
    """Beyond what a pass over one plain sample takes."""
    from flamingo_data import Loader

    def loader(shard: str) -> Loader:
        options: Any = {"tokenizer": load_tokenizer(tokenizer), "image_processor": {"size": SIDE}, "workers": 0}
        return Loader(sources=[shard, plain], task=task, batch_size=1, evaluate=True, **options)

    list(loader(plain))
    loaders = [loader(shard) for shard in shards]
    cap = (_status_mb("VmData") + _CAP_MB) * MB
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    memory, start = _status_mb("VmRSS"), time.process_time()
    with ThreadPoolExecutor(len(loaders)) as threads:
        list(threads.map(list, loaders))
    seconds, outcome = time.process_time() - start, ", ".join(loaders[0].stats()["skipped"]) or "delivered"
    return {"CPU s": seconds, "peak MB": _status_mb("VmHWM") - memory, "outcome": outcome}


def _status_mb(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def _saved(image: Image.Image, kind: str) -> bytes:
    image.save(out := io.BytesIO(), kind)
    return out.getvalue()


def _giant_png() -> bytes:
    def chunk(kind: bytes, content: bytes) -> bytes:
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    packer = zlib.compressobj(1)
    rows = [packer.compress(b"\0" + bytes([row % 256]) * 3 * _GIANT_SIDE) for row in range(_GIANT_SIDE)]
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", _GIANT_SIDE, _GIANT_SIDE, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b"".join(rows) + packer.flush()) + chunk(b"IEND", b"")


def _write(path: Path, members: dict[str, bytes]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for suffix, data in members.items():
            member = tarfile.TarInfo(f"sample.{suffix}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return str(path)
