"""The distance from open_clip's own pixels, in grey levels out of 255."""

from __future__ import annotations

import io

import torch
from PIL import Image

from benchmarks.setting import Rows, Setting, processor
from flamingo_data.common.limits import Limits
from flamingo_data.media.recipes import CLIP_STD
from flamingo_data.media.transform import ImageTransform

_IMAGES = 100


def measure(setting: Setting) -> Rows:
    rows = []
    for data in (data for data in setting.sets if data.kind == "image_text"):
        files = [image for image, _ in data.pairs(_IMAGES)]
        theirs = torch.stack([processor()(Image.open(io.BytesIO(file))) for file in files])
        for name, fast in ("default", False), ("fast_decode", True):
            transform = ImageTransform(processor(), fast_decode=fast)
            ours = transform.stack([transform.load(file, Limits()) for file in files])
            errors = ((ours - theirs).abs() * 255 * torch.tensor(CLIP_STD)[:, None, None]).flatten().round()
            summary = {"mean": errors.mean(), "99th percentile": errors.quantile(0.99), "largest": errors.max()}
            rows.append({"data": data.name, "mode": name, **{key: float(value) for key, value in summary.items()}})
    return rows
