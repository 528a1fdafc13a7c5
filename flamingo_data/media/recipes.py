"""Recognises the usual image processors: resize, centre crop, to tensor, normalise."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image

from flamingo_data.media.decoding import to_rgb
from flamingo_data.media.pixels import Crop, Normalization, resize

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_IS_CUBIC = {"bicubic": True, 3: True, "bilinear": False, 2: False}  # By torchvision's names and Pillow's numbers.
_TO_TENSOR = ("ToTensor", "MaybeToTensor")
_TO_RGB = ("_convert_to_rgb", "_convert_image_to_rgb", "MaybeConvertMode", "RGB")


@dataclass(frozen=True)
class Recipe:
    #: The short side, or height and width.
    size: int | tuple[int, int] = 224
    crop: tuple[int, int] | None = (224, 224)
    cubic: bool = True
    normalization: Normalization = Normalization(CLIP_MEAN, CLIP_STD)  # noqa: RUF009 (it is frozen)
    #: Where an odd margin puts the crop: torchvision rounds half to even, transformers rounds down.
    crop_rounds_down: bool = False
    #: Whether a call leaves out the normalisation.
    uint8: bool = False

    def __call__(self, image: Image.Image) -> torch.Tensor:
        """As an image processor of its own: (3, H, W)."""
        size, crop = self.geometry(image.height, image.width)
        pixels = torch.from_numpy(resize(np.asarray(to_rgb(image)), size, crop, cubic=self.cubic))
        return pixels if self.uint8 else self.normalization(pixels)

    def geometry(self, height: int, width: int) -> tuple[tuple[int, int], Crop]:
        """The size that an image is resized to, and the part of that which is kept."""
        if not isinstance(self.size, int):
            height, width = self.size
        elif height <= width:
            height, width = self.size, int(self.size * width / height)
        else:
            height, width = int(self.size * height / width), self.size
        kept_height, kept_width = self.crop or (height, width)
        top, left = (height - kept_height) / 2, (width - kept_width) / 2
        rounded = int if self.crop_rounds_down else round
        return (height, width), Crop(rounded(top), rounded(left), kept_height, kept_width)


def recognise(processor: Any) -> Recipe | None:
    """What `processor` claims to do, if it is of a known kind. The claim still needs checking."""
    try:
        recipe = _from_transformers(processor) if is_from_transformers(processor) else _from_steps(processor.transforms)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    if recipe is None:
        return None
    least = (recipe.size, recipe.size) if isinstance(recipe.size, int) else recipe.size
    kept = recipe.crop or least
    return recipe if kept[0] <= least[0] and kept[1] <= least[1] else None


def is_from_transformers(processor: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)


def _from_steps(transforms: Any) -> Recipe | None:
    named = [(getattr(step, "__name__", type(step).__name__), step) for step in transforms]
    steps = [("ToTensor" if name in _TO_TENSOR else name, step) for name, step in named if name not in _TO_RGB]
    names, by_name = [name for name, _ in steps], dict(steps)
    usual = [name for name in ("Resize", "CenterCrop", "ToTensor", "Normalize") if name in by_name]
    if names != usual or "ToTensor" not in names or by_name["Resize"].max_size is not None:
        return None
    scale, crop, normalize = by_name["Resize"], by_name.get("CenterCrop"), by_name.get("Normalize")
    size = [scale.size] if isinstance(scale.size, int) else list(scale.size)
    return Recipe(
        size=size[0] if len(size) == 1 else (size[0], size[1]),
        crop=(crop.size[0], crop.size[1]) if crop else None,
        cubic=_IS_CUBIC[getattr(scale.interpolation, "value", scale.interpolation)],
        normalization=_normalization(normalize.mean, normalize.std) if normalize else Normalization(),
    )


def _from_transformers(processor: Any) -> Recipe | None:
    size = _sides(processor.size)
    if not (processor.do_resize and processor.do_rescale) or set(size) not in ({"shortest_edge"}, {"height", "width"}):
        return None
    crop = _sides(processor.crop_size) if getattr(processor, "do_center_crop", None) else None
    return Recipe(
        size=size.get("shortest_edge") or (size["height"], size["width"]),
        crop=(crop["height"], crop["width"]) if crop else None,
        cubic=_IS_CUBIC[getattr(processor.resample, "value", processor.resample)],
        normalization=(
            _normalization(processor.image_mean, processor.image_std) if processor.do_normalize else Normalization()
        ),
        crop_rounds_down=True,
    )


def _sides(size: Any) -> dict[str, int]:
    return {name: side for name, side in (size if isinstance(size, dict) else vars(size)).items() if side}


def _normalization(mean: Any, std: Any) -> Normalization:
    def per_channel(value: Any) -> tuple[float, ...]:
        values = [value] if isinstance(value, (int, float)) else list(value)
        red, green, blue = values * 3 if len(values) == 1 else values
        return float(red), float(green), float(blue)

    return Normalization(per_channel(mean), per_channel(std))
