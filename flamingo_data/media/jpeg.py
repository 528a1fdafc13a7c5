"""From a plain JPEG's bytes to a view of it. The kernel and libjpeg-turbo give the same pixels."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate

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
    """For batches that nobody will see: on this thread, fused images are judged as ever, but come out black."""
    token = _checking.set(True)
    try:
        yield
    finally:
        _checking.reset(token)


class LazyJpeg:
    """A call gives the (3, h, w) view, or raises `BadSample`. `size` is from `plain_jpeg_size`."""

    def __init__(self, data: Bytes, size: tuple[int, int], limits: Limits, view: View, least_side: int = 0) -> None:
        self.data, self.size, self.limits, self.view = data, size, limits, view
        # A small box of the image needs more of its resolution.
        self.least_side = least_side and -(-least_side * min(size) // min(view.box.height, view.box.width))
        #: The kernel does not decode at a reduced scale, and has one try.
        self.suits_kernel = not 0 < 2 * self.least_side <= min(size)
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


def decode_together(images: Iterable[object]) -> None:
    """Do the work of these images now, without taking the GIL in between, and in memory that need not be copied."""
    jpegs = [image for image in images if isinstance(image, LazyJpeg) and image.suits_kernel]
    if pixels.kernel is None or not jpegs:
        return
    views = [_ONE_PIXEL if is_checking() else jpeg.view for jpeg in jpegs]
    ends = list(accumulate(3 * view.crop.height * view.crop.width for view in views))
    memory = buffers.allocate(ends[-1])
    outs = [memory[start:end].reshape(view.shape) for start, end, view in zip([0, *ends], ends, views)]
    jobs = [(jpeg.data, jpeg.size, view.for_kernel(), out) for jpeg, view, out in zip(jpegs, views, outs)]
    for jpeg, out, is_done in zip(jpegs, outs, pixels.kernel.resize_jpegs(*jobs)):
        jpeg.suits_kernel, jpeg.result = False, out if is_done else None


def view_of(image: Decoded, view: View) -> Pixels:
    """`view` is in the image's own size, at which it may not have been decoded."""
    if is_checking():
        return np.zeros(view.shape, np.uint8)
    reduced, size = image.pixels.shape, (image.height, image.width)
    top, left, height, width = (value * reduced[axis % 2] // size[axis % 2] for axis, value in enumerate(view.box))
    return view._replace(box=Crop(top, left, height or 1, width or 1)).of(image.pixels)
