"""LLaVA's and NeVA's format: a chat goes through a template, and any other document is trained on as it stands."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Optional, Union

from flamingo_data.common import checks
from flamingo_data.common.checks import Text, option
from flamingo_data.common.digests import digest
from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import ASSISTANT, CAPTION, CHAT, PAGE, SYSTEM, USER, Document, Media, Turn
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.formats.format import Cutting, Draft, EosOptions, ModelParts, Note
from flamingo_data.formats.parts import TokenStretch
from flamingo_data.formats.placeholders import LLAMA_3_TOKENS
from flamingo_data.formats.prompts import Prompted
from flamingo_data.formats.slot_format import ImageOptions, SlotFormat
from flamingo_data.formats.slots import Example
from flamingo_data.text.chat_template import ChatTemplateWriter
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.spans import Encoded, SpanEncoder, Transcript
from flamingo_data.text.templates import TEMPLATES, Round, Template, TemplateWriter


class TemplateOptions(EosOptions, ImageOptions):
    template: Union[Text, Template] = option("v1", "A template's name, `tokenizer`, or a mapping.")
    system: Optional[Text] = option(None, "The system prompt; by default the template's.")


class LlavaFormat(SlotFormat):
    name = "neva"
    options_models = {CAPTION: ImageOptions, PAGE: ImageOptions, CHAT: TemplateOptions}  # noqa: RUF012
    cuts_off_at_a_piece = True

    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None:
        if kind == CHAT and options.template == "llama_3":
            self.patch_tokens = LLAMA_3_TOKENS
        super().__init__(model, kind, options, max_images)
        self.placeholders.check_room(self.budget.tokens)
        self._chats = _ChatWriter(self, options) if kind == CHAT else None
        if not self._chats:
            self.placeholders.check_room(self.budget.tokens - len(self.encoder.prefix))
            self._spans = SpanEncoder(self.encoder, self.placeholders.tokens)
            self._marker_id = self.encoder.token_id(self.placeholders.marker)

    def options(self) -> dict[str, Any]:
        return {**(self._chats.options if self._chats else {}), **super().options()}

    def stand_ins(self, kinds: Collection[str]) -> Mapping[str, Example]:
        if IMAGE not in kinds or not self.placeholders.tokens:
            return {}
        pixels = self.aspect.blank()
        ids = self.placeholders.ids_at(*pixels.shape[-2:])
        return {IMAGE: Example("", ids, [IGNORED] * len(ids), [pixels])}

    def drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        if not self._chats:
            yield from self._pieces(document, cutting)
            return
        (ids, labels, weights), images = self._chats.encode(document, cutting)
        expansions = [self.placeholders.ids_for(image) for image in images[: cutting.budget.images]]
        cut = self.placeholders.cut(ids, labels, expansions, cutting.budget.tokens)
        weights = weights and self.placeholders.spread(ids[: cut.used], weights, expansions)
        yield self.draft(cut.ids, cut.labels, images[: cut.images], cutting, weights, leaves_rest=cut.used < len(ids))

    def prompted(self, prompt: Document, answers: Sequence[Sequence[Turn]], cutting: Cutting) -> Prompted | None:
        assert self._chats
        ids, answer_ids = self._chats.encode_prompt(prompt, answers, cutting)
        expansions = [self.placeholders.ids_for(image) for image in prompt.media[: cutting.budget.images]]
        cut = self.placeholders.cut(ids, [IGNORED] * len(ids), expansions, cutting.budget.tokens)
        if cut.used < len(ids):
            return None
        return Prompted(self.draft(cut.ids, cut.labels, prompt.media, cutting), answer_ids)

    def _pieces(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        prefix, placeholders = self.encoder.prefix, self.placeholders
        room = cutting.budget.tokens - len(prefix)
        expansions = [placeholders.ids_for(image) for image in document.media]
        text = placeholders.marker.join(self.runs(document, cutting.note))
        ids = self._spans.encode(Transcript(text), None if cutting.splits else room).ids
        ids += self.encoder.eos_ids * document.is_complete
        stretch = TokenStretch(ids, cutting.part)
        ids, place = ids[: stretch.end], stretch.start
        first = ids[:place].count(self._marker_id)
        while place < len(ids):
            following = expansions[first : first + cutting.budget.images]
            cut = placeholders.cut(ids, ids, following, room, place)
            if cutting.part and place + cut.used == len(ids) - 1 and len(cut.ids) == room > 2:
                cut = placeholders.cut(ids, ids, following, room - 1, place)  # A lone token would teach nothing.
            if not cut.used:
                return
            end, images = place + cut.used, document.media[first : first + cut.images]
            where: dict[str, Any] = {"leaves_rest": end < len(ids), "part": stretch.part(place, end)}
            yield self.draft(prefix + cut.ids, prefix + cut.labels, images, cutting, **where)
            place, first = end, first + cut.images


class _ChatWriter:
    """Gives a chat's ids and labels, with one marker for each image."""

    def __init__(self, owner: SlotFormat, options: Any) -> None:
        template, encoder, tokens = options.template, owner.encoder, owner.placeholders.tokens
        self._encoder, self._marker = encoder, owner.placeholders.marker
        self._name = (
            checks.choice("template", template, [*TEMPLATES, "tokenizer"]) if type(template) is str else "custom"
        )
        self._writer = (
            ChatTemplateWriter(encoder, tokens, options.add_eos)
            if template == "tokenizer"
            else TemplateWriter(TEMPLATES.get(self._name, template), encoder, tokens)
        )
        self._system = None if options.system is None else encoder.clean(options.system)
        if self._system is not None and not self._writer.takes_system:
            raise ConfigError(f"Template {self._name!r} has no system prompt. Leave 'system' out.")
        wording = encoder.tokenizer.chat_template if template == "tokenizer" else dict(self._writer.template)
        #: Long texts are hashed, to keep a saved state small.
        self.options: dict[str, Any] = {
            "template": f"{self._name}:{digest(wording, size=4)}",
            "system": digest(self._system, size=4),
            "caption_prompts": digest(checks.as_list(options.caption_prompts), size=4),
        }
        if isinstance(self._writer, ChatTemplateWriter) and self._writer.adds_eos:
            self.options["add_eos"] = True

    def encode(self, chat: Document, cutting: Cutting) -> tuple[Encoded, list[Media]]:
        system, turns = self._opened(chat.turns, chat.tools, cutting.note)
        encoded = self._writer.encode(system, self._rounds(turns), cutting.budget.tokens)
        if len(turns) % 2:
            cutting.note("unanswered_turn")
        return encoded, [image for turn in turns for image in turn.media]

    def encode_prompt(
        self, prompt: Document, answers: Sequence[Sequence[Turn]], cutting: Cutting
    ) -> tuple[list[int], list[list[int]]]:
        system, turns = self._opened(prompt.turns, prompt.tools, cutting.note)
        for answer in answers:
            self._refuse_tools(answer, None)
        # A round needs an answer, and the writer leaves this one out.
        asking, *chats = (self._rounds([*turns, *answer]) for answer in ([Turn(ASSISTANT, ["."])], *answers))
        if sum(len(turn.media) for turn in turns) != len(prompt.media):
            raise BadSample("wrong_roles", "it shows an image before its first question")
        return self._writer.encode_prompt(system, asking, chats, cutting.budget.tokens)

    def _refuse_tools(self, turns: Sequence[Turn], tools: Any) -> None:
        if tools or any(turn.extras for turn in turns):
            raise Skip("unsupported_content", "tools and reasoning need a processor whose chat template writes them")

    def _opened(self, given: Sequence[Turn], tools: Any, note: Note) -> tuple[str | None, list[Turn]]:
        """The system prompt, and the turns from the first question on."""
        self._refuse_tools(turns := list(given), tools)
        system = self._system_prompt(turns.pop(0)) if turns[0].role == SYSTEM else self._system
        if turns and turns[0].role == ASSISTANT and self._writer.template.drops_leading_answer:
            del turns[0]
            note("leading_answer")
        return system, turns

    def _system_prompt(self, turn: Turn) -> str:
        if turn.media or not self._writer.takes_system:
            cause = "with an image" if turn.media else f"and template {self._name!r} has no system prompt"
            raise BadSample("wrong_roles", f"it has a system turn, {cause}")
        return self._text(turn)

    def _rounds(self, turns: Sequence[Turn]) -> list[Round]:
        """A last question without an answer is left out, since nothing would train on it."""
        for number, turn in enumerate(turns):
            if turn.role != (expected := (USER, ASSISTANT)[number % 2]):
                raise BadSample("wrong_roles", f"a turn is from the {turn.role} where the {expected} should speak")
        questions = [self._text(turn) for turn in turns[:-1:2]]
        if self._writer.template.images_only:
            if len(turns) != 2 or not turns[0].media:
                raise BadSample("wrong_roles", f"template {self._name!r} needs two turns, the first with an <image>")
            questions = [self._marker * len(turns[0].media)]
        rounds = [
            Round(question, self._text(answer), self._label(answer), answer.weight)
            for question, answer in zip(questions, turns[1::2])
        ]
        if not any(round_.answer.strip() for round_ in rounds):
            raise Skip("no_answer", "it has no answer, or only empty ones")
        return rounds

    def _label(self, answer: Turn) -> str:
        return " ".join(self._encoder.clean(answer.label or "").split())

    def _text(self, turn: Turn) -> str:
        runs = [""]
        for part in turn.parts:
            if isinstance(part, Media):
                runs.append(part.gap)
            else:
                runs[-1] += str(part)
        return self._marker.join(map(self._encoder.clean, runs))
