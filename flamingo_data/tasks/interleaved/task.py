"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

from flamingo_data.common.checks import Count, Probability, checked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.media.aspect import AspectSetting
from flamingo_data.media.transform import Processed
from flamingo_data.task import Part, Pieces, Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import lay_out_and_load
from flamingo_data.tasks.interleaved.documents import Article, read_document
from flamingo_data.tasks.interleaved.formats import NevaFormat, OpenFlamingoFormat
from flamingo_data.tasks.placeholders import NEVA_TOKENS, Cut, PlaceholderSetting, PlaceholderTask
from flamingo_data.tasks.tokens import Example, Shape

_CUTTING_OPTIONS = {"max_tokens", "max_images", "splits", "flip_probability"}
_ADVICE = {
    "nothing_to_train": "Raise max_tokens. In OpenFlamingo's format only text that follows an image is trained on.",
    "missing_indices": "Match images to sentences first, or read MMC4's own layout with the mmc4 task.",
    "missing_image": "'images' must name members of the sample, such as '0.jpg' for KEY.0.jpg, and not URLs.",
}

#: Pieces, their parts, and notes of what was lost.
_Layout = tuple[list[Cut], list[Part], list[str]]


class InterleavedTask(PlaceholderTask):
    samples_per_job = 4

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        format: Literal["openflamingo", "neva"] = "openflamingo",
        max_tokens: Count = 2048,
        max_images: Count = 6,
        placeholder: PlaceholderSetting = None,
        aspect: AspectSetting = "square",
        flip_probability: Probability = 0.0,
    ) -> None:
        super().__init__(context, Shape(max_tokens, max_images, fixed_images=True), aspect, placeholder, NEVA_TOKENS)
        self.format_name, self.flip_probability, self.splits = format, flip_probability, context.split_documents
        arguments = context.encoder, self.placeholders, self.shape, self.splits
        self.format = NevaFormat(*arguments) if format == "neva" else OpenFlamingoFormat(*arguments)

    def prepare(self, sample: Sample) -> Example | Pieces:
        if sample.part and not self.splits:
            return self._cutting(self.shape, splits=True).prepare(sample)
        document = read_document(sample, self.encoder.clean, self.encoder.eos)
        faults: dict[int, BadSample] = {}
        expansions = self._expansions(document, faults)

        def load(image: int) -> Processed:
            flip = sample.chance(self.flip_probability, "flip", image)
            return self.aspect.load(document.images[image].read(), sample.limits, flip, document.images[image].page)

        def cut_and_load(part: Part | None) -> tuple[_Layout, Iterator[Processed]]:
            return lay_out_and_load(lambda: self._pieces(document, expansions, faults, part), load, faults)

        (cuts, parts, notes), images = cut_and_load(None)
        if not cuts or (faults and not any(cut.images for cut in cuts)):
            raise next(iter(faults.values()), Skip("nothing_to_train", "no trained text is left within max_tokens"))
        notes += [fault.reason for fault in faults.values()]
        if sample.part:  # It lies in the document as that is without its broken images, which are known only now.
            (cuts, parts, notes), images = cut_and_load(sample.part)
            if not cuts:
                raise Skip("nothing_to_train", "what was left of it has no trained text within max_tokens")
        sample.notes += notes
        examples = [Example(sample.key, cut.ids, cut.labels, list(islice(images, cut.images))) for cut in cuts]
        return Pieces(examples, parts) if self.splits else examples[0]

    def _expansions(self, document: Article, faults: dict[int, BadSample]) -> dict[int, list[int]]:
        expansions = {}
        for image, stored in enumerate(document.images):
            try:
                stored.check()
                expansions[image] = self.placeholders.ids_for(stored)
            except BadSample as fault:
                faults[image] = fault
        return expansions

    def _pieces(
        self, document: Article, expansions: dict[int, list[int]], faults: dict[int, BadSample], part: Part | None
    ) -> tuple[_Layout, list[int]]:
        """The pieces that have something to train on, and their images."""
        texts, images = document.layout(None if self.splits else self.shape.max_images, faults)
        notes = ["too_many_images"] if len(images) + len(faults) < len(document.images) else []
        expanded = [expansions[image] for image in images]
        cuts, parts, before = self.format.pieces(texts, expanded, document.ends_with_eos, notes.append, part)
        notes += ["nothing_to_train" for cut in cuts if not cut.trains()]
        rest = iter(images[before:])
        shown = [image for cut in cuts for image in islice(rest, cut.images) if cut.trains()]
        parts = [own for own, cut in zip(parts, cuts) if cut.trains()]
        return ([cut for cut in cuts if cut.trains()], parts, notes), shown

    def cutting_as(self, options: Mapping[str, Any]) -> InterleavedTask | None:
        # An image is one token in OpenFlamingo's format, whatever its shape.
        if options.keys() - _CUTTING_OPTIONS - ({"aspect"} if self.format_name == "openflamingo" else set()):
            return None
        bounds = {name: options[name] for name in ("max_tokens", "max_images") if name in options}
        # In NeVA's format a document that was cut off is its first piece, so it is safe to take it as split.
        splits = options.get("splits", self.splits or self.format_name == "neva")
        return self._cutting(replace(self.shape, **bounds), splits)

    def _cutting(self, shape: Shape, splits: bool) -> InterleavedTask:
        task = copy.copy(self)
        task.shape, task.splits = shape, splits
        task.format = type(self.format)(self.encoder, self.placeholders, shape, splits)
        return task

    def options(self) -> dict[str, Any]:
        own = {"type": "interleaved", "format": self.format_name, "flip_probability": self.flip_probability}
        return {**own, **super().options()}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(
            max(skipped, key=skipped.__getitem__, default=""),
            "A document is KEY.json with the lists 'texts' and 'images', beside KEY.0.jpg, KEY.1.jpg, ... "
            "Are these shards of another type? 'flamingo-data convert obelics' writes such shards.",
        )
