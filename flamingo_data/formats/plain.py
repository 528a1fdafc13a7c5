"""Text alone. Every token is trained on, and EOS marks a document's true end, so one that is cut off has none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from flamingo_data.common.checks import Model, at_least
from flamingo_data.documents.document import TEXT, Document
from flamingo_data.formats.format import Budget, Cutting, Draft, Format, ModelParts
from flamingo_data.formats.parts import TokenStretch
from flamingo_data.formats.slots import Example, Shape, SlotBatcher

# A model learns a token from the one before it.
_FEWEST_TOKENS = 2


class PlainFormat(Format):
    name = "plain"
    options_models = dict.fromkeys([TEXT], Model)

    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None:
        self.encoder, self.transform = model.encoder, model.transform
        self.budget = Budget(at_least(len(self.encoder.prefix) + _FEWEST_TOKENS, options.max_tokens, "max_tokens"), 0)

    def batcher(self, fixed_tokens: bool, fixed_images: bool, frame_axis: bool) -> SlotBatcher:
        return SlotBatcher(self.encoder, self.transform, Shape(self.budget.tokens, 0, fixed_tokens))

    def drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        [text], encoder = self.runs(document, cutting.note), self.encoder
        room = cutting.budget.tokens - len(encoder.prefix)
        if not cutting.splits:
            ids = encoder.encode(text, cutting.budget.tokens + len(encoder.suffix) + 1)
            ids = ids[len(encoder.prefix) : len(ids) - len(encoder.suffix)]
            yield self._draft((ids + encoder.eos_ids)[:room], cutting, leaves_rest=len(ids) > room)
            return
        ids = encoder.encode_bare(text) + encoder.eos_ids
        stretch = TokenStretch(ids, cutting.part)
        # A last piece of one token would teach nothing, so the piece before it gives up one of its own.
        last = max(stretch.start, stretch.end - _FEWEST_TOKENS)
        starts = [min(start, last) for start in range(stretch.start, stretch.end, room)]
        for start, end in zip(starts, [*starts[1:], stretch.end]):
            yield self._draft(ids[start:end], cutting, part=stretch.part(start, end))

    def _draft(self, text_ids: list[int], cutting: Cutting, **more: Any) -> Draft:
        ids = self.encoder.prefix + text_ids
        return Draft(ids, (), lambda: Example(cutting.key, ids, ids.copy(), []), **more)
