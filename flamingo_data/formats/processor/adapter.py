"""All that the format needs to know of a processor, found by trying it out."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from flamingo_data.common.digests import digest
from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.formats.format import UNBOUNDED, Budget, Note
from flamingo_data.formats.processor.batches import Collator
from flamingo_data.formats.processor.calls import as_file, noise
from flamingo_data.formats.processor.expansion import Expander
from flamingo_data.formats.processor.packing.positions import Rotary
from flamingo_data.formats.processor.stand_ins import make_stand_ins
from flamingo_data.formats.processor.videos.options import VideoOptions, stated_tokens_per_second
from flamingo_data.formats.processor.vocabulary import Cleaner, find_markers
from flamingo_data.formats.processor.writer import ModelExample, Writer
from flamingo_data.media.buffers import BufferPool
from flamingo_data.media.families import Family, claimed_family
from flamingo_data.media.transform import MOST_GREY_LEVELS_APART
from flamingo_data.runtime.tensors import finish
from flamingo_data.text.chat_template import ChatTemplate
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.spans import SpanEncoder, Transcript
from flamingo_data.text.templates import added_tokens_in

logger = logging.getLogger("flamingo_data")

# One image alone, and two together: tall, wide and tiny.
_PROBES = (((398, 163),), ((131, 540), (21, 30)))
_VIDEO_TYPE = 2


class _Probe(NamedTuple):
    text: str
    images: list[Image.Image]
    #: What the processor makes of them.
    expected: Mapping[str, Any]


class Adapter:
    def __init__(self, processor: Any, encoder: TextEncoder) -> None:
        processor = copy.deepcopy(processor)  # Calls change a tokenizer's settings, and the user may make their own.
        self.name, self.encoder, self._processor = type(processor).__name__, encoder, processor
        self.template = _chat_template(processor, encoder)
        self.markers = find_markers(processor, self.template)
        if "image" not in self.markers:
            raise ConfigError(f"{self.name} writes no token for an image. Call it in a Task of your own.")
        probes = [self._probe(processor, sizes) for sizes in _PROBES]
        written = added_tokens_in(" ".join(self.markers.values()), encoder)
        markers = [*written, *(self.template.markers if self.template else ())]
        self.clean = Cleaner(encoder, getattr(processor, "chat_template", None), markers)
        #: The ids that the model replaces with what it sees.
        self.visual_ids = _visual_ids(processor, self.markers)
        self.rotary, self.tokens_per_second = None, stated_tokens_per_second(processor)
        if "image_grid_thw" in probes[0].expected:
            image_id, video_id = (self.visual_ids.get(kind, -1) for kind in ("image", "video"))
            self.rotary = Rotary(image_id, video_id, getattr(processor.image_processor, "merge_size", 1))
        self.spans = SpanEncoder(encoder, markers, list(self.visual_ids.values()))
        self._choose_path(processor, probes, self.spans)

        large = self.family.measure(3000, 4000, alone=True).text if self.family else None
        wording = getattr(processor, "chat_template", None), encoder.fingerprint()
        #: It decides what fits, and so which samples pass.
        self.fingerprint = digest((wording, large, [probe.expected["input_ids"].tolist() for probe in probes]), size=6)

    @property
    def family(self) -> Family | None:
        return self.collator.family

    def cleaned(self, text: str, note: Note) -> str:
        if (clean := self.clean(text)) != text:
            note("marker_removed")
        return clean

    def stand_ins(self, kinds: Collection[str]) -> dict[str, ModelExample]:
        return make_stand_ins(self._processor, self.markers, self.family, kinds)

    def example(self, text: str, images: Sequence[Image.Image], kind: str = IMAGE) -> ModelExample:
        """Of a text that has the images' markers, whole and all trained on. As videos, the images stand still."""
        media = [Media(partial(as_file, image), Limits(), kind) for image in images]
        transcript, budget = Transcript.of([(text, True)]), Budget(UNBOUNDED, UNBOUNDED)
        return next(self.writer.pieces(transcript, media, budget, list[str]().append, VideoOptions(frames=4))).finish()

    def _probe(self, processor: Any, sizes: Sequence[tuple[int, int]]) -> _Probe:
        images = [noise(*size) for size in sizes]
        text = self.markers["image"].join(["Look:\n", "and this. ", "\nGood."][: len(images) + 1])
        try:
            return _Probe(text, images, processor(text=[text], images=[images], return_tensors="pt"))
        except Exception as error:
            raise ConfigError(f"{self.name} fails on a text with images: {type(error).__name__}: {error}") from error

    def _choose_path(self, processor: Any, probes: list[_Probe], spans: SpanEncoder) -> None:
        types = _token_types(probes[-1].expected, self.visual_ids.get("video"))
        pad_id = next(id_ for id_ in (self.encoder.pad_id, *self.encoder.eos_ids, 0) if id_ is not None)
        reason = "it is of no family that is fused, or its settings are unusual"
        for family in dict.fromkeys([claimed_family(processor), None]):
            self.writer = Writer(self.encoder, spans, self.markers, Expander(processor, self.markers, family))
            self.collator = Collator(family, pad_id, types, _types_by_position(processor, types))
            if not (difference := next(filter(None, map(self._difference, probes)), None)):
                logger.info("%s %s.", self.name, "runs on the fused path" if family else f"runs unfused: {reason}")
                return
            reason = f"the fused path differs in {difference}"
        raise ConfigError(
            f"{self.name} cannot serve as the processor: its batches differ from the loader's in {difference}. "
            "Call it in a Task of your own."
        )

    def _difference(self, probe: _Probe) -> str | None:
        """The first field in which the loader's batch is not the processor's."""
        try:
            example = self.example(probe.text, probe.images)
            ours = finish(self.collator.padded([example]), BufferPool())
        except Exception as error:  # Processors are many, and their settings more.
            return f"an error ({type(error).__name__}: {error})"
        arrays = [*(image.values for image in example.rendered), *(v for each in example.fields for v in each.values())]
        #: What one patch takes while its example waits to be packed.
        self.patch_bytes = math.ceil(sum(array.nbytes for array in arrays) / example.patches)
        level = 1 / (255 * max(self.family.normalization.std)) if self.family else 0
        for name in sorted({*ours, *probe.expected} - {"labels"}):
            mine, theirs = (np.asarray(batch.get(name, ()), np.float32) for batch in (ours, probe.expected))
            slack = MOST_GREY_LEVELS_APART * level * (name == "pixel_values")
            if mine.shape != theirs.shape or np.abs(mine - theirs).max(initial=0) > slack:
                return name
        return None


def _chat_template(processor: Any, encoder: TextEncoder) -> ChatTemplate | None:
    if not getattr(processor, "chat_template", None):
        return None
    try:
        return ChatTemplate(processor, encoder, in_parts=True)
    except BadSample as fault:
        raise ConfigError(f"The processor's chat template is unusable: {fault.detail}.") from None


def _visual_ids(processor: Any, kinds: Mapping[str, str]) -> dict[str, int]:
    """Gemma 3's processor names the token that opens an image, and its tokenizer the one that is meant."""
    tokenizer = processor.tokenizer
    tokens = {
        kind: getattr(tokenizer, f"{kind}_token", None) or getattr(processor, f"{kind}_token", None) for kind in kinds
    }
    vocabulary = tokenizer.get_vocab()
    return {kind: vocabulary[str(token)] for kind, token in tokens.items() if str(token) in vocabulary}


def _token_types(batch: Mapping[str, Any], video_id: int | None) -> dict[str, dict[int, int]]:
    ids = batch["input_ids"][0].tolist()
    types = {
        name: {token: value for token, value in zip(ids, batch[name][0].tolist()) if value}
        for name in batch
        if name.endswith("token_type_ids")
    }
    if video_id is not None and "mm_token_type_ids" in types:
        types["mm_token_type_ids"][video_id] = _VIDEO_TYPE
    return types


def _types_by_position(processor: Any, types: Mapping[str, Mapping[int, int]]) -> str | None:
    """The field of token types that a Gemma model looks up by position. Others have such a field, and do not."""
    is_gemma = any(kind.__name__.startswith("Gemma") for kind in type(processor).__mro__)
    return next((name for name, values in types.items() if values and is_gemma), None)
