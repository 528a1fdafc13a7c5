"""The pixels of an image and the frames of a video, as a processor takes them."""

from __future__ import annotations

from typing import Any, Optional

import numpy as np

from flamingo_data.common.checks import Count, Model, option
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Pixels, decode_image, plain_jpeg_size
from flamingo_data.media.families import Family, Rendered
from flamingo_data.media.pixels import resize
from flamingo_data.media.video import Clip, evenly_spaced


class VideoOptions(Model):
    frames: Count = option(8, "Evenly spaced over the whole clip.")
    max_side: Optional[Count] = option(None, "Frames are shrunk to this long side before the processor sees them.")
    tokens_per_second: Optional[Count] = option(None, "From the model's vision_config, to pack for Qwen2.5-VL.")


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


def frames_of(video: Media, options: VideoOptions) -> tuple[Pixels, dict[str, Any]]:
    """(T, H, W, 3), and the metadata from which processors work out the frames' times."""
    clip = Clip(bytes(video.data()), video.limits)
    indices = evenly_spaced(len(clip), options.frames)
    frames = {index: _shrunk(frame, options.max_side) for index, frame in clip.frames(indices)}
    fps = clip.fps if len(clip) > 1 else 1.0
    metadata = {"total_num_frames": len(clip), "fps": fps, "duration": len(clip) / fps, "frames_indices": indices}
    return np.stack([frames[index] for index in indices]), metadata


def _shrunk(frame: Pixels, most: int | None) -> Pixels:
    if not most or (longest := max(frame.shape[:2])) <= most:
        return frame
    height, width = (max(1, length * most // longest) for length in frame.shape[:2])
    return resize(frame, (height, width)).transpose(1, 2, 0)
