"""Pages whose images already have their places in the text, as in OBELICS and MINT-1T."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.document import PAGE, Content, Document, Mark, Media, TurnPart, merged
from flamingo_data.documents.files import media_members, member_file
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import BadSample, Skip

# OBELICS puts this paragraph where one page holds several articles.
_BOUNDARY = re.compile(r"(?:\A|\n\n)END_OF_DOCUMENT_TOKEN_TO_BE_REPLACED(?:\n\n|\Z)")
_ADVICE = {
    "nothing_to_train": "Raise max_tokens. In OpenFlamingo's format only text that follows an image is trained on.",
    "missing_indices": "Match images to sentences first, or read MMC4's own layout with the mmc4 task.",
    "missing_image": "'images' must name members of the sample, such as '0.jpg' for KEY.0.jpg, and not URLs.",
}


class InterleavedReader(Reader):
    kind = PAGE

    def parse(self, record: TrackedRecord) -> Content:
        if "json" not in record.members:
            raise record.lacks(["json"], "no_json")
        fields = record.fields
        texts, names = fields.take("texts"), fields.take("images")
        for name, items in (("texts", texts), ("images", [] if names is None else names)):
            if not (isinstance(items, list) and all(item is None or isinstance(item, str) for item in items)):
                found = ", ".join(list(fields.values)[:8]) or "none"
                raise BadSample("malformed_document", f"{name!r} must be a list of texts; its keys are {found:.200}")
        if not any(text and text.strip() for text in texts):
            raise Skip("no_text")

        media = _images(record, media_members(record, IMAGE) if names is None else [n for n in names if n is not None])
        if None not in texts and None not in (names or ()):
            return IndexedPage(texts, media, fields.take("matched_text_indices"))
        if [text is None for text in texts] != [name is not None for name in names or ()]:
            raise BadSample("malformed_document", "each position must be null in exactly one of 'texts' and 'images'")
        return SequencePage(texts, media)

    def advice(self, skipped: Mapping[str, int]) -> str:
        return _ADVICE.get(
            max(skipped, key=skipped.__getitem__, default=""),
            "A document is KEY.json with the lists 'texts' and 'images', beside KEY.0.jpg, KEY.1.jpg, ... "
            "Are these shards of another type? 'flamingo-data convert obelics' writes such shards.",
        )


class IndexedPage(Content):
    """Sentences, and for each image the index of the sentence that it goes before."""

    kind = PAGE

    def __init__(self, sentences: list[str], media: list[Media], indices: Any) -> None:
        if media and not (isinstance(indices, list) and len(indices) == len(media)):
            raise BadSample("missing_indices", f"matched_text_indices must list an index for {len(media)} images")
        if not media and indices:
            raise BadSample("missing_image", "it has matched_text_indices, and no images")
        for index in indices or ():
            if not (type(index) in (int, float) and 0 <= index < len(sentences) and index == int(index)):
                detail = f"matched_text_indices holds {reprlib.repr(index)}, and there are {len(sentences)} texts"
                raise BadSample("index_out_of_range", detail)
        self.media, self._sentences, self._places = media, sentences, dict(zip(media, map(int, indices or ())))

    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        usable = [media for media in self.media if media not in broken]
        kept = sorted(usable[:max_images], key=self._places.__getitem__)
        starts = [*(self._places[media] for media in kept), len(self._sentences)]
        parts = _spaced(self._sentences[: starts[0]])
        for media, start, end in zip(kept, starts, starts[1:]):
            # NeVA deletes one space on each side of an image. The one before it is the space that would join two runs.
            first, *rest = _spaced(self._sentences[start:end]) or [""]
            parts += [media, first.removeprefix(" ") if isinstance(first, str) else first, *rest]
        return Document.of(PAGE, parts, notes=["too_many_images"] * (len(kept) < len(usable)))


class SequencePage(Content):
    """Texts and images in the order of the page."""

    kind = PAGE

    def __init__(self, texts: list[str | None], media: list[Media]) -> None:
        """`texts` has None at each image."""
        waiting = iter(media)
        self.media = media
        self._items: list[str | Media] = [next(waiting) if text is None else text for text in texts]

    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        items = [item for item in self._items if item not in broken]
        if has_too_many := max_images is not None and len(self.media) - len(broken) > max_images:
            items = _with_best_images(items[:-1] if isinstance(items[-1], Media) else items, max_images or 0)
        return Document.of(PAGE, _spaced(items), is_complete=False, notes=["too_many_images"] * has_too_many)


def _with_best_images(items: list[str | Media], count: int) -> list[str | Media]:
    """Keep the images with the most texts beside them, and of equals the earlier."""

    def texts_beside(place: int) -> int:
        return sum(isinstance(item, str) for item in items[max(0, place - 1) : place + 2])

    places = [place for place, item in enumerate(items) if isinstance(item, Media)]
    best = set(sorted(places, key=texts_beside, reverse=True)[:count])
    return [item for place, item in enumerate(items) if isinstance(item, str) or place in best]


def _spaced(items: Iterable[str | Media]) -> list[TurnPart]:
    """Joined by spaces, with a mark at each end of an article."""
    parts: list[TurnPart] = []
    for item in items:
        first, *articles = _BOUNDARY.split(item) if isinstance(item, str) else [item]
        parts += [" ", first, *(part for article in articles for part in (Mark.END_OF_TEXT, article))]
    return merged(parts[1:])


def _images(record: TrackedRecord, names: Sequence[str]) -> list[Media]:
    """In MINT-1T's PDFs the names are of no member, and the images are the pages of one TIFF."""
    suffixes = [name.lower() for name in names]
    if not any(suffix in record.members for suffix in suffixes) and (tiff := record.find(["tiff", "tif"])):
        read = member_file(record, tiff).read
        return [Media(read, record.limits, number=page, page=page) for page in range(len(names))]
    media = [Media(member_file(record, each).read, record.limits, number=n) for n, each in enumerate(suffixes)]
    for image, suffix in zip(media, suffixes):
        if not record.find([suffix]):
            image.error = BadSample("missing_image", f"it has no member {suffix!r:.100}")
    return media
