"""Recognises the usual image processors: resize, crop, flip, to tensor, normalise."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image

from flamingo_data.media.crops import RandomArea, RandomPlace, anywhere, draws
from flamingo_data.media.decoding import to_rgb
from flamingo_data.media.pixels import Crop, Filter, Normalization, View
from flamingo_data.media.seeding import next_seed

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)

_IS_CUBIC = {"bicubic": True, 3: True, "bilinear": False, 2: False}  # By torchvision's names and Pillow's numbers.
_TO_TENSOR = ("ToTensor", "MaybeToTensor", "ToDtype", "ConvertImageDtype")
_FLIPS = ("RandomHorizontalFlip", "RandomVerticalFlip")
_TO_RGB = ("_convert_to_rgb", "_convert_image_to_rgb", "MaybeConvertMode", "RGB")
_WITHOUT_EFFECT = (*_TO_RGB, "ToImage", "PILToTensor", "ToPureTensor")
_USUAL_STEPS = re.compile("(Resize( CenterCrop| RandomCrop)?|RandomResizedCrop|RandomCrop) ToTensor( Normalize)?")


@dataclass(frozen=True)
class Recipe:
    """The steps of an image processor that only resizes, crops, flips and normalises, which can then run fused."""

    #: The short side, or height and width.
    size: int | tuple[int, int] = 224
    crop: tuple[int, int] | None = (224, 224)
    cubic: bool = True
    normalization: Normalization = Normalization(CLIP_MEAN, CLIP_STD)  # noqa: RUF009 (it is frozen)
    #: Where an odd margin puts the crop: torchvision rounds half to even, transformers rounds down.
    crop_rounds_down: bool = False
    #: Whether a call leaves out the normalisation.
    uint8: bool = False

    #: Chooses the part of the image that is resized; by default, all of it.
    region: RandomArea | RandomPlace | None = None
    #: Whether `crop` lies anywhere, instead of in the centre.
    random_crop: bool = False
    #: The probabilities of a horizontal and a vertical flip.
    flips: tuple[float, float] = (0.0, 0.0)

    @property
    def filter(self) -> Filter:
        return "bicubic" if self.cubic else "bilinear"

    @property
    def is_random(self) -> bool:
        return bool(self.region or self.random_crop or any(self.flips))

    @property
    def needed_side(self) -> int:
        """The most pixels that the whole image's short side is resized to, or 0 if none of them may be lost."""
        if isinstance(self.region, RandomPlace):
            return 0
        least_area, _ = self.region.scale if self.region else (1, 1)
        return math.ceil(np.max(self.size) / math.sqrt(max(least_area, 1e-6)))

    def __call__(self, image: Image.Image) -> torch.Tensor:
        """As an image processor of its own: (3, H, W)."""
        pixels = torch.from_numpy(self.view(image.height, image.width).of(np.asarray(to_rgb(image))))
        return pixels if self.uint8 else self.normalization(pixels)

    def view(self, height: int, width: int, flip: bool = False) -> View:
        """What becomes of an image of this size. A random recipe draws it from the current sample's seed."""
        box = Crop(0, 0, height, width)
        if not self.is_random:
            return View(box, *self.geometry(height, width), self.filter, flip)
        draw = draws(next_seed()).__next__
        horizontal, vertical = self.flips
        mirrored, upside_down = draw() < horizontal, draw() < vertical
        box = self.region.box(height, width, draw) if self.region else box
        size, crop = self.geometry(box.height, box.width)
        crop = anywhere((crop.height, crop.width), size, draw) if self.random_crop else crop
        return View(box, size, crop, self.filter, flip != mirrored, upside_down)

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
    """Read a `Recipe` from the settings of a known kind of processor, or return None.

    The caller still has to check that both give the same pixels.
    """
    try:
        recipe = _from_transformers(processor) if is_from_transformers(processor) else _from_steps(processor)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    if recipe is None:
        return None
    height, width = (recipe.size, recipe.size) if isinstance(recipe.size, int) else recipe.size
    kept_height, kept_width = recipe.crop or (height, width)
    return recipe if kept_height <= height and kept_width <= width else None


def is_from_transformers(processor: Any) -> bool:
    return any(kind.__module__.startswith("transformers.") for kind in type(processor).__mro__)


def pinned(processor: Any, view: View) -> Any:
    """A copy of a random processor that makes the choices in `view`, so that its pixels can be compared with ours."""
    from torchvision.transforms import Compose
    from torchvision.transforms import functional as tv

    steps: list[Any] = []
    for step in processor.transforms:
        if _name(step) == "RandomResizedCrop":
            # The width first, as in torch and the kernel. Pillow 13 takes the height first for some shapes.
            resize = partial(tv.resize, interpolation=tv.InterpolationMode(_filter_name(step)), antialias=True)
            height, width = step.size
            sizes = [view.box.height, width], [height, width]
            steps += [partial(tv.crop, **view.box._asdict()), *(partial(resize, size=size) for size in sizes)]
        elif _name(step) == "RandomCrop":
            steps.append(partial(tv.crop, **(view.crop if "Resize" in map(_name, steps) else view.box)._asdict()))
        elif _name(step) not in _FLIPS:
            steps.append(step)
    return Compose(steps + [tv.hflip] * view.flip + [tv.vflip] * view.upside_down)


def _name(step: Any) -> str:
    name = getattr(step, "__name__", type(step).__name__)
    return "ToTensor" if name in _TO_TENSOR else name


def _filter_name(step: Any) -> str:
    return "bicubic" if _IS_CUBIC[getattr(step.interpolation, "value", step.interpolation)] else "bilinear"


def _from_steps(processor: Any) -> Recipe | None:
    steps = [step for step in processor.transforms if _name(step) not in _WITHOUT_EFFECT]
    by_name = {_name(step): step for step in steps}
    # No probe can check a distribution, so random steps are only taken from torchvision itself.
    random = [step for name, step in by_name.items() if name.startswith("Random")]
    if random and not all(type(step).__module__.startswith("torchvision.") for step in (processor, *random)):
        return None
    names = " ".join(name for name in by_name if name not in _FLIPS)
    if len(by_name) < len(steps) or not _USUAL_STEPS.fullmatch(names):
        return None
    scale = by_name.get("Resize") or by_name.get("RandomResizedCrop")
    crop, normalize = by_name.get("CenterCrop") or by_name.get("RandomCrop"), by_name.get("Normalize")
    if getattr(scale, "antialias", True) is False or getattr(scale, "max_size", None):
        return None
    if getattr(crop, "padding", None) or getattr(crop, "pad_if_needed", False):
        return None
    horizontal, vertical = (float(by_name[name].p) if name in by_name else 0.0 for name in _FLIPS)
    recipe = Recipe(
        crop=_pair(crop.size) if crop else None,
        normalization=_normalization(normalize.mean, normalize.std) if normalize else Normalization(),
        flips=(horizontal, vertical),
    )
    if scale is None:
        return recipe.crop and replace(recipe, size=recipe.crop, region=RandomPlace(recipe.crop))
    size = [scale.size] if isinstance(scale.size, int) else list(scale.size)
    return replace(
        recipe,
        size=size[0] if len(size) == 1 else _pair(size),
        cubic=_filter_name(scale) == "bicubic",
        region=None if "Resize" in by_name else RandomArea(tuple(scale.scale), tuple(scale.ratio)),
        random_crop="RandomCrop" in by_name,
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


def _pair(size: Any) -> tuple[int, int]:
    height, width = size
    return height, width


def _sides(size: Any) -> dict[str, int]:
    return {name: side for name, side in (size if isinstance(size, dict) else vars(size)).items() if side}


def _normalization(mean: Any, std: Any) -> Normalization:
    def per_channel(value: Any) -> tuple[float, ...]:
        values = [value] if isinstance(value, (int, float)) else list(value)
        red, green, blue = values * 3 if len(values) == 1 else values
        return float(red), float(green), float(blue)

    return Normalization(per_channel(mean), per_channel(std))
