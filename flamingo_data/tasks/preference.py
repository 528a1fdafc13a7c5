"""Preference pairs, in the batches of TRL's `DPOTrainer`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from flamingo_data.batch import info_of
from flamingo_data.descriptions import Passage, Row
from flamingo_data.documents.document import Document, Pair
from flamingo_data.errors import Skip
from flamingo_data.formats.format import Cutting, Draft
from flamingo_data.task import ExampleSize
from flamingo_data.tasks.prompts import PromptedTask
from flamingo_data.text.labels import IGNORED


class PairExample(NamedTuple):
    prompt: Any
    #: The ids that follow the prompt's.
    chosen: list[int]
    rejected: list[int]


class PreferenceTask(PromptedTask):
    setting = "task: preference"
    # A pair without labels would still count in the mean of a batch's pairs.
    fills_batches = False

    def _drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        assert isinstance(document, Pair)
        prompt, answers = self._prompted(document, (document.chosen, document.rejected), cutting)
        room = cutting.budget.tokens - len(prompt.labels)
        chosen, rejected = (answer[:room] for answer in answers)
        is_cut = max(map(len, answers)) > room
        if chosen == rejected:
            raise Skip("same_answers", "its two answers are the same" + " as far as max_tokens" * is_cut)
        yield Draft(
            prompt.labels, prompt.media, lambda: PairExample(prompt.finish(), chosen, rejected), leaves_rest=is_cut
        )

    def collate(self, examples: list[PairExample]) -> Any:
        """B chosen rows, and then B rejected."""
        chosen = [_continued(example.prompt, example.chosen) for example in examples]
        rejected = [_continued(example.prompt, example.rejected) for example in examples]
        batch = self.batcher.collate([*chosen, *rejected])
        mask = batch.pop("labels")
        mask[:] = mask != IGNORED
        batch["completion_mask"] = mask
        return batch

    def cost(self, example: PairExample) -> tuple[int, ...]:
        tokens, *media = super().cost(example)
        return 2 * tokens + len(example.chosen) + len(example.rejected), *media

    def trained_tokens(self, example: PairExample) -> int:
        return len(example.chosen) + len(example.rejected)

    def example_size(self, example: PairExample) -> ExampleSize:
        tokens, images = len(example.prompt.ids), len(example.prompt.images)
        return ExampleSize(tokens + len(example.chosen), images, in_second_row=tokens + len(example.rejected))

    def describe(self, batch: Any) -> list[Row] | None:
        """The two rows of each pair, side by side."""
        labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED)
        rows = self.batcher.describe({**batch, "labels": labels}) or []
        pairs, info = len(rows) // 2, info_of(batch)
        return [
            _titled(row, info.keys[number] if info else row.key or "", side)
            for number in range(pairs)
            for row, side in zip(rows[number::pairs], ("chosen", "rejected"))
        ]


def _continued(prompt: Any, answer: Sequence[int]) -> Any:
    """The example that goes on with these tokens, and has labels on them. It shares the prompt's pixels."""
    return replace(prompt, ids=np.concatenate([prompt.ids, answer]), labels=np.concatenate([prompt.labels, answer]))


def _titled(row: Row, key: str, side: str) -> Row:
    parts = [part._replace(key=key) if isinstance(part, Passage) else part for part in row.parts]
    return row._replace(key=key, parts=parts, facts=[side])
