"""Text without images, to mix and pack with the rest."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from flamingo_data.common.checks import Count, checked
from flamingo_data.errors import Skip
from flamingo_data.task import Pieces, Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.parts import TokenStretch
from flamingo_data.tasks.tokens import Example, Shape, TokenTask, at_least

# A model learns a token from the one before it.
_FEWEST_TOKENS = 2


def read_text(sample: Sample) -> str:
    """`KEY.txt`, or `text` in `KEY.json`."""
    record = sample.json() if "json" in sample and "txt" not in sample else None
    text = record.get("text") if isinstance(record, dict) else None
    if not isinstance(text, str):
        if isinstance(record, dict) and "text" in record:
            raise Skip("no_text", f"its field 'text' holds {text!r:.40}, which is not a text")
        if isinstance(record, dict):
            raise Skip("no_text", f"it has no field 'text'; its fields are {', '.join(list(record)[:12]):.200}")
        text = sample.text(sample.find(["txt", "text"], "no_text"))
    if not text.strip():
        raise Skip("empty_text")
    return text


class TextTask(TokenTask):
    """Every token is trained on. EOS marks a document's true end, so one that is cut off has none."""

    @checked
    def __init__(self, context: TaskContext, *, max_tokens: Count = 2048) -> None:
        self._room = at_least(len(context.encoder.prefix) + _FEWEST_TOKENS, max_tokens, "max_tokens")
        self._room -= len(context.encoder.prefix)
        self.splits = context.split_documents
        super().__init__(context, Shape(max_tokens, max_images=0))

    def prepare(self, sample: Sample) -> Example | Pieces:
        encoder, room = self.encoder, self._room
        text = encoder.clean(read_text(sample))
        if not text.strip():
            raise Skip("empty_text")
        if self.splits or sample.part:
            ids = encoder.encode_bare(text) + encoder.eos_ids
            stretch = TokenStretch(ids, sample.part)
            # A last piece of one token would teach nothing, so the piece before it gives up one of its own.
            last = max(stretch.start, stretch.end - _FEWEST_TOKENS)
            starts = [min(start, last) for start in range(stretch.start, stretch.end, room)]
            bounds = list(zip(starts, [*starts[1:], stretch.end]))
            examples = (self._example(sample, ids[start:end]) for start, end in bounds)
            return Pieces(examples, (stretch.part(start, end) for start, end in bounds))
        ids = encoder.encode(text, self.shape.max_tokens + len(encoder.suffix) + 1)
        ids = ids[len(encoder.prefix) : len(ids) - len(encoder.suffix)]
        if len(ids) > room:
            sample.note("truncated")
        return self._example(sample, (ids + encoder.eos_ids)[:room])

    def _example(self, sample: Sample, ids: list[int]) -> Example:
        return Example(sample.key, self.encoder.prefix + ids, self.encoder.prefix + ids, [])

    def cutting_as(self, options: Mapping[str, Any]) -> TextTask | None:
        if options.keys() - {"max_tokens", "splits"}:
            return None
        task = copy.copy(self)
        task.shape = Shape(options.get("max_tokens", self.shape.max_tokens), max_images=0)
        task._room, task.splits = task.shape.max_tokens - len(self.encoder.prefix), options.get("splits", self.splits)
        return task

    def options(self) -> dict[str, Any]:
        return {"type": "text", "max_tokens": self.shape.max_tokens, "splits": self.splits}

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "no_text" in skipped:
            return "A text sample needs KEY.txt or a field 'text'. Name another with members: {txt: \"json[content]\"}."
        return ""
