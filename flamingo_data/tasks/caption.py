"""One image and its caption, as in LAION."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flamingo_data import checks
from flamingo_data.errors import Skip
from flamingo_data.loader.task import IMAGE_SUFFIXES, Sample
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.tokens import Example, Shape, TokenTask
from flamingo_data.text.labels import IGNORED


class CaptionTask(TokenTask):
    samples_per_job = 16

    def __init__(self, context: TaskContext, *, max_tokens: int = 32, flip_probability: float = 0.5) -> None:
        self.format = ChunkFormat(context.encoder)
        self.max_tokens = checks.whole_number("max_tokens", max_tokens, self.format.fewest_tokens)
        self.flip_probability = checks.probability("flip_probability", flip_probability)
        super().__init__(context, Shape(self.max_tokens, max_images=1))

    def prepare(self, sample: Sample) -> Example | Skip:
        sample.member(["txt"], "no_caption")
        data = sample.member(IMAGE_SUFFIXES, "no_image")
        caption = self.encoder.clean(sample.text()).strip()
        if not caption:
            return Skip("empty_caption")
        ids = self.encoder.encode(self.format.caption(caption), self.max_tokens)
        self.format.count_images(ids, 1)
        labels = ids.copy()
        labels[ids.index(self.format.image_id)] = IGNORED
        image = self.transform.load(data, sample.limits, sample.chance(self.flip_probability, "flip"))
        return Example(sample.key, ids, labels, [image])

    def image_token_ids(self) -> list[int]:
        return [self.format.image_id]

    def options(self) -> dict[str, Any]:
        return {"type": "caption", "max_tokens": self.max_tokens, "flip_probability": self.flip_probability}

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "no_caption" in skipped or "no_image" in skipped:
            return (
                "A caption sample needs adjacent members KEY.txt and KEY.jpg, .png, .jpeg or .webp. "
                "Are these shards of another type? A source's 'members' option renames suffixes."
            )
        return ""
