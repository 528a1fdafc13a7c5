"""What can be said about a batch of any form, such as that of a user's own task."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from flamingo_data.common.model_folders import dtype_name
from flamingo_data.text.labels import IGNORED
from flamingo_data.tools.preview.markup import Html, SizeLimit, card, clipped, joined, tag
from flamingo_data.tools.preview.pictures import is_picture, picture
from flamingo_data.tools.preview.words import TokenRenderer

_MOST_FIELDS = 64
_DEEPEST = 6
_MOST_NUMBERS_SPELT_OUT = 8
_LEAST_PICTURE_SIDE = 8
_LONGEST_TEXT = 2000


def flatten(batch: Any) -> dict[str, Any]:
    """The batch's tensors and other leaves, under names such as `text[0]` and `meta.url`."""
    return {clipped(name or "batch", 80): leaf for name, leaf in islice(_leaves(batch, "", 0), _MOST_FIELDS)}


def _leaves(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value))
    if depth < _DEEPEST and isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}.{key}" if name else str(key), depth + 1)
    elif depth < _DEEPEST and isinstance(value, (list, tuple)) and _holds_fields(value, is_batch=not depth):
        for index, item in enumerate(value):
            yield from _leaves(item, f"{name}[{index}]", depth + 1)
    else:
        yield name, value


def _holds_fields(items: Any, is_batch: bool) -> bool:
    """Whether a list holds tensors or mappings, and not one plain value for each row."""
    containers = (torch.Tensor, Mapping, list, tuple) if is_batch else (torch.Tensor, Mapping)
    return any(isinstance(item, containers) for item in items)


def describe(leaf: Any) -> dict[str, Any]:
    """Plain data: `type`, `shape`, and for real numbers `range` and the count of `non_finite` ones."""
    if not isinstance(leaf, torch.Tensor):
        return {"type": type(leaf).__name__, "shape": [len(leaf)] if isinstance(leaf, (list, tuple)) else []}
    facts: dict[str, Any] = {"type": dtype_name(leaf.dtype), "shape": list(leaf.shape)}
    if leaf.is_floating_point():
        finite = (leaf := leaf if leaf.element_size() > 1 else leaf.float()).isfinite()
        if non_finite := leaf.numel() - int(finite.count_nonzero()):
            facts["non_finite"], leaf = non_finite, leaf[finite]
    if leaf.numel() and not leaf.is_complex():
        values = leaf if leaf.is_floating_point() or leaf.dtype == torch.uint8 else leaf.long()
        facts["range"] = [values.min().item(), values.max().item()]
    return facts


def worded(facts: Mapping[str, Any]) -> tuple[str, str]:
    """What `describe` returned, as two texts: the shape, and the type with the range."""
    ends = [f"{end:.3g}" if isinstance(end, float) else str(end) for end in facts.get("range", ())]
    span = f"all {ends[0]}" if len(set(facts.get("range", ()))) == 1 else " to ".join(ends)
    non_finite = f"{facts['non_finite']:,} not finite" if "non_finite" in facts else ""
    return str(tuple(facts["shape"])), ", ".join(filter(None, [facts["type"], span, non_finite]))


class FieldRenderer:
    """Shows a batch that its task does not describe: a card for each row, with the fields that have an entry for it."""

    def __init__(self, tokenizer: Any, size_limit: SizeLimit) -> None:
        self._size_limit, self._vocabulary = size_limit, len(tokenizer) if hasattr(tokenizer, "get_vocab") else 0
        self._words = TokenRenderer(tokenizer, size_limit) if self._vocabulary else None

    def rows(self, batch: Any) -> Iterator[Html]:
        fields, count = flatten(batch), count_rows(batch)
        for row in range(count):
            own = {name: leaf[row] for name, leaf in fields.items() if _length(leaf) == count}
            key = next((own.pop(name) for name in ("keys", "key", "__key__") if name in own), f"row {row + 1}")
            entries = (joined([tag("dt", name), tag("dd", self._value(name, own))]) for name in own)
            yield card(key, [], tag("dl.fields", self._size_limit.fill(entries)))

    def _value(self, name: str, row: Mapping[str, Any]) -> Html:
        value = row[name]
        if not isinstance(value, torch.Tensor):
            text = value if isinstance(value, str) else reprlib.repr(value)
            return tag("p.text", clipped(text, _LONGEST_TEXT), dir="auto")
        if is_picture(value) and min(value.shape[1:]) >= _LEAST_PICTURE_SIDE:
            return tag("figure", picture(value))
        if name == "input_ids" and (decoded := self._decoded(value, row)):
            return decoded
        if value.numel() <= _MOST_NUMBERS_SPELT_OUT:
            numbers = value.flatten().tolist()
            return tag("code", ", ".join(f"{each:.4g}" if isinstance(each, float) else str(each) for each in numbers))
        return tag("code", " ".join(worded(describe(value))))

    def _decoded(self, ids: torch.Tensor, row: Mapping[str, Any]) -> Html | None:
        """Where the names and shapes are those of transformers."""
        if not (self._words and ids.ndim == 1 and ids.dtype in (torch.int32, torch.int64)):
            return None
        alike = {name: value for name, value in row.items() if getattr(value, "shape", None) == ids.shape}
        real = alike.get("attention_mask", torch.ones_like(ids)).bool()
        losses = (alike["labels"][real] != IGNORED).tolist() if "labels" in alike else None
        kept = ids[real].tolist()
        return self._words.text(kept, losses) if all(0 <= each < self._vocabulary for each in kept) else None


def count_rows(batch: Any) -> int:
    """The length that most fields have."""
    lengths = [length for leaf in flatten(batch).values() if (length := _length(leaf))]
    return max(lengths, key=lengths.count, default=0)


def _length(leaf: Any) -> int:
    return len(leaf) if isinstance(leaf, (list, tuple)) or (isinstance(leaf, torch.Tensor) and leaf.ndim) else 0
