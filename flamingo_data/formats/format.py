"""What a task asks of a format."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Callable, ClassVar, NamedTuple, Protocol

from flamingo_data.common.checks import Flag, Model, option
from flamingo_data.descriptions import Row
from flamingo_data.documents.document import CAPTION, PAGE, TEXT, Document, Media
from flamingo_data.errors import Skip
from flamingo_data.media.transform import ImageTransform
from flamingo_data.task import Part
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.labels import IGNORED

UNBOUNDED = sys.maxsize
_WITHOUT_TEXT = {CAPTION: "empty_caption", TEXT: "empty_text", PAGE: "no_text"}

Note = Callable[[str], None]


class EosOptions(Model):
    add_eos: Flag = option(True, "End answers with EOS if the model's chat template ends them with no token.")


class ModelParts(Protocol):
    """The user's tokenizer, image processor or processor. Each is checked when it is first asked for."""

    image_processor: Any
    row_tokens: int | None
    row_patches: int | None

    @property
    def encoder(self) -> TextEncoder: ...
    @property
    def transform(self) -> ImageTransform: ...
    @property
    def adapter(self) -> Any: ...


class Budget(NamedTuple):
    """The most that an example, or a row, may hold."""

    tokens: int
    #: A video counts as one.
    images: int
    patches: int = UNBOUNDED


class Cutting(NamedTuple):
    """How a document is to be cut into examples."""

    key: str
    budget: Budget
    #: Whether all of its pieces are wanted, or only the first.
    splits: bool
    #: If set, only this stretch of the document is wanted.
    part: Part | None
    #: Counts something that was lost.
    note: Note


class Draft(NamedTuple):
    """An example whose text is settled, and whose media is still to be decoded."""

    #: Unshifted: each token's id, or `IGNORED`.
    labels: Sequence[int]
    media: Sequence[Media]
    #: Decodes the media, and returns the example.
    finish: Callable[[], Any]
    #: Whether the document goes on after it.
    leaves_rest: bool = False
    #: Where it lies in the document. A format that splits documents must say.
    part: Part = ()
    #: Gives the example without its pixels, which `Format.load` adds.
    outline: Callable[[], Any] | None = None

    def trains(self) -> bool:
        """Nothing predicts a first token, so its label does not count."""
        return max(self.labels[1:], default=IGNORED) != IGNORED


class Batcher(Protocol):
    """Makes batches of a format's examples. Formats with one kind of batcher mix and pack with each other."""

    def collate(self, examples: list[Any]) -> Any: ...
    def collate_packed(self, rows: list[list[Any]]) -> Any: ...
    def cost(self, example: Any) -> tuple[int, ...]: ...
    def budget(self) -> Any: ...
    def block_budget(self, rows: int) -> Any: ...
    def packing_options(self) -> list[Any]: ...
    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> Batcher: ...
    def mixed_with(self, others: Sequence[Any]) -> Batcher: ...
    def with_stand_ins(self, stand_ins: Mapping[str, Any]) -> Batcher: ...
    def lacking(self, examples: Sequence[Any]) -> list[str]: ...
    def describe(self, batch: Any) -> list[Row] | None: ...
    def image_tokens(self, example: Any) -> Sequence[int]: ...


class Format(ABC):
    """Writes documents of one kind for one kind of model."""

    #: What the task's option `format` calls it.
    name: ClassVar[str]
    #: The kinds of document that it can write, each with the options that it has for them.
    options_models: ClassVar[Mapping[str, type[Model]]]
    #: Options whose values at an earlier time do not change where it cut a document.
    options_apart_from_cuts: ClassVar[frozenset[str]] = frozenset()
    #: Whether a document that was cut off is the same as its first piece.
    cuts_off_at_a_piece: ClassVar[bool] = False
    takes_videos = False
    encoder: TextEncoder
    #: Of one example.
    budget: Budget

    @abstractmethod
    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None: ...

    @abstractmethod
    def drafts(self, document: Document, cutting: Cutting) -> Iterator[Draft]:
        """The head of the document that fits the budget, and then each following piece. No image is ever cut."""

    @abstractmethod
    def batcher(self, fixed_tokens: bool, fixed_images: bool, frame_axis: bool) -> Batcher:
        """The arguments are those of the task's recipe, for a batch that has slots for its images."""

    def options(self) -> dict[str, Any]:
        """Its settings that must not change when a run resumes."""
        return {"tokenizer": self.encoder.fingerprint()}  # It decides what fits, and so which samples pass.

    def defers(self, media: Sequence[Media]) -> bool:
        """Whether its drafts with these media have decoded none of them, and have an `outline`."""
        return False

    def load(self, outline: Any, media: Sequence[Media]) -> Any:
        """Decode the media of a draft's outline, perhaps in another process, and return the example."""
        raise NotImplementedError

    def stand_ins(self, kinds: Collection[str]) -> Mapping[str, Any]:
        """The smallest example of each of these kinds of media, if a batch without it skips part of the model."""
        return {}

    def clean(self, text: str, note: Note) -> str:
        """Without the tokens that only a format may write."""
        return self.encoder.clean(text)

    def decoding_once(self) -> Format:
        """For validation: a copy that decodes no image twice, to try one sample in several ways."""
        return self

    def advice(self, skipped: Mapping[str, int]) -> str:
        return ""

    def runs(self, document: Document, note: Note) -> list[str]:
        """For a document of one turn, the cleaned text before, between and after its images."""
        runs = [""]
        for part in document.turns[0].parts:
            if isinstance(part, Media):
                runs.append("")
            else:
                runs[-1] += self.clean(part, note) if isinstance(part, str) else self.encoder.eos or "\n\n"
        if not any(run and not run.isspace() for run in runs) and (document.kind != PAGE or not document.media):
            raise Skip(_WITHOUT_TEXT[document.kind])
        return [run.strip() for run in runs] if document.kind == CAPTION else runs
