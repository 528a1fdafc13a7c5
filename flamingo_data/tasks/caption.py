"""The fast path for captions in OpenFlamingo's format. It gives what `DocumentTask.prepare` would."""

from __future__ import annotations

from typing import Any, Callable

from flamingo_data.documents.caption import CaptionReader
from flamingo_data.documents.document import Media
from flamingo_data.formats.flamingo import FlamingoFormat
from flamingo_data.formats.slots import Example
from flamingo_data.media.seeding import DrawingFrom
from flamingo_data.media.transform import Processed
from flamingo_data.task import Sample, outcome_of
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.tasks.images import finish_together, pairs_per_job
from flamingo_data.text.parsing import parse_text


class CaptionTask(DocumentTask):
    reader: CaptionReader
    format: FlamingoFormat

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.samples_per_job = pairs_per_job(self.format.transform)

    def prepare_all(self, samples: list[Sample]) -> list[Any]:
        """Step by step for the whole job. Python that runs between two decodes finds cold caches, and holds the GIL."""
        if self.format.aspect.mode != "square":
            return super().prepare_all(samples)
        results: list[Any] = []
        for sample in samples:  # These steps decode nothing, so they are spared what `attempt` sets up.
            try:
                results.append(self._read(sample))
            except Exception as error:
                results.append(outcome_of(error, sample))
        usable = [index for index, pair in enumerate(results) if not isinstance(pair, Exception)]
        texts = [text for _, text in map(results.__getitem__, usable)]
        encoded = self.format.encoder.encode_cut(texts, self.example_budget.tokens)
        for index, (ids, is_cut) in zip(usable, encoded):
            (image, _), sample = results[index], samples[index]
            try:
                results[index] = self._settled(sample, image, ids, is_cut)
            except Exception as error:
                results[index] = outcome_of(error, sample)
        return finish_together(results, samples, _with_image)

    def _read(self, sample: Sample) -> tuple[str | Media, str]:
        """The image or its member's suffix, and the text to tokenise."""
        suffix = self.reader.usual_image(sample)
        if suffix and (caption := self.format.clean(parse_text(sample["txt"], sample.limits), sample.note).strip()):
            return suffix, self.format.chunker.caption(caption)
        document = self.reader.read(sample)
        caption = self.format.runs(document.select(1, ()), sample.note)[-1]
        return document.media[0], self.format.chunker.caption(caption)

    def _settled(
        self, sample: Sample, image: str | Media, ids: list[int], is_cut: bool
    ) -> tuple[Example, Callable[[], Processed]]:
        if is_cut:
            sample.note("truncated")
        self.format.chunker.count_images(ids, 1)
        data = sample[image] if isinstance(image, str) else image.read()
        flip, transform = sample.chance(self.flip_probability, "flip"), self.format.transform
        example = Example(sample.key, ids, self.format.caption_labels(ids), [])
        if not transform.draws_its_view:
            return example, transform.load_lazily(data, sample.limits, flip)
        with DrawingFrom(sample.random):
            return example, transform.load_lazily(data, sample.limits, flip)


def _with_image(example: Example, image: Processed) -> Example:
    example.images.append(image)
    return example
