"""One message of a chat, in any of the forms that data sets write it in. Its text is still as the user wrote it."""

from __future__ import annotations

import json
import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Union

from flamingo_data.errors import BadSample, Skip

SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"
_ROLES = {
    **dict.fromkeys(("system", "developer"), SYSTEM),
    **dict.fromkeys(("user", "human"), USER),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("tool", "observation", "function"), TOOL),
}
_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}
# The line break after a placeholder belongs to it: a chat template has its own way to set an image off.
_PLACEHOLDERS = {False: re.compile(r"<(image)>(\n?)"), True: re.compile(r"<(image|video)>(\n?)")}
_LOSS_FLAGS = ("loss", "weight", "train", "training", "loss_mask")


class Slot(NamedTuple):
    """Where an image or a video stands."""

    kind: str = "image"
    #: What follows its placeholder in a plain text.
    gap: str = "\n"
    #: The file or the index that its part gives, if any.
    target: Any = None


Part = Union[str, Slot]


class Turn(NamedTuple):
    role: str
    parts: Sequence[Part]
    #: SteerLM's attributes.
    label: str | None = None
    #: Whether it is trained on, if it is the assistant's.
    trained: bool = True
    #: What only a model's own chat template can write: `tool_calls` and `reasoning_content`.
    extras: Mapping[str, Any] = {}

    def slots(self, kind: str = "image") -> int:
        return sum(isinstance(part, Slot) and part.kind == kind for part in self.parts)

    @property
    def texts(self) -> list[str]:
        """The text before, between and after its slots."""
        texts = [""]
        for part in self.parts:
            if isinstance(part, Slot):
                texts.append(part.gap)
            else:
                texts[-1] += part
        return texts


def first(fields: Mapping[str, Any], *names: str) -> Any:
    """Tables give every row every field, so null and NaN stand for one that is absent."""
    return next((value for name in names if (value := fields.get(name)) is not None and value == value), None)


def unpacked(value: Any) -> Any:
    """Tables often hold a list or an object as its JSON text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def as_text(value: Any) -> str | None:
    """A number is its digits."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    return str(value) if is_number or isinstance(value, str) else None


def split(text: str, has_videos: bool = False) -> list[Part]:
    """Without videos, `<video>` is text, as in a question about HTML."""
    head, *rest = _PLACEHOLDERS[has_videos].split(text)
    parts: list[Part] = [head]
    for kind, gap, after in zip(rest[::3], rest[1::3], rest[2::3]):
        parts += [Slot(kind, gap), after]
    return [part for part in parts if part]


def read_message(message: Any, has_videos: bool) -> list[Turn]:
    """One turn, or the two of a `{user, assistant}` pair."""
    fields = message if isinstance(message, dict) else {}
    role, content, label = first(fields, "from", "role"), first(fields, "value", "content"), first(fields, "label")
    if role is None and USER in fields and ASSISTANT in fields:
        question, answer = (_parts(fields[side], has_videos, message) for side in (USER, ASSISTANT))
        return [Turn(USER, question), Turn(ASSISTANT, answer, trained=_is_trained(fields))]
    if not (isinstance(role, str) and isinstance(label, (str, type(None)))):
        raise _malformed(message)
    if role.lower() not in _ROLES:
        raise BadSample("wrong_roles", f"a turn is from {role!r:.40}, and not from 'human' or 'gpt'")
    extras = {"reasoning_content": fields["reasoning_content"]} if first(fields, "reasoning_content") else {}
    if role.lower() == "function_call":
        extras["tool_calls"], content = _tool_calls(content), ""
    elif calls := unpacked(first(fields, "tool_calls", "function_call")):
        extras["tool_calls"] = _tool_calls(calls)
    parts = _parts("" if extras and content is None else content, has_videos, message)
    return [Turn(_ROLES[role.lower()], parts, label, _is_trained(fields), extras)]


def _parts(content: Any, has_videos: bool, message: Any) -> list[Part]:
    parts: list[Part] = []
    for item in content if isinstance(content, list) else [content]:
        kind, value = (item.get("type"), item.get("text")) if isinstance(item, dict) else ("text", item)
        if kind == "text" and (text := as_text(value)) is not None:
            parts += split(text, has_videos)
        elif kind == "text" or not isinstance(kind, str):
            raise _malformed(message)
        elif kind in _KINDS:
            parts.append(Slot(_KINDS[kind], target=first(item, kind, "path", "url", "index")))
        else:
            raise Skip("unsupported_content", f"a turn has a part of type {kind!r:.40}")
    return parts


def _is_trained(fields: Mapping[str, Any]) -> bool:
    flags = [flag for name in _LOSS_FLAGS if (flag := first(fields, name)) is not None]
    if any(flag not in (0, 1) for flag in flags):
        raise Skip("unsupported_content", f"a turn is trained on or not, so it cannot weigh {reprlib.repr(flags)}")
    return all(flags)


def _tool_calls(given: Any) -> list[dict[str, Any]]:
    """As chat templates take them: `arguments` is an object, where OpenAI's format has its JSON text."""
    given, calls = unpacked(given), []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadSample("malformed_conversation", f"a tool call needs a 'name': {reprlib.repr(call)}")
        arguments = unpacked(function.get("arguments") or {})
        calls.append({"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls


def _malformed(message: Any) -> BadSample:
    return BadSample("malformed_conversation", f"a turn needs the texts 'from' and 'value': {reprlib.repr(message)}")
