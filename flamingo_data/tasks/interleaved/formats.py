"""The two ways in which a laid-out document becomes tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable

from flamingo_data.errors import ConfigError
from flamingo_data.tasks.chunks import OPENING, ChunkFormat
from flamingo_data.tasks.placeholders import Cut, Placeholders
from flamingo_data.tasks.tokens import Shape, at_least
from flamingo_data.text.encoder import IMAGE, TextEncoder
from flamingo_data.text.spans import SpanEncoder, Transcript

Note = Callable[[str], None]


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

    def pieces(self, texts: list[str], expansions: Sequence[list[int]], with_eos: bool, note: Note) -> list[Cut]:
        """Every document ends with EOS here, whatever `with_eos` says."""
        text, shape = self._chunks.document(OPENING.join(texts)), self._shape
        if self._splits:
            pieces = self._chunks.split(text, shape.max_tokens, shape.max_images, note)
        else:
            pieces = [self._encoder.encode(text, shape.max_tokens + 1)]
            if len(pieces[0]) > shape.max_tokens:
                del pieces[0][-1 - len(self._encoder.suffix)]
                note("truncated")
        self._chunks.count_images([token for ids in pieces for token in ids], len(expansions))
        return [Cut(ids, self._chunks.labels(ids), ids.count(self._chunks.image_id), len(ids)) for ids in pieces]


class NevaFormat:
    """Adds nothing around the images, and trains on everything else."""

    def __init__(self, encoder: TextEncoder, placeholders: Placeholders, shape: Shape, splits: bool) -> None:
        self._placeholders, self._shape, self._splits = placeholders, shape, splits
        self._spans = SpanEncoder(encoder, placeholders.tokens)
        self._prefix = encoder.prefix
        self._eos_ids = encoder.eos_ids
        placeholders.check_room(shape.max_tokens - len(self._prefix))

    def pieces(self, texts: list[str], expansions: Sequence[list[int]], with_eos: bool, note: Note) -> list[Cut]:
        room = self._shape.max_tokens - len(self._prefix)
        ids, _ = self._spans.encode(Transcript(self._placeholders.marker.join(texts)), None if self._splits else room)
        ids += self._eos_ids * with_eos
        pieces: list[Cut] = []
        place = images = 0
        while place < len(ids):
            cut = self._placeholders.cut(ids, ids, expansions[images : images + self._shape.max_images], room, place)
            if not cut.used or (pieces and not self._splits):
                note("truncated")
                break
            pieces.append(cut._replace(ids=self._prefix + cut.ids, labels=self._prefix + cut.labels))
            place, images = place + cut.used, images + cut.images
        return pieces
