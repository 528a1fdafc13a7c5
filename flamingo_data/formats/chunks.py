"""OpenFlamingo's text format: `<image>` opens a chunk of text about that image, and `<|endofchunk|>` closes it."""

from __future__ import annotations

from itertools import chain
from typing import Callable

from flamingo_data.errors import BadSample
from flamingo_data.formats.parts import TextStretch
from flamingo_data.text.encoder import END_OF_CHUNK, IMAGE, TextEncoder
from flamingo_data.text.labels import IGNORED

#: Goes in front of the text that an image belongs to.
OPENING = END_OF_CHUNK + IMAGE
_NEARLY_FULL = 0.9

Chunks = list[list[int]]


class Chunker:
    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self.image_id, self.end_id = encoder.token_id(IMAGE), encoder.token_id(END_OF_CHUNK)
        self._eos_ids = encoder.eos_ids
        #: Room for `<image>` and one token of text.
        self.fewest_tokens = len(encoder.prefix + encoder.encode_bare(IMAGE) + encoder.suffix) + 1

    def caption(self, caption: str) -> str:
        return f"{IMAGE}{caption}{END_OF_CHUNK}{self._encoder.eos}"

    def document(self, text: str) -> str:
        """Finish cleaned text that has `OPENING` at each image."""
        text = text.replace(END_OF_CHUNK, "", 1).replace(f" {END_OF_CHUNK}", END_OF_CHUNK)
        text = text.replace(f"{IMAGE} ", IMAGE).replace(f" {IMAGE}", IMAGE)
        return f"{text}{END_OF_CHUNK}{self._encoder.eos}"

    def stretch(self, stretch: TextStretch) -> str:
        """A `document` with the chunks that this stretch has in the whole one."""
        text = OPENING.join(stretch.texts)
        return self.document(text if stretch.ends_document else text.removesuffix(" "))

    def count_images(self, ids: list[int], most: int) -> int:
        count = ids.count(self.image_id)
        if count > most:
            raise BadSample("forged_marker", f"the tokenizer turns part of the text into {IMAGE}")
        return count

    def labels(self, ids: list[int]) -> list[int]:
        """What `inside_chunks` marks. For one short row, NumPy would take several times as long."""
        labels, start = [IGNORED] * len(ids), 0
        for _ in range(ids.count(self.image_id)):
            start = ids.index(self.image_id, start) + 1
            stop = min(_index(ids, self.image_id, start), _index(ids, self.end_id, start) + 1)
            labels[start:stop] = ids[start:stop]
        return labels

    def split(self, text: str, max_tokens: int, max_images: int, note: Callable[[str], None]) -> list[list[int]]:
        """Tokenise a whole `document` into pieces that fit, each of whole chunks. No image is lost.

        A chunk too long for a piece of its own loses the text before its image first, and then its end.
        """
        encoder = self._encoder
        ids = encoder.encode_bare(text)
        ids = ids[: len(ids) - len(self._eos_ids)]
        room = max_tokens - len(encoder.prefix) - len(encoder.suffix)
        starts = [place for place, token in enumerate(ids) if token == self.image_id]
        chunks = [ids[start:end] for start, end in zip([0, *starts[1:]], [*starts[1:], len(ids)])]
        for index, chunk in enumerate(chunks):
            if len(chunk) > room:
                note("chunk_cut")
                start = min(len(chunk) - room, starts[0] if starts and not index else 0)
                chunks[index] = chunk[start : start + room]
        pieces = [list(chain(*run)) for run in _packable_runs(chunks, room - len(self._eos_ids), max_images)]
        return [encoder.prefix + (piece + self._eos_ids)[:room] + encoder.suffix for piece in pieces]


def _index(ids: list[int], token: int, start: int) -> int:
    """The end, if it does not come again."""
    try:
        return ids.index(token, start)
    except ValueError:
        return len(ids)


def _packable_runs(chunks: Chunks, max_tokens: int, max_images: int) -> list[Chunks]:
    """A document that fits stays whole. Otherwise each run nearly fills a row, or leaves half of one for others."""
    runs = _runs(chunks, max_tokens, max_images)
    if len(runs) == 1:
        return runs
    return [
        part
        for run in runs
        for part in (
            [run] if sum(map(len, run)) >= _NEARLY_FULL * max_tokens else _runs(run, max_tokens // 2, max_images)
        )
    ]


def _runs(chunks: Chunks, max_tokens: int, max_images: int) -> list[Chunks]:
    runs: list[Chunks] = []
    for chunk in chunks:
        if not runs or len(runs[-1]) == max_images or sum(map(len, runs[-1])) + len(chunk) > max_tokens:
            runs.append([])
        runs[-1].append(chunk)
    return runs
