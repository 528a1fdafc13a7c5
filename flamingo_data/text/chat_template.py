"""A model's own chat template, with the answers found whether or not it marks them.

Written out with a probe in the place of each answer, a chat shows all the text around its answers.
The real chat is then read along that frame, so nothing inside an answer is taken for a part of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.prompts import PromptText, parted
from flamingo_data.text.spans import Encoded, SpanEncoder, Transcript
from flamingo_data.text.templates import Round, Template, added_tokens_in
from flamingo_data.text.tool_results import InlineResults, Message, answers_with_results

_PROBE = "\ue000message\ue001"
# What a template is told when it asks for today's date, so that a chat has the same ids on every day.
# Llama 3.2's template writes this one when it cannot ask.
_TODAY = datetime(2024, 7, 26)
_ASKS_FOR_DATE = re.compile(r"""strftime_now\s*\(\s*(["'])([^"']*)\1\s*\)""")
_CALL = {"type": "function", "function": {"name": "tool", "arguments": {}}}


class ChatTemplate:
    """That of a tokenizer, whose messages hold text, or with `in_parts` that of a processor, whose hold parts."""

    def __init__(self, owner: Any, encoder: TextEncoder, *, in_parts: bool = False) -> None:
        self._owner, self._in_parts = owner, in_parts
        source = owner.chat_template
        self._source = _with_fixed_date(source.get("default", "") if isinstance(source, Mapping) else source)
        self._video_source: str | None = self._source
        frame = self._frame(["user", "assistant"] * 2)
        # Not what stands before the last answer, where some templates open a block of reasoning.
        self.markers = added_tokens_in(" ".join([*frame[:3], frame[-1]]), encoder)
        with_tool = self._frame_if_written(["user", "assistant", "tool", "assistant"])
        self._results = None if with_tool else self._inline_results(encoder)
        self.markers += self._results or ()
        endings = [*self.markers, *added_tokens_in(with_tool[2] if with_tool else "", encoder)]
        self._ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, endings)) or '(?!)'})")
        #: What teaches the model to stop, if the template writes nothing after a last answer that could.
        self.missing_eos = "" if self._terminator(frame[-1], frame[-1]) else encoder.eos
        self._after_last = frame[-1]
        self.takes_system = bool(self._frame_if_written(["system", "user", "assistant"]))
        self.takes_tool_turns = bool(with_tool or self._results)
        self._empty_reasoning_end = self._find_empty_reasoning_end()
        self.takes_reasoning = self._empty_reasoning_end is not None
        if in_parts and not self._writes_videos():  # SmolVLM2's processor then puts in a template of its own.
            self._video_source = None

    def _writes_videos(self) -> bool:
        with suppress(BadSample):
            one, two = (self.write([{"role": "user", "content": [{"type": "video"}] * count}]) for count in (1, 2))
            return one != two
        return False

    def write(self, messages: Sequence[Message], **options: Any) -> str:
        parts = (part for message in messages if self._in_parts for part in message["content"])
        has_video = any(isinstance(part, Mapping) and part["type"] == "video" for part in parts)
        try:
            options = {"chat_template": self._video_source if has_video else self._source, "tokenize": False, **options}
            return str(self._owner.apply_chat_template(list(messages), **options))
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadSample("template_mismatch", f"the chat template refuses the turns ({error})") from None

    def transcript(
        self, messages: Sequence[Message], trained: Sequence[float], *, add_eos: bool = True, **options: Any
    ) -> Transcript:
        """`trained` has a weight for each of the assistant's messages, of which the last ends the chat."""
        groups = answers_with_results(messages) if self._results else [[message] for message in messages]
        answers = [group for group in groups if group[0]["role"] == "assistant"]
        hollow = [self._probe("assistant") if first["role"] == "assistant" else first for first, *_ in groups]
        text, frame = self.write(messages, **options), self.write(hollow, **options).split(_PROBE)
        if len(frame) != len(answers) + 1:
            raise _unreadable()
        return Transcript.of(self._parts(text, frame, answers, iter(trained), self.missing_eos if add_eos else ""))

    def prompt_text(
        self, prompt: Sequence[Message], chats: Sequence[Sequence[Message]], *, add_eos: bool = True, **options: Any
    ) -> PromptText:
        """`prompt` with the generation prompt, and what follows it in each of `chats`, which begin with its turns."""
        texts = [self.write(chat, **options) for chat in chats]
        if add_eos and self.missing_eos:
            texts = [text.removesuffix(self._after_last) + self.missing_eos + self._after_last for text in texts]
        return parted(self.write(prompt, add_generation_prompt=True, **options), texts)

    def _parts(
        self, text: str, frame: list[str], answers: list[list[Message]], trained: Iterator[float], eos: str
    ) -> Iterator[tuple[str, float]]:
        # An answer with reasoning begins inside the block that is empty in the frame.
        empty_end = self._empty_reasoning_end or ""
        fixed = [*(each.removesuffix(empty_end) for each in frame[:-1]), frame[-1]]
        if self._results and text.endswith(self._results.opening):
            fixed[-1] = ""  # The chat ends with a call.
        if not text.startswith(fixed[0]):
            raise _unreadable()
        written, place = 0, 0
        for number, messages in enumerate(answers):
            start = place + len(frame[number] if text.startswith(frame[number], place) else fixed[number])
            after = fixed[number + 1]
            place = _message_end(text, start, _text_of(messages[0]), after, last=number + 1 == len(answers))
            terminator = self._terminator(after, frame[-1])
            added = "" if terminator else eos
            yield text[written:start], 0
            written = place if added else place + len(terminator)
            answer, weights = text[start:written] + added, [next(trained) for m in messages if m["role"] == "assistant"]
            yield from self._results.parts(answer, messages, weights) if self._results else zip([answer], weights)
        yield text[written:], 0

    def _terminator(self, after: str, after_last: str) -> str:
        """The token that follows an answer; without one, the text that follows every answer."""
        if match := self._ending.match(after):
            return match[0]
        # Spaces alone end nothing, and would join the first word of the next turn.
        return after_last if after.startswith(after_last) and after_last.strip(" ") else ""

    def _find_empty_reasoning_end(self) -> str | None:
        """What closes the empty block that some templates write for no reasoning. None if they write no reasoning."""
        question, answer = self._probe("user"), self._probe("assistant")
        with suppress(BadSample, ValueError):
            _, opening, _, _ = self.write([question, {**answer, "reasoning_content": _PROBE}]).split(_PROBE)
            _, without, _ = self._frame(["user", "assistant"])
            return without.removeprefix(opening) if without.startswith(opening) else ""
        return None

    def _inline_results(self, encoder: TextEncoder) -> InlineResults | None:
        call = {"role": "assistant", "content": [] if self._in_parts else "", "tool_calls": [_CALL]}
        chat = [self._probe("user"), call, self._probe("tool"), self._probe("assistant")]
        with suppress(BadSample, ValueError):
            _, before, after, _ = self.write(chat).split(_PROBE)
            waiting = self.write(chat[:2])
            [opening] = (token for token in added_tokens_in(before, encoder) if waiting.endswith(token))
            [closing] = (token for token in added_tokens_in(after, encoder) if after.endswith(token))
            if closing not in before:
                return InlineResults(opening, closing)
        return None

    def _frame_if_written(self, roles: list[str]) -> list[str] | None:
        try:
            return self._frame(roles)
        except BadSample:
            return None

    def _frame(self, roles: list[str]) -> list[str]:
        frame = self.write([self._probe(role) for role in roles]).split(_PROBE)
        if len(frame) != len(roles) + 1:
            raise BadSample("template_mismatch", "the chat template does not write each message once")
        return frame

    def _probe(self, role: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": _PROBE}] if self._in_parts else _PROBE}


class ChatTemplateWriter:
    """Gives the ids of a tokenizer's `apply_chat_template`, and labels for each answer and the token that ends it."""

    template = Template()

    def __init__(self, encoder: TextEncoder, more_markers: Sequence[str], add_eos: bool) -> None:
        if not getattr(encoder.tokenizer, "chat_template", None):
            raise ConfigError(
                "template is 'tokenizer', but the tokenizer has no chat template. "
                "Use the instruction-tuned model's tokenizer, or name a template such as 'v1'."
            )
        try:
            self._chat = ChatTemplate(encoder.tokenizer, encoder)
        except BadSample as fault:
            raise ConfigError(f"The tokenizer's chat template is unusable: {fault.detail}. Name a template.") from None
        self._spans = SpanEncoder(encoder, [*self._chat.markers, *more_markers])
        self.takes_system = self._chat.takes_system
        self.adds_eos = add_eos and bool(self._chat.missing_eos)

    def encode(self, system: str | None, rounds: Sequence[Round], enough: int) -> Encoded:
        trained = [round_.weight for round_ in rounds]
        transcript = self._chat.transcript(_messages(system, rounds), trained, add_eos=self.adds_eos)
        return self._spans.encode(transcript, enough, part_tokens=False)

    def encode_prompt(
        self, system: str | None, rounds: Sequence[Round], chats: Sequence[Sequence[Round]], enough: int
    ) -> tuple[list[int], list[list[int]]]:
        """As `TemplateWriter.encode_prompt`."""
        asking, *answered = (_messages(system, each) for each in (rounds, *chats))
        prompt, answers = self._chat.prompt_text(asking[:-1], answered, add_eos=self.adds_eos)
        ids = self._spans.encode(Transcript(prompt), enough).ids
        return ids, [self._spans.continuation(answer, enough) for answer in answers]


def _messages(system: str | None, rounds: Sequence[Round]) -> list[Message]:
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    for round_ in rounds:
        messages += [{"role": "user", "content": round_.question}, {"role": "assistant", "content": round_.answer}]
    return messages


def _with_fixed_date(source: str) -> str:
    source = _ASKS_FOR_DATE.sub(lambda call: call[1] + _TODAY.strftime(call[2]) + call[1], source)
    if re.search(r"strftime_now\s*\(", source):
        raise BadSample("template_mismatch", "it writes today's date in a format that is not spelled out in the call")
    return source


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _message_end(text: str, start: int, content: str, after: str, last: bool) -> int:
    if last:
        end = len(text) - len(after) if text.endswith(after) else -1
    else:
        forms = (content, content.strip(), content.lstrip(), content.rstrip())
        written = next((form for form in forms if text.startswith(form + after, start)), None)
        # A template may rewrite a message, for example to leave out earlier reasoning.
        end = text.find(after, start) if written is None else start + len(written)
    if end < start:
        raise _unreadable()
    return end


def _unreadable() -> BadSample:
    return BadSample("template_mismatch", "the chat template changes the text around its messages for this chat")
