"""Writes a chat out with the processor's own chat template, and checks that the template left nothing out."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from flamingo_data.documents.document import ASSISTANT, SYSTEM, TOOL, Document, Media, Turn
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.formats.format import Note
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.text.prompts import PromptText
from flamingo_data.text.spans import Transcript

_REASONING = "reasoning_content"


class ChatWriter:
    def __init__(self, adapter: Adapter, system: str | None, add_eos: bool) -> None:
        if adapter.template is None:
            raise ConfigError(
                "The processor has no chat template. Use the instruction-tuned model's, or set processor.chat_template."
            )
        self._adapter, self._template, self._system = adapter, adapter.template, system
        if system is not None and not self._template.takes_system:
            raise ConfigError("The processor's chat template has no system prompt. Leave 'system' out.")
        self.adds_eos = add_eos and bool(self._template.missing_eos)

    def turns_to_write(self, turns: Sequence[Turn]) -> list[Turn]:
        """What follows the last answer is left out, since nothing would train on it."""
        answers = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT]
        if not any(turns[number].extras or turns[number].text.strip() for number in answers):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        return self._with_system(list(turns[: answers[-1] + 1]))

    def prompt_text(self, prompt: Document, answers: Sequence[Sequence[Turn]], note: Note) -> PromptText:
        chats = [self._with_system([*prompt.turns, *answer]) for answer in ((), *answers)]
        asking, *answered = ([self._message(turn, note) for turn in turns] for turns in chats)
        options = {"tools": self._cleaned_data(prompt.tools, note)} if prompt.tools else {}
        for messages, turns in zip(answered or [asking], chats[1:] or chats):
            if options or any(turn.extras for turn in turns):
                self._check_written(messages, options, note)
        return self._template.prompt_text(asking, answered, add_eos=self.adds_eos, **options)

    def _with_system(self, turns: list[Turn]) -> list[Turn]:
        for role, written in ((SYSTEM, self._template.takes_system), (TOOL, self._template.takes_tool_turns)):
            if not written and any(turn.role == role for turn in turns):
                raise BadSample("wrong_roles", f"it has a {role} turn, which the chat template does not write")
        return turns if self._system is None or turns[0].role == SYSTEM else [Turn(SYSTEM, [self._system]), *turns]

    def transcript(self, turns: Sequence[Turn], tools: Any, note: Note) -> Transcript:
        messages, template = [self._message(turn, note) for turn in turns], self._template
        options = {"tools": self._cleaned_data(tools, note)} if tools else {}
        trained = [turn.weight for turn in turns if turn.role == ASSISTANT]
        transcript = template.transcript(messages, trained, add_eos=self.adds_eos, **options)
        if tools or any(turn.extras for turn in turns):
            self._check_written(messages, options, note)
        return transcript

    def _check_written(self, messages: list[dict[str, Any]], options: dict[str, Any], note: Note) -> None:
        """A template passes over what it does not know, without a word."""
        template = self._template
        text = template.write(messages, **options)
        if options and template.write(messages) == text:
            raise BadSample("template_mismatch", "the chat template does not write 'tools'")
        for name in ("tool_calls", *[_REASONING] * (not template.takes_reasoning)):
            without = [{key: value for key, value in message.items() if key != name} for message in messages]
            if without != messages and template.write(without, **options) == text:
                raise BadSample("template_mismatch", f"the chat template does not write {name!r}")
        # Templates leave out what was thought before the last question, as they do when the model is used.
        if any(str(message.get(_REASONING, "")).strip() not in text for message in messages):
            note("reasoning_left_out")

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
        if "tool_calls" in extras and not (turn.media or turn.text):
            content = []  # Qwen3-VL's template would set a call off from an empty text.
        return {"role": turn.role, "content": content, **extras}

    def _cleaned_data(self, data: Any, note: Note) -> Any:
        """In its JSON text, so that keys are cleaned as well as values."""
        try:
            return json.loads(self._adapter.cleaned(json.dumps(data, ensure_ascii=False), note))
        except ValueError:
            raise BadSample("forged_marker", "a tool or its call holds a special token") from None
