"""What a task says of a sample's fields and of a batch. The tools decide how it looks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

    from flamingo_data.media.pixels import Normalization
    from flamingo_data.media.transform import ImageTransform


class FieldUse(NamedTuple):
    """What a task does with each of a sample's members and fields."""

    used: Sequence[str]
    #: Such as ids, scores and sizes.
    metadata: Sequence[str]
    #: Those that the source's `ignore` names.
    ignored: Sequence[str]
    #: Content for which the sample is skipped, each with what it holds.
    unused: Mapping[str, str]

    def lines(self) -> list[str]:
        """For people: each kind that it has, with its names."""
        kinds = {**self._asdict(), "unused": [f"{name} ({what})" for name, what in self.unused.items()]}
        return [f"{kind}: {', '.join(names):.400}" for kind, names in kinds.items() if names]


class Strip(NamedTuple):
    frames: torch.Tensor  # (C, T, H, W)
    #: For each frame, whether it is not padding.
    real: Sequence[bool]
    #: What made the values from bytes. None if they are not pixels, such as latents.
    normalization: Normalization | None
    title: str = ""


class Prompt(NamedTuple):
    """A caption as one tokenizer wrote it."""

    ids: torch.Tensor
    mask: torch.Tensor
    tokenizer: Any


class Passage(NamedTuple):
    """One example of text with images."""

    key: str
    ids: list[int]
    #: For each token, whether it is trained on.
    losses: list[bool]
    #: None for one that cannot be shown.
    images: Sequence[torch.Tensor | None]
    #: The tokens that stand for each image.
    places: list[range]
    tokenizer: Any
    #: None if the images are bytes.
    transform: ImageTransform | None


class Row(NamedTuple):
    #: None for a packed row, whose documents have their own.
    key: str | None
    #: A string is a caption.
    parts: Sequence[str | Strip | Prompt | Passage]
    #: A few words each, shown beside the key and below the parts.
    facts: Sequence[str] = ()
    details: Sequence[str] = ()
    #: The positions that no document fills.
    padding: int = 0
