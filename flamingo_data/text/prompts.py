"""A prompt and its answers, tokenised apart: a model gets the one before it writes the other."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_OPEN_TAG = re.compile(r"<[^<>\s]*$")


class PromptText(NamedTuple):
    prompt: str
    #: All that follows the prompt in each chat.
    answers: list[str]


def parted(prompt: str, chats: Sequence[str]) -> PromptText:
    """`prompt` ends with the generation prompt, and each of `chats` goes on to an answer.

    A generation prompt may open something, such as reasoning, that the answers lack. As in TRL, that is left out.
    """
    if (shared := os.path.commonprefix([prompt, *chats])) != prompt:  # noqa: RUF071 (these are no paths)
        shared = _OPEN_TAG.sub("", shared)
    return PromptText(shared, [chat[len(shared) :] for chat in chats])
