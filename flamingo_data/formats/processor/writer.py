"""Turns a text with markers, and their images, into examples that fit. No image is cut, or decoded in vain."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flamingo_data.common.media_types import VIDEO
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample
from flamingo_data.formats.format import Budget, Note
from flamingo_data.formats.processor.expansion import Expander, Expansion, Fields
from flamingo_data.formats.processor.videos.fitting import Room
from flamingo_data.formats.processor.videos.options import VideoOptions
from flamingo_data.media.families import Rendered
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.spans import SpanEncoder, Transcript

_USUAL_VIDEO = VideoOptions()


@dataclass
class ModelExample:
    ids: NDArray[np.int64]
    #: Unshifted: the id itself, or `IGNORED`.
    labels: NDArray[np.int64]
    #: For each image or video, the number of tokens that stand for it.
    images: list[int]
    patches: int
    rendered: list[Rendered]
    fields: list[Fields]
    #: The weight of each token's turn, or nothing if all are 1.
    weights: Sequence[float] = ()

    def with_pixels(self, expansion: Expansion) -> ModelExample:
        rendered, fields = expansion.load()
        return replace(self, rendered=rendered, fields=fields)


class Excerpt(NamedTuple):
    """A stretch of the text that fits, whose images are still to be decoded."""

    ids: list[int]
    labels: list[int]
    media: list[Media]
    #: For each of `media`, the number of tokens that stand for it.
    tokens: list[int]
    expansion: Expansion
    #: The characters of the text that it has used, from the start of the whole.
    end: int
    weights: Sequence[float] = ()

    def finish(self) -> ModelExample:
        return self.outline().with_pixels(self.expansion)

    def outline(self) -> ModelExample:
        ids, labels = np.array([self.ids, self.labels], np.int64)
        return ModelExample(ids, labels, self.tokens, sum(self.expansion.patches), [], [], self.weights)


class _Place(NamedTuple):
    start: int
    end: int
    visual: Media


class Writer:
    def __init__(
        self, encoder: TextEncoder, spans: SpanEncoder, markers: Mapping[str, str], expander: Expander
    ) -> None:
        self._encoder, self._spans, self.expander = encoder, spans, expander
        self._marker = re.compile("|".join(f"(?P<{kind}>{re.escape(text)})" for kind, text in markers.items()))

    def pieces(
        self,
        transcript: Transcript,
        visuals: Sequence[Media],
        budget: Budget,
        note: Note,
        video: VideoOptions = _USUAL_VIDEO,
        tokens_after: int = 0,
    ) -> Iterator[Excerpt]:
        """The head of the text that fits, and then each following piece.

        Videos are made small enough for all of the text, and for `tokens_after` more.
        """
        places, start = self._places(transcript.text, visuals), 0
        if videos := [place.visual for place in places[: budget.images] if place.visual.kind == VIDEO]:
            room = self._room(transcript, places, budget._replace(tokens=budget.tokens - tokens_after), video)
            self.expander.videos.plan(videos, video, room)
        while start < len(transcript.text):
            piece = self._piece(transcript, start, places, budget, video)
            places = places[len(piece.media) :]
            if piece.end > start:
                yield piece
                start = piece.end
            elif places and places[0].start == start:
                note("image_too_long")
                start = places.pop(0).end
            else:
                return

    def _places(self, text: str, visuals: Sequence[Media]) -> list[_Place]:
        """A template may move images before videos, but keeps the order within each kind."""
        has_video = any(visual.kind == VIDEO for visual in visuals)  # SmolVLM2's `<video>` is otherwise plain text.
        matches = [match for match in self._marker.finditer(text) if has_video or match.lastgroup != VIDEO]
        if sorted(str(match.lastgroup) for match in matches) != sorted(visual.kind for visual in visuals):
            raise BadSample("template_mismatch", "the chat template does not write each image and video once")
        waiting = {kind: iter([each for each in visuals if each.kind == kind]) for kind in self._marker.groupindex}
        return [_Place(*match.span(), next(waiting[str(match.lastgroup)])) for match in matches]

    def _ends(self, text: str, start: int) -> tuple[list[int], list[int]]:
        """As in processors, a text that opens with BOS gets nothing from the tokenizer."""
        encoder, bos = self._encoder, self._encoder.tokenizer.bos_token
        return ([], []) if bos and text.startswith(bos, start) else (encoder.prefix, encoder.suffix)

    def _room(self, transcript: Transcript, places: list[_Place], budget: Budget, video: VideoOptions) -> Room:
        shown, tokens = places[: budget.images], budget.tokens - sum(map(len, self._ends(transcript.text, 0)))
        end = places[len(shown)].start if len(shown) < len(places) else len(transcript.text)
        images = self.expander.expand([place.visual for place in shown if place.visual.kind != VIDEO], video)

        def text_tokens(text: str) -> int:
            return len(self._spans.encode(Transcript(text), max(tokens, 0), part_tokens=False).ids)

        def chat_tokens(clip_texts: Sequence[str]) -> int:
            of_clips, of_images = iter(clip_texts), iter(images.texts)
            texts = [next(of_clips if place.visual.kind == VIDEO else of_images) for place in shown]
            return text_tokens(_expanded(Transcript(transcript.text), 0, end, shown, texts)[0].text)

        return Room(tokens, budget.patches - sum(images.patches), chat_tokens, text_tokens)

    def _piece(
        self, transcript: Transcript, start: int, places: list[_Place], budget: Budget, video: VideoOptions
    ) -> Excerpt:
        prefix, suffix = self._ends(transcript.text, start)
        room, count = budget.tokens - len(prefix) - len(suffix), min(len(places), budget.images)
        while True:  # An image's tokens can depend on how many others there are, so fewer are expanded anew.
            end = places[count].start if count < len(places) else len(transcript.text)
            expansion = self.expander.expand([place.visual for place in places[:count]], video)
            expanded, extents = _expanded(transcript, start, end, places[:count], expansion.texts)
            ids, labels, offsets = self._spans.locate(expanded, room, part_tokens=False)
            ranges = [
                (int(np.searchsorted(offsets[:, 1], first, "right")), int(np.searchsorted(offsets[:, 0], last)))
                for first, last in extents
            ]
            totals = zip(ranges, accumulate(expansion.patches))
            fitting = sum(stop <= room and patches <= budget.patches for (_, stop), patches in totals)
            if fitting == count:
                break
            count = fitting
        for first, stop in ranges:
            labels[first:stop] = [IGNORED] * (stop - first)
        if len(ids) > room:  # The cut lies after the last image, where both texts are the same.
            end -= len(expanded.text) - int(offsets[room - 1, 1])
        return Excerpt(
            prefix + ids[:room] + suffix,
            [IGNORED] * len(prefix) + labels[:room] + [IGNORED] * len(suffix),
            [place.visual for place in places[:count]],
            [stop - first for first, stop in ranges],
            expansion,
            end,
            expanded.token_weights(offsets[:room], len(prefix), len(suffix)),
        )


def _expanded(
    transcript: Transcript, start: int, end: int, places: Sequence[_Place], texts: Sequence[str]
) -> tuple[Transcript, list[tuple[int, int]]]:
    """The characters from `start` to `end` with `texts` in their places, and where each of those now lies."""
    ends = [place.end for place in places]
    shifts = [*accumulate((len(text) - (at.end - at.start) for at, text in zip(places, texts)), initial=-start)]

    def moved(position: int) -> int:
        return max(0, position + shifts[bisect_right(ends, position)])

    between = [transcript.text[a:b] for a, b in zip([start, *ends], [*(place.start for place in places), end])]
    text = "".join(part for pair in zip(between, [*texts, ""]) for part in pair)
    spans = [(moved(first), moved(last)) for first, last in transcript.spans]
    return Transcript(text, spans, transcript.weights), [(moved(place.start), moved(place.end)) for place in places]
