"""Writes a sample's turns out by a template, and then decodes the images that fit."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from hashlib import blake2b
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.media.aspect import Aspect
from flamingo_data.task import Sample
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.conversation.turns import ASSISTANT, SYSTEM, USER, Turn, read_turns
from flamingo_data.tasks.interleaved import InterleavedTask
from flamingo_data.tasks.members import image_suffixes
from flamingo_data.tasks.placeholders import LLAMA_3_TOKENS, NEVA_TOKENS, Placeholders
from flamingo_data.tasks.tokens import Example, Shape, TokenTask
from flamingo_data.text.chat_template import ChatTemplateWriter
from flamingo_data.text.templates import TEMPLATES, Round, Template, TemplateWriter

_PROMPTS = (
    "Describe this image briefly.",
    "Write a short caption for this picture.",
    "In a few words, what does this image show?",
)
_ADVICE = {
    "nothing_to_train": "No answer begins within max_tokens. Raise it, or give each image fewer tokens.",
    "image_count_mismatch": "A conversation needs one <image> for each member KEY.0.jpg, KEY.1.jpg, ...",
    "wrong_roles": "Turns must alternate between 'human' and 'gpt'. Template 'plain' takes one round, with an image.",
    "template_mismatch": "The tokenizer's chat template does not fit these chats. Name a template, such as 'v1'.",
}


class ConversationTask(TokenTask):
    def __init__(
        self,
        context: TaskContext,
        *,
        template: str | Mapping[str, Any] = "v1",
        system: str | None = None,
        max_tokens: int = 2048,
        max_images: int = 16,
        placeholder: Any = None,
        aspect: Any = "square",
        caption_prompts: Sequence[str] = _PROMPTS,
    ) -> None:
        encoder = context.encoder
        self.template = template if isinstance(template, str) else "custom"
        self.aspect = Aspect.of(aspect, context.transform, context.image_processor)
        patch_tokens = LLAMA_3_TOKENS if template == "llama_3" else NEVA_TOKENS
        self.placeholders = Placeholders.of(placeholder, encoder, self.aspect, patch_tokens)
        self.writer = (
            ChatTemplateWriter(encoder, self.placeholders.tokens)
            if template == "tokenizer"
            else TemplateWriter(_template(template), encoder, self.placeholders.tokens)
        )
        self.system = None if system is None else encoder.clean(checks.string("system", system))
        if self.system is not None and not self.writer.takes_system:
            raise ConfigError(f"Template {self.template!r} has no system prompt. Leave 'system' out.")
        prompts = [caption_prompts] if isinstance(caption_prompts, str) else caption_prompts
        if not (isinstance(prompts, (list, tuple)) and prompts):
            raise ConfigError(f"caption_prompts must be a list of one or more texts, not {caption_prompts!r}.")
        self.caption_prompts = [checks.string("caption_prompts", prompt) for prompt in prompts]
        shape = Shape(self.placeholders.check_room(max_tokens), checks.whole_number("max_images", max_images))
        super().__init__(context, replace(shape, frame_axis=True, image_sizes=self.aspect.mode == "keep"))

    def prepare(self, sample: Sample) -> Example:
        suffixes = image_suffixes(sample)
        turns = read_turns(sample, self.caption_prompts, len(suffixes))
        if (placeholders := sum(turn.images for turn in turns)) != len(suffixes):
            raise BadSample("image_count_mismatch", f"it has {placeholders} <image> and {len(suffixes)} images")
        system = self._system(turns.pop(0)) if turns[0].role == SYSTEM else self.system
        if turns and turns[0].role == ASSISTANT and self.writer.template.drops_leading_answer:
            suffixes = suffixes[turns.pop(0).images :]
        rounds = self._rounds(turns)

        ids, labels = self.writer.encode(system, rounds, self.shape.max_tokens)
        images = [sample[suffix] for suffix in suffixes[: self.shape.max_images]]
        expansions = [self.placeholders.ids_for(image, sample.limits) for image in images]
        cut = self.placeholders.cut(ids, labels, expansions, self.shape.max_tokens)
        if not cut.trains():
            raise Skip("nothing_to_train", "no answer begins within max_tokens and max_images")
        pixels = [self.aspect.load(image, sample.limits) for image in images[: cut.images]]
        if cut.used < len(ids):
            sample.note("truncated")
        if len(turns) % 2:
            sample.note("unanswered_turn")
        return Example(sample.key, cut.ids, cut.labels, pixels)

    def _system(self, turn: Turn) -> str:
        if turn.images or not self.writer.takes_system:
            fault = "with an image" if turn.images else f"and template {self.template!r} has no system prompt"
            raise BadSample("wrong_roles", f"it has a system turn, {fault}")
        return self._text(turn)

    def _rounds(self, turns: list[Turn]) -> list[Round]:
        """A last question without an answer is left out, since nothing would train on it."""
        for number, turn in enumerate(turns):
            if turn.role != (expected := (USER, ASSISTANT)[number % 2]):
                raise BadSample("wrong_roles", f"a turn is from the {turn.role} where the {expected} should speak")
        if self.writer.template.images_only:
            if len(turns) != 2 or not turns[0].images:
                raise BadSample("wrong_roles", f"template {self.template!r} needs two turns, the first with an <image>")
            turns = [Turn(USER, [""] * len(turns[0].texts)), turns[1]]
        rounds = [
            Round(self._text(question), self._text(answer), " ".join(self.encoder.clean(answer.label or "").split()))
            for question, answer in zip(turns[::2], turns[1::2])
        ]
        if not any(round_.answer.strip() for round_ in rounds):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        return rounds

    def _text(self, turn: Turn) -> str:
        return self.placeholders.marker.join(map(self.encoder.clean, turn.texts))

    def image_token_ids(self) -> list[int]:
        return self.placeholders.fixed_ids or self.placeholders.token_ids

    def options(self) -> dict[str, Any]:
        wording = self.encoder.tokenizer.chat_template if self.template == "tokenizer" else asdict(self.writer.template)
        return {
            "type": "conversation",
            "template": f"{self.template}:{_digest(wording)}",
            "system": _digest(self.system),
            "max_tokens": self.shape.max_tokens,
            "max_images": self.shape.max_images,
            "placeholder": self.placeholders.options(),
            "aspect": self.aspect.options(),
            "caption_prompts": _digest(self.caption_prompts),
            "tokenizer": self.encoder.fingerprint(),  # It decides whether an answer fits.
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
        return checks.call_with_options("the conversation task", ConversationTask, options, context)
    del options["template"]
    return checks.call_with_options("template 'interleaved'", InterleavedTask, {"format": "neva", **options}, context)


def _template(setting: Any) -> Template:
    if isinstance(setting, Mapping):
        return checks.call_with_options("template", Template, setting)
    return TEMPLATES[checks.choice("template", setting, [*TEMPLATES, "tokenizer"])]


def _digest(wording: object) -> str:
    """Long texts stay out of a saved state."""
    return blake2b(ascii(wording).encode(), digest_size=4).hexdigest()
