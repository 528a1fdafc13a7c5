"""Prompts for `generate`, and what preference pairs share with them."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
import torch

from flamingo_data.batch import info_of
from flamingo_data.descriptions import Row
from flamingo_data.documents.chat.prompts import PromptReader, without_media
from flamingo_data.documents.document import ASSISTANT, SYSTEM, Document, Turn
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.formats.format import Cutting, Draft, Format
from flamingo_data.formats.processor.calls import is_per_token
from flamingo_data.formats.prompts import Prompted, WritesPrompts
from flamingo_data.task import ExampleSize, Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.text.labels import IGNORED

# A question that is skipped changes a benchmark's score, and generating takes far less memory than training.
_MAX_TOKENS = 32_768
_LONGEST_DETAIL = 200


class PromptedTask(DocumentTask):
    """Each of its examples has a `prompt`: an example of its format that ends with the generation prompt."""

    has_weighted_labels = False
    #: What a config calls it.
    setting: ClassVar[str]

    def __init__(self, context: TaskContext, name: str, format_class: type[Format], options: Any) -> None:
        if not issubclass(format_class, WritesPrompts):
            raise ConfigError(f"'{self.setting}' needs a format that writes prompts, and {format_class.name} does not.")
        super().__init__(context, name, format_class, options)

    def _prompted(self, prompt: Document, answers: Sequence[Sequence[Turn]], cutting: Cutting) -> Prompted:
        """A prompt is never cut, since its end is what is asked. An answer needs room for one token."""
        writer: Any = self.format
        prompted: Prompted | None = writer.prompted(prompt, answers, cutting)
        if prompted is None or len(prompted.draft.labels) + bool(answers) > cutting.budget.tokens:
            bounds = f"max_tokens ({cutting.budget.tokens:,}), max_images ({cutting.budget.images}) or max_patches"
            raise BadSample("prompt_too_long", f"its prompt does not fit {bounds}")
        return prompted

    def _trained(self, drafts: list[Draft], notes: list[str]) -> list[Draft]:
        return drafts

    def advice(self, skipped: Mapping[str, int]) -> str:
        if max(skipped, key=skipped.__getitem__, default="") == "prompt_too_long":
            return "No prompt fits max_tokens, max_images and max_patches. Raise them, or give images fewer tokens."
        return self.reader.advice(skipped)

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> NoReturn:
        raise ConfigError(f"packing does not go with '{self.setting}', which needs a row for each sequence.")

    def cost(self, example: Any) -> tuple[int, ...]:
        return super().cost(example.prompt)

    def lacking(self, examples: Sequence[Any]) -> Sequence[str]:
        return super().lacking([example.prompt for example in examples])

    def image_tokens(self, example: Any) -> Sequence[int]:
        return super().image_tokens(example.prompt)


class PromptExample(NamedTuple):
    prompt: Any
    record: dict[str, Any]


class PromptTask(PromptedTask):
    reader_class, setting = PromptReader, "prompts_only"

    def __init__(self, context: TaskContext, name: str, format_class: type[Format], options: Any) -> None:
        if options.keep_turns:
            raise ConfigError("keep_turns does not go with prompts_only: it would change which question is asked.")
        options = options.model_copy(update={"max_tokens": options.max_tokens or _MAX_TOKENS})
        super().__init__(context, name, format_class, options)

    def prepare(self, sample: Sample) -> PromptExample:
        return PromptExample(super().prepare(sample), without_media(sample))

    def _drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        asking = [number for number, turn in enumerate(document.turns, 1) if turn.role not in (ASSISTANT, SYSTEM)]
        if not asking:
            raise BadSample("no_question", "none of its turns is the user's")
        yield self._prompted(Document(document.kind, document.turns[: asking[-1]], document.tools), (), cutting).draft

    def options(self) -> dict[str, Any]:
        return {**super().options(), "prompts_only": True}

    def collate(self, examples: list[PromptExample]) -> Any:
        batch = self.batcher.collate([example.prompt for example in examples])
        del batch["labels"]
        _roll_rows(batch, [-len(example.prompt.ids) for example in examples])  # Stand-ins go with the padding.
        return batch

    def trained_tokens(self, example: PromptExample) -> int:
        return 0

    def example_size(self, example: PromptExample) -> ExampleSize:
        return ExampleSize(len(example.prompt.ids), len(example.prompt.images), ends_row=True)

    def example_record(self, example: PromptExample) -> dict[str, Any]:
        return example.record

    def describe(self, batch: Any) -> list[Row] | None:
        padded = {name: value.clone() if is_per_token(name) else value for name, value in batch.items()}
        _roll_rows(padded, batch["attention_mask"].sum(1).tolist())
        rows = self.batcher.describe({**padded, "labels": torch.full_like(batch["input_ids"], IGNORED)})
        if not (rows and (info := info_of(batch))):
            return rows
        return [row._replace(facts=["prompt"], details=_details(each)) for row, each in zip(rows, info.records)]


def _roll_rows(batch: Mapping[str, Any], shifts: Sequence[int]) -> None:
    for name in filter(is_per_token, batch):
        for row, shift in zip(np.asarray(batch[name]), shifts):
            row[:] = np.roll(row, shift)


def _details(record: Mapping[str, Any] | None) -> list[str]:
    fields = (record or {}).items()
    return [f"{name}: {json.dumps(value, ensure_ascii=False):.{_LONGEST_DETAIL}}" for name, value in fields]
