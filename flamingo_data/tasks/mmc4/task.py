"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.transform import Processed
from flamingo_data.task import Pieces, Sample
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.mmc4.embedded import Payload, Record
from flamingo_data.tasks.mmc4.layouts import Chat, Layout, Page
from flamingo_data.tasks.tokens import Example, Shape, TokenTask


class Mmc4Task(TokenTask):
    samples_per_job = 4

    def __init__(
        self,
        context: TaskContext,
        *,
        sim_threshold: float = 0.24,
        min_num_images: int = 1,
        max_num_images: int = 6,
        max_tokens: int = 256,
        flip_probability: float = 0.5,
        single_image_drop_probability: float = 0.5,
    ) -> None:
        self.format = ChunkFormat(context.encoder)
        self.sim_threshold = checks.number("sim_threshold", sim_threshold)
        self.min_num_images = checks.whole_number("min_num_images", min_num_images, 0)
        self.max_num_images = checks.whole_number("max_num_images", max_num_images)
        if self.min_num_images > self.max_num_images:
            raise ConfigError(f"min_num_images ({min_num_images}) must not exceed max_num_images ({max_num_images}).")
        self.max_tokens = checks.whole_number("max_tokens", max_tokens, self.format.fewest_tokens)
        self.flip_probability = checks.probability("flip_probability", flip_probability)
        self.drop_probability = checks.probability("single_image_drop_probability", single_image_drop_probability)
        self.splits = context.split_documents
        super().__init__(context, Shape(self.max_tokens, self.max_num_images, fixed_tokens=True, fixed_images=True))

    def prepare(self, sample: Sample) -> Example | Pieces:
        return self.prepare_record(Record.parse(sample.member(["json"], "no_json"), sample.limits), sample)

    def prepare_record(self, record: Record, sample: Sample) -> Example | Pieces:
        is_chat = "is_gpt" in record.fields
        source = (
            Chat(record, self.encoder) if is_chat else Page(record, self.encoder, sample.limits, self.sim_threshold)
        )
        loaded: dict[int, Processed] = {}
        faults: dict[int, BadSample] = {}
        while True:
            try:
                layout = source.layout(None if self.splits else self.max_num_images, faults)
                pieces, counts = self._tokenise(layout, sample, is_chat)
            except Skip as skip:
                if faults and skip.reason != "single_image_dropped":
                    raise next(iter(faults.values())) from None  # That, not the filter, is what lost the document.
                raise
            shown = layout.images[: sum(counts)]
            if self._load(shown, source.payloads, sample, loaded, faults):
                break
        for fault in faults.values():
            sample.note(fault.reason)
        images = (loaded[index] for index in shown)
        examples = [self.format.example(sample.key, ids, list(islice(images, n))) for ids, n in zip(pieces, counts)]
        return Pieces(examples) if self.splits else examples[0]

    def _tokenise(self, layout: Layout, sample: Sample, is_chat: bool) -> tuple[list[list[int]], list[int]]:
        """The ids of each piece, and its number of images."""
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
        return pieces, [ids.count(self.format.image_id) for ids in pieces]

    def _check_count(self, count: int, sample: Sample, is_chat: bool) -> None:
        if count < self.min_num_images:
            raise Skip("too_few_images", f"{count} of its images fit, and min_num_images is {self.min_num_images}")
        if count == 1 and not is_chat and sample.chance(self.drop_probability, "single_image"):
            raise Skip("single_image_dropped")

    def _load(
        self,
        shown: list[int],
        payloads: list[Payload | None],
        sample: Sample,
        loaded: dict[int, Processed],
        faults: dict[int, BadSample],
    ) -> bool:
        """Add the images to `loaded`, or stop at the first that fails and add it to `faults`."""
        for index in (index for index in shown if index not in loaded):
            try:
                if (payload := payloads[index]) is None:
                    raise BadSample("missing_image", "a placeholder has no image in image_map")
                flip = sample.chance(self.flip_probability, "flip", index)
                loaded[index] = self.transform.load(payload.decode(), sample.limits, flip)
            except BadSample as fault:
                faults[index] = fault
                return False
        return True

    def image_token_ids(self) -> list[int]:
        return [self.format.image_id]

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
