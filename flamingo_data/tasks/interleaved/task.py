"""Settles a document's text, and then decodes the images that are left in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import BadSample, Skip
from flamingo_data.media.aspect import Aspect
from flamingo_data.media.transform import Processed
from flamingo_data.task import Pieces, Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.interleaved.documents import Document, read_document
from flamingo_data.tasks.interleaved.formats import NevaFormat, OpenFlamingoFormat
from flamingo_data.tasks.placeholders import NEVA_TOKENS, Cut, Placeholders
from flamingo_data.tasks.tokens import Example, Shape, TokenTask

_ADVICE = {
    "nothing_to_train": "Raise max_tokens. In OpenFlamingo's format only text that follows an image is trained on.",
    "missing_indices": "Match images to sentences first, or read MMC4's own layout with the mmc4 task.",
    "missing_image": "'images' must name members of the sample, such as '0.jpg' for KEY.0.jpg, and not URLs.",
}


class InterleavedTask(TokenTask):
    samples_per_job = 4

    def __init__(
        self,
        context: TaskContext,
        *,
        format: str = "openflamingo",
        max_tokens: int = 2048,
        max_images: int = 6,
        placeholder: Any = None,
        aspect: Any = "square",
        flip_probability: float = 0.0,
    ) -> None:
        self.format_name = checks.choice("format", format, ("openflamingo", "neva"))
        self.aspect = Aspect.of(aspect, context.transform, context.image_processor)
        self.placeholders = Placeholders.of(placeholder, context.encoder, self.aspect, NEVA_TOKENS)
        self.flip_probability = checks.probability("flip_probability", flip_probability)
        self.splits = context.split_documents
        shape = Shape(
            self.placeholders.check_room(max_tokens),
            checks.whole_number("max_images", max_images),
            fixed_images=True,
            frame_axis=True,
            image_sizes=self.aspect.mode == "keep",
        )
        arguments = context.encoder, self.placeholders, shape, self.splits
        self.format = NevaFormat(*arguments) if format == "neva" else OpenFlamingoFormat(*arguments)
        super().__init__(context, shape)

    def prepare(self, sample: Sample) -> Example | Pieces:
        document = read_document(sample, self.encoder)
        faults: dict[int, BadSample] = {}
        expansions = self._expansions(document, sample, faults)
        loaded: dict[int, Processed] = {}
        while True:  # An image that fails to decode leaves the text, which may let another one in.
            known_faults, notes = len(faults), list[str]()
            pieces = self._pieces(document, expansions, faults, notes)
            for image in (image for _, images in pieces for image in images if image not in loaded):
                with _recording(faults, image):
                    flip = sample.chance(self.flip_probability, "flip", image)
                    loaded[image] = self.aspect.load(sample[document.suffixes[image]], sample.limits, flip)
            if len(faults) == known_faults:
                break
        if faults and not (pieces and loaded):
            raise next(iter(faults.values()))
        if not pieces:
            raise Skip("nothing_to_train", "no trained text is left within max_tokens")
        for note in [*notes, *(fault.reason for fault in faults.values())]:
            sample.note(note)
        examples = [Example(sample.key, cut.ids, cut.labels, [loaded[k] for k in images]) for cut, images in pieces]
        return Pieces(examples) if self.splits else examples[0]

    def _expansions(self, document: Document, sample: Sample, faults: dict[int, BadSample]) -> dict[int, list[int]]:
        expansions = {}
        for image, suffix in enumerate(document.suffixes):
            with _recording(faults, image):
                if suffix not in sample:
                    raise BadSample("missing_image", f"it has no member {suffix!r:.100}")
                expansions[image] = self.placeholders.ids_for(sample[suffix], sample.limits)
        return expansions

    def _pieces(
        self, document: Document, expansions: dict[int, list[int]], faults: dict[int, BadSample], notes: list[str]
    ) -> list[tuple[Cut, list[int]]]:
        """The pieces that have something to train on, each with its images."""
        texts, images = document.layout(None if self.splits else self.shape.max_images, faults)
        if len(images) + len(faults) < len(document.suffixes):
            notes.append("too_many_images")
        cuts = self.format.pieces(texts, [expansions[image] for image in images], document.ends_with_eos, notes.append)
        notes += ["nothing_to_train" for cut in cuts if not cut.trains()]
        rest = iter(images)
        pieces = [(cut, list(islice(rest, cut.images))) for cut in cuts]
        return [piece for piece in pieces if piece[0].trains()]

    def image_token_ids(self) -> list[int]:
        return self.placeholders.fixed_ids or self.placeholders.token_ids

    def options(self) -> dict[str, Any]:
        return {
            "type": "interleaved",
            "format": self.format_name,
            "max_tokens": self.shape.max_tokens,
            "max_images": self.shape.max_images,
            "placeholder": self.placeholders.options(),
            "aspect": self.aspect.options(),
            "flip_probability": self.flip_probability,
            "tokenizer": self.encoder.fingerprint(),  # It decides which images fit, and so which documents pass.
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(
            max(skipped, key=skipped.__getitem__, default=""),
            "A document is KEY.json with the lists 'texts' and 'images', beside KEY.0.jpg, KEY.1.jpg, ... "
            "Are these shards of another type? 'flamingo-data convert obelics' writes such shards.",
        )


@contextmanager
def _recording(faults: dict[int, BadSample], image: int) -> Iterator[None]:
    try:
        yield
    except BadSample as fault:
        faults[image] = fault
