"""OpenFlamingo's format. It trains on the text that follows each image, and on the whole of a caption."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

from flamingo_data.common.checks import at_least
from flamingo_data.documents.document import CAPTION, PAGE, Document
from flamingo_data.errors import ConfigError
from flamingo_data.formats.chunks import OPENING, Chunker
from flamingo_data.formats.format import Cutting, Draft, ModelParts
from flamingo_data.formats.parts import TextStretch
from flamingo_data.formats.slot_format import ImageOptions, SlotFormat
from flamingo_data.text.encoder import IMAGE
from flamingo_data.text.labels import IGNORED


class FlamingoFormat(SlotFormat):
    name = "openflamingo"
    options_models = dict.fromkeys((CAPTION, PAGE), ImageOptions)
    options_apart_from_cuts = frozenset({"aspect"})  # An image is one token, whatever its shape.

    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None:
        self.chunker = Chunker(model.encoder)
        at_least(self.chunker.fewest_tokens, options.max_tokens, "max_tokens")
        super().__init__(model, kind, options, max_images)
        if self.placeholders.fixed_ids != [self.chunker.image_id]:
            raise ConfigError(
                f"OpenFlamingo's format has one {IMAGE} for each image. 'placeholder' needs format: neva."
            )

    def drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        runs = self.runs(document, cutting.note)
        if cutting.splits:
            yield from self._pieces(runs, document, cutting)
            return
        [(ids, is_cut)] = self.encoder.encode_cut([self.chunker.document(OPENING.join(runs))], cutting.budget.tokens)
        images = document.media[: self.chunker.count_images(ids, len(document.media))]
        labels = self.caption_labels(ids) if document.kind == CAPTION else self.chunker.labels(ids)
        yield self.draft(ids, labels, images, cutting, leaves_rest=is_cut)

    def caption_labels(self, ids: list[int]) -> list[int]:
        labels = ids.copy()
        labels[ids.index(self.chunker.image_id)] = IGNORED
        return labels

    def _pieces(self, runs: list[str], document: Document, cutting: Cutting) -> Iterator[Draft]:
        stretch, chunker = TextStretch(runs, cutting.part), self.chunker
        pieces = chunker.split(chunker.stretch(stretch), cutting.budget.tokens, cutting.budget.images, cutting.note)
        chunker.count_images([token for ids in pieces for token in ids], len(stretch.texts) - 1)
        counts, images = [ids.count(chunker.image_id) for ids in pieces], iter(document.media[stretch.images])
        for ids, count, part in zip(pieces, counts, stretch.parts_by_images(counts)):
            yield self.draft(ids, chunker.labels(ids), list(islice(images, count)), cutting, part=part)
