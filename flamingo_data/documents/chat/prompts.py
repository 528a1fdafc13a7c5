"""Reads what a record asks, whether or not it has an answer."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from flamingo_data.common.media_types import kind_of_suffix
from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.caption import caption_of
from flamingo_data.documents.chat import layouts
from flamingo_data.documents.chat.layouts import ChatRecord, caption_question
from flamingo_data.documents.chat.messages import holds_turns, read_messages, read_turns
from flamingo_data.documents.chat.questions import read_options, read_question, with_options
from flamingo_data.documents.chat.reader import ChatReader, lacking
from flamingo_data.documents.chat.slots import Message, split
from flamingo_data.documents.document import USER, Document
from flamingo_data.documents.record import TrackedRecord, texts_in, unpacked
from flamingo_data.sample import Sample
from flamingo_data.sources.payloads import payload_suffix
from flamingo_data.sources.rows.records import PATHS
from flamingo_data.sources.vocabulary import TURN_FIELDS

#: What only bears on an answer. It reaches the user in the prompt's record.
_OF_ANSWERS = names.ANSWER + names.CHOSEN + names.REJECTED + names.VERDICTS + names.RECORD_WEIGHTS + names.REWARD_INPUTS


class PromptReader(ChatReader):
    """Its document is the whole chat, which may end with a question."""

    def __init__(self, options: Any) -> None:
        super().__init__(options)
        self._is_told_what_to_ask = "caption_prompts" in options.model_fields_set

    def parse(self, record: TrackedRecord) -> Document:
        record.fields.used.update(_OF_ANSWERS)
        return self._chat(record, self._messages)

    def _messages(self, chat: ChatRecord) -> list[Message]:
        if (messages := asked(chat)) is not None:
            return messages
        if holds_turns(chosen := chat.record.fields.peek(*names.CHOSEN)) and isinstance(unpacked(chosen), list):
            return read_messages(chosen, chat.record)
        return self._about_its_media(chat) if caption_of(chat.record) is None else [caption_question(chat)]

    def _about_its_media(self, chat: ChatRecord) -> list[Message]:
        """For a record without a question. One with other fields may hold its question under a name that we lack."""
        fields = chat.record.fields
        if chat.media_kind and (self._is_told_what_to_ask or fields.values.keys() <= names.PLAIN | fields.used):
            return [caption_question(chat)]
        raise lacking(chat.record, "no_question", "conversations, question or prompt")

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "no_question" in skipped:
            return (
                "A record needs 'conversations', 'messages', 'question' or 'prompt'; the source's 'map' can rename "
                "a field. To ask the same of every image, set the task's caption_prompts."
            )
        return super().advice(skipped)


def asked(chat: ChatRecord) -> list[Message] | None:
    """The record's turns, or its question with the options. None if it has neither."""
    fields = chat.record.fields
    if (messages := layouts.messages(chat, needs_last_answer=False)) is not None:
        return messages
    if holds_turns(fields.peek("prompt")):
        return read_turns(fields.take("prompt"), chat.record)
    if fields.name_of(*names.CONTEXT, *names.QUESTION):
        question = read_question(fields)
    elif fields.name_of("question_id") and isinstance(fields.peek("text"), str):  # LLaVA's benchmarks.
        question = fields.take("text")
    else:
        return None
    return [Message.of(USER, split(with_options(question, read_options(fields))))]


def without_media(sample: Sample) -> dict[str, Any]:
    """The fields of the sample's JSON, and its text members by their suffixes. A file's path stays; its bytes go."""
    given = sample.json() if "json" in sample else {}
    fields = dict(given) if isinstance(given, dict) else {TURN_FIELDS[0]: given}
    fields.update(fields.pop(PATHS, None) or {})
    stored = sample.stored_members().stored

    def is_file(value: Any) -> bool:
        if not isinstance(value, str):
            return False
        is_held = kind_of_suffix(value) is not None and value in stored and not isinstance(stored[value], str)
        return is_held or payload_suffix(value) is not None

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items() if not is_file(item)}
        return [plain(item) for item in value if not is_file(item)] if isinstance(value, list) else value

    def is_only_files(value: Any) -> bool:
        texts = list(texts_in(value))
        return bool(texts) and all(map(is_file, texts))

    record = {name: plain(value) for name, value in fields.items() if not is_only_files(value)}
    for suffix in sample:
        kind = os.path.splitext(f"key.{suffix}")[1]
        if kind in (".txt", ".cls", ".json") and suffix != "json":
            value = sample.json(suffix) if kind == ".json" else sample.text(suffix)
            if value not in fields.values():  # A row's caption is a member too.
                record.setdefault(suffix, plain(value))
    return record
