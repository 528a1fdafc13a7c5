"""Reads a chat, a VQA sample or a caption as turns. Their text is still as the user wrote it."""

from __future__ import annotations

import bisect
import itertools
import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from flamingo_data.errors import BadSample, Skip
from flamingo_data.randomness import hash64
from flamingo_data.task import Sample
from flamingo_data.text.encoder import IMAGE

SYSTEM, USER, ASSISTANT = "system", "user", "assistant"
_ROLES = {"system": SYSTEM, "human": USER, "user": USER, "gpt": ASSISTANT, "assistant": ASSISTANT}


class Turn(NamedTuple):
    role: str
    #: The text before, between and after its images.
    texts: list[str]
    label: str | None = None

    @property
    def images(self) -> int:
        return len(self.texts) - 1


def read_turns(sample: Sample, prompts: Sequence[str], images: int) -> list[Turn]:
    record = sample.json() if "json" in sample else {}
    fields = record if isinstance(record, dict) else {"conversations": record}
    if (turns := _first(fields, "conversations", "texts")) is not None:
        if not (isinstance(turns, list) and turns):
            raise BadSample("malformed_conversation", "'conversations' must be a list of turns")
        return [_turn(turn) for turn in turns]
    if (question := _first(fields, "context", "question")) is not None:
        turns = _vqa(question, fields, sample, images)
    elif "txt" in sample or isinstance(fields.get("caption"), str):
        prompt = prompts[hash64(sample.key, "prompt") % len(prompts)]
        caption = sample.text() if "txt" in sample else fields["caption"]
        turns = [Turn(USER, ["", f"\n{prompt}\n"]), Turn(ASSISTANT, [caption.strip()])]
    else:
        found = ", ".join([*(f".{suffix}" for suffix in sample), *map(repr, fields)][:10])
        raise Skip("no_conversation", f"it has no conversations, question or caption; it has {found:.200}")
    if not images:
        raise Skip("no_image", "a caption or a question needs an image member, such as KEY.jpg")
    return turns


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)


def _turn(turn: Any) -> Turn:
    fields = turn if isinstance(turn, dict) else {}
    role, text, label = _first(fields, "from", "role"), _first(fields, "value", "content"), fields.get("label")
    if not (isinstance(role, str) and isinstance(text, str) and isinstance(label, (str, type(None)))):
        raise BadSample("malformed_conversation", f"a turn needs the texts 'from' and 'value': {reprlib.repr(turn)}")
    if role.lower() not in _ROLES:
        raise BadSample("wrong_roles", f"a turn is from {role!r:.40}, and not from 'human' or 'gpt'")
    return Turn(_ROLES[role.lower()], text.split(IMAGE), label)


def _vqa(question: Any, fields: dict[str, Any], sample: Sample, images: int) -> list[Turn]:
    if not isinstance(question, str):
        raise BadSample("malformed_conversation", "the question is not text")
    if IMAGE not in question:
        question = f"{IMAGE}\n" * images + question
    given = _first(fields, "answers", "answer")
    if given is None or given == []:
        raise Skip("no_answer", "the question has no answers")
    answers = given if isinstance(given, list) else [given]
    totals = list(itertools.accumulate(_weights(fields.get("answer_weights"), len(answers))))
    answer = answers[bisect.bisect(totals, sample.random("answer") * totals[-1], hi=len(answers) - 1)]
    if isinstance(answer, dict):  # As in VQAv2's annotations.
        answer = answer.get("answer")
    if type(answer) not in (str, int, float):
        raise BadSample("malformed_conversation", f"an answer is not text: {reprlib.repr(answer)}")
    return [Turn(USER, question.split(IMAGE)), Turn(ASSISTANT, [str(answer)])]


def _weights(weights: Any, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    weights = weights if isinstance(weights, list) else [weights]
    usable = all(type(weight) in (int, float) and 0 <= weight < 1e100 for weight in weights)
    if not (usable and len(weights) == count and math.fsum(weights) > 0):
        raise BadSample("malformed_conversation", "answer_weights needs a number from 0 up for each answer, not all 0")
    return weights
