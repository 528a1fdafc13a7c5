"""The ways in which a record holds a chat. A layout returns its messages, or None if the record is not of its kind.

It takes the fields that it uses. Whatever content is then left makes the reader skip the record.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Callable, NamedTuple, Optional

from flamingo_data.common.randomness import hash64
from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.caption import caption_of
from flamingo_data.documents.chat.messages import holds_turns, read_messages, read_turns
from flamingo_data.documents.chat.questions import read_answer, read_options, read_question, with_options
from flamingo_data.documents.chat.slots import Message, Slot, split
from flamingo_data.documents.document import ASSISTANT, USER
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import Skip
from flamingo_data.sources.vocabulary import SYSTEM_FIELDS, TURN_FIELDS

_REPLY = ("completion", "response", "output")
# A record with such a field may be about a file that it does not have.
_MAY_NAME_A_FILE = re.compile("im(?:age|g)|pic(?!.)|picture|photo|vid|clip|frame|fig|file|path|url")


class ChatRecord(NamedTuple):
    record: TrackedRecord
    #: `image` or `video` if the record has or names such files, and else None.
    media_kind: str | None
    caption_prompts: Sequence[str]


def messages(chat: ChatRecord, needs_last_answer: bool = True) -> list[Message] | None:
    """LLaVA, ShareGPT, transformers, the_cauldron, LLaMA-Factory and ms-swift."""
    given = chat.record.fields.take(*TURN_FIELDS)
    if given is None and not isinstance(chat.record.json, dict):
        given = chat.record.json
    if given is None:
        return None
    listed = read_messages(given, chat.record, needs_last_answer=needs_last_answer)
    if needs_last_answer and listed[-1].turn.role == USER and chat.record.fields.peek(*_REPLY):
        listed += _reply(chat.record, _REPLY)
    return listed


def _reply(record: TrackedRecord, fields: Sequence[str]) -> list[Message]:
    """An answer that lies beside its prompt, as a text or as turns."""
    given = record.fields.take(*fields)
    return read_turns(given if holds_turns(given) else {"role": ASSISTANT, "content": given}, record)


def prompt_and_completion(chat: ChatRecord) -> list[Message] | None:
    """TRL, which trains on nothing in the prompt."""
    fields = chat.record.fields
    sides = [fields.peek("prompt"), fields.peek(*_REPLY, *names.ANSWER)]
    if None in sides or not any(map(holds_turns, sides)):
        return None
    given = fields.take("prompt")
    prompt = read_turns(given if holds_turns(given) else {"role": USER, "content": given}, chat.record)
    completion = _reply(chat.record, (*_REPLY, *names.ANSWER))
    return [*(each._replace(turn=each.turn._replace(weight=0.0)) for each in prompt), *completion]


def question_and_answer(chat: ChatRecord) -> list[Message] | None:
    """VQA and multiple choice, Alpaca's `instruction` and `output`, and ms-swift's `query` and `response`."""
    fields = chat.record.fields
    is_vqa = fields.name_of("context", "question")
    if not (is_vqa or (fields.name_of(*names.CONTEXT, *names.QUESTION) and fields.name_of(*names.ANSWER))):
        return None
    question, options = read_question(fields), read_options(fields)
    parts = split(with_options(question, options))
    answer = read_answer(chat.record, options)
    has_media = chat.media_kind or any(isinstance(part, Slot) and part.target for part in parts)
    if is_vqa and not (has_media or _is_about_no_file(chat.record)):
        raise _no_image()
    return [Message.of(USER, parts), Message.of(ASSISTANT, [answer])]


def _is_about_no_file(record: TrackedRecord) -> bool:
    """VQA's annotations lie apart from their images, and are easily read without them. GSM8K's rows have none."""
    fields = record.fields
    if not record.sample.stored_members().is_row or any(map(_MAY_NAME_A_FILE.search, fields.values)):
        return False
    has_text_to_ask_about = fields.name_of(*names.CONTEXT, *SYSTEM_FIELDS)
    return bool(has_text_to_ask_about) or not any(name.endswith(("id", "key")) for name in fields.values)


def captioned_image(chat: ChatRecord) -> list[Message] | None:
    if (caption := caption_of(chat.record)) is None:
        return None
    return [caption_question(chat), Message.of(ASSISTANT, [caption.strip()])]


def caption_question(chat: ChatRecord) -> Message:
    """The question that a caption answers. The sample's key picks it."""
    if not chat.media_kind:
        raise _no_image()
    prompt = chat.caption_prompts[hash64(chat.record.sample.key, "prompt") % len(chat.caption_prompts)]
    return Message.of(USER, [Slot(chat.media_kind), f"{prompt}\n"])


def _no_image() -> Skip:
    hint = "if a row's question is about no image, 'ignore' its ids and paths"
    return Skip("no_image", f"a caption or a question needs an image member, such as KEY.jpg; {hint}")


#: The first that knows the record reads it.
LAYOUTS: list[Callable[[ChatRecord], Optional[list[Message]]]] = [
    messages,
    prompt_and_completion,
    question_and_answer,
    captioned_image,
]
