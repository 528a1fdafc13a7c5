"""One sample, as tasks and readers get it. It needs no torch."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from PIL import Image

from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.common.randomness import uniform
from flamingo_data.curation.fields import NO_RULES, as_member
from flamingo_data.errors import Skip
from flamingo_data.media.decoding import decode_image
from flamingo_data.sources.records import Members
from flamingo_data.text.parsing import parse_json, parse_text

T = TypeVar("T")
#: A few integers, of a task's own choosing, that name a stretch of a sample. See `Pieces`.
Part = Sequence[int]

_DEFAULT_LIMITS = Limits()


class Sample(Mapping[str, bytes]):
    """One raw sample: its members' bytes by suffix, read on demand. What it cannot give raises a `Skip`."""

    def __init__(
        self,
        key: str,
        members: Mapping[str, bytes],
        *,
        shard: str = "",
        limits: Limits = _DEFAULT_LIMITS,
        training: bool = True,
        random_key: object = None,
    ) -> None:
        self.key, self.shard, self.limits = key, shard, limits
        #: False in an evaluation pass.
        self.training = training
        self.notes: list[str] = []
        #: None, unless only this part of it is left to deliver. See `Pieces`.
        self.part: Part | None = None
        #: What the source's keys say about its fields.
        self.field_rules = NO_RULES
        self._members, self._random_key = members, key if random_key is None else random_key

    def __getitem__(self, suffix: str) -> bytes:
        return self._members[suffix]

    def __contains__(self, suffix: object) -> bool:
        return suffix in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def find(self, suffixes: Sequence[str], reason: str) -> str:
        """The first of these suffixes that the sample has, unread. With none, it is skipped under `reason`."""
        for suffix in suffixes:
            if suffix in self._members:
                return suffix
        found = ", ".join(f".{suffix}" for suffix in list(self)[:8]) or "none"
        raise Skip(reason, f"it has no .{' or .'.join(suffixes)} member; its members are {found}")

    def member(self, suffixes: Sequence[str], reason: str) -> bytes:
        """The bytes of the member that `find` finds."""
        return self._members[self.find(suffixes, reason)]

    def text(self, suffix: str = "txt") -> str:
        return parse_text(self.member([suffix], f"no_{suffix}"), self.limits)

    def json(self, suffix: str = "json") -> Any:
        return parse_json(self.member([suffix], f"no_{suffix}"), self.limits)

    def image(self, *suffixes: str) -> Image.Image:
        """An upright RGB image, by default from the first of `jpg`, `png`, `jpeg`, `webp` and the rarer kinds."""
        return Image.fromarray(decode_image(self.member(suffixes or IMAGE_SUFFIXES, "no_image"), self.limits).pixels)

    def random(self, purpose: str, number: int = 0) -> float:
        """A draw in [0, 1) that depends only on the seed, this sample's place in the stream, and the arguments."""
        return uniform(self._random_key, purpose, number)

    def chance(self, probability: float, purpose: str, number: int = 0) -> bool:
        """Whether a random flip or drop happens. In an evaluation pass it never does."""
        return self.training and probability > 0 and self.random(purpose, number) < probability

    def choose(self, options: Sequence[T], purpose: str, number: int = 0) -> T:
        return options[int(self.random(purpose, number) * len(options))]

    def seeded(self, *transforms: Any) -> AbstractContextManager[None]:
        """Within it, the generators of Python, NumPy and torch follow from this sample. For use in `prepare`.

        So do those that `transforms` keep for themselves, as Albumentations' do.
        """
        from flamingo_data.media.seeding import seeded_generators  # It imports torch.

        return seeded_generators(*transforms)

    def note(self, what: str) -> None:
        """Count something that was lost from a sample that is still used, such as one corrupt image of several."""
        self.notes.append(what)

    def replace(self, members: Mapping[str, Any] | None = None, /, **more: Any) -> Sample:
        """A copy with these members: bytes, text, plain data to store as JSON, or None to remove one."""
        changes = {k.lower(): None if v is None else as_member(v) for k, v in {**(members or {}), **more}.items()}
        sample = copy.copy(self)
        sample._members = self.stored_members().changed(changes)
        return sample

    def stored_members(self) -> Members:
        """Its members as its source holds them, of which some may be only an address."""
        return self._members if isinstance(self._members, Members) else Members(self._members, None)
