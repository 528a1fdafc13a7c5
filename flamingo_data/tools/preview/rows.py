"""The rows that a task describes, as cards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from flamingo_data.descriptions import Passage, Prompt, Row, Strip
from flamingo_data.media.video.clip import evenly_spaced
from flamingo_data.tools.preview.markup import Html, SizeLimit, card, clipped, joined, tag
from flamingo_data.tools.preview.pictures import Levels, is_picture, picture
from flamingo_data.tools.preview.words import TokenRenderer

#: What a position in a row can hold.
KINDS = ("loss", "context", "image", "padding")

_MOST_TOKENS_IN_A_COLUMN = 48
_FRAMES_IN_A_STRIP = 8
_LONGEST_CAPTION = 4000


class RowRenderer:
    """Turns the rows that a task's `describe` returned into one card each."""

    def __init__(self, size_limit: SizeLimit) -> None:
        self._size_limit, self._words, self._levels = (
            size_limit,
            cache(lambda t: TokenRenderer(t, size_limit)),
            cache(Levels.of_transform),
        )

    def of(self, rows: Sequence[Row]) -> Iterator[Html]:
        wide = any(map(_is_wide, rows))
        for number, row in enumerate(rows, 1):
            facts, counts = list(row.facts), count_positions(row)
            if counts:
                tokens = sum(counts.values()) - row.padding
                facts += [f"{tokens:,} tokens", f"{counts['loss']:,} loss", f"{row.padding:,} padding"]
            if row.key is None:
                body = tag("div.flow", self._size_limit.fill(self._segment(*each) for each in enumerate(row.parts, 1)))
            else:
                body = joined(map(self._part, row.parts))
            details = tag("p.facts", " · ".join(row.details)) if row.details else None
            key = f"row {number}" if row.key is None else row.key
            yield card(key, facts, meter(counts) if counts else None, body, details, wide=wide)

    def _part(self, part: str | Strip | Prompt | Passage) -> Html:
        if isinstance(part, Passage):
            return tag("div.flow", self._size_limit.fill(self._chunks(part)))
        if isinstance(part, Strip):
            return joined([tag("h3", part.title) if part.title else None, _strip(part)])
        if isinstance(part, Prompt):
            kept = part.ids[part.mask.bool()].tolist()
            facts = tag("span.facts", f"{len(kept):,} tokens · {len(part.ids) - len(kept):,} padding")
            return tag("div.prompt", tag("span.facts", "as tokens"), self._words(part.tokenizer).text(kept), facts)
        if not part:
            return tag("p.note", "No caption: it was dropped, or there is none.")
        return tag("p.text", clipped(part, _LONGEST_CAPTION), dir="auto")

    def _segment(self, number: int, part: str | Strip | Prompt | Passage) -> Html:
        assert isinstance(part, Passage)
        header = tag("header", tag("b.number", number, title="segment id"), tag("code.key", clipped(part.key)))
        return tag("section.segment.wide" if _is_long(part) else "section.segment", header, self._part(part))

    def _chunks(self, document: Passage) -> Iterator[Html]:
        """The text before the first image, and then each image with the text that follows it."""
        _, ids, losses, images, places, tokenizer, transform = document

        def text(start: int, stop: int) -> Html:
            return self._words(tokenizer).text(ids[start:stop], losses[start:stop], ids[:start][-1:])

        def figure(number: int, label: str) -> Html:
            image = images[number]
            if image is not None and is_picture(image):
                shown = picture(image, self._levels(transform) if transform else None)
            else:
                shown = tag("code.shape", "as the processor made it" if image is None else tuple(image.shape))
            return tag("figure", shown, tag("figcaption", label))

        starts = [place.start for place in places] + [len(ids)]
        if starts[0]:
            yield tag("div.chunk.wide", text(0, starts[0]))
        for number, (place, stop) in enumerate(zip(places, starts[1:])):
            kind = "div.chunk" if stop - place.stop <= _MOST_TOKENS_IN_A_COLUMN else "div.chunk.wide"
            label = self._words(tokenizer).summary(ids[place.start : place.stop])
            yield tag(kind, figure(number, label), text(place.stop, stop))
        for number in range(len(places), len(images)):
            yield tag("div.chunk", figure(number, "no placeholder"))


def count_positions(row: Row) -> Counter[str]:
    """How many of a row's tokens are of each of `KINDS`. It is empty for a row without tokens."""
    documents = [part for part in row.parts if isinstance(part, Passage)]
    tokens = sum(len(document.ids) for document in documents)
    loss = sum(sum(document.losses) for document in documents)
    image = sum(len(place) for document in documents for place in document.places)
    return Counter(loss=loss, context=tokens - loss - image, image=image, padding=row.padding) if tokens else Counter()


def meter(counts: Mapping[str, int]) -> Html:
    """A bar of shares. It is an SVG because the page's policy allows no style attribute."""
    bars, start = [], 0
    for kind in KINDS:
        bars.append(tag(f"rect.{kind}", x=start, width=counts[kind], height=1))
        start += counts[kind]
    return tag("svg.meter", joined(bars), viewBox=f"0 0 {start} 1", preserveAspectRatio="none", aria_hidden="true")


def _is_wide(row: Row) -> bool:
    frames = sum(len(part.real) for part in row.parts if isinstance(part, Strip))
    return row.key is None or frames > 1 or any(isinstance(part, Passage) and _is_long(part) for part in row.parts)


def _is_long(document: Passage) -> bool:
    return len(document.images) > 1 or len(document.ids) - sum(map(len, document.places)) > _MOST_TOKENS_IN_A_COLUMN


def _strip(strip: Strip) -> Html:
    """Evenly spaced frames, with the first and the last."""
    frames, real, normalization, _ = strip
    levels = Levels.of_normalization(normalization) if normalization else Levels.spanning(frames)
    figures = (
        tag(
            "figure" if real[frame] else "figure.padding",
            picture(frames[:, frame], levels),
            tag("figcaption", frame if real[frame] else f"{frame}, padding") if len(real) > 1 else None,
        )
        for frame in evenly_spaced(len(real), min(len(real), _FRAMES_IN_A_STRIP))
    )
    return tag("div.strip", *figures) if normalization else tag("div.latent", tag("div.strip", *figures))
