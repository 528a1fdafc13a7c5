"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

import copy
from functools import cache
from itertools import islice
from typing import Any

from flamingo_data.checks import Count, NonNegative, Number, Probability, checked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.media.transform import Processed
from flamingo_data.task import Pieces, Sample, Task
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import lay_out_and_load
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import Chat, MarkedText, image_bytes
from flamingo_data.tasks.mmc4.matching import Matching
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
        source = self.source_of(record, self.encoder, sample.limits)
        faults: dict[int, BadSample] = {}

        def lay_out() -> tuple[list[list[int]], list[int]]:
            layout = source.layout(None if self.splits else self.max_num_images, faults)
            pieces, count = self._tokenise(layout, sample, isinstance(source, Chat))
            return pieces, layout.images[:count]

        def load(image: int) -> Processed:
            flip = sample.chance(self.flip_probability, "flip", image)
            return self.transform.load(image_bytes(source, image), sample.limits, flip)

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
