"""Videos that are made of images: a file for each frame, or an animation. They are read like a `Clip`."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Callable

import numpy as np
from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import PILLOW_FORMATS, is_animation
from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Bytes, Pixels, check_size, decode_image, image_size, to_rgb
from flamingo_data.media.video.clip import check_frame_size
from flamingo_data.media.video.times import Stretch, check_frame_count

# Browsers show a frame for so long if it states no time, or next to none.
_USUAL_MILLISECONDS, _SHORTEST_MILLISECONDS = 100, 11


class FrameFiles:
    """Making one reads the first frame's header. The others may have another size."""

    def __init__(self, files: Sequence[Callable[[], Bytes]], fps: float, stretch: Stretch, limits: Limits) -> None:
        check_frame_count(len(files), limits)
        kept = _kept([number / fps for number in range(len(files))], stretch)
        self._files, self._limits = files[kept.start : kept.stop], limits
        self.fps = self.average_fps = fps
        self.start_seconds = kept.start / fps
        self.height, self.width = image_size(self._files[0](), limits)
        check_frame_size(self.height, self.width, limits)

    def __len__(self) -> int:
        return len(self._files)

    def frames(self, indices: Iterable[int]) -> Iterator[tuple[int, Pixels]]:
        for index in sorted(set(indices)):
            yield index, decode_image(self._files[index](), self._limits).pixels


class Animation:
    """A GIF, or an animated WebP, PNG or AVIF. They have no index, so making one goes through its frames."""

    def __init__(self, read: Callable[[], Bytes], stretch: Stretch, limits: Limits) -> None:
        self._read = read
        with self._opened() as image:
            self.width, self.height = image.size
            check_frame_size(self.height, self.width, limits)
            check_size(self.height, self.width, limits)
            count = getattr(image, "n_frames", 1)
            check_frame_count(count, limits)
            # A PNG may begin with a still for programs that show no animations.
            self._first = int(getattr(image, "default_image", False))
            ends = [*accumulate(_milliseconds(image, number) for number in range(self._first, count))]
        starts = [0, *ends[:-1]]
        self._kept = kept = _kept([start / 1000 for start in starts], stretch)
        self.fps = self.average_fps = 1000 * len(kept) / (ends[kept[-1]] - starts[kept[0]])
        self.start_seconds = starts[kept[0]] / 1000

    def __len__(self) -> int:
        return len(self._kept)

    def frames(self, indices: Iterable[int]) -> Iterator[tuple[int, Pixels]]:
        with self._opened() as image:
            for index in sorted(set(indices)):
                image.seek(self._first + self._kept[index])
                yield index, np.asarray(to_rgb(image))

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        file = io.BytesIO(self._read())
        try:
            with Image.open(file, formats=PILLOW_FORMATS) as image:
                yield image
        except (BadSample, MemoryError):
            raise
        except Exception as error:  # Pillow's decoders raise nearly every built-in type on damaged input.
            raise BadSample("corrupt_video", f"its animation cannot be decoded: {error}") from None


def may_move(data: bytes) -> bool:
    return data.startswith(b"GIF8") or is_animation(data)


def _milliseconds(image: Image.Image, number: int) -> float:
    image.seek(number)
    image.load()  # Some formats tell it only then.
    stated = image.info.get("duration") or 0
    return stated if stated >= _SHORTEST_MILLISECONDS else _USUAL_MILLISECONDS


def _kept(seconds: Sequence[float], stretch: Stretch) -> range:
    if not (kept := [number for number, time in enumerate(seconds) if stretch.holds(time)]):
        raise stretch.empty_error()
    return range(kept[0], kept[-1] + 1)
