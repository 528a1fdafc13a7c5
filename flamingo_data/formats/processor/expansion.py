"""What takes the place of each image's marker in a text: worked out from its header, or asked of the processor."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample
from flamingo_data.formats.processor.visuals import VideoOptions, frames_of, pixels_of, render
from flamingo_data.media.families import Family, Rendered

Fields = Mapping[str, NDArray[Any]]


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


class _ProcessorOutput(NamedTuple):
    texts: list[str]
    patches: list[int]
    fields: Fields


class Expander:
    """Without a `family`, the processor is called for images, as it always is for videos."""

    def __init__(self, processor: Any, markers: Mapping[str, str], family: Family | None) -> None:
        self._processor, self._markers, self.family = processor, markers, family

    def expand(self, visuals: Sequence[Media], video_options: VideoOptions) -> Expansion:
        pictures = [visual for visual in visuals if visual.kind == IMAGE]
        family, alone = self.family, len(pictures) == 1
        called = self._call_with_images(pictures) if pictures and not family else None
        of_pictures = zip(called.texts, called.patches) if called else (self._measure(each, alone) for each in pictures)
        entries = []
        for visual in visuals:
            if visual.kind == IMAGE:
                entries.append(next(of_pictures))
                continue
            video = visual.loaded = visual.loaded or self._call_with_video(visual, video_options)
            if called and called.fields.keys() & video.fields.keys():
                raise BadSample("unsupported_content", "this processor cannot take images and videos in one chat")
            entries.append((video.texts[0], video.patches[0]))

        def load() -> Loaded:
            loaded = Loaded([], [called.fields] if called else [])
            for visual in visuals:
                if visual.kind == IMAGE:
                    loaded.images.extend([render(visual, family, alone)] if family else [])
                elif family and (frames := family.adopt(visual.loaded.fields)):
                    loaded.images.append(frames)
                else:
                    loaded.fields.append(visual.loaded.fields)
            return loaded

        return Expansion([text for text, _ in entries], [patches for _, patches in entries], load)

    def _measure(self, picture: Media, alone: bool) -> tuple[str, int]:
        assert self.family
        with picture.blamed():
            text, patches = self.family.measure(*picture.size(), alone)
        return self._markers["image"].replace(self.family.token, text), patches

    def _call_with_images(self, pictures: Sequence[Media]) -> _ProcessorOutput:
        return self._call("image", len(pictures), images=[[Image.fromarray(pixels_of(each)) for each in pictures]])

    def _call_with_video(self, video: Media, video_options: VideoOptions) -> _ProcessorOutput:
        from transformers.video_utils import VideoMetadata

        frames, metadata = frames_of(video, video_options)
        options = {"video_metadata": [[VideoMetadata(**metadata)]], "do_sample_frames": False}
        return self._call("video", 1, videos=[[frames]], input_data_format="channels_last", **options)

    def _call(self, kind: str, count: int, **inputs: Any) -> _ProcessorOutput:
        """With only the markers for a text, and EOS between them, its ids tell what each marker became."""
        tokenizer = self._processor.tokenizer
        text = tokenizer.eos_token.join([self._markers[kind]] * count)
        result = self._processor(text=[text], add_special_tokens=False, return_tensors="pt", **inputs)
        ids = result["input_ids"]
        written = tokenizer.decode(ids[0], skip_special_tokens=False, clean_up_tokenization_spaces=False)
        fields = {name: np.asarray(value) for name, value in result.items() if not _is_per_token(name)}
        shape = next(value.shape for name, value in fields.items() if name.startswith("pixel_values"))
        patches = math.prod(shape[:-3]) if len(shape) > 3 else math.prod(shape[:-1])
        return _ProcessorOutput(written.split(tokenizer.eos_token), [math.ceil(patches / count)] * count, fields)


def _is_per_token(field: str) -> bool:
    return field in ("input_ids", "attention_mask") or field.endswith("token_type_ids")
