"""A tokenizer's own chat template, with the answers found whether or not it marks them.

Written out with a stand-in for each message, a chat shows the text that the template puts between messages.
The real chat is then read along that frame, so nothing inside a message is taken for a part of it.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.spans import SpanEncoder, Transcript
from flamingo_data.text.templates import Round, Template, added_tokens_in

_STAND_IN = "\ue000message\ue001"


class ChatTemplateWriter:
    """Gives the ids of `apply_chat_template`, and labels for each answer and the token that ends it."""

    template = Template()

    def __init__(self, encoder: TextEncoder, more_markers: Sequence[str]) -> None:
        self._tokenizer = encoder.tokenizer
        if not getattr(self._tokenizer, "chat_template", None):
            raise ConfigError(
                "template is 'tokenizer', but the tokenizer has no chat template. "
                "Use the instruction-tuned model's tokenizer, or name a template such as 'v1'."
            )
        try:
            frame = self._frame(["user", "assistant"] * 2)
        except BadSample as fault:
            raise ConfigError(f"The tokenizer's chat template is unusable: {fault.detail}. Name a template.") from None
        # Not what stands before the last answer, where some templates open a block of reasoning.
        markers = added_tokens_in(" ".join([*frame[:3], frame[-1]]), encoder)
        self._ending = re.compile(rf"\s*(?:{'|'.join(map(re.escape, markers)) or '(?!)'})")
        self._spans = SpanEncoder(encoder, [*markers, *more_markers])
        try:
            self.takes_system = bool(self._frame(["system", "user", "assistant"]))
        except BadSample:
            self.takes_system = False

    def encode(self, system: str | None, rounds: Sequence[Round], enough: int) -> tuple[list[int], list[int]]:
        roles, contents = ["user", "assistant"] * len(rounds), [text for round_ in rounds for text in round_[:2]]
        if system is not None:
            roles, contents = ["system", *roles], [system, *contents]
        return self._spans.encode(Transcript.of(self._parts(roles, contents)), enough, part_tokens=False)

    def _parts(self, roles: list[str], contents: list[str]) -> Iterator[tuple[str, bool]]:
        text, frame = self._write(roles, contents), self._frame(roles)
        if not text.startswith(frame[0]):
            raise _unreadable()
        yield frame[0], False
        place = len(frame[0])
        for number, (role, content, after) in enumerate(zip(roles, contents, frame[1:]), 1):
            end = _message_end(text, place, content, after, last=number == len(roles))
            terminator = self._terminator(after, frame[-1]) if role == "assistant" else ""
            yield text[place:end] + terminator, role == "assistant"
            yield after[len(terminator) :], False
            place = end + len(after)

    def _terminator(self, after: str, after_last: str) -> str:
        """The token that follows an answer; without one, the text that follows every answer."""
        if match := self._ending.match(after):
            return match[0]
        return after_last if after.startswith(after_last) else ""

    def _frame(self, roles: list[str]) -> list[str]:
        frame = self._write(roles, [_STAND_IN] * len(roles)).split(_STAND_IN)
        if len(frame) != len(roles) + 1:
            raise BadSample("template_mismatch", "the chat template does not write each message once")
        return frame

    def _write(self, roles: list[str], contents: list[str]) -> str:
        messages = [{"role": role, "content": content} for role, content in zip(roles, contents)]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadSample("template_mismatch", f"the chat template refuses the turns ({error})") from None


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
