"""Captions, pages and plain text. There is no chat template: images stand in the text, and all text is trained on."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Collection, Mapping
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from typing import Any, Callable, NamedTuple, Optional

from flamingo_data.common.checks import Count, NonNegative, Number, Probability, checked
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.errors import BadSample, Skip
from flamingo_data.task import Part, Pieces, Sample
from flamingo_data.tasks.chunks import OPENING
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.interleaved.documents import Arrangement, read_document
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import image_bytes
from flamingo_data.tasks.mmc4.matching import MATCHING_OPTIONS, Matching
from flamingo_data.tasks.parts import TextStretch
from flamingo_data.tasks.processor.base import UNBOUNDED, ProcessorTask
from flamingo_data.tasks.processor.visuals import Picture
from flamingo_data.tasks.processor.writer import Budget, Draft, ModelExample
from flamingo_data.tasks.text import read_text
from flamingo_data.text.spans import Transcript

# Each broken image costs a new layout of the whole document.
_MOST_BROKEN_IMAGES = 100
_BOUNDS = [f"max_{name}" for name in Budget._fields]


class _Content(NamedTuple):
    pictures: list[Picture]
    #: Cleaned text around at most so many images, without those that are broken.
    layout: Callable[[Optional[int], Collection[int]], Arrangement]


class _DocumentTask(ProcessorTask):
    flip_probability, splits, fewest_images = 0.0, False, 0

    @abstractmethod
    def _read(self, sample: Sample) -> _Content: ...

    def prepare(self, sample: Sample) -> ModelExample | Pieces:
        pictures, layout = self._read(sample)
        splits = self.splits or bool(sample.part)
        faults: dict[int, BadSample] = {}
        while True:
            notes: list[str] = []
            try:
                texts, shown = layout(None if splits else self.most.images, faults)
                texts, visible = [*texts[:-1], texts[-1] + self.adapter.encoder.eos], [pictures[n] for n in shown]
                drafts, parts = self._drafts(TextStretch(texts, None), visible, self.most, splits, notes.append)
                self._check_images(sum(len(draft.images) for draft in drafts), sample, bool(faults))
                examples = [draft.finish() for draft in drafts]
                break
            except Skip as skip:
                known, faults = faults, {number: each.fault for number, each in enumerate(pictures) if each.fault}
                if not len(known) < len(faults) <= _MOST_BROKEN_IMAGES:
                    raise next(iter(faults.values()), skip) from None
        if sample.part:  # It lies in the document as that is without its broken images, which are known only now.
            return self._part(TextStretch(texts, sample.part), visible, sample)
        sample.notes += [*notes, *(fault.reason for fault in faults.values())]
        if self.kind == "interleaved" and len(shown) + len(faults) < len(pictures):
            sample.note("too_many_images")
        return Pieces(examples, parts) if self.splits else examples[0]

    def _part(self, stretch: TextStretch, pictures: list[Picture], sample: Sample) -> Pieces:
        """Where a last piece of one token would be left, which teaches nothing, a token less in each avoids that."""
        tries: list[tuple[list[str], list[Draft], list[Part]]] = []
        for tokens in (self.most.tokens, self.most.tokens - 1):
            notes: list[str] = []
            with suppress(Skip) if tries else nullcontext():
                tries.append(
                    (notes, *self._drafts(stretch, pictures, self.most._replace(tokens=tokens), True, notes.append))
                )
            if "nothing_to_train" not in notes:
                break
        sample.notes[:], drafts, parts = min(tries, key=lambda each: len(each[0]))
        return Pieces((draft.finish() for draft in drafts), parts)

    def _drafts(
        self, stretch: TextStretch, pictures: list[Picture], most: Budget, splits: bool, note: Callable[[str], None]
    ) -> tuple[list[Draft], list[Part]]:
        marker = self.adapter.markers["image"]
        text = marker.join(stretch.texts)
        pieces = self.adapter.writer.drafts(Transcript(text, [(0, len(text))]), pictures[stretch.images], most, note)
        drafts = list(islice(pieces, None if splits else 1))
        parts = stretch.parts_by_marked_text(marker, (draft.end for draft in drafts))
        if drafts and drafts[-1].end < len(text):
            note("truncated")
        for draft in drafts:
            if not draft.trains():
                note("nothing_to_train")
        if not (parts := [part for part, draft in zip(parts, drafts) if draft.trains()]):
            raise Skip("nothing_to_train", "no text is left within max_tokens")
        return [draft for draft in drafts if draft.trains()], parts

    def cutting_as(self, options: Mapping[str, Any]) -> _DocumentTask | None:
        if options.keys() - {*_BOUNDS, *MATCHING_OPTIONS, "flip_probability", "splits"}:
            return None
        task = copy.copy(self)
        bounds = (options.get(name, most) for name, most in zip(_BOUNDS, self.most))
        task.most = Budget(*(UNBOUNDED if most is None else most for most in bounds))
        task.splits = options.get("splits", self.splits)
        if isinstance(task, Matching):
            task.match_as(options)
        return task

    def _check_images(self, count: int, sample: Sample, some_broke: bool) -> None:
        if count < max(self.fewest_images, some_broke):
            raise Skip("too_few_images", f"{count} of its images fit, and it needs {self.fewest_images}")

    def _picture(self, read: Callable[[], Any], sample: Sample, number: int = 0, page: int = 0) -> Picture:
        return Picture(read, sample.limits, sample.chance(self.flip_probability, "flip", number), page)

    def options(self) -> dict[str, Any]:
        return {**super().options(), "flip_probability": self.flip_probability, "splits": self.splits}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return super().advice({"nothing_to_train": 1} if "too_few_images" in skipped else skipped)


class PlainTextTask(_DocumentTask):
    kind = "text"

    @checked
    def __init__(self, context: TaskContext, *, max_tokens: Optional[Count] = None) -> None:
        super().__init__(context, max_tokens, 0, None)
        self.splits = context.split_documents

    def _read(self, sample: Sample) -> _Content:
        if not (text := self.cleaned(read_text(sample), sample)).strip():
            raise Skip("empty_text")
        return _Content([], lambda *_: Arrangement([text], []))


class CaptionedImageTask(_DocumentTask):
    kind, fewest_images = "caption", 1

    @checked
    def __init__(
        self, context: TaskContext, *, max_tokens: Optional[Count] = None, flip_probability: Probability = 0.0
    ) -> None:
        super().__init__(context, max_tokens, 1, None)
        self.flip_probability = flip_probability

    def _read(self, sample: Sample) -> _Content:
        caption = self.cleaned(sample.text(sample.find(["txt"], "no_caption")), sample).strip()
        picture = self._picture(partial(sample.__getitem__, sample.find(IMAGE_SUFFIXES, "no_image")), sample)
        if not caption:
            raise Skip("empty_caption")
        return _Content([picture], lambda *_: Arrangement(["", caption], [0]))


class PageTask(_DocumentTask):
    kind = "interleaved"

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        max_tokens: Optional[Count] = None,
        max_images: Count = 6,
        max_patches: Optional[Count] = None,
        flip_probability: Probability = 0.0,
    ) -> None:
        super().__init__(context, max_tokens, max_images, max_patches)
        self.flip_probability, self.splits = flip_probability, context.split_documents

    def _read(self, sample: Sample) -> _Content:
        document = read_document(sample, partial(self.cleaned, sample=sample), self.adapter.encoder.eos)
        pictures = [self._picture(each.read, sample, number, each.page) for number, each in enumerate(document.images)]
        return _Content(pictures, document.layout)


class MatchedPageTask(Matching, _DocumentTask):
    kind = "mmc4"

    @checked
    def __init__(
        self,
        context: TaskContext,
        *,
        sim_threshold: Number = 0.24,
        min_num_images: NonNegative = 1,
        max_num_images: Count = 6,
        max_tokens: Optional[Count] = None,
        max_patches: Optional[Count] = None,
        flip_probability: Probability = 0.0,
        single_image_drop_probability: Probability = 0.0,
    ) -> None:
        self.match_by(sim_threshold, min_num_images, max_num_images, single_image_drop_probability)
        super().__init__(context, max_tokens, max_num_images, max_patches)
        self.flip_probability, self.splits = flip_probability, context.split_documents

    def _read(self, sample: Sample) -> _Content:
        record = EmbeddedJson.parse(sample.member(["json"], "no_json"), sample.limits)
        page = self.source_of(record, self.adapter.encoder, sample.limits)

        def layout(max_images: int | None, without: Collection[int]) -> Arrangement:
            text, images = page.layout(max_images, without)
            return Arrangement(text.split(OPENING), images)

        reads = [partial(image_bytes, page, image) for image in range(len(page.payloads))]
        return _Content([self._picture(read, sample, number) for number, read in enumerate(reads)], layout)

    def _check_images(self, count: int, sample: Sample, some_broke: bool) -> None:
        super()._check_images(count, sample, some_broke)
        self.check_count(count, sample)

    def options(self) -> dict[str, Any]:
        return {**super().options(), **self.matching_options()}
