"""The pixels of an image, as a processor takes them."""

from __future__ import annotations

import numpy as np

from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Pixels, decode_image, plain_jpeg_size
from flamingo_data.media.families import Family, Rendered


def render(image: Media, family: Family, alone: bool) -> Rendered:
    with image.blamed():
        if not (image.flip or image.page) and (size := plain_jpeg_size(image.data(), image.limits)):
            return family.render_jpeg(image.data(), size, image.limits, alone)
    return family.render(pixels_of(image), alone)


def pixels_of(image: Media) -> Pixels:
    """(H, W, 3). It is flipped here, since a flip of its tiles would leave each in its old place."""
    with image.blamed():
        pixels = decode_image(image.data(), image.limits, page=image.page).pixels
        if pixels.shape[:2] != image.size():
            raise BadSample("corrupt_image", "its header gives another size than its pixels have")
    return np.ascontiguousarray(pixels[:, ::-1]) if image.flip else pixels
