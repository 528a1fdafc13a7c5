"""The base of tasks on the fused image path, and decoding a job's images together."""

from __future__ import annotations

from typing import Any, Callable

from torch.utils.data import default_collate

from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.media.jpeg import decode_together
from flamingo_data.media.transform import ImageTransform, Processed
from flamingo_data.task import Sample, Task, attempt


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
    planned = {index: result for index, result in enumerate(results) if not isinstance(result, Exception)}
    images, finished = decode_together([load for _, load in planned.values()]), list(results)
    for (index, (first, load)), image in zip(planned.items(), images):
        image = attempt(_called, load, samples[index]) if image is None else image
        finished[index] = image if isinstance(image, Exception) else finish(first, image)
    return finished


def _called(load: Callable[[], Processed]) -> Processed:
    return load()


def pairs_per_job(transform: ImageTransform) -> int:
    """A fused image is small and quick, so it takes many to make up for handing out a job."""
    return 64 if transform.recipe else 16
