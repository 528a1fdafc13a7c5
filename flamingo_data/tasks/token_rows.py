"""Takes a batch of text with images apart again, for `Task.describe`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from flamingo_data.descriptions import Document, Row
from flamingo_data.text.labels import IGNORED

if TYPE_CHECKING:
    from flamingo_data.tasks.tokens import TokenTask


def describe_row(batch: Mapping[str, Any], row: int, tasks: Sequence[TokenTask]) -> Row:
    """`tasks` are those of all sources, whose placeholders may differ."""
    images = [_image(batch, row, slot) for slot in range(batch["num_images"][row])]
    if is_packed := "segment_ids" in batch:
        keys, of_token, of_image = batch["keys"][row], batch["segment_ids"][row], batch["image_segment_ids"][row]
    else:
        keys, of_token, of_image = [batch["keys"][row]], batch["attention_mask"][row], torch.ones(len(images))
    documents, shared = [], (tasks[0].encoder.tokenizer, tasks[0].transform)
    for segment, key in enumerate(keys, 1):
        ids, labels = (batch[name][row][of_token == segment] for name in ("input_ids", "labels"))
        own = [image for image, owner in zip(images, of_image.tolist()) if owner == segment]
        # The example's own task is the one whose placeholders account for the most.
        readings = [_places(task, ids.tolist(), own) for task in tasks]
        places = max(readings, key=lambda found: (len(found), sum(map(len, found))))
        documents.append(Document(key, ids.tolist(), (labels != IGNORED).tolist(), own, places, *shared))
    return Row(None if is_packed else keys[0], documents, padding=int((of_token == 0).sum()))


def _image(batch: Mapping[str, Any], row: int, slot: int) -> torch.Tensor:
    image = batch["images"][row, slot]
    if "image_sizes" in batch:
        height, width = batch["image_sizes"][row, slot].tolist()
        image = image[..., :height, :width]
    return image.squeeze(0) if image.ndim > 3 else image


def _places(task: TokenTask, ids: list[int], images: Sequence[torch.Tensor]) -> list[range]:
    """Where the images stand if `task` wrote the text, as far as that holds."""
    places, start = [], 0
    for image in images:
        wanted = task.image_token_ids(*image.shape[-2:])
        try:
            start = ids.index(wanted[0], start)
        except (ValueError, IndexError):
            break
        if ids[start : start + len(wanted)] != wanted:
            break
        places.append(range(start, start + len(wanted)))
        start += len(wanted)
    return places
