"""Reads a document, and decides which images stand where in its text, without decoding any."""

from __future__ import annotations

import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any, Callable, NamedTuple

from flamingo_data.errors import BadSample, Skip
from flamingo_data.task import Sample
from flamingo_data.tasks.images import image_suffixes
from flamingo_data.tasks.members import StoredImage

# OBELICS puts this paragraph where one page holds several articles.
_BOUNDARY = re.compile(r"(?:\A|\n\n)END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED(?:\n\n|\Z)")


class Arrangement(NamedTuple):
    #: The text before, between and after the images.
    texts: list[str]
    #: Indexes into the document's `images`, in the order of the text.
    images: list[int]


class Article(ABC):
    images: list[StoredImage]
    #: Whether NeVA's format ends it with EOS.
    ends_with_eos: bool

    @abstractmethod
    def layout(self, max_images: int | None, without: Collection[int]) -> Arrangement: ...


class Matched(Article):
    """Sentences, and for each image the index of the sentence that it goes before."""

    ends_with_eos = True

    def __init__(self, sentences: list[str], images: list[StoredImage], indices: Any) -> None:
        if images and not (isinstance(indices, list) and len(indices) == len(images)):
            raise BadSample("missing_indices", f"matched_text_indices must list an index for {len(images)} images")
        if not images and indices:
            raise BadSample("missing_image", "it has matched_text_indices, and no images")
        for index in indices or ():
            if not (type(index) in (int, float) and 0 <= index < len(sentences) and index == int(index)):
                detail = f"matched_text_indices holds {reprlib.repr(index)}, and there are {len(sentences)} texts"
                raise BadSample("index_out_of_range", detail)
        self.images, self._sentences, self._indices = images, sentences, [int(index) for index in indices or ()]

    def layout(self, max_images: int | None, without: Collection[int]) -> Arrangement:
        kept = [image for image in range(len(self.images)) if image not in without][:max_images]
        kept.sort(key=self._indices.__getitem__)
        starts = [0, *(self._indices[image] for image in kept), len(self._sentences)]
        texts = [" ".join(self._sentences[start:end]) for start, end in zip(starts, starts[1:])]
        # NeVA deletes one space on each side of an image. The one before it is the space that would join two runs.
        return Arrangement([texts[0], *(text.removeprefix(" ") for text in texts[1:])], kept)


class Sequenced(Article):
    """Texts and images in the order of the page."""

    ends_with_eos = False

    def __init__(self, texts: list[str | None], images: list[StoredImage]) -> None:
        """`texts` has None at each image."""
        numbers = iter(range(len(images)))
        self.images = images
        self._items: list[str | int] = [next(numbers) if text is None else text for text in texts]

    def layout(self, max_images: int | None, without: Collection[int]) -> Arrangement:
        items = [item for item in self._items if item not in without]
        if max_images is not None and sum(isinstance(item, int) for item in items) > max_images:
            items = _with_best_images(items[:-1] if isinstance(items[-1], int) else items, max_images)
        runs: list[list[str]] = [[]]
        for item in items:
            if isinstance(item, int):
                runs[-1].append("")  # Joined, each empty text leaves a space beside the image.
                runs.append([""])
            else:
                runs[-1].append(item)
        return Arrangement([" ".join(run) for run in runs], [item for item in items if isinstance(item, int)])


def _with_best_images(items: list[str | int], count: int) -> list[str | int]:
    """Keep the images with the most texts beside them, and of equals the earlier."""

    def texts_beside(place: int) -> int:
        return sum(isinstance(item, str) for item in items[max(0, place - 1) : place + 2])

    places = [place for place, item in enumerate(items) if isinstance(item, int)]
    best = set(sorted(places, key=texts_beside, reverse=True)[:count])
    return [item for place, item in enumerate(items) if isinstance(item, str) or place in best]


def read_document(sample: Sample, clean: Callable[[str], str], eos: str) -> Article:
    record = sample.json()
    fields = record if isinstance(record, dict) else {}
    given, images, indices = fields.get("texts"), fields.get("images"), fields.get("matched_text_indices")
    for name, items in (("texts", given), ("images", [] if images is None else images)):
        if not (isinstance(items, list) and all(item is None or isinstance(item, str) for item in items)):
            found = ", ".join(list(fields)[:8]) or "none"
            raise BadSample("malformed_document", f"{name!r} must be a list of texts; its keys are {found:.200}")
    texts = [None if text is None else _cleaned(text, clean, eos) for text in given or ()]
    sentences = [text for text in texts if text is not None]
    if not any(map(str.strip, sentences)):
        raise Skip("no_text")

    stored = _stored(
        sample, image_suffixes(sample) if images is None else [name for name in images if name is not None]
    )
    if len(sentences) == len(texts) and None not in (images or ()):
        return Matched(sentences, stored, indices)
    if [text is None for text in texts] != [name is not None for name in images or ()]:
        raise BadSample("malformed_document", "each position must be null in exactly one of 'texts' and 'images'")
    return Sequenced(texts, stored)


def _stored(sample: Sample, names: list[str]) -> list[StoredImage]:
    """In MINT-1T's PDFs the names are of no member, and the images are the pages of one TIFF."""
    tiff = next((suffix for suffix in ("tiff", "tif") if suffix in sample), None)
    if tiff and not any(name.lower() in sample for name in names):
        return [StoredImage(sample, tiff, page) for page in range(len(names))]
    return [StoredImage(sample, name.lower()) for name in names]


def _cleaned(text: str, clean: Callable[[str], str], eos: str) -> str:
    return (eos or "\n\n").join(map(clean, _BOUNDARY.split(text)))
