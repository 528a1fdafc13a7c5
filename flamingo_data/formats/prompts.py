"""What a format needs for prompts and for preference pairs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from flamingo_data.documents.document import Document, Turn
from flamingo_data.formats.format import Cutting, Draft


class Prompted(NamedTuple):
    #: The whole prompt, with no label. All media is here, so the answers share it.
    draft: Draft
    #: The ids that follow it in each answer. Those of a long answer may stop anywhere beyond the budget.
    answers: list[list[int]]


@runtime_checkable
class WritesPrompts(Protocol):
    def prompted(self, prompt: Document, answers: Sequence[Sequence[Turn]], cutting: Cutting) -> Prompted | None:
        """`prompt` ends with a question, and gets the generation prompt. None if it does not fit whole."""
