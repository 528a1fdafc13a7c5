"""Captions, pages and plain text. There is no chat template: images stand in the text, and all text is trained on."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping
from functools import partial
from itertools import islice
from typing import Any, Callable, NamedTuple, Optional

from flamingo_data.checks import Count, NonNegative, Number, Probability, checked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.formats import IMAGE_SUFFIXES
from flamingo_data.task import Pieces, Sample
from flamingo_data.tasks.chunks import OPENING
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.interleaved.documents import Arrangement, read_document
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson
from flamingo_data.tasks.mmc4.layouts import image_bytes
from flamingo_data.tasks.mmc4.matching import Matching
from flamingo_data.tasks.processor.base import ProcessorTask
from flamingo_data.tasks.processor.visuals import Picture
from flamingo_data.tasks.processor.writer import Draft, ModelExample
from flamingo_data.tasks.text import read_text
from flamingo_data.text.spans import Transcript

# Each broken image costs a new layout of the whole document.
_MOST_BROKEN_IMAGES = 100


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
        faults: dict[int, BadSample] = {}
        while True:
            notes: list[str] = []
            try:
                texts, shown = layout(None if self.splits else self.most.images, faults)
                drafts = self._drafts(texts, [pictures[number] for number in shown], notes.append)
                self._check_images(sum(len(draft.images) for draft in drafts), sample, bool(faults))
                examples = [draft.finish() for draft in drafts]
                break
            except Skip as skip:
                known, faults = faults, {number: each.fault for number, each in enumerate(pictures) if each.fault}
                if not len(known) < len(faults) <= _MOST_BROKEN_IMAGES:
                    raise next(iter(faults.values()), skip) from None
        sample.notes += [*notes, *(fault.reason for fault in faults.values())]
        if self.kind == "interleaved" and len(shown) + len(faults) < len(pictures):
            sample.note("too_many_images")
        return Pieces(examples) if self.splits else examples[0]

    def _drafts(self, texts: list[str], pictures: list[Picture], note: Callable[[str], None]) -> list[Draft]:
        encoder = self.adapter.encoder
        text = self.adapter.markers["image"].join(texts) + encoder.eos
        pieces = self.adapter.writer.drafts(Transcript(text, [(0, len(text))]), pictures, self.most, note)
        drafts = list(islice(pieces, None if self.splits else 1))
        if drafts and drafts[-1].end < len(text):
            note("truncated")
        for draft in drafts:
            if not draft.trains():
                note("nothing_to_train")
        if not (drafts := [draft for draft in drafts if draft.trains()]):
            raise Skip("nothing_to_train", "no text is left within max_tokens")
        return drafts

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
