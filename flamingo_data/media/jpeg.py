"""Decodes and resizes a baseline JPEG, in the C kernel or else with libjpeg-turbo. Both give the same pixels."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from flamingo_data.common.limits import Limits
from flamingo_data.media import buffers, pixels
from flamingo_data.media.decoding import Bytes, Decoded, Pixels, decode_sized
from flamingo_data.media.pixels import Crop, View

_ONE_PIXEL = View(Crop(0, 0, 1, 1), (1, 1), Crop(0, 0, 1, 1))

_checking = ContextVar("checking", default=False)
is_checking = _checking.get


@contextmanager
def checking_only() -> Iterator[None]:
    """For skipped batches: on this thread, fused transforms still reject bad images, but return black ones."""
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


class LazyJpeg:
    """A JPEG that is not decoded yet.

    Calling it returns the (3, h, w) pixels of `view`, or raises `BadSample`. `size` comes from `plain_jpeg_size`.
    """

    def __init__(self, data: Bytes, size: tuple[int, int], limits: Limits, view: View, least_side: int = 0) -> None:
        self.data, self.size, self.limits, self.view = data, size, limits, view
        # A small box of the image needs more of its resolution.
        self.least_side = least_side and -(-least_side * min(size) // min(view.box.height, view.box.width))
        #: The kernel is tried once, whatever `least_side` is: at full scale it beats libjpeg-turbo at a reduced one.
        self.suits_kernel = True
        self.result: Pixels | None = None

    def __call__(self) -> Pixels:
        if self.suits_kernel:
            decode_together([self])
        if self.result is None or is_checking():
            return self._without_kernel()
        return self.result[:, ::-1].copy() if self.view.upside_down else self.result

    def _without_kernel(self) -> Pixels:
        if not is_checking():
            return view_of(decode_sized(self.data, self.size, self.limits, self.least_side), self.view)
        if self.result is None:
            decode_sized(self.data, self.size, self.limits, least_side=1)
        return np.zeros(self.view.shape, np.uint8)


def decode_together(images: Sequence[object]) -> list[Pixels | None]:
    """Decode the `LazyJpeg`s among `images` in one kernel call, without the GIL and straight into shared memory.

    It returns the pixels of each image that is finished by that. The others are still to be called.
    """
    jpegs = [image for image in images if isinstance(image, LazyJpeg) and image.suits_kernel]
    if pixels.kernel is None or not jpegs:
        return [None] * len(images)
    views = [_ONE_PIXEL] * len(jpegs) if is_checking() else [jpeg.view for jpeg in jpegs]
    outs = buffers.finished_images([view.shape for view in views])
    jobs = [(jpeg.data, jpeg.size, view.for_kernel(), out) for jpeg, view, out in zip(jpegs, views, outs)]
    finished: dict[object, Pixels] = {}
    for jpeg, view, out, is_done in zip(jpegs, views, outs, pixels.kernel.resize_jpegs(*jobs)):
        jpeg.suits_kernel, jpeg.result = False, out if is_done else None
        if is_done and view is jpeg.view and not view.upside_down:
            finished[jpeg] = out
    return [*map(finished.get, images)]


def view_of(image: Decoded, view: View) -> Pixels:
    """Apply `view` to a decoded image. The view is in the image's full size, even if it was decoded smaller."""
    if is_checking():
        return np.zeros(view.shape, np.uint8)
    reduced, size = image.pixels.shape, (image.height, image.width)
    top, left, height, width = (value * reduced[axis % 2] // size[axis % 2] for axis, value in enumerate(view.box))
    scaled = view._replace(box=Crop(top, left, height or 1, width or 1))
    return scaled.of(image.pixels, buffers.finished_pixels(view.shape))
