"""Takes a model's batch apart again, for a preview."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import torch

from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.descriptions import Passage, Row
from flamingo_data.formats.processor.adapter import Adapter
from flamingo_data.formats.processor.batches import Collator
from flamingo_data.formats.processor.videos.fused import as_bytes
from flamingo_data.text.labels import IGNORED

_Pictures = Iterator[tuple[torch.Tensor, int]]


def describe(batch: Mapping[str, Any], adapter: Adapter, collator: Collator) -> list[Row]:
    """The batch has no keys, so neither have its rows."""
    rows, pictures, is_packed = [], _pictures(batch, adapter), "attention_mask" not in batch
    in_padding = {collator.pad_id, *(token for each in collator.stand_ins.values() for token in each.ids.tolist())}
    for number, (ids, labels) in enumerate(zip(batch["input_ids"].tolist(), batch["labels"].tolist())):
        documents = []
        for start, end in _sequences(batch, number):
            losses = [label != IGNORED for label in labels[start:end]]
            if any(losses) or not in_padding.issuperset(ids[start:end]):
                documents.append(_document(ids[start:end], losses, pictures, adapter))
        rows.append(Row(None if is_packed else "", documents, padding=len(ids) - sum(len(d.ids) for d in documents)))
    return rows


def _sequences(batch: Mapping[str, Any], row: int) -> Iterator[tuple[int, int]]:
    if "attention_mask" in batch:
        return zip([0], [int(batch["attention_mask"][row].sum())])
    length = batch["input_ids"].shape[1]
    edges = [edge for edge in (batch["cu_seq_lens_q"] - row * length).tolist() if 0 <= edge <= length]
    return zip(edges, edges[1:])


def _pictures(batch: Mapping[str, Any], adapter: Adapter) -> dict[str, _Pictures]:
    """By the kinds whose layout is known. A video has one for each step in time."""
    pictures: dict[str, _Pictures] = {}
    if (family := adapter.family) and "pixel_values" in batch:
        pictures[IMAGE] = ((as_bytes(image, family.normalization), tokens) for image, tokens in family.read_back(batch))
    if "pixel_values_videos" in batch and (frames := adapter.writer.expander.videos.path.read_back(batch)):
        pictures[VIDEO] = frames
    return pictures


def _document(ids: list[int], losses: list[bool], pictures: Mapping[str, _Pictures], adapter: Adapter) -> Passage:
    """What the processor itself made has no picture, since its layout is not known."""
    found: list[tuple[range, torch.Tensor | None]] = []
    for kind, token in adapter.visual_ids.items():
        spots = [place for place, each in enumerate(ids) if each == token]
        while spots and kind in pictures:
            picture, count = next(pictures[kind])
            found.append((range(spots[0], spots[count - 1] + 1), picture))
            del spots[:count]
        for _, group in groupby(enumerate(spots), lambda pair: pair[1] - pair[0]):
            run = [place for _, place in group]
            found.append((range(run[0], run[-1] + 1), None))
    found.sort(key=lambda pair: pair[0].start)
    images, places = [picture for _, picture in found], [place for place, _ in found]
    return Passage("", ids, losses, images, places, adapter.encoder.tokenizer, None)
