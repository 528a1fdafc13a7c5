"""The distance from open_clip's own pixels, in grey levels out of 255, and what `fast_decode` gains for its own."""

from __future__ import annotations

import io
import time

import torch
from PIL import Image

from benchmarks.setting import Rows, Setting, processor
from flamingo_data.common.limits import Limits
from flamingo_data.media.recipes import CLIP_STD
from flamingo_data.media.transform import ImageTransform

_IMAGES = 100


def measure(setting: Setting) -> Rows:
    rows: Rows = []
    for data in (data for data in setting.sets if data.kind == "image_text"):
        files = [image for image, _ in data.pairs(_IMAGES)]
        progressive = [*map(_as_progressive, files)]
        modes = {
            "default": (files, False),
            "progressive": (progressive, False),
            "progressive, fast_decode": (progressive, True),
        }
        rows += ({"data": data.name, "mode": name, **_compare(*mode)} for name, mode in modes.items())
    return rows


def _as_progressive(file: bytes) -> bytes:
    Image.open(io.BytesIO(file)).save(out := io.BytesIO(), "JPEG", quality="keep", progressive=True)
    return out.getvalue()


def _compare(files: list[bytes], fast_decode: bool) -> dict[str, float]:
    theirs = torch.stack([processor()(Image.open(io.BytesIO(file))) for file in files])
    transform, began = ImageTransform(processor(), fast_decode=fast_decode), time.thread_time()
    images = [transform.load(file, Limits()) for file in files]
    milliseconds = 1000 * (time.thread_time() - began) / len(files)
    errors = ((transform.stack(images) - theirs).abs() * 255 * torch.tensor(CLIP_STD)[:, None, None]).flatten().round()
    summary = {"mean": errors.mean(), "99th percentile": errors.quantile(0.99), "largest": errors.max()}
    return {**{key: float(value) for key, value in summary.items()}, "CPU ms": milliseconds}
