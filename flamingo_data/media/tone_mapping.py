"""HDR and wide-gamut pixels as those of ordinary video: BT.709's primaries, for a display with a gamma of 2.4.

Light is scaled so that HDR's reference white of 203 nits (ITU-R BT.2408) is white. The curve of ITU-R BT.2390 then
leaves shadows and mid-tones as they are, and rolls the highlights off. No frame's content has a say in the curve, so
a clip does not flicker. Transfers and primaries go by their numbers in ITU-T H.273, as files give them.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BT709, UNSPECIFIED, LINEAR, BT2020, PQ, HLG = 1, 2, 8, 9, 16, 18
#: HLG's nominal peak, and the usual one of PQ.
USUAL_PEAK_NITS = 1000.0

_WHITE_NITS, _PQ_NITS, _GAMMA = 203.0, 10000.0, 2.4
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_A, _HLG_B, _HLG_C, _HLG_GAMMA = 0.17883277, 0.28466892, 0.55991073, 1.2
_D65 = (0.3127, 0.3290)
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
#: The (x, y) of red, green and blue. Those of older television are close to BT.709's, and pass for them.
_PRIMARIES = {
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    11: _P3,  # The cinema's, whose white a viewer takes for white too.
    12: _P3,
}
_TOP = 65535
_PIXELS_AT_ONCE = 1 << 14  # So that the floats stay in the processor's cache.


class Colours(NamedTuple):
    """What a picture's numbers stand for."""

    transfer: int = UNSPECIFIED
    primaries: int = UNSPECIFIED
    #: The brightest light in a PQ picture.
    peak_nits: float = USUAL_PEAK_NITS

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)

    @property
    def is_ordinary(self) -> bool:
        return not (
            self.is_hdr or self.transfer == LINEAR or (self.primaries in _PRIMARIES and self.primaries != BT709)
        )


def to_sdr(pixels: NDArray[Any], colours: Colours, full_scale: int = 255) -> NDArray[np.uint8]:
    """From (H, W, 3) RGB in whole numbers from 0 to `full_scale`."""
    primaries = colours.primaries if colours.primaries in _PRIMARIES else BT2020 if colours.is_hdr else BT709
    to_xyz = _to_xyz(primaries)
    to_709, to_luminance = np.linalg.solve(_to_xyz(BT709), to_xyz).astype(np.float32), to_xyz[1].astype(np.float32)
    light_of = _light_table(colours.transfer, full_scale)
    peak = (colours.peak_nits if colours.transfer == PQ else USUAL_PEAK_NITS) / _WHITE_NITS
    out, rows = np.empty(pixels.shape, np.uint8), max(1, _PIXELS_AT_ONCE // pixels.shape[1])
    for top in range(0, len(pixels), rows):
        light = light_of.take(pixels[top : top + rows].transpose(2, 0, 1), mode="clip")
        if colours.transfer == HLG:  # It holds the scene's light, which a display shows with more contrast.
            light *= _look_up(_hlg_gains(), _mixed(light, to_luminance))
        light = np.stack([_mixed(light, weights) for weights in to_709])
        if colours.is_hdr and peak > 1:  # One gain for the three channels keeps the hue.
            brightest = light.max(axis=0)
            light *= _look_up(_roll_off_gains(peak), brightest / np.float32(peak))
            light /= np.maximum(brightest / np.float32(peak), 1)
        out[top : top + rows] = _look_up(_byte_table(), light).transpose(1, 2, 0)
    return out


def _mixed(light: NDArray[np.float32], weights: NDArray[np.float32]) -> NDArray[np.float32]:
    """Not a matrix product, whose rounding may depend on the number of threads."""
    return light[0] * weights[0] + light[1] * weights[1] + light[2] * weights[2]


def _look_up(table: NDArray[Any], values: NDArray[np.float32]) -> NDArray[Any]:
    """Values are clipped to [0, 1]. Tables go by their square root, which gives the shadows more entries."""
    return table.take((np.sqrt(values.clip(0, 1)) * np.float32(_TOP) + np.float32(0.5)).astype(np.intp), mode="clip")


def _table_inputs() -> NDArray[np.float64]:
    return np.maximum(np.linspace(0, 1, _TOP + 1) ** 2, 1e-12)


@lru_cache
def _byte_table() -> NDArray[np.uint8]:
    return np.rint(255 * _table_inputs() ** (1 / _GAMMA)).astype(np.uint8)


@lru_cache
def _hlg_gains() -> NDArray[np.float32]:
    return (USUAL_PEAK_NITS / _WHITE_NITS * _table_inputs() ** (_HLG_GAMMA - 1)).astype(np.float32)


@lru_cache(maxsize=32)
def _roll_off_gains(peak: float) -> NDArray[np.float32]:
    """BT.2390's curve, as a factor for each share of the peak. Above a knee it is a Hermite spline, in PQ's units."""
    nits = _table_inputs() * peak * _WHITE_NITS
    top = _pq_signal(nits[-1])
    signal, white = _pq_signal(nits) / top, _pq_signal(_WHITE_NITS) / top
    knee = 1.5 * white - 0.5
    t = (signal - knee) / (1 - knee)
    spline = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * white
    return np.where(t > 0, _pq_nits(spline.clip(0, 1) * top) / nits, 1).astype(np.float32)


@lru_cache
def _light_table(transfer: int, full_scale: int) -> NDArray[np.float32]:
    """The light for each value of a pixel. White is 1, but for HLG the peak is."""
    signal = np.linspace(0, 1, full_scale + 1)
    if transfer == PQ:
        light = _pq_nits(signal) / _WHITE_NITS
    elif transfer == HLG:
        light = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    else:
        light = signal if transfer == LINEAR else signal**_GAMMA
    return light.astype(np.float32)


def _pq_nits(signal: Any) -> Any:
    power = signal ** (1 / _M2)
    return _PQ_NITS * (np.maximum(power - _C1, 0) / (_C2 - _C3 * power)) ** (1 / _M1)


def _pq_signal(nits: Any) -> Any:
    power = (nits / _PQ_NITS) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


@lru_cache
def _to_xyz(primaries: int) -> NDArray[np.float64]:
    *columns, white = (np.array([x, y, 1 - x - y]) / y for x, y in (*_PRIMARIES[primaries], _D65))
    matrix = np.column_stack(columns)
    return matrix * np.linalg.solve(matrix, white)
