"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

from flamingo_data.checks import Count, NonNegative, Number, Probability, checked
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.transform import Processed
from flamingo_data.task import Pieces, Sample, Task
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import lay_out_and_load
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import Chat, MarkedText, Page
from flamingo_data.tasks.tokens import Example, Shape, TokenTask, at_least

_USUAL_THRESHOLDS = (0.15, 0.2, 0.22, 0.24, 0.26, 0.28, 0.3, 0.35)


class Mmc4Task(TokenTask):
    samples_per_job = 8

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        sim_threshold: Number = 0.24,
        min_num_images: NonNegative = 1,
        max_num_images: Count = 6,
        max_tokens: Count = 256,
        flip_probability: Probability = 0.5,
        single_image_drop_probability: Probability = 0.5,
    ) -> None:
        if min_num_images > max_num_images:
            raise ConfigError(f"min_num_images ({min_num_images}) must not exceed max_num_images ({max_num_images}).")
        self.format = ChunkFormat(context.encoder)
        self.sim_threshold, self.min_num_images, self.max_num_images = sim_threshold, min_num_images, max_num_images
        self.max_tokens = at_least(self.format.fewest_tokens, max_tokens, "max_tokens")
        self.flip_probability, self.drop_probability = flip_probability, single_image_drop_probability
        self.splits = context.split_documents
        super().__init__(context, Shape(self.max_tokens, self.max_num_images, fixed_tokens=True, fixed_images=True))

    def prepare(self, sample: Sample) -> Example | Pieces:
        return self.prepare_record(EmbeddedJson.parse(sample.member(["json"], "no_json"), sample.limits), sample)

    def prepare_record(self, record: EmbeddedJson, sample: Sample) -> Example | Pieces:
        is_chat = "is_gpt" in record.fields
        source = (
            Chat(record, self.encoder) if is_chat else Page(record, self.encoder, sample.limits, self.sim_threshold)
        )
        faults: dict[int, BadSample] = {}

        def lay_out() -> tuple[list[list[int]], list[int]]:
            layout = source.layout(None if self.splits else self.max_num_images, faults)
            pieces, count = self._tokenise(layout, sample, is_chat)
            return pieces, layout.images[:count]

        def load(image: int) -> Processed:
            if (payload := source.payloads[image]) is None:
                raise BadSample("missing_image", "a placeholder has no image in image_map")
            flip = sample.chance(self.flip_probability, "flip", image)
            return self.transform.load(payload.decode(), sample.limits, flip)

        try:
            pieces, images = lay_out_and_load(lay_out, load, faults)
        except Skip as skip:
            if faults and skip.reason != "single_image_dropped":
                raise next(iter(faults.values())) from None  # That, not the filter, is what lost the document.
            raise
        sample.notes += [fault.reason for fault in faults.values()]
        examples = [
            Example(sample.key, ids, self.format.labels(ids), list(islice(images, ids.count(self.format.image_id))))
            for ids in pieces
        ]
        return Pieces(examples) if self.splits else examples[0]

    def _tokenise(self, layout: MarkedText, sample: Sample, is_chat: bool) -> tuple[list[list[int]], int]:
        """The ids of each piece, and the number of images in them."""
        if len(layout.images) == 1 and self.min_num_images:  # Spares the tokenizer half of such documents.
            self._check_count(1, sample, is_chat)
        text = self.format.document(layout.text)
        if self.splits:
            sample.notes.clear()  # Of a layout that a corrupt image has undone.
            pieces = self.format.split(text, self.max_tokens, self.max_num_images, sample.note)
        else:
            pieces = [self.encoder.encode(text, self.max_tokens)]
        count = self.format.count_images([token for ids in pieces for token in ids], len(layout.images))
        self._check_count(count, sample, is_chat)
        if count == 1 and not is_chat and pieces[-1][-1] == self.format.image_id:
            raise Skip("image_is_last_token")
        return pieces, count

    def _check_count(self, count: int, sample: Sample, is_chat: bool) -> None:
        if count < self.min_num_images:
            raise Skip("too_few_images", f"{count} of its images fit, and min_num_images is {self.min_num_images}")
        if count == 1 and not is_chat and sample.chance(self.drop_probability, "single_image"):
            raise Skip("single_image_dropped")

    def threshold_variants(self) -> dict[float, Task]:
        transform: Any = copy.copy(self.transform)
        transform.load = cache(self.transform.load)  # They decode each image once between them.
        variants = {threshold: copy.copy(self) for threshold in (self.sim_threshold, *_USUAL_THRESHOLDS)}
        for threshold, variant in variants.items():
            variant.sim_threshold, variant.transform = threshold, transform
        return {**variants}

    def options(self) -> dict[str, Any]:
        return {
            "type": "mmc4",
            "sim_threshold": self.sim_threshold,
            "min_num_images": self.min_num_images,
            "max_num_images": self.max_num_images,
            "max_tokens": self.max_tokens,
            "flip_probability": self.flip_probability,
            "single_image_drop_probability": self.drop_probability,
            "tokenizer": self.encoder.fingerprint(),  # It decides which images fit, and so which documents pass.
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "low_similarity" in skipped:
            scale = "Similarities lie between 0 and 1, so it rejects everything. " if self.sim_threshold > 1 else ""
            return (
                f"The similarity threshold is {self.sim_threshold:g}. {scale}Lower it (sim_threshold, or "
                "--mmc4_textsim_threshold); OpenFlamingo's recipe uses 0.24, though its train script defaults to 30."
            )
        if "too_few_images" in skipped:
            return "Lower min_num_images, or raise max_tokens."
        if "no_images" in skipped:
            return "Documents need image_base64 in image_info. 'flamingo-data convert mmc4' writes such shards."
        return "An MMC4 sample is one KEY.json with text_list and image_info. Are these shards of another type?"
