"""The fast path for captions in OpenFlamingo's format. It gives what `DocumentTask.prepare` would."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple

from flamingo_data.documents.caption import CaptionReader
from flamingo_data.formats.flamingo import FlamingoFormat
from flamingo_data.formats.slots import Example
from flamingo_data.media.decoding import Bytes
from flamingo_data.media.transform import Processed
from flamingo_data.task import Sample, attempt
from flamingo_data.tasks.document import DocumentTask
from flamingo_data.tasks.images import finish_together, pairs_per_job


class _Pair(NamedTuple):
    read_image: Callable[[], Bytes]
    text: str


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
        results = [attempt(self._read, sample, sample) for sample in samples]
        usable = [index for index, pair in enumerate(results) if isinstance(pair, _Pair)]
        encoded = self.format.encoder.encode_cut([results[index].text for index in usable], self.example_budget.tokens)
        for index, ids in zip(usable, encoded):
            results[index] = attempt(partial(self._settled, samples[index], results[index]), ids, samples[index])
        return finish_together(results, samples, _with_image)

    def _read(self, sample: Sample) -> _Pair:
        suffix = self.reader.usual_image(sample)
        if suffix and (caption := self.format.clean(sample.text("txt"), sample.note).strip()):
            return _Pair(partial(sample.__getitem__, suffix), self.format.chunker.caption(caption))
        document = self.reader.read(sample)
        caption = self.format.runs(document.select(1, ()), sample.note)[-1]
        return _Pair(document.media[0].read, self.format.chunker.caption(caption))

    def _settled(
        self, sample: Sample, pair: _Pair, encoded: tuple[list[int], bool]
    ) -> tuple[Example, Callable[[], Processed]]:
        ids, is_cut = encoded
        if is_cut:
            sample.note("truncated")
        self.format.chunker.count_images(ids, 1)
        data, flip = pair.read_image(), sample.chance(self.flip_probability, "flip")
        example = Example(sample.key, ids, self.format.caption_labels(ids), [])
        return example, self.format.transform.load_lazily(data, sample.limits, flip)


def _with_image(example: Example, image: Processed) -> Example:
    example.images.append(image)
    return example
