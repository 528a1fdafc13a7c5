"""One image and its caption, as in LAION."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

from flamingo_data.common.checks import Count, Probability, checked
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.errors import Skip
from flamingo_data.media.transform import ImageTransform, Processed
from flamingo_data.task import Sample, attempt
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import finish_together
from flamingo_data.tasks.tokens import Example, Shape, TokenTask, at_least
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.parsing import parse_text

_Settled = tuple[Example, Callable[[], Processed]]


class CaptionTask(TokenTask):
    @checked
    def __init__(self, context: TaskContext, *, max_tokens: Count = 32, flip_probability: Probability = 0.5) -> None:
        self.format = ChunkFormat(context.encoder)
        self.max_tokens = at_least(self.format.fewest_tokens, max_tokens, "max_tokens")
        self.flip_probability = flip_probability
        super().__init__(context, Shape(self.max_tokens, max_images=1))
        self.samples_per_job = pairs_per_job(self.transform)

    def prepare(self, sample: Sample) -> Example:
        [encoded] = self.encoder.encode_cut([self._text(sample)], self.max_tokens)
        example, load = self._settled(sample, encoded)
        return _with_image(example, load())

    def prepare_all(self, samples: list[Sample]) -> list[Any]:
        """Step by step for the whole job. Python that runs between two decodes finds cold caches, and holds the GIL."""
        if type(self).prepare is not CaptionTask.prepare:
            return super().prepare_all(samples)
        results = [attempt(self._text, sample, sample) for sample in samples]
        usable = [index for index, text in enumerate(results) if isinstance(text, str)]
        for index, ids in zip(usable, self.encoder.encode_cut([results[index] for index in usable], self.max_tokens)):
            results[index] = attempt(partial(self._settled, samples[index]), ids, samples[index])
        return finish_together(results, samples, _with_image)

    def _text(self, sample: Sample) -> str:
        return self.format.caption(read_caption(sample, self.encoder.clean))

    def _settled(self, sample: Sample, encoded: tuple[list[int], bool]) -> _Settled:
        ids, is_cut = encoded
        if is_cut:
            sample.note("truncated")
        self.format.count_images(ids, 1)
        labels = ids.copy()
        labels[ids.index(self.format.image_id)] = IGNORED
        data, flip = sample.member(IMAGE_SUFFIXES, "no_image"), sample.chance(self.flip_probability, "flip")
        return Example(sample.key, ids, labels, []), self.transform.load_lazily(data, sample.limits, flip)

    def options(self) -> dict[str, Any]:
        return {"type": "caption", "max_tokens": self.max_tokens, "flip_probability": self.flip_probability}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return advice_on_pairs(skipped)


def pairs_per_job(transform: ImageTransform) -> int:
    """A fused image is small and quick, so it takes many to make up for handing out a job."""
    return 64 if transform.recipe else 16


def read_caption(sample: Sample, clean: Callable[[str], str]) -> str:
    """The caption of a sample that also has an image."""
    data = sample.member(["txt"], "no_caption")
    sample.find(IMAGE_SUFFIXES, "no_image")
    caption = clean(parse_text(data, sample.limits)).strip()
    if not caption:
        raise Skip("empty_caption")
    return caption


def advice_on_pairs(skipped: Mapping[str, int]) -> str:
    if "no_caption" in skipped or "no_image" in skipped:
        return (
            "A caption sample needs adjacent members KEY.txt and KEY.jpg, .png or another image. "
            "Are these shards of another type? A source's 'members' option renames suffixes."
        )
    return ""


def _with_image(example: Example, image: Processed) -> Example:
    example.images.append(image)
    return example
