"""A decoded video frame as 8-bit RGB, by what its tags say of its colours."""

from __future__ import annotations

import struct
from typing import Any

from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.tone_mapping import BT2020, UNSPECIFIED, USUAL_PEAK_NITS, Colours, to_sdr

# FFmpeg converts none of these to RGB. Its older versions take them for BT.601, and give wrong colours.
_UNCONVERTIBLE_MATRICES = {
    8: "YCgCo",
    10: "BT.2020 constant luminance",
    11: "SMPTE 2085",
    12: "chroma-derived",
    13: "chroma-derived constant luminance",
    14: "ICtCp",
    15: "IPT-C2",
    16: "YCgCo-Re",
    17: "YCgCo-Ro",
}
_UNCONVERTIBLE_TRANSFERS = {9: "logarithmic", 10: "logarithmic", 17: "SMPTE 428"}
_UNCONVERTIBLE_PRIMARIES = {10: "CIE XYZ"}
# Dolby Vision that other players can show, as a phone's, has the plain codec's tag and states HLG or PQ.
_DOLBY_VISION_TAGS = ("dvh1", "dvhe")
# Encoders write zeros and other stand-ins where they don't know.
_LEAST_PEAK_NITS, _MOST_PEAK_NITS = 100, 10000
_FULL_RANGE = 2


class RgbConverter:
    """Converts one decoder's frames to RGB. Make it before decoding, which overwrites the container's colour tags."""

    def __init__(self, av: Any, decoder: Any) -> None:
        self._decoder, self._stated = decoder, (decoder.color_trc, decoder.color_primaries)
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._is_old = int(av.__version__.partition(".")[0]) < 17

    def check(self, first_frame: Any) -> None:
        """Raise `BadSample` if the clip's colours cannot be converted."""
        if self._colours(first_frame).transfer == UNSPECIFIED and self._is_dolby_vision(first_frame):
            raise _unsupported("Dolby Vision's own")

    def _colours(self, frame: Any) -> Colours:
        """The transfer and primaries of the frame that was just decoded. Raises `BadSample` if they are unsupported."""
        decoded = self._decoder.color_trc, self._decoder.color_primaries
        transfer, primaries = (int(old if new == UNSPECIFIED else new) for old, new in zip(self._stated, decoded))
        name = _UNCONVERTIBLE_MATRICES.get(int(frame.colorspace))
        name = name or _UNCONVERTIBLE_TRANSFERS.get(transfer) or _UNCONVERTIBLE_PRIMARIES.get(primaries)
        if name:
            raise _unsupported(name)
        return Colours(transfer, primaries)

    def __call__(self, frame: Any, height: int, width: int, peak: float) -> Pixels:
        """The frame as (height, width, 3) RGB. `peak` is the clip's brightest light, in nits."""
        colours = self._colours(frame)
        if colours.is_hdr and frame.colorspace == UNSPECIFIED:
            frame.colorspace = BT2020
        # Old versions heed a frame's colour space only if it differs from the one asked for, and its range if told.
        # New ones would start a thread per core for each clip.
        options = {"dst_colorspace": "ITU601", "src_color_range": frame.color_range} if self._is_old else {"threads": 1}
        layout = "rgb24" if colours.is_ordinary else "gbrp16le"
        pixels = self._reformatter.reformat(frame, width=width, height=height, format=layout, **options).to_ndarray()
        if colours.is_ordinary:
            return pixels
        # FFmpeg widens values with zeros, so its white stays a little below 65,535.
        bits = frame.format.components[0].bits if frame.color_range == _FULL_RANGE else 8
        return to_sdr(pixels, colours._replace(peak_nits=peak), 2**16 - 2 ** max(0, 16 - bits))

    def _is_dolby_vision(self, frame: Any) -> bool:
        if self._decoder.name != "hevc":
            return False
        return self._decoder.codec_tag in _DOLBY_VISION_TAGS or frame.side_data.get("DOVI_RPU_BUFFER") is not None


def _unsupported(name: str) -> BadSample:
    return BadSample("unsupported_colour_space", f"its colour space is {name}; convert the clip to BT.709")


def peak_nits(frame: Any) -> float:
    """The brightest light in a clip, as its first frame states it: that of the content, or else of its monitor."""
    peaks = []
    if (content := frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        peaks.append(struct.unpack_from("I", bytes(content))[0])
    if (monitor := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        numerator, denominator = struct.unpack_from("72x2i", bytes(monitor))  # After eight coordinates and the black.
        peaks.append(numerator / (denominator or 1))
    return next((float(peak) for peak in peaks if _LEAST_PEAK_NITS <= peak <= _MOST_PEAK_NITS), USUAL_PEAK_NITS)
