"""Rows of text with images: captions, documents and conversations, packed or not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from flamingo_data.tasks.tokens import TokenTask
from flamingo_data.text.labels import IGNORED
from flamingo_data.tools.preview.markup import Html, Room, card, clipped, joined, tag
from flamingo_data.tools.preview.pictures import Levels, is_picture, picture
from flamingo_data.tools.preview.words import Words

#: What a position in a row can hold.
KINDS = ("loss", "context", "image", "padding")

_MOST_TOKENS_IN_A_COLUMN = 48


class _Example(NamedTuple):
    key: str
    ids: list[int]
    losses: list[bool]
    images: list[torch.Tensor]
    #: The tokens that stand for each image.
    places: list[range]

    def is_short(self) -> bool:
        text = len(self.ids) - sum(map(len, self.places))
        return len(self.images) <= 1 and text <= _MOST_TOKENS_IN_A_COLUMN


class Documents:
    """`tasks` are those of all sources, whose placeholders may differ."""

    def __init__(self, tasks: Sequence[TokenTask], room: Room) -> None:
        self._tasks, self._room = tasks, room
        self._words, self._levels = Words(tasks[0].encoder.tokenizer, room), Levels.of_transform(tasks[0].transform)

    def count(self, batch: Mapping[str, Any]) -> Counter[str]:
        """The positions of the whole batch, by kind."""
        return sum((_count(self._examples(batch, row), batch) for row in range(len(batch["keys"]))), Counter())

    def rows(self, batch: Mapping[str, Any]) -> Iterator[Html]:
        rows = [self._examples(batch, row) for row in range(len(batch["keys"]))]
        wide = not all(example.is_short() for examples in rows for example in examples)
        for number, examples in enumerate(rows, 1):
            counts = _count(examples, batch)
            tokens = sum(counts.values()) - counts["padding"]
            facts = [f"{tokens:,} tokens", f"{counts['loss']:,} loss", f"{counts['padding']:,} padding"]
            if "segment_ids" in batch:
                segments = self._room.fill(self._segment(*each) for each in enumerate(examples, 1))
                yield card(f"row {number}", facts, meter(counts), tag("div.flow", segments), wide=True)
            else:
                [example] = examples
                yield card(example.key, facts, meter(counts), self._body(example), wide=wide)

    def _examples(self, batch: Mapping[str, Any], row: int) -> list[_Example]:
        images = [_image(batch, row, slot) for slot in range(batch["num_images"][row])]
        if "segment_ids" in batch:
            keys, of_token, of_image = batch["keys"][row], batch["segment_ids"][row], batch["image_segment_ids"][row]
        else:
            keys, of_token, of_image = [batch["keys"][row]], batch["attention_mask"][row], torch.ones(len(images))
        examples = []
        for segment, key in enumerate(keys, 1):
            ids, labels = (batch[name][row][of_token == segment] for name in ("input_ids", "labels"))
            own = [image for image, owner in zip(images, of_image.tolist()) if owner == segment]
            # The example's own task is the one whose placeholders account for the most.
            readings = [_places(task, ids.tolist(), own) for task in self._tasks]
            places = max(readings, key=lambda found: (len(found), sum(map(len, found))))
            examples.append(_Example(key, ids.tolist(), (labels != IGNORED).tolist(), own, places))
        return examples

    def _segment(self, number: int, example: _Example) -> Html:
        header = tag("header", tag("b.number", number, title="segment id"), tag("code.key", clipped(example.key)))
        return tag("section.segment" if example.is_short() else "section.segment.wide", header, self._body(example))

    def _body(self, example: _Example) -> Html:
        return tag("div.flow", self._room.fill(self._chunks(example)))

    def _chunks(self, example: _Example) -> Iterator[Html]:
        """The text before the first image, and then each image with the text that follows it."""

        def text(start: int, stop: int) -> Html:
            return self._words.text(example.ids[start:stop], example.losses[start:stop], example.ids[:start][-1:])

        starts = [place.start for place in example.places] + [len(example.ids)]
        if starts[0]:
            yield tag("div.chunk.wide", text(0, starts[0]))
        for image, place, stop in zip(example.images, example.places, starts[1:]):
            kind = "div.chunk" if stop - place.stop <= _MOST_TOKENS_IN_A_COLUMN else "div.chunk.wide"
            label = self._placeholder(example.ids[place.start : place.stop])
            yield tag(kind, self._figure(image, label), text(place.stop, stop))
        for image in example.images[len(example.places) :]:
            yield tag("div.chunk", self._figure(image, "no placeholder"))

    def _placeholder(self, ids: list[int]) -> Html:
        names = self._tasks[0].encoder.tokenizer.convert_ids_to_tokens
        runs = [names(token) + f" × {count:,}" * (count > 1) for token, count in Counter(ids).items()]
        return tag("span", runs[0] if len(runs) == 1 else f"{len(ids):,} tokens", title=" ".join(runs))

    def _figure(self, image: torch.Tensor, label: str) -> Html:
        shown = picture(image, self._levels) if is_picture(image) else tag("code.shape", tuple(image.shape))
        return tag("figure", shown, tag("figcaption", label))


def meter(counts: Mapping[str, int]) -> Html:
    """A bar of shares. It is an SVG because the page's policy allows no style attribute."""
    bars, start = [], 0
    for kind in KINDS:
        bars.append(tag(f"rect.{kind}", x=start, width=counts[kind], height=1))
        start += counts[kind]
    return tag("svg.meter", joined(bars), viewBox=f"0 0 {start} 1", preserveAspectRatio="none", aria_hidden="true")


def _image(batch: Mapping[str, Any], row: int, slot: int) -> torch.Tensor:
    image = batch["images"][row, slot]
    if "image_sizes" in batch:
        height, width = batch["image_sizes"][row, slot].tolist()
        image = image[..., :height, :width]
    return image.squeeze(0) if image.ndim > 3 else image


def _places(task: TokenTask, ids: list[int], images: Sequence[torch.Tensor]) -> list[range]:
    """Where the images stand if `task` wrote the text, as far as that holds."""
    places, start = [], 0
    for image in images:
        wanted = _placeholder_ids(task, image)
        try:
            start = ids.index(wanted[0], start)
        except (ValueError, IndexError):
            break
        if ids[start : start + len(wanted)] != wanted:
            break
        places.append(range(start, start + len(wanted)))
        start += len(wanted)
    return places


def _placeholder_ids(task: TokenTask, image: torch.Tensor) -> list[int]:
    placeholders = getattr(task, "placeholders", None)
    return placeholders.ids_at(*image.shape[-2:]) if placeholders else task.image_token_ids()


def _count(examples: Sequence[_Example], batch: Mapping[str, Any]) -> Counter[str]:
    tokens = sum(len(example.ids) for example in examples)
    loss = sum(sum(example.losses) for example in examples)
    image = sum(len(place) for example in examples for place in example.places)
    return Counter(loss=loss, context=tokens - loss - image, image=image, padding=batch["input_ids"].shape[1] - tokens)
