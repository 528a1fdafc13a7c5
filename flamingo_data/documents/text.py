"""Text without images, to mix and pack with the rest."""

from __future__ import annotations

from collections.abc import Mapping

from flamingo_data.documents.document import TEXT, Document
from flamingo_data.documents.reader import Reader
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.errors import Skip


class TextReader(Reader):
    """`KEY.txt`, or `text` in `KEY.json`."""

    kind, max_images = TEXT, 0

    def parse(self, record: TrackedRecord) -> Document:
        if "txt" not in record.members and (fields := record.fields.values):
            if isinstance(text := record.fields.take("text"), str):
                return Document.of(TEXT, [text])
            if "text" in fields:
                raise Skip("no_text", f"its field 'text' holds {fields['text']!r:.40}, which is not a text")
            raise Skip("no_text", f"it has no field 'text'; its fields are {', '.join(list(fields)[:12]):.200}")
        if not (suffix := record.find(["txt", "text"])):
            raise record.lacks(["txt", "text"], "no_text")
        return Document.of(TEXT, [record.sample.text(suffix)])

    def advice(self, skipped: Mapping[str, int]) -> str:
        if "no_text" in skipped:
            return "A text sample needs KEY.txt or a field 'text'. Name another with members: {txt: \"json[content]\"}."
        return ""
