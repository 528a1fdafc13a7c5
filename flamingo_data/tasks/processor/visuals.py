"""The images and videos of a sample. Nothing is read or decoded until it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Callable, Optional, Union

import numpy as np

from flamingo_data.common.checks import Count, Model
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Bytes, Pixels, decode_image, image_size
from flamingo_data.media.pixels import resize
from flamingo_data.media.video import Clip
from flamingo_data.tasks.video.sampling import evenly_spaced


class Picture:
    kind = "image"

    def __init__(self, read: Callable[[], Bytes], limits: Limits, flip: bool = False, page: int = 0) -> None:
        self._read, self._limits, self._flip, self._page = read, limits, flip, page
        self._data: Bytes | None = None
        #: Why it could not be read. A document then does without it.
        self.fault: BadSample | None = None

    def size(self) -> tuple[int, int]:
        with self.blamed():
            return image_size(self._bytes(), self._limits, page=self._page)

    def pixels(self) -> Pixels:
        """(H, W, 3). It is flipped here, since a flip of its tiles would leave each in its old place."""
        with self.blamed():
            pixels = decode_image(self._bytes(), self._limits, page=self._page).pixels
            if pixels.shape[:2] != self.size():
                raise BadSample("corrupt_image", "its header gives another size than its pixels have")
        return np.ascontiguousarray(pixels[:, ::-1]) if self._flip else pixels

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except BadSample as fault:
            self.fault = fault
            raise

    def _bytes(self) -> Bytes:
        if self._data is None:
            self._data = self._read()
        return self._data


class VideoOptions(Model):
    #: Evenly spaced over the whole clip. Some models need the same number for every video of a batch.
    frames: Count = 8
    #: Frames are shrunk to this long side before the processor sees them.
    max_side: Optional[Count] = None
    #: From the model's `vision_config`. Qwen2.5-VL's positions in a packed row depend on it.
    tokens_per_second: Optional[Count] = None


class Video:
    kind = "video"

    def __init__(self, read: Callable[[], bytes], limits: Limits, options: VideoOptions) -> None:
        self._read, self._limits, self._options = read, limits, options
        #: What the processor made of it, which outlasts a new layout of the text.
        self.processed: Any = None

    def frames(self) -> tuple[Pixels, dict[str, Any]]:
        """(T, H, W, 3), and the metadata from which processors work out the frames' times."""
        clip = Clip(self._read(), self._limits)
        indices = evenly_spaced(len(clip), self._options.frames)
        frames = {index: self._shrunk(frame) for index, frame in clip.frames(indices)}
        fps = clip.fps if len(clip) > 1 else 1.0
        metadata = {"total_num_frames": len(clip), "fps": fps, "duration": len(clip) / fps, "frames_indices": indices}
        return np.stack([frames[index] for index in indices]), metadata

    def _shrunk(self, frame: Pixels) -> Pixels:
        longest, most = max(frame.shape[:2]), self._options.max_side
        if not most or longest <= most:
            return frame
        height, width = (max(1, length * most // longest) for length in frame.shape[:2])
        return resize(frame, (height, width)).transpose(1, 2, 0)


Visual = Union[Picture, Video]
