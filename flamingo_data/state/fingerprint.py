"""What fixes the order of samples, as flat fields so that a mismatch can be named."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any


def flat_fingerprint(settings: Mapping[str, Any], sources: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    fields = dict(settings)
    for index, own in enumerate(sources):
        fields.update({f"sources[{index}].{name}" if index else name: value for name, value in own.items()})
    return {name: _scalar(value) for name, value in fields.items()}


def _scalar(value: Any) -> Any:
    if value is None or type(value) in (bool, int, float, str):
        return value
    return json.dumps(value, sort_keys=True, default=str)
