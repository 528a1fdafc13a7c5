"""Tasks whose images take the fused path, and finding the images of a sample that may have several."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

from torch.utils.data import default_collate

from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.errors import BadSample
from flamingo_data.media.jpeg import decode_together
from flamingo_data.media.transform import ImageTransform, Processed
from flamingo_data.task import Sample, Task, attempt

T = TypeVar("T")

_NUMBERED = re.compile(rf"([0-9]{{1,9}})\.(?:{'|'.join(IMAGE_SUFFIXES)})")
# Each broken image costs a new layout of the whole document.
_MOST_BROKEN_IMAGES = 100


class ImageTask(Task):
    """Its images are decoded and resized in one step, and normalised once, in the trainer's process."""

    #: The loader sets this, from its `image_processor`, `uint8_images` and `fast_decode`.
    transform: ImageTransform

    def load_image(self, sample: Sample, *suffixes: str, flip: bool = False) -> Processed:
        """The image that `sample.image` would choose. It is only finished once `transform.batch` has stacked it."""
        return self.transform.load(sample.member(suffixes or IMAGE_SUFFIXES, "no_image"), sample.limits, flip)

    def collate(self, examples: list[Any]) -> Any:
        """For dicts with a loaded image under `image`. Their other entries are collated as usual."""
        if not (isinstance(examples[0], dict) and "image" in examples[0]):
            raise TypeError("an ImageTask needs its own collate, unless its examples are dicts with the key 'image'")
        rest = [{name: value for name, value in example.items() if name != "image"} for example in examples]
        return {"image": self.transform.batch([example["image"] for example in examples]), **default_collate(rest)}


def finish_together(results: list[Any], samples: list[Sample], finish: Callable[[Any, Processed], Any]) -> list[Any]:
    """Load a job's images in one go. Each result is an exception, or `finish`'s first argument and an image's plan."""
    decode_together(result[1] for result in results if not isinstance(result, Exception))
    return [
        result if isinstance(result, Exception) else attempt(lambda pair: finish(pair[0], pair[1]()), result, sample)
        for result, sample in zip(results, samples)
    ]


def image_suffixes(sample: Sample) -> list[str]:
    """Those of `KEY.0.jpg`, `KEY.1.png`, ... by number; without any, that of a plain `KEY.jpg`."""
    numbered = sorted((int(match[1]), suffix) for suffix in sample if (match := _NUMBERED.fullmatch(suffix)))
    return [suffix for _, suffix in numbered] or [suffix for suffix in IMAGE_SUFFIXES if suffix in sample][:1]


def lay_out_and_load(
    lay_out: Callable[[], tuple[T, Sequence[int]]], load: Callable[[int], Processed], faults: dict[int, BadSample]
) -> tuple[T, Iterator[Processed]]:
    """A layout, and the images that it shows. One that fails joins `faults`, which the next layout must leave out."""
    loaded: dict[int, Processed] = {}
    for _ in range(_MOST_BROKEN_IMAGES + 1):
        layout, shown = lay_out()
        try:
            for image in shown:
                if image not in loaded:
                    loaded[image] = load(image)
            return layout, (loaded[image] for image in shown)
        except BadSample as fault:
            faults[image] = fault
    raise next(iter(faults.values()))
