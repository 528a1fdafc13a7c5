"""One thread's CPU time from a JPEG's bytes to the cropped image: the kernel's reader against libjpeg-turbo."""

from __future__ import annotations

import time
from typing import Any, Callable

from benchmarks.setting import DataSet, Rows, Setting
from flamingo_data.common.limits import Limits
from flamingo_data.media.decoding import decode_image
from flamingo_data.media.recipes import Recipe
from flamingo_data.media.transform import ImageTransform
from flamingo_data.runtime.heap import Heap

_IMAGES = 40


def measure(setting: Setting) -> Rows:
    Heap()  # As in a worker process.
    return [_compare(data, setting.rounds) for data in setting.sets if data.kind == "image_text"]


def _compare(data: DataSet, rounds: int) -> dict[str, Any]:
    files, transform, limits = [image for image, _ in data.pairs(_IMAGES)], ImageTransform(Recipe()), Limits()

    def timed(load: Callable[[bytes], Any]) -> float:
        start = time.thread_time()
        for file in files:
            load(file)
        return 1e6 * (time.thread_time() - start) / len(files)

    paths = lambda file: transform.load(file, limits), lambda file: transform.apply(decode_image(file, limits).pixels)
    ours, theirs = map(min, zip(*([timed(path) for path in paths] for _ in range(rounds))))
    is_same = all((paths[0](file) == paths[1](file)).all() for file in files)
    return {"data": data.name, "kernel µs": ours, "libjpeg-turbo µs": theirs, "ratio": theirs / ours, "same": is_same}
