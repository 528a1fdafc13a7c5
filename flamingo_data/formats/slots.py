"""The example and the batch of the formats that need no processor: rows of tokens, beside slots for their images."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from flamingo_data.common.checks import at_least
from flamingo_data.common.media_types import IMAGE
from flamingo_data.descriptions import Passage, Row
from flamingo_data.formats.placeholders import Placeholders
from flamingo_data.formats.stand_ins import find_place
from flamingo_data.media.buffers import Deferred
from flamingo_data.media.transform import ImageTransform, Processed
from flamingo_data.task import block_budget
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.labels import IGNORED

_FEWEST_CAPTION_TOKENS = 4


@dataclass
class Example:
    key: str
    ids: list[int]
    #: Unshifted: the id itself, or `IGNORED`.
    labels: list[int]
    #: In the order of their placeholders.
    images: list[Processed]
    #: The weight of each token's turn, or nothing if all are 1.
    weights: Sequence[float] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return Example, (self.key, self.ids, self.labels, self.images, self.weights)  # Cheaper than the default.


@dataclass(frozen=True)
class Shape:
    """A batch has its longest row's tokens and its fullest row's images, or the maximum where that is `fixed`."""

    max_tokens: int
    max_images: int
    fixed_tokens: bool = False
    fixed_images: bool = False
    #: Images are (B, N, 1, C, H, W), not (B, N, C, H, W).
    frame_axis: bool = False
    #: Images differ in size, so the batch gives each one's height and width.
    image_sizes: bool = False


@dataclass(frozen=True)
class SlotBatcher:
    encoder: TextEncoder
    transform: ImageTransform
    shape: Shape
    #: Those of every source whose examples it batches, by which a preview finds their images.
    placeholders: Sequence[Placeholders] = ()
    #: What a batch without an image gets in its padding.
    stand_in: Example | None = None

    def describe(self, batch: Any) -> list[Row] | None:
        return [_describe_row(batch, row, self) for row in range(len(batch["keys"]))]

    def image_tokens(self, example: Example) -> Sequence[int]:
        return ()

    def mixed_with(self, others: Sequence[SlotBatcher]) -> SlotBatcher:
        widest = Shape(*map(max, zip(*(astuple(each.shape) for each in (self, *others)))))
        return replace(self, shape=widest, placeholders=[p for each in (self, *others) for p in each.placeholders])

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> SlotBatcher:
        """By default the budgets are those of one example."""
        tokens, images = self.budget()
        tokens = at_least(tokens, max_tokens or tokens, "packing.max_tokens")
        # A budget of one image would pack nothing.
        roomy = images if images > 1 else max(1, tokens // _FEWEST_CAPTION_TOKENS)
        images = at_least(images, max_images or roomy, "packing.max_images")
        return replace(self, shape=replace(self.shape, max_tokens=tokens, max_images=images))

    def with_stand_ins(self, stand_ins: Mapping[str, Example]) -> SlotBatcher:
        return replace(self, stand_in=stand_ins[IMAGE])

    def lacking(self, examples: Sequence[Example]) -> list[str]:
        return [IMAGE] if self.stand_in and not any(example.images for example in examples) else []

    def block_budget(self, rows: int) -> tuple[int, int]:
        return block_budget(rows, *self.budget())

    def budget(self) -> tuple[int, int]:
        return self.shape.max_tokens, self.shape.max_images

    def packing_options(self) -> list[Any]:
        return [*self.budget(), self.encoder.fingerprint()]

    def cost(self, example: Example) -> tuple[int, int]:
        return len(example.ids), len(example.images)

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        return self._batch(examples, self.shape.fixed_tokens)

    def collate_packed(self, rows: list[list[Example]]) -> dict[str, Any]:
        batch = self._batch([_joined(row) for row in rows], fixed_tokens=True)
        del batch["attention_mask"]  # A model that is given one lets attention cross examples.
        slots = self._image_slots(batch["num_images"])
        position_ids, segment_ids = np.zeros((2, *batch["input_ids"].shape), np.int64)
        image_segment_ids = np.zeros((len(rows), slots), np.int64)
        for index, row in enumerate(rows):
            tokens = images = 0
            for segment, example in enumerate(row, 1):
                position_ids[index, tokens : tokens + len(example.ids)] = np.arange(len(example.ids))
                segment_ids[index, tokens : tokens + len(example.ids)] = segment
                image_segment_ids[index, images : images + len(example.images)] = segment
                tokens, images = tokens + len(example.ids), images + len(example.images)
        keys = [[example.key for example in row] for row in rows]
        segments = {"position_ids": position_ids, "segment_ids": segment_ids, "image_segment_ids": image_segment_ids}
        return {**batch, **segments, "keys": keys}

    def _batch(self, examples: list[Example], fixed_tokens: bool) -> dict[str, Any]:
        length = self.shape.max_tokens if fixed_tokens else None
        if stand_in := self.lacking(examples) and self.stand_in:
            host, start, length = find_place([len(example.ids) for example in examples], len(stand_in.ids), length)
            examples = [*examples[:host], replace(examples[host], images=stand_in.images), *examples[host + 1 :]]
        # Padding is masked by position, so any id will do if the tokenizer has none for it.
        input_ids, attention_mask = pad([example.ids for example in examples], self.encoder.pad_id or 0, length)
        if stand_in:
            input_ids[host, start : start + len(stand_in.ids)] = stand_in.ids
        num_images = np.array([len(example.images) for example in examples], np.int64)
        slots = self._image_slots(num_images)
        return {
            "images": self.image_batch(examples, slots),
            **({"image_sizes": _image_sizes(examples, slots)} if self.shape.image_sizes else {}),
            "num_images": num_images,
            "input_ids": input_ids,
            "attention_mask": attention_mask,
            "labels": pad([example.labels for example in examples], IGNORED, length)[0],
            "keys": [example.key for example in examples],
        }

    def _image_slots(self, num_images: Sequence[int] | Any) -> int:
        return self.shape.max_images if self.shape.fixed_images else int(max(1, *num_images))

    def image_batch(self, examples: list[Example], slots: int) -> Deferred:
        padded = [image for example in examples for image in (*example.images, *[None] * (slots - len(example.images)))]
        return self.transform.batch(padded, [len(examples), slots, *[1] * self.shape.frame_axis])


def pad(rows: Sequence[Sequence[int]], filler: int, length: int | None = None) -> tuple[Any, Any]:
    """Rows padded on the right to `length`, or to the longest, and their mask. Both are int64 (B, L)."""
    lengths = [*map(len, rows)]
    mask = np.arange(max(lengths, default=0) if length is None else length) < np.array(lengths)[:, None]
    padded = np.full(mask.shape, filler, np.int64)
    padded[mask] = np.fromiter(chain.from_iterable(rows), np.int64, sum(lengths))
    return padded, mask.astype(np.int64)


def _image_sizes(examples: list[Example], slots: int) -> Any:
    sizes = np.zeros((len(examples), slots, 2), np.int64)
    for row, example in zip(sizes, examples):
        for slot, image in enumerate(example.images):
            row[slot] = image.shape[-2:]
    return sizes


def _joined(row: list[Example]) -> Example:
    joined = Example("", [], [], [])
    for example in row:
        joined.ids += example.ids
        # A model predicts each label from the token before it, which here belongs to another example.
        joined.labels += [IGNORED, *example.labels[1:]]
        joined.images += example.images
    return joined


def _describe_row(batch: Mapping[str, Any], row: int, batcher: SlotBatcher) -> Row:
    """Takes a row apart again."""
    images = [_image(batch, row, slot) for slot in range(batch["num_images"][row])]
    if is_packed := "segment_ids" in batch:
        keys, of_token, of_image = batch["keys"][row], batch["segment_ids"][row], batch["image_segment_ids"][row]
    else:
        keys, of_token, of_image = [batch["keys"][row]], batch["attention_mask"][row], torch.ones(len(images))
    if batcher.stand_in and (batch["input_ids"][row][of_token == 0] == batcher.stand_in.ids[0]).any():
        images = []
    documents, shared = [], (batcher.encoder.tokenizer, batcher.transform)
    for segment, key in enumerate(keys, 1):
        ids, labels = (batch[name][row][of_token == segment] for name in ("input_ids", "labels"))
        own = [image for image, owner in zip(images, of_image.tolist()) if owner == segment]
        # The example's own placeholders are those that account for the most.
        readings = [_places(each, ids.tolist(), own) for each in batcher.placeholders]
        places = max(readings, key=lambda found: (len(found), sum(map(len, found))), default=[])
        documents.append(Passage(key, ids.tolist(), (labels != IGNORED).tolist(), own, places, *shared))
    return Row(None if is_packed else keys[0], documents, padding=int((of_token == 0).sum()))


def _image(batch: Mapping[str, Any], row: int, slot: int) -> torch.Tensor:
    image = batch["images"][row, slot]
    if "image_sizes" in batch:
        height, width = batch["image_sizes"][row, slot].tolist()
        image = image[..., :height, :width]
    return image.squeeze(0) if image.ndim > 3 else image


def _places(placeholders: Placeholders, ids: list[int], images: Sequence[torch.Tensor]) -> list[range]:
    """Where the images stand if the text has these placeholders, as far as that holds."""
    places, start = [], 0
    for image in images:
        wanted = placeholders.ids_at(*image.shape[-2:])
        try:
            start = ids.index(wanted[0], start)
        except (ValueError, IndexError):
            break
        if ids[start : start + len(wanted)] != wanted:
            break
        places.append(range(start, start + len(wanted)))
        start += len(wanted)
    return places
