"""What a model will see of a video. All of it is known before a frame is decoded."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from flamingo_data.documents.videos import ClipRequest
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.families import Rendered
from flamingo_data.media.families.family import Measure
from flamingo_data.media.pixels import resize


class Video(Protocol):
    """A `Clip`, `FrameFiles` or an `Animation`."""

    height: int
    width: int
    fps: float
    average_fps: float
    start_seconds: float

    def __len__(self) -> int: ...
    def frames(self, indices: Iterable[int]) -> Iterator[tuple[int, Pixels]]: ...


class FrameSize(NamedTuple):
    height: int
    width: int

    @property
    def area(self) -> int:
        return self.height * self.width

    def within(self, area: float, multiple: int = 1) -> FrameSize:
        """The largest of this shape whose sides are multiples, with the floating-point steps of Qwen's processors."""
        scale = math.sqrt(self.area / area)
        return FrameSize(*(max(1, math.floor(side / scale / multiple)) * multiple for side in self))

    def covering(self, area: float, multiple: int) -> FrameSize:
        scale = math.sqrt(area / self.area)
        return FrameSize(*(math.ceil(side * scale / multiple) * multiple for side in self))


class ClipPlan(NamedTuple):
    video: Video
    #: In rising order. A short clip's may repeat.
    indices: Sequence[int]
    fps: float
    #: As the processor would be given the frames.
    given_size: FrameSize
    #: As the model gets them, where that depends on the clip.
    size: FrameSize

    def metadata(self) -> Any:
        """Processors work out the frames' times from it. Those of a stretch count from the start of its file."""
        from transformers.video_utils import VideoMetadata

        first, length = round(self.video.start_seconds * self.fps), len(self.video)
        indices = [first + index for index in self.indices]
        return VideoMetadata(length, self.fps, duration=(first + length) / self.fps, frames_indices=indices)

    def frames(self) -> Iterator[Pixels]:
        """(H, W, 3) of `given_size` for each index, one in memory at a time."""
        position = 0
        for index, frame in self.video.frames(self.indices):
            if frame.shape[:2] != self.given_size:
                frame = resize(frame, self.given_size).transpose(1, 2, 0)
            while position < len(self.indices) and self.indices[position] == index:
                yield frame
                position += 1


class VideoPath(ABC):
    """How one processor's videos become tokens and pixels."""

    #: The frames that the model takes together.
    step = 1
    #: If all clips of a batch need the same number of frames, or the processor has no rule: that number.
    usual_frames: int | None = None
    needs_equal_counts = False
    #: Of the fields that the processor makes for a video, where it is called.
    field_names: frozenset[str] = frozenset()

    def sized(self, plan: ClipPlan, request: ClipRequest) -> ClipPlan:
        """With the size that the processor gives its frames. Where that is fixed, a request can only lower detail."""
        given = FrameSize(*map(min, request.size, plan.given_size)) if request.size else plan.given_size
        most = request.most_pixels(math.ceil(len(plan.indices) / self.step))
        return plan._replace(given_size=given.within(most) if given.area > most else given)

    def smaller_sizes(self, plan: ClipPlan) -> list[FrameSize]:
        """Those that take fewer tokens, from the largest down."""
        return []

    def frame_tokens(self, size: FrameSize) -> int:
        """At least so many tokens stand for each `step` of frames."""
        return 1

    @abstractmethod
    def measure(self, plan: ClipPlan) -> Measure:
        """The text that takes the place of the whole marker, and the patches. It decodes nothing."""

    @abstractmethod
    def load(self, plan: ClipPlan) -> Rendered | Mapping[str, Any]:
        """Frames that the model takes as images, or else the video's own fields."""

    def read_back(self, batch: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, int]] | None:
        """For each `step` in a batch's video fields, a frame as (3, H, W) bytes and its tokens. None if not known."""
        return None
