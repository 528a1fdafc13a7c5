"""An image and its caption as two separate inputs, for contrastive training."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Callable, Optional

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from flamingo_data.common.checks import Count, Model, Probability, at_least, option
from flamingo_data.descriptions import FieldUse, Row, Strip
from flamingo_data.documents.caption import CaptionReader
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.formats.slots import pad
from flamingo_data.media.crops import RandomArea
from flamingo_data.media.seeding import DrawingFrom, seeded_if_random
from flamingo_data.media.transform import ImageTransform, Processed
from flamingo_data.task import ExampleSize, Sample, attempt
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.images import ImageTask, finish_together, pairs_per_job
from flamingo_data.text.encoder import TextEncoder

_USUAL_LENGTH = 77
_LONGEST_STATED_LENGTH = 8192  # transformers says 1e30 when it does not know.
_MOST_CHARACTERS_PER_TOKEN = 50

_Range = Annotated[list[Probability], Field(min_length=2, max_length=2)]
_Text = tuple[str, Any]  # A key and ids.
_Example = tuple[_Text, Processed]


class ClipOptions(Model):
    max_tokens: Optional[Count] = option(None, "Tokens in a caption; by default the tokenizer's length, or 77.")
    crop_scale: Optional[_Range] = option(None, "The least and greatest share of the area in a random crop.")
    flip_probability: Probability = option(0.0, "The chance that an image is mirrored.")


class ClipTask(ImageTask):
    accounts_for_fields = True

    def __init__(self, context: TaskContext, options: ClipOptions) -> None:
        max_tokens, crop_scale, self._reader = options.max_tokens, options.crop_scale, CaptionReader(options)
        self.text = (
            _OpenClipText(context.tokenizer, max_tokens)
            if hasattr(context.tokenizer, "context_length")
            else _TransformersText(context.encoder, max_tokens)
        )
        self.crop_scale, self.flip_probability = crop_scale, options.flip_probability
        self.transform, self.samples_per_job = context.transform, pairs_per_job(context.transform)
        self._training_transform = _with_random_crop(context, *crop_scale) if crop_scale else self.transform

    def prepare(self, sample: Sample) -> _Example:
        text, load = self._settled(sample)
        return text, load()

    def prepare_all(self, samples: list[Sample]) -> list[Any]:
        if type(self).prepare is not ClipTask.prepare:
            return super().prepare_all(samples)
        results = [attempt(self._settled, sample, sample) for sample in samples]
        return finish_together(results, samples, lambda text, image: (text, image))

    def _settled(self, sample: Sample) -> tuple[_Text, Callable[[], Processed]]:
        [turn] = self._reader.read(sample).select(1, ()).turns
        if not (caption := self.text.clean(turn.text).strip()):
            raise Skip("empty_caption")
        ids, is_cut = self.text.encode(caption)
        image = turn.media[0].read()
        if is_cut:
            sample.note("truncated")
        transform = self._training_transform if sample.training else self.transform
        return (sample.key, ids), transform.load_lazily(
            image, sample.limits, sample.chance(self.flip_probability, "flip")
        )

    def collate(self, examples: list[Any]) -> dict[str, Any]:
        texts, images = zip(*examples)
        keys, ids = zip(*texts)
        return {"images": self.transform.batch(images), **self.text.batch(ids), "keys": list(keys)}

    def example_size(self, example: _Example) -> ExampleSize | None:
        if type(self).collate is not ClipTask.collate:  # A subclass may have examples of another form.
            return None
        (_, ids), _ = example
        return ExampleSize(self.text.count(ids), images=1)

    def options(self) -> dict[str, Any]:
        crops = {"crop_scale": self.crop_scale, "flip_probability": self.flip_probability}
        return {"type": "clip", "max_tokens": self.text.length, **crops}

    def advice(self, skipped: Mapping[str, int]) -> str:
        return self._reader.advice(skipped)

    def field_use(self, sample: Sample) -> FieldUse:
        return self._reader.field_use(sample)

    def describe(self, batch: Any) -> list[Row] | None:
        if not (recipe := self.transform.recipe):
            return None
        return [
            Row(key, [Strip(image[:, None], [True], recipe.normalization), self.text.decode(ids.tolist())])
            for key, image, ids in zip(batch["keys"], batch["images"], batch["input_ids"])
        ]


def _with_random_crop(context: TaskContext, least: float, most: float) -> ImageTransform:
    recipe = context.transform.recipe
    size = recipe and (recipe.crop or recipe.size)
    if not (recipe and isinstance(size, tuple)) or recipe.region or recipe.random_crop:
        raise ConfigError(
            "crop_scale needs an image processor that only resizes to a fixed size, centre-crops and normalises. "
            "Use one of that kind, or leave the random crop to your own processor."
        )
    if not 0 < least <= most:
        raise ConfigError(f"crop_scale must be the least and greatest share of the area, not [{least}, {most}].")
    recipe = replace(recipe, size=size, crop=None, region=RandomArea((least, most)))
    return ImageTransform(recipe, uint8=context.uint8_images, fast_decode=context.fast_decode)


class _TransformersText:
    def __init__(self, encoder: TextEncoder, length: int | None) -> None:
        stated = encoder.tokenizer.model_max_length
        length = length or (stated if stated <= _LONGEST_STATED_LENGTH else _USUAL_LENGTH)
        self.length = at_least(len(encoder.prefix + encoder.suffix) + 1, length, "max_tokens")
        self._encoder, self._pad_id = encoder, encoder.required_pad_id()

    def clean(self, text: str) -> str:
        return self._encoder.clean(text)

    def encode(self, text: str) -> tuple[Any, bool]:
        """The ids, and whether they were cut."""
        return self._encoder.encode_cut([text], self.length)[0]

    def count(self, ids: list[int]) -> int:
        return len(ids)

    def batch(self, rows: Any) -> dict[str, NDArray[np.int64]]:
        return dict(zip(("input_ids", "attention_mask"), pad(rows, self._pad_id, self.length)))

    def decode(self, ids: list[int]) -> str:
        return str(self._encoder.tokenizer.decode(ids, skip_special_tokens=True))


class _OpenClipText:
    """Any of open_clip's tokenizers, which pad by themselves."""

    def __init__(self, tokenizer: Any, length: int | None) -> None:
        self._tokenizer = copy.deepcopy(tokenizer)
        self.length = at_least(3, length or tokenizer.context_length or _USUAL_LENGTH, "max_tokens")
        self._tokenizer.context_length = self.length
        if hasattr(tokenizer, "tokenizer"):
            special = tokenizer.tokenizer.all_special_tokens
        else:
            special = [tokenizer.decoder[token] for token in tokenizer.all_special_ids]
        self._special = re.compile("|".join(map(re.escape, special)), re.IGNORECASE)
        # Some drop words at random from a long caption.
        self._tokenizer = seeded_if_random(self._tokenizer, [["a word " * self.length]], "tokenizer")

    def clean(self, text: str) -> str:
        text = text[: self.length * _MOST_CHARACTERS_PER_TOKEN]
        # The tokenizer mends its text first, which can turn "&lt;" or a wide bracket into part of a special token.
        mended = text if text.isascii() and text.isprintable() and "&" not in text else self._tokenizer.clean_fn(text)
        return self._special.sub(" ", mended).replace("&", " & ") if self._special.search(mended) else text

    def encode(self, text: str) -> tuple[Any, bool]:
        """The ids, and whether they were cut."""
        ids = self._tokenizer([text]).numpy()[0]
        if ids[-1] == ids[-2]:  # They are padding.
            return ids, False
        with DrawingFrom():  # This call must not use up one of the sample's seeds.
            longer = self._tokenizer([text], context_length=self.length + 1).numpy()[0]
        return ids, not np.array_equal(ids, longer[:-1])

    def count(self, ids: NDArray[np.int64]) -> int:
        """The ids before the padding, which is a run of one id."""
        return len(ids) if ids[-1] != ids[-2] else len(ids) - int(np.argmax(ids[::-1] != ids[-1]))

    def batch(self, rows: Any) -> dict[str, NDArray[np.int64]]:
        return {"input_ids": np.stack(rows)}

    def decode(self, ids: list[int]) -> str:
        decoder = getattr(self._tokenizer, "tokenizer", self._tokenizer)
        return self._special.sub("", decoder.decode(np.trim_zeros(ids, "b"))).strip()
