"""What all readers share: a record is either used whole, or not at all."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from flamingo_data.common.checks import Model
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents.document import Content
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.documents.unused import field_use, unused_content
from flamingo_data.sample import Sample


class Reader(ABC):
    """Turns samples of one kind of data into documents."""

    #: The kind of its documents.
    kind: ClassVar[str]
    #: Its own options, which are among those that its constructor gets.
    options_model: ClassVar[type[Model]] = Model
    #: The option that bounds its documents' images, or else how many they have.
    max_images: ClassVar[str | int] = "max_images"
    #: Whether the format that follows can write videos.
    takes_videos = False
    #: Whether content that it does not use skips the sample. OpenFlamingo's own loaders never look.
    is_strict = True

    def __init__(self, options: Any) -> None:  # noqa: B027 (not every reader has options)
        pass

    @abstractmethod
    def parse(self, record: TrackedRecord) -> Content:
        """Take what the document needs from the record, or raise a `Skip`."""

    def read(self, sample: Sample) -> Content:
        record = TrackedRecord(sample)
        content = self.parse(record)
        if self.is_strict:
            for skip in unused_content(record, content):
                raise skip
        return content

    def field_use(self, sample: Sample) -> FieldUse:
        record = TrackedRecord(sample)
        return field_use(record, self.parse(record))

    def options(self) -> dict[str, Any]:
        """Its settings that must not change when a run resumes."""
        return {}

    def threshold_variants(self) -> dict[float, Reader]:
        """For validation: this reader at its threshold, and then at others."""
        return {}

    def advice(self, skipped: Mapping[str, int]) -> str:
        """What to change when these skips have left nothing to deliver."""
        return ""
