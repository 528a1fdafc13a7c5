"""Which frames of a video a model sees. A record's wish goes before the task's, and that before the processor's."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from flamingo_data.documents.videos import ClipRequest
from flamingo_data.errors import Skip
from flamingo_data.formats.processor.videos.options import VideoOptions
from flamingo_data.formats.processor.videos.plans import Video, VideoPath
from flamingo_data.media.video.clip import evenly_spaced
from flamingo_data.media.video.image_sequences import FrameFiles


def has_own_rule(settings: Any) -> bool:
    """Whether a video processor leaves out frames unasked. SmolVLM's `apply_chat_template` turns that on."""
    return bool(getattr(settings, "do_sample_frames", None)) or _bounds_by_num_frames(settings)


def _bounds_by_num_frames(settings: Any) -> bool:
    """SmolVLM's `num_frames` is a bound beside its rate. That of other processors is a count, and excludes a rate."""
    return bool(getattr(settings, "fps", None) and getattr(settings, "num_frames", None))


def fixed_count(options: VideoOptions, request: ClipRequest, path: VideoPath) -> int | None:
    """The number of frames, unless it depends on the clip's length."""
    usual = options.frames or (None if options.follows_length else path.usual_frames)
    if path.needs_equal_counts and (
        request.fps or request.min_frames or request.max_frames or request.nframes not in (None, usual)
    ):
        raise Skip("unsupported_content", f"it asks for its own frames, and this model needs {usual} from every clip")
    if request.nframes or request.fps or not usual:
        return request.nframes
    count = max(usual, request.min_frames or 1)
    return min(count, request.max_frames or count)


def by_length(video: Video, fps: float, settings: Any, options: VideoOptions, request: ClipRequest) -> Sequence[int]:
    """As the processor would take them from a video of `fps`, if it had the settings that are asked for."""
    rate = request.fps or options.fps
    least, most = request.min_frames or options.min_frames, request.max_frames or options.max_frames
    bound = "num_frames" if _bounds_by_num_frames(settings) else "max_frames"
    indices: Sequence[int] = range(len(video))
    if isinstance(video, FrameFiles) and (rate is None or rate >= fps):  # These have been chosen already.
        most = most or getattr(settings, bound, None)
    elif rate or has_own_rule(settings):
        wishes = {"fps": rate, "min_frames": least, bound: most}
        settings = copy.copy(settings)
        vars(settings).update({name: value for name, value in wishes.items() if value})
        if rate and bound != "num_frames":
            settings.num_frames = None
        indices = _sampled(settings, len(video), fps) or indices
    count = min(max(len(indices), min(least or 1, len(video))), most or len(video))
    return indices if count == len(indices) else spread(len(video), count)


def spread(length: int, count: int) -> list[int]:
    """Over the whole length. One frame alone is the middle one."""
    return evenly_spaced(length, count) if count > 1 else [length // 2]


def _sampled(settings: Any, length: int, fps: float) -> list[int]:
    from transformers.video_utils import VideoMetadata

    try:
        indices = settings.sample_frames(metadata=VideoMetadata(length, fps, duration=length / fps))
    except (ValueError, ZeroDivisionError):  # The clip has fewer frames than it would take.
        return []
    return sorted(index for index in map(int, indices) if index < length)
