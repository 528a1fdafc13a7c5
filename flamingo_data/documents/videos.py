"""What a record says of a video: where it lies, and which of it the model is to see."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple

from flamingo_data.documents.record import JsonFields
from flamingo_data.documents.vocabulary import CLIP_END, CLIP_START
from flamingo_data.errors import BadSample
from flamingo_data.sources.records import StoredFile
from flamingo_data.sources.rows.cells import as_number, is_missing

BOUNDS = {"start": CLIP_START, "end": CLIP_END}
_RATES = {"fps": ("fps",), "sample_fps": ("sample_fps",)}
_COUNTS = {
    "nframes": ("nframes", "num_frames"),
    **{name: (name,) for name in ("min_frames", "max_frames", "min_pixels", "max_pixels", "total_pixels")},
    **{name: (name,) for name in ("resized_height", "resized_width")},
}
# Past these, a number is a mistake, and would cost memory before any limit could refuse it.
_MOST = {"nframes": 100_000, "resized_height": 2**14, "resized_width": 2**14, "min_pixels": 2**28}
_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d{1,2}(?:[.,]\d+)?)")


class ClipRequest(NamedTuple):
    """Which frames of a video a record asks for, and how large. The names are those of `qwen-vl-utils`."""

    start: float = 0.0
    end: float = math.inf
    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    #: The rate of frames that are files of their own.
    sample_fps: float | None = None
    #: Of one frame.
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None

    @property
    def size(self) -> tuple[int, int] | None:
        return (self.resized_height, self.resized_width) if self.resized_height and self.resized_width else None

    def most_pixels(self, steps: int) -> float:
        """For each frame. Frames that the model takes together count once in `total_pixels`."""
        return min(self.max_pixels or math.inf, (self.total_pixels or math.inf) / steps)


class VideoReference(NamedTuple):
    request: ClipRequest = ClipRequest()
    #: The record's own `fps`, which counts for frames that have no rate of their own.
    stated_fps: float | None = None
    #: What reads each frame, if the record lists them.
    frames: Sequence[Callable[[], bytes]] = ()
    #: It may be too long to read whole, or be a folder of frames.
    file: StoredFile | None = None


def read_wishes(fields: JsonFields) -> Mapping[str, Any]:
    """Those fields of a `ClipRequest` that a part sets."""
    wishes = {}
    for key, names in {**BOUNDS, **_RATES, **_COUNTS}.items():
        if (name := fields.name_of(*names)) and not is_missing(value := fields.take(name)):
            wishes[key] = as_seconds(name, value) if key in BOUNDS else as_positive(key, value)
    if ("resized_height" in wishes) != ("resized_width" in wishes):
        raise BadSample("bad_field", "a video needs both of 'resized_height' and 'resized_width', or neither")
    return wishes


def as_seconds(name: str, value: Any) -> float:
    """A number, or a time such as `01:02:03.5`."""
    if clock := isinstance(value, str) and _CLOCK.fullmatch(value.strip()):
        return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
    if type(seconds := as_number(value)) not in (int, float) or not 0 <= seconds < 1e9:
        detail = f"{name!r} must be seconds into its video, not {reprlib.repr(value)}; if it is not, 'ignore' it"
        raise BadSample("bad_field", detail)
    return float(seconds)


def as_positive(key: str, value: Any) -> Any:
    number, most = as_number(value, whole=key in _COUNTS), _MOST.get(key, 10**15)
    if type(number) not in ((int,) if key in _COUNTS else (int, float)) or not 1e-6 <= number <= most:
        kind = "a whole number" if key in _COUNTS else "a number"
        bound = f" and at most {most:,}" if key in _MOST else ""
        raise BadSample("bad_field", f"a video's {key!r} must be {kind} over 0{bound}, not {reprlib.repr(value)}")
    return number
