"""Examples as the keywords of a transformers model."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from flamingo_data.formats.processor.packing.positions import Rotary
from flamingo_data.formats.processor.stand_ins import kinds_in
from flamingo_data.formats.processor.videos.fused import ClipPatches
from flamingo_data.formats.processor.writer import ModelExample
from flamingo_data.formats.stand_ins import find_place
from flamingo_data.media.families import Family
from flamingo_data.text.labels import IGNORED

Rows = Sequence[Sequence[ModelExample]]


@dataclass
class Collator:
    family: Family | None
    pad_id: int
    #: For each field such as `token_type_ids`, the tokens whose value is not 0.
    token_types: Mapping[str, Mapping[int, int]]
    #: The one of those that the model looks up by position, if any.
    types_by_position: str | None
    #: By kind of media, what a batch without any gets in its padding.
    stand_ins: Mapping[str, ModelExample] = field(default_factory=dict)

    def lacking(self, examples: Sequence[ModelExample]) -> list[str]:
        """The kinds for which a batch of these examples gets a stand-in."""
        present = kinds_in(examples) if self.stand_ins else ()
        return [kind for kind in self.stand_ins if kind not in present]

    def padded(self, examples: Sequence[ModelExample]) -> dict[str, Any]:
        fields = self._fields([[example] for example in examples])
        mask = np.arange(fields["input_ids"].shape[1]) < np.array([[len(example.ids)] for example in examples])
        return {**fields, "attention_mask": mask.astype(np.int64)}

    def packed(self, rows: Rows, length: int, rotary: Rotary | None) -> dict[str, Any]:
        """Models keep attention within each run of positions, but only without a mask and without a cache."""
        fields = self._fields(rows, length)
        length = fields["input_ids"].shape[1]
        # A row's padding is one more sequence. At position 0 throughout, it would be many.
        sizes = [[*(len(each.ids) for each in row), length - sum(len(each.ids) for each in row)] for row in rows]
        flat = np.array([size for row in sizes for size in row if size])
        positions = np.concatenate([np.arange(size) for size in flat]).reshape(len(rows), length)
        # A model predicts each label from the token before it, which here belongs to another example.
        fields["labels"][positions == 0] = IGNORED
        if rotary:
            positions = np.concatenate([positions[None], rotary.positions(fields, flat)])
        elif name := self.types_by_position:
            positions, fields[name] = _indexing_positions(fields[name], flat)
        ends = np.cumsum([0, *flat], dtype=np.int32)
        # Attention passes over `seq_idx`. A convolution along the row restarts by it, or raises if it cannot.
        numbers = np.repeat(np.arange(len(flat), dtype=np.int32), flat).reshape(len(rows), length)
        sequences = {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "seq_idx": numbers}
        longest = {"max_length_q": int(flat.max()), "max_length_k": int(flat.max())}
        return {**fields, "position_ids": positions, **sequences, **longest, "use_cache": False}

    def _fields(self, rows: Rows, length: int | None = None) -> dict[str, Any]:
        """Padded to `length` or to the longest row, and further if the stand-ins need it."""
        stand_ins = [self.stand_ins[kind] for kind in self.lacking([example for row in rows for example in row])]
        lengths = [sum(len(example.ids) for example in row) for row in rows]
        host, _, length = find_place(lengths, sum(len(each.ids) for each in stand_ins), length)
        rows = [[*row, *stand_ins] if number == host else row for number, row in enumerate(rows)]
        ids, labels = (np.full((len(rows), length), filler, np.int64) for filler in (self.pad_id, IGNORED))
        called = defaultdict(list)
        for number, row in enumerate(rows):
            start = 0
            for example in row:
                place = number, slice(start, start := start + len(example.ids))
                ids[place], labels[place] = example.ids, example.labels
                for name, value in (item for fields in example.fields for item in fields.items()):
                    called[name].append(value)
        fields: dict[str, Any] = {"input_ids": ids, "labels": labels}
        for name, values in self.token_types.items():
            fields[name] = sum(((ids == token) * value for token, value in values.items()), np.zeros_like(ids))
        rendered = [[example.rendered for example in row] for row in rows]
        if self.family and any(map(any, rendered)):
            fields.update(self.family.fields(rendered))
        return {**fields, **{name: _joined(values) for name, values in called.items()}}


def as_model_inputs(fields: Mapping[str, Any]) -> Any:
    """What processors return: a mapping of tensors that has `to(device)`."""
    from flamingo_data.formats.processor.inputs import ModelInputs

    return ModelInputs({k: torch.from_numpy(v) if isinstance(v, np.ndarray) else v for k, v in fields.items()})


def _indexing_positions(types: NDArray[np.int64], lengths: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Gemma's sliding layers look a token's type up by its position, and let an image's tokens see ahead.

    With positions that restart, every example would get the first one's images, and see its own answers there.
    So the types are given twice, and examples point into the two copies in turn. Only distances matter to the model.
    """
    length = types.shape[1]
    copies = np.repeat(np.arange(len(lengths)) % 2, lengths).reshape(types.shape)
    return np.arange(length) + length * (copies != copies[:, :1]), np.tile(types, 2)


def _joined(arrays: Sequence[Any]) -> Any:
    """Along the first axis, with zeros to even out the others, as processors pad."""
    if isinstance(arrays[0], ClipPatches):
        return ClipPatches.joined(arrays)
    _, *shape = map(max, zip(*(array.shape for array in arrays)))
    out, start = np.zeros((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
    for array in arrays:
        out[(slice(start, start := start + len(array)), *map(slice, array.shape[1:]))] = array
    return out
