"""Web pages whose images are matched to sentences by similarity, as in MMC4, and ChatGPT-style records."""

from __future__ import annotations

import copy
import re
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from flamingo_data.common.checks import Model, NonNegative, Number, Probability, option
from flamingo_data.common.limits import Limits
from flamingo_data.documents.document import PAGE, Content, Document, Media, TurnPart, merged
from flamingo_data.documents.embedded import EmbeddedJson
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.sources.payloads import Payload

_SMALLEST_IMAGE_BYTES = 11_000
_PLACEHOLDER = re.compile(r"(_!_IMAGE\d+_!_)")
_USUAL_THRESHOLDS = (0.15, 0.2, 0.22, 0.24, 0.26, 0.28, 0.3, 0.35)


class MatchingOptions(Model):
    sim_threshold: Number = option(0.24, "The least similarity of an image and its sentence.")
    min_num_images: NonNegative = option(1, "A document with fewer images is skipped.")
    single_image_drop_probability: Probability = option(0.0, "The chance that a document with one image is skipped.")


class Mmc4Reader(Reader):
    kind, options_model, max_images = PAGE, MatchingOptions, "max_num_images"

    def __init__(self, options: Any) -> None:
        self.sim_threshold, self.min_num_images = options.sim_threshold, options.min_num_images
        self.single_image_drop_probability = options.single_image_drop_probability
        if self.min_num_images > options.max_num_images:
            raise ConfigError(
                f"min_num_images ({self.min_num_images}) must not exceed max_num_images ({options.max_num_images})."
            )

    def parse(self, record: TrackedRecord) -> Content:
        if "json" not in record.members:
            raise record.lacks(["json"], "no_json")
        return self.parse_json(EmbeddedJson.parse(record.sample["json"], record.limits), record)

    def parse_json(self, embedded: EmbeddedJson, record: TrackedRecord) -> Content:
        record.set_json(embedded.fields).take("is_gpt")
        return (GptPage if "is_gpt" in embedded.fields else MatchedPage)(embedded, record, self)

    def options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in MatchingOptions.model_fields}

    def threshold_variants(self) -> dict[float, Reader]:
        variants = {threshold: copy.copy(self) for threshold in (self.sim_threshold, *_USUAL_THRESHOLDS)}
        for threshold, variant in variants.items():
            variant.sim_threshold = threshold
        return {**variants}

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "low_similarity" in skipped:
            scale = "Similarities lie between 0 and 1, so it rejects everything. " if self.sim_threshold > 1 else ""
            return (
                f"The similarity threshold is {self.sim_threshold:g}. {scale}Lower it (sim_threshold, or "
                "--mmc4_textsim_threshold); OpenFlamingo's recipe uses 0.24, though its train script defaults to 30."
            )
        if "too_few_images" in skipped or "nothing_to_train" in skipped:
            return "Lower min_num_images, or raise max_tokens."
        if "no_images" in skipped:
            return "Documents need image_base64 in image_info. 'flamingo-data convert mmc4' writes such shards."
        return "An MMC4 sample is one KEY.json with text_list and image_info. Are these shards of another type?"


class GptPage(Content):
    """A ChatGPT-style record, whose text has placeholders for its images."""

    kind = PAGE

    def __init__(self, embedded: EmbeddedJson, record: TrackedRecord, reader: Mmc4Reader) -> None:
        text, entries = record.fields.take("example"), record.fields.take("image_map")
        if not (isinstance(text, str) and isinstance(entries, dict)):
            raise BadSample("malformed_document", "a record with is_gpt needs the text example and the map image_map")
        parts = _PLACEHOLDER.split(text)
        self._texts, self._fewest_images = parts[::2], reader.min_num_images
        payloads = [embedded.payload(entries.get(name), "base64_image") for name in parts[1::2]]
        self.media = [_media(payload, number, record) for number, payload in enumerate(payloads)]

    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        parts: list[TurnPart] = []
        before, images = self._texts[0], 0
        for media, after in zip(self.media, self._texts[1:]):
            if media not in broken and images == max_images:
                before = before.removesuffix(" ")
                break
            parts += [before] if media in broken else [before, media]
            before, images = after, images + (media not in broken)
        return Document.of(PAGE, merged([*parts, before]))

    def check(self, images: int, trains: bool) -> None:
        _check_enough(images, self._fewest_images)


class MatchedPage(Content):
    """An MMC4 document."""

    kind = PAGE

    def __init__(self, embedded: EmbeddedJson, record: TrackedRecord, reader: Mmc4Reader) -> None:
        fields = record.fields
        sentences, entries = fields.take("text_list"), fields.take("image_info")
        if not (isinstance(sentences, list) and isinstance(entries, list)):
            found = ", ".join(map(repr, list(fields.values)[:8])) or "none"
            raise BadSample("malformed_document", f"it needs the lists text_list and image_info; its keys are {found}")
        if set(map(type, sentences)) - {str}:
            raise BadSample("malformed_document", "text_list holds something other than text")
        payloads = [embedded.payload(entry, "image_base64") for entry in entries]
        self.media = [
            _media(payload, number, record)
            for number, payload in enumerate(payloads)
            if payload and payload.decoded_size() >= _SMALLEST_IMAGE_BYTES
        ]
        if not self.media:
            raise Skip("no_images", "it has no downloaded image of 11 kB or more")
        if not sentences:
            raise Skip("no_text")
        self._similarity = _matrix(fields.take("similarity_matrix"), len(entries), len(sentences), record.limits)
        self._sentences, self._reader, self._sample = sentences, reader, record.sample

    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        candidates = [media for media in self.media if media not in broken]
        similarity = self._similarity.take([media.number for media in candidates], axis=0)
        rows, columns = (each.tolist() for each in linear_sum_assignment(-similarity))
        scores = [*map(similarity.item, rows, columns)]
        matches = zip(columns, rows, scores)
        pairs = [(sentence, candidates[row]) for sentence, row, score in matches if score >= self._reader.sim_threshold]
        if not pairs:
            raise Skip("low_similarity", f"its best match has similarity {max(scores, default=0):.3f}")
        by_sentence = dict(pairs[:max_images])
        if len(by_sentence) == 1 and self._reader.min_num_images:  # Spares the tokenizer half of such documents.
            self.check(1, trains=True)
        parts: list[TurnPart] = []
        start = 0
        for end in sorted(by_sentence):
            parts += [" ".join([*self._sentences[start:end], ""]), by_sentence[end]]
            start = end
        return Document.of(PAGE, [*parts, " ".join(self._sentences[start:])])

    def check(self, images: int, trains: bool) -> None:
        _check_enough(images, self._reader.min_num_images)
        if images == 1 and self._sample.chance(self._reader.single_image_drop_probability, "single_image"):
            raise Skip("single_image_dropped")
        if images == 1 and not trains:
            raise Skip("image_is_last_token")


def _check_enough(images: int, fewest: int) -> None:
    if images < fewest:
        raise Skip("too_few_images", f"{images} of its images fit, and min_num_images is {fewest}")


def _media(payload: Payload | None, number: int, record: TrackedRecord) -> Media:
    return Media(partial(_decoded, payload), record.limits, number=number)


def _decoded(payload: Payload | None) -> bytes:
    if payload is None:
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
