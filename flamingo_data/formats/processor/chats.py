"""Writes a chat out with the processor's own chat template, and checks that the template left nothing out."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from typing import Any

from flamingo_data.documents.document import ASSISTANT, SYSTEM, TOOL, Media, Turn
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.formats.format import Note, is_trained
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.text.spans import Transcript

logger = logging.getLogger("flamingo_data")


class ChatWriter:
    def __init__(self, adapter: Adapter, system: str | None) -> None:
        if adapter.template is None:
            raise ConfigError(
                "The processor has no chat template. Use the instruction-tuned model's, or set processor.chat_template."
            )
        self._adapter, self._template, self._system = adapter, adapter.template, system
        if system is not None and not self._template.takes_system:
            raise ConfigError("The processor's chat template has no system prompt. Leave 'system' out.")
        if not self._template.terminator:
            logger.warning(
                "The chat template ends an answer with no token, so the model is not taught to stop. "
                "Have processor.chat_template write eos_token after the assistant's turns."
            )

    def turns_to_write(self, turns: Sequence[Turn]) -> list[Turn]:
        """What follows the last answer is left out, since nothing would train on it."""
        answers = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT]
        if not any(turns[number].extras or turns[number].text.strip() for number in answers):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        turns = list(turns[: answers[-1] + 1])
        for role, written in ((SYSTEM, self._template.takes_system), (TOOL, self._template.takes_tool_turns)):
            if not written and any(turn.role == role for turn in turns):
                raise BadSample("wrong_roles", f"it has a {role} turn, which the chat template does not write")
        return turns if self._system is None or turns[0].role == SYSTEM else [Turn(SYSTEM, [self._system]), *turns]

    def transcript(self, turns: Sequence[Turn], tools: Any, note: Note) -> Transcript:
        messages, template = [self._message(turn, note) for turn in turns], self._template
        options = {"tools": self._cleaned_data(tools, note)} if tools else {}
        trained = [is_trained(turn) for turn in turns if turn.role == ASSISTANT]
        transcript = template.transcript(messages, trained, **options)
        # A template passes over what it does not know, without a word.
        if tools and template.write(messages) == transcript.text:
            raise BadSample("template_mismatch", "the chat template does not write 'tools'")
        for name in sorted({name for turn in turns for name in turn.extras}):
            without = [{key: value for key, value in message.items() if key != name} for message in messages]
            if template.write(without, **options) == transcript.text:
                raise BadSample("template_mismatch", f"the chat template does not write {name!r}")
        return transcript

    def _message(self, turn: Turn, note: Note) -> dict[str, Any]:
        content = [
            {"type": part.kind}
            if isinstance(part, Media)
            else {"type": "text", "text": self._adapter.cleaned(str(part), note)}
            for part in turn.parts or [""]
        ]
        texts = [part["text"].strip() for part in content if "text" in part]
        if len(texts) > 1 and self._adapter.clean(joined := "".join(texts)) != joined:
            raise BadSample("forged_marker", "the parts of a turn would join into a special token")
        extras = self._cleaned_data(turn.extras, note) if turn.extras else {}
        return {"role": turn.role, "content": content, **extras}

    def _cleaned_data(self, data: Any, note: Note) -> Any:
        """In its JSON text, so that keys are cleaned as well as values."""
        try:
            return json.loads(self._adapter.cleaned(json.dumps(data, ensure_ascii=False), note))
        except ValueError:
            raise BadSample("forged_marker", "a tool or its call holds a special token") from None
