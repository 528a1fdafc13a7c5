"""For chat templates that write a tool's result inside the assistant's turn, as Gemma 4's does."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from flamingo_data.errors import BadSample

Message = Mapping[str, Any]


class InlineResults(NamedTuple):
    """The tokens around a result. The model writes the opening one, to stop and wait for the tool."""

    opening: str
    closing: str

    def parts(self, answer: str, messages: Sequence[Message], weights: Sequence[float]) -> Iterator[tuple[str, float]]:
        """An answer that was written from `messages`, in pieces with their weights. Results have none."""
        opening, closing = map(re.escape, self)
        pieces = re.split(rf"(?<={opening})(.*?{closing}(?!{opening}))", answer, flags=re.DOTALL)
        own = pieces[::2]
        if len(set(weights)) == 1:
            weights = [*weights[:1]] * len(own)
        # The text beside a call is written after the call's result, where it joins the next message's.
        elif len(weights) != len(own) or any(each.get("tool_calls") and each["content"] for each in messages):
            raise BadSample("template_mismatch", "the chat template joins turns that have different weights")
        for text, weight, result in zip(own, weights, [*pieces[1::2], ""]):
            yield text, weight
            yield result, 0


def answers_with_results(messages: Sequence[Message]) -> list[list[Message]]:
    """Each message alone, but each run of the assistant's and its tools' together."""
    runs = groupby(messages, lambda message: message["role"] in ("assistant", "tool"))
    return [each for joins, run in runs for each in ([list(run)] if joins else [[message] for message in run])]
