"""Reads a chat, a VQA sample or a caption as turns, and finds the members that its slots stand for."""

from __future__ import annotations

import bisect
import itertools
import math
import re
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from flamingo_data.common.randomness import hash64
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.manifest import VIDEO_SUFFIXES
from flamingo_data.task import Sample
from flamingo_data.tasks.conversation.messages import (
    ASSISTANT,
    SYSTEM,
    USER,
    Slot,
    Turn,
    as_text,
    first,
    read_message,
    split,
    unpacked,
)
from flamingo_data.tasks.images import image_suffixes

CAPTION_PROMPTS = (
    "Describe this image briefly.",
    "Write a short caption for this picture.",
    "In a few words, what does this image show?",
)
_MOST_TURNS = 20_000
_VIDEO = re.compile(rf"(?:([0-9]{{1,9}})\.)?(?:{'|'.join(VIDEO_SUFFIXES)})")
# Each changes what a record means, and no task here can train on it.
_UNSUPPORTED = {
    "audio": "audio_record",
    "audios": "audio_record",
    "chosen": "preference_record",
    "rejected": "preference_record",
}


class Chat(NamedTuple):
    turns: list[Turn]
    #: The members that its slots stand for, in order.
    images: list[str]
    videos: list[str]
    #: The descriptions of the tools that the assistant may call.
    tools: Any = None


def read_chat(sample: Sample, prompts: Sequence[str], takes_videos: bool = False) -> Chat:
    record = sample.json() if "json" in sample else {}
    fields = record if isinstance(record, dict) else {"conversations": record}
    for name, reason in _UNSUPPORTED.items():
        if first(fields, name):
            raise Skip(reason, f"it has the field {name!r}")
    if first(fields, "kto_tag") in (False,):
        raise Skip("preference_record", "its kto_tag marks the answer as a bad one")
    numbered = sorted((int(match[1] or 0), suffix) for suffix in sample if (match := _VIDEO.fullmatch(suffix)))
    images, videos = image_suffixes(sample), [suffix for _, suffix in numbered]
    names_videos = bool(first(fields, "videos") or first(fields, "video"))
    turns = _turns(sample, fields, prompts, bool(images or videos), bool(videos) or names_videos)
    if not takes_videos and (videos or names_videos or any(turn.slots("video") for turn in turns)):
        raise Skip("video_record", "a chat about a video needs a processor that takes videos")
    if names_videos and not videos:
        raise BadSample("missing_video", "it names a video, and has no member such as KEY.0.mp4")
    turns = _with_slots(_with_slots(turns, "video", len(videos)), "image", len(images))
    if not images and (first(fields, "images") or first(fields, "image")):
        raise BadSample("image_count_mismatch", "it names an image, and has no member such as KEY.0.jpg")
    images, videos = _in_order(turns, "image", images), _in_order(turns, "video", videos)
    return Chat(_with_system(turns, fields, sample), images, videos, unpacked(first(fields, "tools")) or None)


def _turns(
    sample: Sample, fields: dict[str, Any], prompts: Sequence[str], has_media: bool, has_videos: bool
) -> list[Turn]:
    if (messages := unpacked(first(fields, "conversations", "messages", "conversation", "texts"))) is not None:
        return _listed(messages, has_videos)
    if isinstance(completion := unpacked(fields.get("completion")), list):  # TRL trains on nothing in the prompt.
        prompt_turns = _listed(unpacked(fields.get("prompt")), has_videos)
        return [*(turn._replace(trained=False) for turn in prompt_turns), *_listed(completion, has_videos)]
    if (question := first(fields, "context", "question")) is not None:
        if not isinstance(question, str):
            raise BadSample("malformed_conversation", "the question is not text")
        turns = [Turn(USER, split(question, has_videos)), Turn(ASSISTANT, [_answer(fields, sample)])]
    elif "txt" in sample or isinstance(fields.get("caption"), str):
        prompt = prompts[hash64(sample.key, "prompt") % len(prompts)]
        caption = sample.text() if "txt" in sample else fields["caption"]
        slot = Slot("video" if has_videos else "image")
        turns = [Turn(USER, [slot, f"{prompt}\n"]), Turn(ASSISTANT, [caption.strip()])]
    else:
        found = ", ".join([*(f".{suffix}" for suffix in sample), *map(repr, fields)][:10])
        raise Skip("no_conversation", f"it has no conversations, question or caption; it has {found:.200}")
    if not has_media:
        raise Skip("no_image", "a caption or a question needs an image member, such as KEY.jpg")
    return turns


def _listed(messages: Any, has_videos: bool) -> list[Turn]:
    if not (isinstance(messages, list) and messages):
        raise BadSample("malformed_conversation", "'conversations' must be a list of turns")
    if len(messages) > _MOST_TURNS:
        raise BadSample("too_many_turns", f"it has {len(messages):,} turns, and {_MOST_TURNS:,} are read at most")
    return [turn for message in messages for turn in read_message(message, has_videos)]


def _targets(turns: list[Turn], kind: str) -> list[Any]:
    return [part.target for turn in turns for part in turn.parts if isinstance(part, Slot) and part.kind == kind]


def _in_order(turns: list[Turn], kind: str, members: list[str]) -> list[str]:
    """By number, unless the parts point at each member once, by its name or its index."""
    known = {key: member for index, member in enumerate(members) for key in (str(index), member)}
    pointed_at = [known.get(str(target).lower(), "") for target in _targets(turns, kind)]
    return pointed_at if sorted(pointed_at) == sorted(members) else members


def _with_slots(turns: list[Turn], kind: str, members: int) -> list[Turn]:
    """A chat that has no placeholder at all shows its images before the first question."""
    slots = sum(turn.slots(kind) for turn in turns)
    asking = next((number for number, turn in enumerate(turns) if turn.role == USER), None)
    if not slots and asking is not None:
        turns[asking] = turns[asking]._replace(parts=[*[Slot(kind)] * members, *turns[asking].parts])
    elif slots != members:
        detail = f"it has {slots} <{kind}> and {members} {kind}s"
        if any(isinstance(target, (str, dict)) for target in _targets(turns, kind)):
            detail += f"; a file that only a part names is not read, so list it under '{kind}s'"
        raise BadSample(f"{kind}_count_mismatch", detail)
    return turns


def _with_system(turns: list[Turn], fields: dict[str, Any], sample: Sample) -> list[Turn]:
    system = first(fields, "system") or first(fields, "system_prompt") or ""
    if not isinstance(system, str):
        raise BadSample("malformed_conversation", f"'system' is not text: {reprlib.repr(system)}")
    if system.strip() and turns[0].role != SYSTEM:
        return [Turn(SYSTEM, [system]), *turns]
    if system.strip() and turns[0].texts != [system]:
        sample.note("second_system_prompt")
    return turns


def _answer(fields: dict[str, Any], sample: Sample) -> str:
    given = first(fields, "answers", "answer")
    if given is None or given == []:
        raise Skip("no_answer", "the question has no answers")
    answers = given if isinstance(given, list) else [given]
    totals = list(itertools.accumulate(_weights(fields.get("answer_weights"), len(answers))))
    answer = answers[bisect.bisect(totals, sample.random("answer") * totals[-1], hi=len(answers) - 1)]
    if isinstance(answer, dict):  # As in VQAv2's annotations.
        answer = answer.get("answer")
    if (text := as_text(answer)) is None:
        raise BadSample("malformed_conversation", f"an answer is not text: {reprlib.repr(answer)}")
    return text


def _weights(weights: Any, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    weights = weights if isinstance(weights, list) else [weights]
    usable = all(type(weight) in (int, float) and 0 <= weight < 1e100 for weight in weights)
    if not (usable and len(weights) == count and math.fsum(weights) > 0):
        raise BadSample("malformed_conversation", "answer_weights needs a number from 0 up for each answer, not all 0")
    return weights
