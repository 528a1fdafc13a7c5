"""The settings that fix the order of samples, as flat fields so that a mismatch can be named."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data.order.mixing import shares_of, turning_points, weight_at

Fields = dict[str, Any]

_OF_THE_LOADER = ("seed", "resampled", "epoch_mode", "window_samples", "window_bytes", "packing", "weights", "mix_by")
_OF_A_LATER_SOURCE = re.compile(r"sources\[(\d+)\]\.(.*)", re.DOTALL)


def flat_fingerprint(settings: Mapping[str, Any], sources: Sequence[Mapping[str, Any]]) -> Fields:
    fields = dict(settings)
    for index, own in enumerate(sources):
        fields.update({f"sources[{index}].{name}" if index else name: value for name, value in own.items()})
    return {name: _scalar(value) for name, value in fields.items()}


def split_fingerprint(fields: Mapping[str, Any]) -> tuple[Fields, list[Fields]]:
    """The loader's own fields, and each source's."""
    settings, sources = {}, dict[int, Fields]()
    for name, value in fields.items():
        if name in _OF_THE_LOADER:
            settings[name] = value
        else:
            match = _OF_A_LATER_SOURCE.fullmatch(name)
            sources.setdefault(int(match[1]) if match else 0, {})[match[2] if match else name] = value
    return settings, [sources[index] for index in range(len(sources))]


def mixture_of(weights: str | None) -> dict[int, list[int]]:
    """The sources' shares at each turning point of the field `weights`, so that 3:1 equals 0.75:0.25."""
    given = [
        {int(step): value for step, value in weight.items()} if isinstance(weight, dict) else weight
        for weight in json.loads(weights or "[1]")
    ]
    return {step: shares_of([weight_at(weight, step) for weight in given]) for step in turning_points(given)}


def _scalar(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    return json.dumps(value, sort_keys=True, default=str)
