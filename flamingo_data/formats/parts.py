"""Where the pieces of a split document lie in it, in terms that no row length changes.

Each part begins with a checksum of what it counts in, so it is never read against another text or tokenizer.
"""

from __future__ import annotations

import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

from flamingo_data.task import Part, lost_piece


class TokenStretch:
    """All of a document's tokens, or those of one part."""

    def __init__(self, ids: Sequence[int], part: Part | None) -> None:
        self._checksum = zlib.crc32(array("q", ids))
        self.start, self.end = _bounds(part, self._checksum, (0, len(ids)))

    def part(self, start: int, end: int) -> Part:
        return self._checksum, start, end


class TextStretch:
    """All of a document's texts and the images between them, or those of one part.

    A place in it is the characters before it, and how many of the images at that very character are before it too. So
    a part keeps its text when images are added to the document or left out.
    """

    def __init__(self, texts: Sequence[str], part: Part | None) -> None:
        text = "".join(texts)
        self._checksum = zlib.crc32(text.encode(errors="surrogatepass"))
        self._image_starts = at = list(accumulate(map(len, texts[:-1])))
        self._start, ahead, end, behind = _bounds(part, self._checksum, (0, 0, len(text), len(at)))
        first, stop = (
            min(bisect_left(at, place) + images, bisect_right(at, place))
            for place, images in ((self._start, ahead), (end, behind))
        )
        cuts = [self._start, *at[first:stop], end]
        self.texts = [text[before:after] for before, after in zip(cuts, cuts[1:])]
        #: Which of the document's images it has.
        self.images = slice(first, stop)
        self.ends_document = end == len(text) and stop == len(at)

    def parts(self, ends: Iterable[tuple[int, int]]) -> list[Part]:
        """Of pieces that follow each other, and end after so many of this stretch's characters and images."""
        ends = ((self._start + characters, self.images.start + images) for characters, images in [(0, 0), *ends])
        places = [(at, images - bisect_left(self._image_starts, at)) for at, images in ends]
        return [(self._checksum, *start, *end) for start, end in zip(places, places[1:])]

    def parts_by_images(self, counts: Iterable[int]) -> list[Part]:
        """Of pieces with so many images, each of which ends where the next image stands."""
        lengths = list(accumulate(map(len, self.texts)))
        return self.parts((lengths[images], images) for images in accumulate(counts))

    def parts_by_marked_text(self, marker: str, ends: Iterable[int]) -> list[Part]:
        """Of pieces that end at these characters of `marker.join(self.texts)`."""
        marker_ends = list(accumulate(len(text) + len(marker) for text in self.texts[:-1]))
        counted = ((end, bisect_right(marker_ends, end)) for end in ends)
        return self.parts((end - images * len(marker), images) for end, images in counted)


def _bounds(part: Part | None, checksum: int, whole: Sequence[int]) -> Sequence[int]:
    if part is None:
        return whole
    if part[0] != checksum or len(part) != 1 + len(whole):
        raise lost_piece()
    return part[1:]
