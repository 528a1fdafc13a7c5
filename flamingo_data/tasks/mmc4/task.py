"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache
from itertools import islice
from typing import Any

from flamingo_data.common.checks import Count, NonNegative, Number, Probability, checked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.media.transform import Processed
from flamingo_data.task import Pieces, Sample, Task
from flamingo_data.tasks.chunks import OPENING, ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import lay_out_and_load
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import Chat, MarkedText, image_bytes
from flamingo_data.tasks.mmc4.matching import MATCHING_OPTIONS, Matching
from flamingo_data.tasks.parts import TextStretch
from flamingo_data.tasks.tokens import Example, Shape, TokenTask, at_least


class Mmc4Task(Matching, TokenTask):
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
        self.match_by(sim_threshold, min_num_images, max_num_images, single_image_drop_probability)
        self.format = ChunkFormat(context.encoder)
        self.max_num_images, self.flip_probability = max_num_images, flip_probability
        self.max_tokens = at_least(self.format.fewest_tokens, max_tokens, "max_tokens")
        self.splits = context.split_documents
        super().__init__(context, Shape(self.max_tokens, self.max_num_images, fixed_tokens=True, fixed_images=True))

    def prepare(self, sample: Sample) -> Example | Pieces:
        return self.prepare_record(EmbeddedJson.parse(sample.member(["json"], "no_json"), sample.limits), sample)

    def prepare_record(self, record: EmbeddedJson, sample: Sample) -> Example | Pieces:
        if sample.part and not self.splits:
            return self._cutting({"splits": True}).prepare_record(record, sample)
        source = self.source_of(record, self.encoder, sample.limits)
        faults: dict[int, BadSample] = {}

        def lay_out() -> tuple[tuple[MarkedText, list[list[int]]], list[int]]:
            layout = source.layout(None if self.splits else self.max_num_images, faults)
            pieces, count = self._tokenise(layout, sample, isinstance(source, Chat))
            return (layout, pieces), layout.images[:count]

        def load(image: int) -> Processed:
            flip = sample.chance(self.flip_probability, "flip", image)
            return self.transform.load(image_bytes(source, image), sample.limits, flip)

        try:
            (layout, pieces), images = lay_out_and_load(lay_out, load, faults)
        except Skip as skip:
            if faults and skip.reason != "single_image_dropped":
                raise next(iter(faults.values())) from None  # That, not the filter, is what lost the document.
            raise
        sample.notes += [fault.reason for fault in faults.values()]
        stretch = TextStretch(layout.text.split(OPENING), sample.part) if self.splits else None
        if stretch and sample.part:
            pieces, images = self._split_again(stretch, sample), islice(images, stretch.images.start, None)
        examples = [
            Example(sample.key, ids, self.format.labels(ids), list(islice(images, ids.count(self.format.image_id))))
            for ids in pieces
        ]
        if not stretch:
            return examples[0]
        return Pieces(examples, stretch.parts_by_images(len(example.images) for example in examples))

    def _split_again(self, stretch: TextStretch, sample: Sample) -> list[list[int]]:
        if len(stretch.texts) == 1:
            raise Skip("nothing_to_train", "what was left of it has no image at this threshold")
        sample.notes.clear()
        return self.format.split(self.format.stretch(stretch), self.max_tokens, self.max_num_images, sample.note)

    def cutting_as(self, options: Mapping[str, Any]) -> Mmc4Task | None:
        known = {*MATCHING_OPTIONS, "max_tokens", "max_num_images", "flip_probability", "splits"}
        return None if options.keys() - known else self._cutting(options)

    def _cutting(self, options: Mapping[str, Any]) -> Mmc4Task:
        task = copy.copy(self)
        task.match_as(options)
        for name in options.keys() & {"max_tokens", "max_num_images", "splits"}:
            setattr(task, name, options[name])
        return task

    def _tokenise(self, layout: MarkedText, sample: Sample, is_chat: bool) -> tuple[list[list[int]], int]:
        """The ids of each piece, and the number of images in them."""
        if len(layout.images) == 1 and self.min_num_images:  # Spares the tokenizer half of such documents.
            self.check_count(1, sample, is_chat)
        text = self.format.document(layout.text)
        sample.notes.clear()  # Of a layout that a corrupt image has undone.
        if self.splits:
            pieces = self.format.split(text, self.max_tokens, self.max_num_images, sample.note)
        else:
            [(ids, is_cut)] = self.encoder.encode_cut([text], self.max_tokens)
            pieces = [ids]
            sample.notes += ["truncated"] * is_cut
        count = self.format.count_images([token for ids in pieces for token in ids], len(layout.images))
        self.check_count(count, sample, is_chat)
        if count == 1 and not is_chat and pieces[-1][-1] == self.format.image_id:
            raise Skip("image_is_last_token")
        return pieces, count

    def threshold_variants(self) -> dict[float, Task]:
        transform: Any = copy.copy(self.transform)
        transform.load = cache(self.transform.load)  # They decode each image once between them.
        shared = copy.copy(self)
        shared.transform = transform
        return Matching.threshold_variants(shared)

    def options(self) -> dict[str, Any]:
        return {
            "type": "mmc4",
            **self.matching_options(),
            "max_num_images": self.max_num_images,
            "max_tokens": self.max_tokens,
            "flip_probability": self.flip_probability,
            "tokenizer": self.encoder.fingerprint(),  # It decides which images fit, and so which documents pass.
        }
