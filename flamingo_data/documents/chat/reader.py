"""Reads a chat, a question or a caption as turns."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from typing import Any, Callable, ClassVar, Optional, Union, cast

from flamingo_data.common import checks
from flamingo_data.common.checks import Flag, Model, Text, option
from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.curation.options import ConditionSetting
from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.chat.grounding import with_objects
from flamingo_data.documents.chat.layouts import LAYOUTS, ChatRecord
from flamingo_data.documents.chat.messages import read_messages
from flamingo_data.documents.chat.rounds import RoundFilter
from flamingo_data.documents.chat.slots import Files, Message, Slot, with_media
from flamingo_data.documents.chat.video_files import VideoFiles
from flamingo_data.documents.document import CHAT, SYSTEM, Content, Document, Turn
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import JsonFields, TrackedRecord, unpacked
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.sample import Sample
from flamingo_data.sources.vocabulary import AUDIO_FIELDS, SYSTEM_FIELDS

CAPTION_PROMPTS = (
    "Describe this image briefly.",
    "Write a short caption for this picture.",
    "In a few words, what does this image show?",
)
_ADVICE = {
    "nothing_to_train": "No answer begins within max_tokens. Raise it, or give each image fewer tokens.",
    "image_count_mismatch": "A conversation needs one <image> for each member KEY.0.jpg, KEY.1.jpg, ...",
    "wrong_roles": "Turns must alternate between 'human' and 'gpt'. Template 'plain' takes one round, with an image.",
    "preference_record": "Read pairs of a chosen and a rejected answer with 'task: preference'.",
    "template_mismatch": "The chat template does not fit these chats. Use another, or name a template such as 'v1'.",
}


class CaptionPromptOptions(Model):
    caption_prompts: Union[Text, list[Text], tuple[Text, ...]] = option(
        CAPTION_PROMPTS, "The questions that a caption answers."
    )


class ChatReaderOptions(CaptionPromptOptions):
    """Adds the options that a conversation has, and a preference pair lacks."""

    keep_turns: Optional[dict[Text, ConditionSetting]] = option(
        None, "Each list with an entry for each round, to what a round's entry must be: {ratings: {min: 3}}."
    )
    turn_weights: Flag = option(True, "Honour a turn's weight other than 0 and 1; false skips such a chat.")
    prompts_only: Flag = option(False, "Batches for generate: up to the last question, padded on the left.")


class ChatReader(Reader):
    kind = CHAT
    options_model: ClassVar[type[Model]] = ChatReaderOptions

    def __init__(self, options: Any) -> None:
        self._caption_prompts = checks.as_list(options.caption_prompts)
        if not self._caption_prompts:
            raise ConfigError("caption_prompts must be a list of one or more texts, not an empty one.")
        self.turn_weights: bool | None = getattr(options, "turn_weights", None)
        self._round_filter = RoundFilter(options.keep_turns) if getattr(options, "keep_turns", None) else None

    def read(self, sample: Sample) -> Content:
        """Rounds are dropped last, since a record is accounted for as it is written."""
        chat = cast(Document, super().read(sample))
        if self.turn_weights is False and any(turn.weight not in (0, 1) for turn in chat.turns):
            raise Skip("unsupported_content", "a turn weighs neither 0 nor 1, and turn_weights is off")
        return self._round_filter.apply(chat, sample) if self._round_filter else chat

    def options(self) -> dict[str, Any]:
        rounds = self._round_filter.options() if self._round_filter else {}
        return {**rounds, "turn_weights": True} if self.turn_weights else rounds

    def parse(self, record: TrackedRecord) -> Document:
        _refuse_preferences(record.fields)
        return self._chat(record, self._messages)

    def _chat(self, record: TrackedRecord, messages_of: Callable[[ChatRecord], list[Message]]) -> Document:
        """The messages with the record's media, history, system prompt and tools."""
        fields = record.fields
        fields.used.update(self._round_filter.names if self._round_filter else ())
        if name := next((name for name in AUDIO_FIELDS if fields.peek(name)), None):
            raise Skip("audio_record", f"it has the field {name!r}")
        videos, images = VideoFiles(record), Files(record, IMAGE)
        kind = VIDEO if videos.files else IMAGE if images.files else None
        messages = _with_history(messages_of(ChatRecord(record, kind, self._caption_prompts)), record)
        slots = [part for message in messages for part in message.parts if isinstance(part, Slot)]
        videos.claim_frames(images, slots)
        has_slot = any(slot.kind == VIDEO and not slot.written for slot in slots)
        if not self.takes_videos and (videos.files or videos.named or has_slot):
            raise Skip("video_record", "a chat about a video needs a processor that takes videos")
        if videos.named and not videos.files:
            raise BadSample("missing_video", "it names a video, and has no member such as KEY.0.mp4")
        turns = _with_system(with_objects(with_media(messages, images, videos), fields), record)
        return Document(CHAT, turns, tools=_tools(fields) or None)

    def _messages(self, chat: ChatRecord) -> list[Message]:
        for layout in LAYOUTS:
            if (messages := layout(chat)) is not None:
                return messages
        raise lacking(chat.record, "no_conversation", "conversations, question or caption")

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(
            max(skipped, key=skipped.__getitem__, default=""),
            "A sample needs KEY.json with 'conversations' or 'messages', or an image with a question in KEY.json or a "
            "caption in KEY.txt. Are these shards of another type? 'flamingo-data convert llava' writes such shards.",
        )


def lacking(record: TrackedRecord, reason: str, what: str) -> Skip:
    found = ", ".join([*(f".{suffix}" for suffix in record.members), *map(repr, record.fields.values)][:10])
    return Skip(reason, f"it has no {what}; it has {found:.200}")


def _tools(fields: JsonFields) -> Any:
    if tools := unpacked(fields.take("tools")):
        return tools
    functions = unpacked(fields.peek("functions"))  # OpenAI's older form.
    if isinstance(functions, list) and all(isinstance(each, dict) and "parameters" in each for each in functions):
        fields.take("functions")
        return [{"type": "function", "function": each} for each in functions]
    return None


def _refuse_preferences(fields: JsonFields) -> None:
    if name := next((name for name in names.PREFERENCE if fields.peek(name)), None):
        raise Skip("preference_record", f"it has the field {name!r}, so it is for 'task: preference'")
    for name in ("kto_tag", "label"):
        if (verdict := fields.peek(name)) is False or (name == "kto_tag" and verdict == 0):
            raise Skip("preference_record", f"its {name!r} marks the answer as a bad one")


def _with_history(messages: list[Message], record: TrackedRecord) -> list[Message]:
    if not (history := unpacked(record.fields.peek(*names.HISTORY))) or not isinstance(history, (list, dict)):
        return messages
    earlier = read_messages(record.fields.take(*names.HISTORY), record)
    start = int(messages[0].turn.role == SYSTEM)

    def texts(some: list[Message]) -> list[str]:
        return [
            part for message in some if message.turn.role != SYSTEM for part in message.parts if isinstance(part, str)
        ]

    is_repeated = len(messages) > len(earlier) + start and texts(messages)[: len(texts(earlier))] == texts(earlier)
    return messages if is_repeated else [*messages[:start], *earlier, *messages[start:]]


def _with_system(turns: list[Turn], record: TrackedRecord) -> list[Turn]:
    system = next(filter(None, map(record.fields.take, SYSTEM_FIELDS)), "")
    if not isinstance(system, str):
        raise BadSample("malformed_conversation", f"'system' is not text: {reprlib.repr(system)}")
    if system.strip() and turns[0].role != SYSTEM:
        return [Turn(SYSTEM, [system]), *turns]
    if system.strip() and turns[0].text != system:
        record.sample.note("second_system_prompt")
    return turns
