"""Reads a prompt with a chosen and a rejected answer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.chat.layouts import ChatRecord
from flamingo_data.documents.chat.messages import holds_turns, read_messages, read_turns
from flamingo_data.documents.chat.prompts import PromptReader, asked
from flamingo_data.documents.chat.reader import CaptionPromptOptions, lacking
from flamingo_data.documents.chat.slots import Message, Slot
from flamingo_data.documents.document import ASSISTANT, CHAT, Pair, Turn
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.vocabulary import TURN_FIELDS

_ADVICE = {
    "no_pair": "A record needs 'chosen' and 'rejected', or a chat and 'rejected_response' or 'rejected_messages'.",
    "unpaired_record": (
        "These are KTO's records, each of one answer with a label, and this task needs two answers to one prompt. "
        "'task: conversation' trains on the good ones alone."
    ),
}


class _Sides(NamedTuple):
    #: Empty if the record holds it apart from the answers.
    prompt: list[Message]
    chosen: list[Message]
    rejected: list[Message]


class PairReader(PromptReader):
    options_model = CaptionPromptOptions

    def parse(self, record: TrackedRecord) -> Pair:
        sides = _read_sides(record)
        chat = self._chat(record, lambda chat: [*self._prompt(chat, sides), *sides.chosen, *sides.rejected])
        middle = len(chat.turns) - len(sides.rejected)
        start = middle - len(sides.chosen)
        chosen, rejected = _checked(chat.turns[start:middle], "chosen"), _checked(chat.turns[middle:], "rejected")
        return Pair(CHAT, chat.turns[:start], chat.tools, chosen=chosen, rejected=rejected)

    def _prompt(self, chat: ChatRecord, sides: _Sides) -> list[Message]:
        prompt = sides.prompt or asked(chat) or self._about_its_media(chat)
        for answer in (sides.chosen, sides.rejected):  # Some sets keep the chat that an answer came from.
            if _said(prompt[-len(answer) :]) == _said(answer):
                prompt = prompt[: -len(answer)]
        if not prompt or prompt[-1].turn.role == ASSISTANT:
            raise BadSample("wrong_roles", "the prompt of a pair must end with a question")
        return prompt

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(max(skipped, key=skipped.__getitem__, default=""), super().advice(skipped))


def _read_sides(record: TrackedRecord) -> _Sides:
    """Each side is an answer, or a whole chat. ms-swift's chosen side is the record's own chat, or its `response`."""
    fields = record.fields
    rejected = fields.take(*names.REJECTED)
    if rejected is None and fields.name_of(*names.VERDICTS):
        raise Skip("unpaired_record", f"it has one answer, which its {fields.name_of(*names.VERDICTS)!r} rates")
    if rejected is None or (chosen := fields.take(*names.CHOSEN, *TURN_FIELDS, *names.ANSWER)) is None:
        raise lacking(record, "no_pair", "rejected answer" if rejected is None else "chosen answer")
    sides = [_read_side(side, record) for side in (chosen, rejected)]
    chats = [side for side in sides if side[0].turn.role != ASSISTANT]
    if not chats:
        return _Sides([], *sides)
    end = _end_of_prompt(*chats)
    answers = [side if side[0].turn.role == ASSISTANT else side[end:] for side in sides]
    if not all(answers):
        raise Skip("no_answer", "one of its sides ends with the question")
    if any(answer[0].turn.role != ASSISTANT for answer in answers):
        raise BadSample("different_prompts", "its chosen and its rejected chat differ before their answers")
    return _Sides(chats[0][:end], *answers)


def _read_side(given: Any, record: TrackedRecord) -> list[Message]:
    if holds_turns(given):
        return read_turns(given, record)
    if isinstance(given, list) and len(given) > 1 and all(isinstance(each, str) for each in given):
        raise Skip("unsupported_content", f"one of its sides lists {len(given)} answers, and a pair has one on each")
    return read_messages([{"role": ASSISTANT, "content": given}], record)


def _end_of_prompt(chat: list[Message], other: list[Message] | None = None) -> int:
    """Where two chats part, or else where the last answer begins."""
    for number, (one, another) in enumerate(zip(_said(chat), _said(other or []))):
        if one != another:
            return number
    shorter = min(chat, other or chat, key=len)
    return max(number for number, message in enumerate(shorter, 1) if message.turn.role != ASSISTANT)


def _said(messages: Sequence[Message]) -> list[Any]:
    """The messages in a form that compares by content, which a `Slot` does not."""
    return [
        (turn.role, turn.extras, [vars(part) if isinstance(part, Slot) else part for part in parts])
        for turn, parts in messages
    ]


def _checked(answer: Sequence[Turn], side: str) -> Sequence[Turn]:
    if answer[-1].role != ASSISTANT or not any(turn.extras or turn.text.strip() for turn in answer):
        raise Skip("no_answer", f"its {side} answer is missing or empty")
    if any(turn.media for turn in answer):
        raise Skip("unsupported_content", f"its {side} answer shows an image or a video, and only the prompt may")
    if any(turn.weight != 1 for turn in answer if turn.role == ASSISTANT):
        raise Skip("unsupported_content", f"its {side} answer has a loss weight, which a pair's loss cannot take")
    return answer
