"""The two ways in which a laid-out document becomes tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple

from flamingo_data.errors import ConfigError
from flamingo_data.task import Part
from flamingo_data.tasks.chunks import ChunkFormat
from flamingo_data.tasks.parts import TextStretch, TokenStretch
from flamingo_data.tasks.placeholders import Cut, Placeholders
from flamingo_data.tasks.tokens import Shape, at_least
from flamingo_data.text.encoder import IMAGE, TextEncoder
from flamingo_data.text.spans import SpanEncoder, Transcript

Note = Callable[[str], None]


class Cuts(NamedTuple):
    cuts: list[Cut]
    parts: list[Part]
    #: How many of the document's images come before the first cut.
    images_before: int


class OpenFlamingoFormat:
    """Trains on the text that follows each image."""

    def __init__(self, encoder: TextEncoder, placeholders: Placeholders, shape: Shape, splits: bool) -> None:
        self._encoder, self._shape, self._splits = encoder, shape, splits
        self._chunks = ChunkFormat(encoder)
        if placeholders.fixed_ids != [self._chunks.image_id]:
            raise ConfigError(
                f"OpenFlamingo's format has one {IMAGE} for each image. 'placeholder' needs format: neva."
            )
        at_least(self._chunks.fewest_tokens, shape.max_tokens, "max_tokens")

    def pieces(
        self, texts: list[str], expansions: Sequence[list[int]], with_eos: bool, note: Note, part: Part | None
    ) -> Cuts:
        """Every document ends with EOS here, whatever `with_eos` says."""
        stretch = TextStretch(texts, part)
        text, shape = self._chunks.stretch(stretch), self._shape
        if self._splits:
            pieces = self._chunks.split(text, shape.max_tokens, shape.max_images, note)
        else:
            pieces = [self._encoder.encode(text, shape.max_tokens + 1)]
            if len(pieces[0]) > shape.max_tokens:
                del pieces[0][-1 - len(self._encoder.suffix)]
                note("truncated")
        self._chunks.count_images([token for ids in pieces for token in ids], len(stretch.texts) - 1)
        cuts = [Cut(ids, self._chunks.labels(ids), ids.count(self._chunks.image_id), len(ids)) for ids in pieces]
        return Cuts(cuts, stretch.parts_by_images(cut.images for cut in cuts), stretch.images.start)


class NevaFormat:
    """Adds nothing around the images, and trains on everything else."""

    def __init__(self, encoder: TextEncoder, placeholders: Placeholders, shape: Shape, splits: bool) -> None:
        self._placeholders, self._shape, self._splits = placeholders, shape, splits
        self._spans = SpanEncoder(encoder, placeholders.tokens)
        self._prefix, self._marker_id = encoder.prefix, encoder.token_id(placeholders.marker)
        self._eos_ids = encoder.eos_ids
        placeholders.check_room(shape.max_tokens - len(self._prefix))

    def pieces(
        self, texts: list[str], expansions: Sequence[list[int]], with_eos: bool, note: Note, part: Part | None
    ) -> Cuts:
        room = self._shape.max_tokens - len(self._prefix)
        ids, _ = self._spans.encode(Transcript(self._placeholders.marker.join(texts)), None if self._splits else room)
        ids += self._eos_ids * with_eos
        stretch, pieces, parts = TokenStretch(ids, part), list[Cut](), list[Part]()
        ids, place = ids[: stretch.end], stretch.start
        images = images_before = ids[:place].count(self._marker_id)
        while place < len(ids):
            following = expansions[images : images + self._shape.max_images]
            cut = self._placeholders.cut(ids, ids, following, room, place)
            if part and place + cut.used == len(ids) - 1 and len(cut.ids) == room > 2:  # A lone token teaches nothing.
                cut = self._placeholders.cut(ids, ids, following, room - 1, place)
            if not cut.used or (pieces and not self._splits):
                note("truncated")
                break
            pieces.append(cut._replace(ids=self._prefix + cut.ids, labels=self._prefix + cut.labels))
            parts.append(stretch.part(place, place + cut.used))
            place, images = place + cut.used, images + cut.images
        return Cuts(pieces, parts, images_before)
