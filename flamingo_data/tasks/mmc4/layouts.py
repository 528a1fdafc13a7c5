"""Decides where a record's images stand in its text, without decoding any."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, Skip
from flamingo_data.tasks.chunks import OPENING
from flamingo_data.tasks.mmc4.embedded import EmbeddedJson, Payload
from flamingo_data.text.encoder import TextEncoder

_SMALLEST_IMAGE_BYTES = 11_000
_PLACEHOLDER = re.compile(r"(_!_IMAGE\d+_!_)")


class MarkedText(NamedTuple):
    #: With `OPENING` at each image.
    text: str
    #: Indexes into the record's payloads, in the order of the text.
    images: list[int]


class Page:
    """An MMC4 document."""

    def __init__(self, record: EmbeddedJson, encoder: TextEncoder, limits: Limits, threshold: float) -> None:
        sentences, entries = record.fields.get("text_list"), record.fields.get("image_info")
        if not (isinstance(sentences, list) and isinstance(entries, list)):
            found = ", ".join(map(repr, list(record.fields)[:8])) or "none"
            raise BadSample("malformed_document", f"it needs the lists text_list and image_info; its keys are {found}")
        if not all(isinstance(sentence, str) for sentence in sentences):
            raise BadSample("malformed_document", "text_list holds something other than text")
        self.payloads: list[Payload | None] = [record.payload(entry, "image_base64") for entry in entries]
        self._candidates = [
            index for index, item in enumerate(self.payloads) if item and item.decoded_size() >= _SMALLEST_IMAGE_BYTES
        ]
        if not self._candidates:
            raise Skip("no_images", "it has no downloaded image of 11 kB or more")
        if not sentences:
            raise Skip("no_text")
        self._similarity = _matrix(record.fields.get("similarity_matrix"), len(entries), len(sentences), limits)
        self._sentences, self._encoder, self._threshold = sentences, encoder, threshold

    def layout(self, max_images: int | None, without: Collection[int]) -> MarkedText:
        candidates = [index for index in self._candidates if index not in without]
        similarity = self._similarity[candidates]
        rows, columns = linear_sum_assignment(-similarity)
        scores = similarity[rows, columns].tolist()
        matches = zip(columns.tolist(), rows.tolist(), scores)
        pairs = [(sentence, candidates[row]) for sentence, row, score in matches if score >= self._threshold]
        if not pairs:
            raise Skip("low_similarity", f"its best match has similarity {max(scores, default=0):.3f}")
        pairs = sorted(pairs[:max_images])
        sentences = [self._encoder.clean(sentence) for sentence in self._sentences]
        for sentence, _ in pairs:
            sentences[sentence] = OPENING + sentences[sentence]
        return MarkedText(" ".join(sentences), [image for _, image in pairs])


class Chat:
    """A ChatGPT-style record, whose text has placeholders for its images."""

    def __init__(self, record: EmbeddedJson, encoder: TextEncoder) -> None:
        text, entries = record.fields.get("example"), record.fields.get("image_map")
        if not (isinstance(text, str) and isinstance(entries, dict)):
            raise BadSample("malformed_document", "a record with is_gpt needs the text example and the map image_map")
        parts = _PLACEHOLDER.split(text)
        self._texts, self._encoder = parts[::2], encoder
        self.payloads: list[Payload | None] = [
            record.payload(entries.get(name), "base64_image") for name in parts[1::2]
        ]

    def layout(self, max_images: int | None, without: Collection[int]) -> MarkedText:
        runs = [[self._texts[0]]]
        images: list[int] = []
        for index, text in enumerate(self._texts[1:]):
            if index not in without:
                if len(images) == max_images:
                    runs[-1][-1] = runs[-1][-1].removesuffix(" ")
                    break
                images.append(index)
                runs.append([])
            runs[-1].append(text)
        return MarkedText(OPENING.join(self._encoder.clean("".join(run)) for run in runs), images)


def image_bytes(source: Page | Chat, image: int) -> bytes:
    if (payload := source.payloads[image]) is None:
        raise BadSample("missing_image", "a placeholder has no image in image_map")
    return payload.decode()


def _matrix(rows: Any, images: int, sentences: int, limits: Limits) -> NDArray[np.float64]:
    if images * sentences > limits.matrix_cells:
        raise BadSample("matrix_too_large", limits.exceeded("matrix_cells", f"the matrix is {images} by {sentences}"))
    try:
        matrix = np.array(rows, np.float64)
    except (ValueError, TypeError, OverflowError):
        raise BadSample("bad_matrix", "similarity_matrix is ragged, or holds something other than numbers") from None
    if matrix.shape != (images, sentences):
        raise BadSample("bad_matrix", f"similarity_matrix must be {images} images by {sentences} sentences")
    if not np.abs(matrix).max() < 1e100:  # Also false for NaN. Larger values would overflow in the matching.
        raise BadSample("bad_matrix", "similarity_matrix holds NaN or infinity")
    return matrix
