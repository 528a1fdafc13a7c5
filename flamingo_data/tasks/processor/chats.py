"""Chats under the processor's own chat template."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any, Optional, Union

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Probability, Text, checked
from flamingo_data.common.digests import digest
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.task import Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.conversation.messages import ASSISTANT, SYSTEM, TOOL, Slot, Turn
from flamingo_data.tasks.conversation.turns import CAPTION_PROMPTS, Chat, read_chat
from flamingo_data.tasks.processor.base import ProcessorTask
from flamingo_data.tasks.processor.visuals import Picture, Video, VideoOptions, Visual
from flamingo_data.tasks.processor.writer import ModelExample
from flamingo_data.text.spans import Transcript

logger = logging.getLogger("flamingo_data")


class ChatTask(ProcessorTask):
    kind = "conversation"

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        system: Optional[Text] = None,
        max_tokens: Optional[Count] = None,
        max_images: Count = 16,
        max_patches: Optional[Count] = None,
        flip_probability: Probability = 0.0,
        video: VideoOptions = VideoOptions(),  # noqa: B008 (it is frozen)
        caption_prompts: Union[Text, list[Text], tuple[Text, ...]] = CAPTION_PROMPTS,
    ) -> None:
        super().__init__(context, max_tokens, max_images, max_patches)
        if self.adapter.template is None:
            raise ConfigError(
                "The processor has no chat template. Use the instruction-tuned model's, or set processor.chat_template."
            )
        self.template, self.system, self.flip_probability = self.adapter.template, system, flip_probability
        self.video, self.tokens_per_second = video, video.tokens_per_second
        if system is not None and not self.template.takes_system:
            raise ConfigError("The processor's chat template has no system prompt. Leave 'system' out.")
        self.caption_prompts = checks.as_list(caption_prompts)
        if not self.caption_prompts:
            raise ConfigError("caption_prompts must be a list of one or more texts, not an empty one.")
        if not self.template.terminator:
            logger.warning(
                "The chat template ends an answer with no token, so the model is not taught to stop. "
                "Have processor.chat_template write eos_token after the assistant's turns."
            )

    def prepare(self, sample: Sample) -> ModelExample:
        chat = read_chat(sample, self.caption_prompts, takes_videos="video" in self.adapter.markers)
        turns = self._turns(chat.turns)
        transcript = self._transcript(turns, chat.tools, sample)
        too_long: list[str] = []
        draft = next(
            self.adapter.writer.drafts(transcript, self._visuals(turns, chat, sample), self.most, too_long.append), None
        )
        if too_long or not (draft and draft.trains()):
            raise Skip("nothing_to_train", "no answer begins within max_tokens, max_images and max_patches")
        example = draft.finish()
        if draft.end < len(transcript.text):
            sample.note("truncated")
        if chat.turns[-1].role != ASSISTANT:
            sample.note("unanswered_turn")
        return example

    def _turns(self, turns: list[Turn]) -> list[Turn]:
        """What follows the last answer is left out, since nothing would train on it."""
        answers = [number for number, turn in enumerate(turns) if turn.role == ASSISTANT]
        if not any(turns[number].extras or "".join(turns[number].texts).strip() for number in answers):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        turns = turns[: answers[-1] + 1]
        for role, written in ((SYSTEM, self.template.takes_system), (TOOL, self.template.takes_tool_turns)):
            if not written and any(turn.role == role for turn in turns):
                raise BadSample("wrong_roles", f"it has a {role} turn, which the chat template does not write")
        return turns if self.system is None or turns[0].role == SYSTEM else [Turn(SYSTEM, [self.system]), *turns]

    def _transcript(self, turns: list[Turn], tools: Any, sample: Sample) -> Transcript:
        messages = [self._message(turn, sample) for turn in turns]
        options = {"tools": self._cleaned_data(tools, sample)} if tools else {}
        trained = [turn.trained for turn in turns if turn.role == ASSISTANT]
        transcript = self.template.transcript(messages, trained, **options)
        # A template passes over what it does not know, without a word.
        if tools and self.template.write(messages) == transcript.text:
            raise BadSample("template_mismatch", "the chat template does not write 'tools'")
        for name in {name for turn in turns for name in turn.extras}:
            without = [{key: value for key, value in message.items() if key != name} for message in messages]
            if self.template.write(without, **options) == transcript.text:
                raise BadSample("template_mismatch", f"the chat template does not write {name!r}")
        return transcript

    def _message(self, turn: Turn, sample: Sample) -> dict[str, Any]:
        parts = [part if isinstance(part, Slot) else self.cleaned(part, sample) for part in turn.parts or [""]]
        texts = [part for part in parts if isinstance(part, str)]
        if len(texts) > 1 and self.adapter.clean(joined := "".join(map(str.strip, texts))) != joined:
            raise BadSample("forged_marker", "the parts of a turn would join into a special token")
        content = [{"type": part.kind} if isinstance(part, Slot) else {"type": "text", "text": part} for part in parts]
        extras = self._cleaned_data(turn.extras, sample) if turn.extras else {}
        return {"role": turn.role, "content": content, **extras}

    def _cleaned_data(self, data: Any, sample: Sample) -> Any:
        """In its JSON text, so that keys are cleaned as well as values."""
        try:
            return json.loads(self.cleaned(json.dumps(data, ensure_ascii=False), sample))
        except ValueError:
            raise BadSample("forged_marker", "a tool or its call holds a special token") from None

    def _visuals(self, turns: list[Turn], chat: Chat, sample: Sample) -> list[Visual]:
        images, videos = (sum(turn.slots(kind) for turn in turns) for kind in ("image", "video"))
        # One draw for all, since a chat may compare its images.
        flip = sample.chance(self.flip_probability, "flip")
        return [
            *(Picture(partial(sample.__getitem__, suffix), sample.limits, flip) for suffix in chat.images[:images]),
            *(Video(partial(sample.__getitem__, suffix), sample.limits, self.video) for suffix in chat.videos[:videos]),
        ]

    def options(self) -> dict[str, Any]:
        """Long texts are hashed, to keep a saved state small."""
        wording = digest((self.system, self.caption_prompts), size=4)
        own = {"wording": wording, "flip_probability": self.flip_probability, "video": dict(self.video)}
        return {**super().options(), **own}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return super().advice(skipped) or (
            "A sample needs 'messages', 'conversations' or 'texts' that the chat template can write, "
            "and an image for each placeholder."
        )
