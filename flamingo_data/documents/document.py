"""A document is a list of turns, each of texts and of images or videos that are not yet read."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, Callable, NamedTuple, Union

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE
from flamingo_data.documents.videos import VideoReference
from flamingo_data.errors import BadSample, Skip
from flamingo_data.media.decoding import Bytes, image_size

#: The kinds of document. All but a chat have one turn, which is trained on.
CAPTION, TEXT, PAGE, CHAT = "caption", "text", "page", "chat"
SYSTEM, USER, ASSISTANT, TOOL = "system", "user", "assistant", "tool"


@dataclass(eq=False)
class Media:
    """An image or a video at its place in a text."""

    read: Callable[[], Bytes]
    limits: Limits
    kind: str = IMAGE
    #: Names its random draws, such as a flip. Images with one number get the same.
    number: int = 0
    #: Of a TIFF that holds several images.
    page: int = 0
    #: The line break that follows its placeholder in a plain text. A chat template has its own way to set it off.
    gap: str = ""
    flip: bool = False
    video: VideoReference = VideoReference()  # noqa: RUF009 (a tuple)
    #: Why it cannot be read, once that is known. A page then does without it.
    error: BadSample | None = None
    #: What a format has made of it, which outlasts a new layout of the text.
    loaded: Any = None
    _data: Bytes | None = None
    _size: tuple[int, int] | None = None

    def data(self) -> Bytes:
        if self._data is None:
            self._data = self.read()
        return self._data

    def size(self) -> tuple[int, int]:
        """An image's height and width, from its header."""
        if self._size is None:
            with self.blamed():
                self._size = image_size(self.data(), self.limits, page=self.page)
        return self._size

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """A `BadSample` that is raised within becomes its `error`."""
        try:
            yield
        except BadSample as error:
            self.error = error
            raise


class Mark(Enum):
    #: Between two articles on one page.
    END_OF_TEXT = "end of text"


TurnPart = Union[str, Media, Mark]


class Turn(NamedTuple):
    role: str
    parts: Sequence[TurnPart]
    #: How much the loss counts its tokens, if it is the assistant's.
    weight: float = 1.0
    #: SteerLM's attributes.
    label: str | None = None
    #: What only a model's own chat template can write: `tool_calls`, `reasoning_content`, and a result's `name`.
    extras: Mapping[str, Any] = {}

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))


class Content(ABC):
    """What a reader returns. A web page is not yet a `Document`, since its text depends on the images that are kept."""

    kind: str
    #: All that it could show.
    media: Sequence[Media]

    @abstractmethod
    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        """The document without the broken images. A page also chooses the best `max_images` of the others."""

    def check(self, images: int, trains: bool) -> None:
        """Raise a `Skip` if it is of no use with the number of images that fit, and with or without a trained token."""
        if self.kind == CAPTION and trains and not images:
            raise Skip("too_few_images", "its image does not fit")

    def says(self, text: str) -> bool:
        """Whether it is known to hold this text."""
        return False


@dataclass
class Document(Content):
    kind: str
    turns: Sequence[Turn]
    #: The descriptions of the tools that the assistant may call.
    tools: Any = None
    #: False for an excerpt, which the formats that tell the two apart end without EOS.
    is_complete: bool = True
    #: What was lost in choosing its images, for the statistics.
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.media = [part for turn in self.turns for part in turn.parts if isinstance(part, Media)]

    @classmethod
    def of(cls, kind: str, parts: Sequence[TurnPart], **more: Any) -> Document:
        """A document of one turn."""
        return cls(kind, [Turn(ASSISTANT, parts)], **more)

    def select(self, max_images: int | None, broken: Collection[Media]) -> Document:
        for media in broken:  # A caption or a chat is about its images.
            raise media.error or BadSample("corrupt_image")
        return self

    def says(self, text: str) -> bool:
        return any(text in turn.text for turn in self.turns)


@dataclass
class Pair(Document):
    """A preference pair. Its `turns` are the prompt, which holds all of its media."""

    chosen: Sequence[Turn] = ()
    rejected: Sequence[Turn] = ()

    def says(self, text: str) -> bool:
        return any(text in turn.text for turn in (*self.turns, *self.chosen, *self.rejected))


def merged(parts: Iterable[TurnPart]) -> list[TurnPart]:
    """With each run of texts as one, so that cleaning sees a special token that two of them would form."""
    runs: list[list[str] | Media | Mark] = []
    for part in parts:
        if isinstance(part, str) and runs and isinstance(runs[-1], list):
            runs[-1].append(part)
        else:
            runs.append([part] if isinstance(part, str) else part)
    return ["".join(run) if isinstance(run, list) else run for run in runs]
