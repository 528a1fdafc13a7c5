"""An image in a sample, which is only read when it is needed."""

from __future__ import annotations

from typing import NamedTuple

from flamingo_data.errors import BadSample
from flamingo_data.media.decoding import image_size
from flamingo_data.task import Sample


class StoredImage(NamedTuple):
    sample: Sample
    suffix: str
    #: Of a TIFF that holds several images.
    page: int = 0

    def check(self) -> None:
        if self.suffix not in self.sample:
            raise BadSample("missing_image", f"it has no member {self.suffix!r:.100}")

    def read(self) -> bytes:
        self.check()
        return self.sample[self.suffix]

    def size(self) -> tuple[int, int]:
        """Height and width, from the header."""
        return image_size(self.read(), self.sample.limits, page=self.page)
