"""A chat goes through the processor's chat template. In other documents images stand in the text, all of it trained."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Optional

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Model, Text, at_least, option
from flamingo_data.common.digests import digest
from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.documents.document import ASSISTANT, CAPTION, CHAT, PAGE, TEXT, Document, Media, Turn
from flamingo_data.formats import PROCESSOR
from flamingo_data.formats.format import UNBOUNDED, Budget, Cutting, Draft, EosOptions, Format, ModelParts, Note
from flamingo_data.formats.parts import TextStretch
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.formats.processor.batcher import ModelBatcher
from flamingo_data.formats.processor.chats import ChatWriter
from flamingo_data.formats.processor.videos.options import VideoOptions
from flamingo_data.formats.processor.writer import Excerpt, ModelExample
from flamingo_data.formats.prompts import Prompted
from flamingo_data.text.spans import Transcript

_MAX_TOKENS = 2048


class PatchOptions(Model):
    max_patches: Optional[Count] = option(None, "Image patches or tiles in an example; by default those of a row.")


class ModelChatOptions(EosOptions, PatchOptions):
    system: Optional[Text] = option(None, "The system prompt of chats that have none.")
    video: VideoOptions = option(VideoOptions(), "Which frames of a video the model sees.")


class ProcessorFormat(Format):
    name = PROCESSOR
    options_models = {CAPTION: Model, TEXT: Model, PAGE: PatchOptions, CHAT: ModelChatOptions}  # noqa: RUF012

    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None:
        """An example may by default be as large as a packed row."""
        self.adapter: Adapter = model.adapter
        self.encoder, self._row_patches = self.adapter.encoder, model.row_patches
        fewest = len(self.encoder.prefix) + len(self.encoder.suffix) + 2
        tokens = at_least(fewest, options.max_tokens or model.row_tokens or _MAX_TOKENS, "max_tokens")
        self.budget = Budget(
            tokens, max_images, getattr(options, "max_patches", None) or model.row_patches or UNBOUNDED
        )
        self.takes_videos = VIDEO in self.adapter.markers
        self._video: VideoOptions = getattr(options, "video", VideoOptions())
        self._planner = self.adapter.writer.expander.videos
        if self.takes_videos:
            self._planner.check(self._video)
        self._chats = ChatWriter(self.adapter, options.system, options.add_eos) if kind == CHAT else None
        if self._chats:  # Long texts are hashed, to keep a saved state small.
            self._wording = digest((options.system, checks.as_list(options.caption_prompts)), size=4)

    def batcher(self, fixed_tokens: bool, fixed_images: bool, frame_axis: bool) -> ModelBatcher:
        return ModelBatcher(
            self.adapter,
            self.adapter.collator,
            self.budget,
            self._row_patches,
            self._video.tokens_per_second or self.adapter.tokens_per_second,
        )

    def defers(self, media: Sequence[Media]) -> bool:
        """Only a call tells what an unfused processor makes of an image."""
        return bool(self.adapter.family) or all(each.kind == VIDEO for each in media)

    def load(self, outline: ModelExample, media: Sequence[Media]) -> ModelExample:
        return outline.with_pixels(self.adapter.writer.expander.expand(media, self._video))

    def stand_ins(self, kinds: Collection[str]) -> Mapping[str, Any]:
        return self.adapter.stand_ins([kind for kind in kinds if kind == IMAGE or self._chats])

    def clean(self, text: str, note: Note) -> str:
        return self.adapter.cleaned(text, note)

    def options(self) -> dict[str, Any]:
        bounds = {f"max_{name}": None if most == UNBOUNDED else most for name, most in self.budget._asdict().items()}
        of_chats = {"wording": self._wording, "video": self._planner.stored(self._video)} if self._chats else {}
        eos = {"add_eos": True} if self._chats and self._chats.adds_eos else {}
        return {"processor": self.adapter.fingerprint, **bounds, **of_chats, **eos}

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "nothing_to_train" in skipped or "too_few_images" in skipped:
            return (
                "No trained token lies within max_tokens, max_images and max_patches. "
                "Raise them, or lower the size of images in the processor."
            )
        if "no_room_for_video" in skipped:
            return "The chats are too long even without their videos. Raise max_tokens."
        return ""

    def drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        if self._chats:
            return self._chat(document, cutting, self._chats)
        *runs, last = self.runs(document, cutting.note)
        stretch = TextStretch([*runs, last + self.encoder.eos], cutting.part)
        if cutting.part:
            return self._rest(stretch, document.media, cutting)
        return self._pieces(stretch, document.media, cutting)

    def prompted(self, prompt: Document, answers: Sequence[Sequence[Turn]], cutting: Cutting) -> Prompted | None:
        assert self._chats
        text, answer_texts = self._chats.prompt_text(prompt, answers, cutting.note)
        writer, too_long = self.adapter.writer, list[str]()
        answer_ids = [self.adapter.spans.continuation(each, cutting.budget.tokens) for each in answer_texts]
        longest = max(map(len, answer_ids), default=0)
        pieces = writer.pieces(Transcript(text), prompt.media, cutting.budget, too_long.append, self._video, longest)
        piece = next(pieces, None)
        if not piece or too_long or piece.end < len(text):
            return None
        if (suffix := self.encoder.suffix) and piece.ids[-len(suffix) :] == suffix:  # The text goes on.
            piece = piece._replace(ids=piece.ids[: -len(suffix)], labels=piece.labels[: -len(suffix)])
        return Prompted(_draft(piece, Transcript(text)), answer_ids)

    def _chat(self, chat: Document, cutting: Cutting, chats: ChatWriter) -> Iterator[Draft]:
        turns = chats.turns_to_write(chat.turns)
        transcript, too_long = chats.transcript(turns, chat.tools, cutting.note), list[str]()
        media = [each for turn in turns for each in turn.media]
        piece = next(self.adapter.writer.pieces(transcript, media, cutting.budget, too_long.append, self._video), None)
        if chat.turns[-1].role != ASSISTANT:
            cutting.note("unanswered_turn")
        if piece and not too_long:
            yield _draft(piece, transcript)

    def _pieces(self, stretch: TextStretch, images: Sequence[Media], cutting: Cutting) -> Iterator[Draft]:
        marker = self.adapter.markers[IMAGE]
        text = marker.join(stretch.texts)
        transcript = Transcript(text, [(0, len(text))])
        pieces = self.adapter.writer.pieces(transcript, images[stretch.images], cutting.budget, cutting.note)
        if not cutting.splits:
            return (_draft(piece, transcript) for piece in pieces)
        every = list(pieces)
        parts = stretch.parts_by_marked_text(marker, (piece.end for piece in every))
        return (_draft(piece, transcript)._replace(part=part) for piece, part in zip(every, parts))

    def _rest(self, stretch: TextStretch, images: Sequence[Media], cutting: Cutting) -> Iterator[Draft]:
        """Where a last piece of one token would be left, which teaches nothing, a token less in each avoids that."""

        def losses(tokens: int) -> int:
            notes: list[str] = []
            trial = cutting._replace(budget=cutting.budget._replace(tokens=tokens), note=notes.append)
            drafts = list(self._pieces(stretch, images, trial))
            if not (lone := sum(not draft.trains() for draft in drafts)) and tokens == cutting.budget.tokens:
                return 0
            return UNBOUNDED if lone == len(drafts) else len(notes) + lone + drafts[-1].leaves_rest

        tokens = cutting.budget.tokens
        if (lost := losses(tokens)) and losses(tokens - 1) < lost:
            tokens -= 1
        return self._pieces(stretch, images, cutting._replace(budget=cutting.budget._replace(tokens=tokens)))


def _draft(piece: Excerpt, transcript: Transcript) -> Draft:
    return Draft(
        piece.labels, piece.media, piece.finish, leaves_rest=piece.end < len(transcript.text), outline=piece.outline
    )
