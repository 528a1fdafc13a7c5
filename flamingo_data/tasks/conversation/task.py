"""Writes a sample's turns out by a template, and then decodes the images that fit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Optional, Union

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Text, checked
from flamingo_data.common.digests import digest
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.aspect import AspectSetting
from flamingo_data.task import Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.conversation.messages import ASSISTANT, SYSTEM, USER, Slot, Turn
from flamingo_data.tasks.conversation.turns import CAPTION_PROMPTS, read_chat
from flamingo_data.tasks.interleaved import InterleavedTask
from flamingo_data.tasks.members import StoredImage
from flamingo_data.tasks.placeholders import LLAMA_3_TOKENS, NEVA_TOKENS, PlaceholderSetting, PlaceholderTask
from flamingo_data.tasks.tokens import Example, Shape, TokenTask
from flamingo_data.text.chat_template import ChatTemplateWriter
from flamingo_data.text.templates import TEMPLATES, Round, Template, TemplateWriter

_ADVICE = {
    "nothing_to_train": "No answer begins within max_tokens. Raise it, or give each image fewer tokens.",
    "image_count_mismatch": "A conversation needs one <image> for each member KEY.0.jpg, KEY.1.jpg, ...",
    "wrong_roles": "Turns must alternate between 'human' and 'gpt'. Template 'plain' takes one round, with an image.",
    "template_mismatch": "The tokenizer's chat template does not fit these chats. Name a template, such as 'v1'.",
}


class ConversationTask(PlaceholderTask):
    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        template: Union[Text, Template] = "v1",
        system: Optional[Text] = None,
        max_tokens: Count = 2048,
        max_images: Count = 16,
        placeholder: PlaceholderSetting = None,
        aspect: AspectSetting = "square",
        caption_prompts: Union[Text, list[Text], tuple[Text, ...]] = CAPTION_PROMPTS,
    ) -> None:
        self.template = "custom"
        if isinstance(template, str):
            self.template = checks.choice("template", template, [*TEMPLATES, "tokenizer"])
        patch_tokens = LLAMA_3_TOKENS if template == "llama_3" else NEVA_TOKENS
        super().__init__(context, Shape(max_tokens, max_images), aspect, placeholder, patch_tokens)
        tokens = self.placeholders.tokens
        self.writer = (
            ChatTemplateWriter(self.encoder, tokens)
            if template == "tokenizer"
            else TemplateWriter(TEMPLATES[template] if isinstance(template, str) else template, self.encoder, tokens)
        )
        self.system = None if system is None else self.encoder.clean(system)
        if self.system is not None and not self.writer.takes_system:
            raise ConfigError(f"Template {self.template!r} has no system prompt. Leave 'system' out.")
        self.caption_prompts = checks.as_list(caption_prompts)
        if not self.caption_prompts:
            raise ConfigError("caption_prompts must be a list of one or more texts, not an empty one.")

    def prepare(self, sample: Sample) -> Example:
        turns, suffixes, _, tools = read_chat(sample, self.caption_prompts)
        if tools or any(turn.extras for turn in turns):
            raise Skip("unsupported_content", "tools and reasoning need a processor whose chat template writes them")
        system = self._system(turns.pop(0)) if turns[0].role == SYSTEM else self.system
        if turns and turns[0].role == ASSISTANT and self.writer.template.drops_leading_answer:
            suffixes = suffixes[turns.pop(0).slots() :]
        rounds = self._rounds(turns)

        ids, labels = self.writer.encode(system, rounds, self.shape.max_tokens)
        expansions = [
            self.placeholders.ids_for(StoredImage(sample, suffix)) for suffix in suffixes[: self.shape.max_images]
        ]
        cut = self.placeholders.cut(ids, labels, expansions, self.shape.max_tokens)
        if not cut.trains():
            raise Skip("nothing_to_train", "no answer begins within max_tokens and max_images")
        pixels = [self.aspect.load(sample[suffix], sample.limits) for suffix in suffixes[: cut.images]]
        if cut.used < len(ids):
            sample.note("truncated")
        if len(turns) % 2:
            sample.note("unanswered_turn")
        return Example(sample.key, cut.ids, cut.labels, pixels)

    def _system(self, turn: Turn) -> str:
        if turn.slots() or not self.writer.takes_system:
            fault = "with an image" if turn.slots() else f"and template {self.template!r} has no system prompt"
            raise BadSample("wrong_roles", f"it has a system turn, {fault}")
        return self._text(turn)

    def _rounds(self, turns: list[Turn]) -> list[Round]:
        """A last question without an answer is left out, since nothing would train on it."""
        for number, turn in enumerate(turns):
            if turn.role != (expected := (USER, ASSISTANT)[number % 2]):
                raise BadSample("wrong_roles", f"a turn is from the {turn.role} where the {expected} should speak")
        if self.writer.template.images_only:
            if len(turns) != 2 or not turns[0].slots():
                raise BadSample("wrong_roles", f"template {self.template!r} needs two turns, the first with an <image>")
            turns = [Turn(USER, [Slot(gap="")] * turns[0].slots()), turns[1]]
        rounds = [
            Round(self._text(question), self._text(answer), self._label(answer), answer.trained)
            for question, answer in zip(turns[::2], turns[1::2])
        ]
        if not any(round_.answer.strip() for round_ in rounds):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        return rounds

    def _label(self, answer: Turn) -> str:
        return " ".join(self.encoder.clean(answer.label or "").split())

    def _text(self, turn: Turn) -> str:
        return self.placeholders.marker.join(map(self.encoder.clean, turn.texts))

    def options(self) -> dict[str, Any]:
        """Long texts are hashed, to keep a saved state small."""
        wording = self.encoder.tokenizer.chat_template if self.template == "tokenizer" else dict(self.writer.template)
        return {
            "type": "conversation",
            "template": f"{self.template}:{digest(wording, size=4)}",
            "system": digest(self.system, size=4),
            "caption_prompts": digest(self.caption_prompts, size=4),
            **super().options(),
        }

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(
            max(skipped, key=skipped.__getitem__, default=""),
            "A sample needs KEY.json with 'conversations', or an image with a question in KEY.json or a caption in "
            "KEY.txt. Are these shards of another type? 'flamingo-data convert llava' writes such shards.",
        )


def make_conversation_task(context: TaskContext, **options: Any) -> TokenTask:
    """NeVA counts `interleaved` among its templates. Here that is a task of its own."""
    if options.get("template") != "interleaved":
        return checks.call_with_options("the conversation task", ConversationTask, options, context, path="")
    del options["template"]
    return checks.call_with_options("template 'interleaved'", InterleavedTask, {"format": "neva", **options}, context)
