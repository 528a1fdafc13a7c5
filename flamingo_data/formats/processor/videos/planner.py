"""Opens a chat's videos, and settles their frames and tokens from their headers."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Callable

import numpy as np

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE, SIGNATURE_BYTES, kind_of_suffix, suffix_by_content
from flamingo_data.documents.document import Media
from flamingo_data.documents.videos import ClipRequest
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.formats.processor.calls import as_file, noise
from flamingo_data.formats.processor.videos.fitting import PlannedClip, Room, WantedClip, fitted
from flamingo_data.formats.processor.videos.fused import FUSED_VIDEOS, ClipPatches
from flamingo_data.formats.processor.videos.options import VideoOptions
from flamingo_data.formats.processor.videos.plans import ClipPlan, FrameSize, Video, VideoPath
from flamingo_data.formats.processor.videos.sampling import by_length, fixed_count
from flamingo_data.formats.processor.videos.unfused import UnfusedVideos
from flamingo_data.media.buffers import BufferPool
from flamingo_data.media.decoding import Bytes
from flamingo_data.media.families import Family, Rendered
from flamingo_data.media.notes import note
from flamingo_data.media.transform import MOST_GREY_LEVELS_APART
from flamingo_data.media.video.clip import Clip, evenly_spaced
from flamingo_data.media.video.image_sequences import Animation, FrameFiles, may_move
from flamingo_data.media.video.times import WHOLE, Stretch
from flamingo_data.runtime.tensors import finish

logger = logging.getLogger("flamingo_data")

# Of frames in files of their own, if nothing says how far apart they are. Qwen's tools take the same.
_USUAL_FPS = 2.0
_SETTINGS = ("do_sample_frames", "fps", "num_frames", "min_frames", "max_frames", "cap_pixels_per_frame")


class VideoPlanner:
    def __init__(self, processor: Any, marker: str, family: Family | None) -> None:
        self._processor, self._marker, self._family = processor, marker, family

    @cached_property
    def path(self) -> VideoPath:
        """Chosen at the first video, since most chats have none."""
        processor, name = self._processor, type(self._processor).__name__
        images = [noise(75, 130 + shift).crop((shift, 0, 130 + shift, 75)) for shift in range(4)]
        video = FrameFiles([partial(as_file, image) for image in images], 0.75, WHOLE, Limits())
        probe = ClipPlan(video, range(4), video.fps, FrameSize(75, 130), FrameSize(75, 130))
        unfused = UnfusedVideos(processor, self._marker, self._family, probe)
        try:
            fused = FUSED_VIDEOS[name](processor, self._marker)
            if self._family and self._agree(fused, unfused, fused.sized(probe, ClipRequest())):
                logger.info("%s's videos run on the fused path.", name)
                return fused
        except Exception as error:  # Processors are many, and their versions and settings more.
            logger.debug("%s's videos cannot be fused: %r", name, error)
        logger.info("%s's videos run unfused.", name)
        return unfused

    def check(self, options: VideoOptions) -> None:
        if options.follows_length and self.path.needs_equal_counts:
            raise ConfigError(
                f"{type(self._processor).__name__} needs as many frames from every clip. "
                "Set video.frames in place of fps, min_frames and max_frames."
            )

    def stored(self, options: VideoOptions) -> dict[str, Any]:
        """The options as a state holds them, with a digest of the processor's settings that decide a clip's tokens.

        Three keys are there even if they are unset, since the states of earlier releases have them.
        """
        stored = {key: value for key, value in options if value or key in ("frames", "max_side", "tokens_per_second")}
        if self._marker and (options.shrink_to_fit or not options.frames):
            settings = self._processor.video_processor
            size = {key: value for key, value in dict(settings.size or {}).items() if value}
            stored["processor"] = digest(
                [sorted(size.items()), *(getattr(settings, name, None) or None for name in _SETTINGS)], size=4
            )
        return stored

    def plan(self, videos: Sequence[Media], options: VideoOptions, room: Room | None = None) -> None:
        """Make each one's `loaded` a `PlannedClip`."""
        wanted = [self._wanted(video, options) for video in videos]
        if room and options.shrink_to_fit:
            planned = fitted(wanted, room, self.path)
        else:
            planned = [PlannedClip(clip.plan, self.path.measure(clip.plan)) for clip in wanted]
        for video, clip, whole in zip(videos, planned, (each.plan for each in wanted)):
            video.loaded = clip
            if clip.plan.size != whole.size:
                note("video_frames_shrunk", video)
            if len(clip.plan.indices) < len(whole.indices):
                note("video_frames_dropped", video)

    def _wanted(self, media: Media, options: VideoOptions) -> WantedClip:
        path, request = self.path, media.video.request
        video = media.loaded.plan.video if media.loaded else open_video(media, options)
        count = fixed_count(options, request, path)
        fps = video.fps if options.frames else video.average_fps
        fps = 1.0 if math.isnan(fps) else fps  # A clip of one frame may state none.
        if count:
            indices: Sequence[int] = evenly_spaced(len(video), count)
        else:
            indices = by_length(video, fps, self._processor.video_processor, options, request)
        if len(indices) < path.step:
            indices = [*indices, *[indices[-1]] * (path.step - len(indices))]
        size = FrameSize(video.height, video.width)
        if options.max_side and max(size) > options.max_side:
            size = FrameSize(*(max(1, side * options.max_side // max(size)) for side in size))
        plan = path.sized(ClipPlan(video, indices, fps, size, size), request)
        return WantedClip(plan, count or request.min_frames or options.min_frames or 1, request.min_pixels or 1)

    def _agree(self, fused: VideoPath, unfused: VideoPath, probe: ClipPlan) -> bool:
        encode = partial(self._processor.tokenizer.encode, add_special_tokens=False)
        if encode(fused.measure(probe).text) != encode(unfused.measure(probe).text):
            return False
        ours, theirs = fused.load(probe), unfused.load(probe)
        if isinstance(ours, Rendered) and isinstance(theirs, Rendered):
            return _are_close(ours.values, theirs.values, MOST_GREY_LEVELS_APART)
        assert isinstance(ours, Mapping)
        assert isinstance(theirs, Mapping)
        patches: ClipPatches = ours["pixel_values_videos"]
        ours = {**ours, "pixel_values_videos": finish(ClipPatches.joined([patches]), BufferPool())}
        slack = {"pixel_values_videos": MOST_GREY_LEVELS_APART / (255 * max(patches.normalization.std))}
        return all(_are_close(ours[name], theirs[name], slack.get(name, 0)) for name in {*ours, *theirs})


def open_video(media: Media, options: VideoOptions) -> Video:
    """By what it holds, whatever its name says."""
    (request, stated_fps, frames, file), limits = media.video, media.limits
    stretch, fps = Stretch(request.start, request.end), request.sample_fps or stated_fps or request.fps
    if frames := frames or (file.files_within() if file else ()):
        if stretch != WHOLE and not fps:
            raise BadSample("bad_field", "it gives bounds in seconds, and no 'sample_fps' for its frames")
        return FrameFiles(frames, fps or options.fps or _USUAL_FPS, stretch, limits)
    ranged = file.ranged() if file else None
    head = ranged.head if ranged else bytes(media.read()[:SIGNATURE_BYTES])
    if kind_of_suffix(suffix_by_content(head)) != IMAGE:
        return Clip(ranged or partial(_read_whole, media.read), limits, stretch)
    if may_move(bytes(media.read())):
        return Animation(media.read, stretch, limits)
    return FrameFiles([media.read], _USUAL_FPS, stretch, limits)


def _read_whole(read: Callable[[], Bytes]) -> bytes:
    return bytes(read())


def _are_close(ours: Any, theirs: Any, slack: float) -> bool:
    ours, theirs = (np.asarray(each, np.float32) for each in (ours, theirs))
    return ours.shape == theirs.shape and bool(np.abs(ours - theirs).max() <= slack)
