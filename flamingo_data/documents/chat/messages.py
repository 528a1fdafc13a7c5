"""A list of messages, in any of the forms that data sets write it in. Texts are still as the user wrote them."""

from __future__ import annotations

import math
import reprlib
from typing import Any

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.chat.slots import Message, Slot, split
from flamingo_data.documents.document import ASSISTANT, SYSTEM, TOOL, USER
from flamingo_data.documents.record import JsonFields, TrackedRecord, unpacked
from flamingo_data.documents.videos import read_wishes
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.vocabulary import SYSTEM_FIELDS

_MOST_TURNS = 20_000
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call", "tool_call"), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function", "tool_response"), TOOL),
}
_CALLING_ROLES = ("function_call", "tool_call")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = {
    **dict.fromkeys(("image", "image_url", "input_image"), IMAGE),
    **dict.fromkeys(("video", "video_url"), VIDEO),
}


def read_messages(given: Any, record: TrackedRecord, *, needs_last_answer: bool = True) -> list[Message]:
    given = unpacked(given)
    columns = list(given.values()) if isinstance(given, dict) else []
    if columns and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        given = [dict(zip(given, row)) for row in zip(*columns)]  # `datasets` stores a sequence of objects so.
    if not (isinstance(given, list) and given):
        raise BadSample("malformed_conversation", "'conversations' must be a list of turns")
    if len(given) > _MOST_TURNS:
        raise BadSample("too_many_turns", f"it has {len(given):,} turns, and {_MOST_TURNS:,} are read at most")
    if not needs_last_answer:
        given = [*given[:-1], _answered(given[-1])]
    return [message for item in given for message in _read_item(item, record)]


def read_turns(given: Any, record: TrackedRecord) -> list[Message]:
    """A list of turns, or one alone."""
    given = unpacked(given)
    is_one = isinstance(given, dict) and not all(isinstance(column, list) for column in given.values())
    return read_messages([given] if is_one else given, record)


def holds_turns(value: Any) -> bool:
    """Whether it is a turn or a list of them, and not a text. An answer may well be JSON of another kind."""
    value = unpacked(value)
    first = JsonFields(value[0] if isinstance(value, list) and value else value, frozenset())
    role = first.peek(*names.ROLE)
    role = role[0] if isinstance(role, list) and role else role
    return str(role).lower() in _ROLES and bool(first.name_of(*names.CONTENT, "tool_calls", "function_call"))


def _answered(item: Any) -> Any:
    """A test set has null, or nothing, in the place of its answers."""
    fields = JsonFields(item, frozenset())
    if (role := fields.peek(*names.ROLE)) is None:
        return {**item, ASSISTANT: ""} if fields.values and not fields.name_of(*names.ANSWERED) else item
    is_blank = _ROLES.get(str(role).lower()) == ASSISTANT and not fields.name_of(*names.CONTENT)
    return {**item, "content": ""} if is_blank else item


def as_text(value: Any) -> str | None:
    """A number is its digits."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value) if is_number or isinstance(value, str) else None


def _read_item(item: Any, record: TrackedRecord) -> list[Message]:
    """One turn, or the two of a round: `[question, answer]`, or `{user, assistant}`."""
    if isinstance(item, list) and len(item) == 2 and all(isinstance(side, str) for side in item):
        item = dict(zip((USER, ASSISTANT), item))
    fields = record.open(item)
    if fields.name_of(*names.ROLE):
        return [_read_turn(fields, item, record)]
    if not (fields.name_of(*names.ASKED) and fields.name_of(*names.ANSWERED)):
        raise _malformed(item)
    question, answer = (_read_content(fields.take(*side), item, record) for side in (names.ASKED, names.ANSWERED))
    round_ = [Message.of(USER, question), Message.of(ASSISTANT, answer, weight=_weight(fields))]
    if system := fields.take(*SYSTEM_FIELDS):  # XTuner keeps it in the first round.
        return [Message.of(SYSTEM, _read_content(system, item, record)), *round_]
    return round_


def _read_turn(fields: JsonFields, item: Any, record: TrackedRecord) -> Message:
    role, content, label = fields.take(*names.ROLE), fields.take(*names.CONTENT), fields.take("label")
    if not (isinstance(role, str) and isinstance(label, (str, type(None)))):
        raise _malformed(item)
    if role.lower() not in _ROLES:
        raise BadSample("wrong_roles", f"a turn is from {role!r:.40}, and not from 'human' or 'gpt'")
    extras: dict[str, Any] = {}
    if reasoning := fields.take(*names.REASONING):
        extras["reasoning_content"] = reasoning
    if role.lower() in _CALLING_ROLES:
        extras["tool_calls"], content = _tool_calls(content), ""
    elif calls := unpacked(fields.take("tool_calls", "function_call")):
        extras["tool_calls"] = _tool_calls(calls)
    if _ROLES[role.lower()] == TOOL:  # A template may name the tool that a result is from.
        extras.update({name: value for name in ("name", "tool_call_id") if (value := as_text(fields.take(name)))})
    parts = _read_content("" if extras and content is None else content, item, record, extras)
    return Message.of(_ROLES[role.lower()], parts, weight=_weight(fields), label=label, extras=extras)


def _read_content(
    content: Any, item: Any, record: TrackedRecord, extras: dict[str, Any] | None = None
) -> list[str | Slot]:
    """A text, or a list of parts. Those that are reasoning or a call go to `extras`."""
    parts: list[str | Slot] = []
    for part in content if isinstance(content, list) else [content]:
        fields = record.open(part) if isinstance(part, dict) else JsonFields({"text": part}, frozenset())
        kind = fields.take("type") or fields.name_of(*_MEDIA_TYPES, "text", "audio")
        if not isinstance(kind, str):
            raise _malformed(item)
        if kind in _TEXT_TYPES:
            if (text := as_text(fields.take("text", "value", "content"))) is None:
                raise _malformed(item)
            parts += split(text)
        elif kind in _MEDIA_TYPES:
            media = _MEDIA_TYPES[kind]
            target = fields.take(media, f"{media}_url", "path", "url", "value", "base64", "index")
            parts.append(Slot(media, target=target, wishes=read_wishes(fields) if media == VIDEO else None))
        elif extras is not None and kind in names.REASONING:
            extras["reasoning_content"] = fields.take("value", "text", kind)
        elif extras is not None and kind == "tool_call":
            extras["tool_calls"] = [*extras.get("tool_calls", ()), *_tool_calls(fields.take("value", kind))]
        else:
            raise Skip("unsupported_content", f"a turn has a part of type {kind!r:.40}")
    return parts


def _weight(fields: JsonFields) -> float:
    flags = [flag for name in names.TURN_WEIGHTS if (flag := fields.take(name)) is not None]
    if not all(isinstance(flag, (int, float)) and 0 <= flag < 1e30 for flag in flags):
        raise Skip("unsupported_content", f"a turn's weight must be a number from 0 up, not {reprlib.repr(flags)}")
    return float(math.prod(flags))


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    """As chat templates take them: `arguments` is an object, where OpenAI's format has its JSON text."""
    given, calls = unpacked(given), []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadSample("malformed_conversation", f"a tool call needs a 'name': {reprlib.repr(call)}")
        arguments = unpacked(function.get("arguments") or {})
        named = {"id": call_id} if (call_id := as_text(call.get("id"))) else {}
        calls.append({**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _malformed(message: Any) -> BadSample:
    return BadSample("malformed_conversation", f"a turn needs the texts 'from' and 'value': {reprlib.repr(message)}")
