"""What takes the place of each image's marker in a text: worked out from its header, or asked of the processor."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

from PIL import Image

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample
from flamingo_data.formats.processor.calls import ProcessorOutput, call_with_markers
from flamingo_data.formats.processor.videos.options import VideoOptions
from flamingo_data.formats.processor.videos.planner import VideoPlanner
from flamingo_data.formats.processor.visuals import pixels_of, render
from flamingo_data.media.families import Family, Rendered

#: Arrays, or a clip's `ClipPatches`.
Fields = Mapping[str, Any]


class Loaded(NamedTuple):
    #: From the fused path.
    images: list[Rendered]
    #: From calls of the processor, without the fields that have a value for each token.
    fields: list[Fields]


class Expansion(NamedTuple):
    #: One of each for each image or video.
    texts: list[str]
    patches: list[int]
    load: Callable[[], Loaded]


class Expander:
    """Without a `family`, the processor is called for images."""

    def __init__(self, processor: Any, markers: Mapping[str, str], family: Family | None) -> None:
        self._processor, self._markers, self.family = processor, markers, family
        self.videos = VideoPlanner(processor, markers.get(VIDEO, ""), family)

    def expand(self, visuals: Sequence[Media], video_options: VideoOptions) -> Expansion:
        pictures = [visual for visual in visuals if visual.kind == IMAGE]
        family, alone = self.family, len(pictures) == 1
        called = self._call_with_images(pictures) if pictures and not family else None
        of_pictures = zip(called.texts, called.patches) if called else (self._measure(each, alone) for each in pictures)
        videos = [visual for visual in visuals if visual.kind == VIDEO]
        if unplanned := [video for video in videos if video.loaded is None]:
            self.videos.plan(unplanned, video_options)
        if called and videos and not self.videos.path.field_names.isdisjoint(called.fields):
            raise BadSample("unsupported_content", "this processor cannot take images and videos in one chat")
        clips = {video: video.loaded for video in videos}
        entries = [clips[visual].measure if visual in clips else next(of_pictures) for visual in visuals]

        def load() -> Loaded:
            loaded = Loaded([], [called.fields] if called else [])
            for visual in visuals:
                if visual.kind == IMAGE:
                    loaded.images.extend([render(visual, family, alone)] if family else [])
                elif isinstance(frames := self.videos.path.load(clips[visual].plan), Rendered):
                    loaded.images.append(frames)
                else:
                    loaded.fields.append(frames)
            return loaded

        return Expansion([text for text, _ in entries], [patches for _, patches in entries], load)

    def _measure(self, picture: Media, alone: bool) -> tuple[str, int]:
        assert self.family
        with picture.blamed():
            text, patches = self.family.measure(*picture.size(), alone)
        return self._markers["image"].replace(self.family.token, text), patches

    def _call_with_images(self, pictures: Sequence[Media]) -> ProcessorOutput:
        images = [[Image.fromarray(pixels_of(each)) for each in pictures]]
        return call_with_markers(self._processor, self._markers[IMAGE], len(pictures), images=images)
