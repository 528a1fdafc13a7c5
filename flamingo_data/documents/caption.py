"""One image and its caption, as in LAION."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache

from flamingo_data.common.media_types import IMAGE, IMAGE_SUFFIXES
from flamingo_data.documents.document import CAPTION, Document, Media
from flamingo_data.documents.files import File, locate, member_file, named_files
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.documents.unused import is_plain_beside_a_caption
from flamingo_data.errors import Skip
from flamingo_data.sample import Sample
from flamingo_data.sources.vocabulary import CAPTION_FIELDS
from flamingo_data.text.parsing import parse_text


class CaptionReader(Reader):
    kind, max_images = CAPTION, 1

    def parse(self, record: TrackedRecord) -> Document:
        if (caption := caption_of(record) if self.is_strict or "txt" in record.members else None) is None:
            raise record.lacks(["txt"], "no_caption")
        suffix = record.find(IMAGE_SUFFIXES)
        if not (file := member_file(record, suffix) if suffix else self.is_strict and _named_image(record)):
            raise record.lacks(IMAGE_SUFFIXES, "no_image")
        return Document.of(CAPTION, [Media(file.read, record.limits), caption])

    def usual_image(self, sample: Sample) -> str | None:
        """The image's suffix, if that member and `txt` are all that the sample says. It is quicker than `read`."""
        if sample.field_rules.ignored or not (suffix := _image_beside_text(*sample.stored_members().stored)):
            return None
        try:
            is_plain = not (self.is_strict and "json" in sample) or is_plain_beside_a_caption(sample.json())
        except Skip:
            return None
        return suffix if is_plain else None

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "no_caption" in skipped or "no_image" in skipped:
            return (
                "A caption sample needs adjacent members KEY.txt and KEY.jpg, .png or another image. "
                "Are these shards of another type? A source's 'members' option renames suffixes."
            )
        return ""


@lru_cache(256)
def _image_beside_text(*suffixes: str) -> str | None:
    others = [suffix for suffix in suffixes if suffix not in ("txt", "json")]
    return others[0] if "txt" in suffixes and len(others) == 1 and others[0] in IMAGE_SUFFIXES else None


def caption_of(record: TrackedRecord) -> str | None:
    """`KEY.txt`, or a field. Of several captions one is drawn, and in evaluation the first is taken."""
    if record.find(["txt"]):
        return parse_text(record.sample["txt"], record.limits)
    if "txt" in record.rules.made:  # The source has said where captions are, and this record has none there.
        return None
    try:
        given = record.fields.take(*CAPTION_FIELDS)
    except Skip:
        return None
    if isinstance(given, list) and all(isinstance(each, (str, type(None))) for each in given):
        captions = [each for each in given if each and each.strip()] or [""]
        return str(record.sample.choose(captions, "caption") if record.sample.training else captions[0])
    return given if isinstance(given, str) else None


def _named_image(record: TrackedRecord) -> File | None:
    """The only image of a list, or of a field with an unusual name."""
    named = [] if record.rules.made.intersection(IMAGE_SUFFIXES) else named_files(record, IMAGE)
    if len(named) != 1 or not (file := locate(record, named[0].value)):
        return None
    record.fields.used.add(named[0].field)
    record.used_members.add(file.name)
    return file
