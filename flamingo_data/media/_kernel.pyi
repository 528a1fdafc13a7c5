from collections.abc import Sequence
from typing import Any

def resize(
    pixels: Any,
    size: Sequence[int],
    resized: Sequence[int],
    crop: Sequence[int],
    filter: int,
    flip: bool,
    out: Any,
    /,
) -> None: ...
def normalize(images: list[Any], scale: Sequence[float], offset: Sequence[float], out: Any, /) -> None: ...
def use_simd(wanted: bool, /) -> bool: ...
