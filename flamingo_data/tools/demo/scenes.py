"""A coloured shape above a landscape, as a picture and in words. No word is made false by a flip or a centre crop."""

from __future__ import annotations

import functools
import io
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageChops, ImageColor, ImageDraw

from flamingo_data.common.randomness import permutation, uniform

T = TypeVar("T")
Point = tuple[float, float]

WIDTH, HEIGHT = 288, 224
_OVERSAMPLING = 2  # Pillow draws without antialiasing.


def _ring(corners: int, *radii: float) -> list[Point]:
    angles = [2 * math.pi * corner / corners for corner in range(corners)]
    return [(r * math.sin(angle), -r * math.cos(angle)) for angle, r in zip(angles, radii * corners)]


def _heart() -> list[Point]:
    angles = [2 * math.pi * step / 60 for step in range(60)]
    heights = [sum(w * math.cos(n * angle) for n, w in enumerate((13, -5, -2, -1), 1)) for angle in angles]
    return [(math.sin(angle) ** 3, -height / 16 - 0.1) for angle, height in zip(angles, heights)]


SHAPES: dict[str, list[Point]] = {
    "circle": _ring(60, 0.9),
    "square": [(-0.78, -0.78), (0.78, -0.78), (0.78, 0.78), (-0.78, 0.78)],
    "triangle": [(0, -0.9), (1, 0.8), (-1, 0.8)],
    "star": _ring(10, 1.1, 0.5),
    "heart": _heart(),
}
COLOURS = {
    "red": "#e5383b",
    "yellow": "#ffd60a",
    "green": "#2fbf57",
    "blue": "#2563eb",
    "purple": "#9333ea",
    "black": "#16161a",
}
#: The top of the sky, the horizon, and how far the land takes on the top's colour.
TIMES = {
    "at noon": ("#7cc4f4", "#e3f5fd", 0.0),
    "at sunset": ("#b983b8", "#ffd29a", 0.2),
    "at night": ("#131c42", "#3f4f8f", 0.45),
}
#: The far and the near colour, and the height and number of the ridges.
PLACES = {
    "the hills": ("#9bd37a", "#3f9552", 0.05, 1.4),
    "the desert": ("#f6d9a0", "#dd9f54", 0.025, 0.9),
    "the sea": ("#5bc0dc", "#1b73ad", 0.009, 8.0),
    "the snow": ("#cfdeee", "#ffffff", 0.035, 2.1),
}


def pick(options: Sequence[T], *key: object) -> T:
    return options[int(uniform("demo", *key) * len(options))]


class Scene(NamedTuple):
    name: str
    colour: str
    shape: str
    place: str
    time: str

    @classmethod
    def named(cls, name: str) -> Scene:
        """Always the same scene for one name."""
        choices = list(COLOURS), list(SHAPES), list(PLACES), list(TIMES)
        return cls(name, *(pick(words, name, number) for number, words in enumerate(choices)))

    def __str__(self) -> str:
        return f"{self.colour} {self.shape} above {self.place} {self.time}"

    def jpeg(self) -> bytes:
        """Larger than the 11 kB below which an MMC4 image is ignored."""
        width, height = WIDTH * _OVERSAMPLING, HEIGHT * _OVERSAMPLING
        image = _sky(self.time).resize((width, height), Image.Resampling.NEAREST)
        pen = ImageDraw.Draw(image)
        if self.time == "at night":
            for star in range(24):
                x, y = self._between(0, width, "star x", star), self._between(0, 0.6 * height, "star y", star)
                pen.ellipse((x, y, x + 3, y + 3), "#dfe6ff")
        self._draw_land(pen, width, height)
        x, y = self._between(0.38, 0.62, "x") * width, self._between(0.32, 0.4, "y") * height
        radius = self._between(0.19, 0.25, "radius") * height
        outline = [(x + radius * across, y + radius * down) for across, down in SHAPES[self.shape]]
        pen.polygon(outline, COLOURS[self.colour])
        pen.line(outline + outline[:2], "white", 3 * _OVERSAMPLING, joint="curve")
        file = io.BytesIO()
        ImageChops.subtract(image.reduce(_OVERSAMPLING), _grain()).save(file, "JPEG", quality=95)
        return file.getvalue()

    def _draw_land(self, pen: ImageDraw.ImageDraw, width: int, height: int) -> None:
        far, near, swell, ridges = PLACES[self.place]
        sky, _, dusk = TIMES[self.time]
        for layer, level in enumerate((0.7, 0.79, 0.89)):
            phase = self._between(0, 1, "ridge", layer)
            ridge = [
                (x, height * (level + swell * math.sin(2 * math.pi * (phase + ridges * x / width))))
                for x in range(0, width + 1, 6)
            ]
            pen.polygon([*ridge, (width, height), (0, height)], _mix(_mix(far, near, layer / 2), sky, dusk))

    def _between(self, low: float, high: float, *purpose: object) -> float:
        return low + (high - low) * uniform("demo", self.name, *purpose)


def _mix(first: str, second: str, share: float) -> str:
    pairs = zip(ImageColor.getrgb(first), ImageColor.getrgb(second))
    return "#" + bytes(round(a + (b - a) * share) for a, b in pairs).hex()


@functools.cache
def _sky(time: str) -> Image.Image:
    top, horizon, _ = TIMES[time]
    column = Image.new("RGB", (1, HEIGHT))
    for y in range(HEIGHT):
        column.putpixel((0, y), ImageColor.getrgb(_mix(top, horizon, min(1, y / (0.7 * HEIGHT)))))
    return column


@functools.cache
def _grain() -> Image.Image:
    """Too faint to see, but it keeps a JPEG from becoming as small as an icon."""
    levels = (permutation(HEIGHT * WIDTH, "demo grain") % 6).astype(np.uint8)
    return Image.fromarray(levels.reshape(HEIGHT, WIDTH)).convert("RGB")
