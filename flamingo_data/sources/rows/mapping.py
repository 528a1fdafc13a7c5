"""Which of a table's columns a source's task and keys ask for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.sources.vocabulary import FILE_FIELD, IMAGE_FIELDS, KEY_FIELDS, TEXT_FIELDS


@dataclass(frozen=True)
class RowMapping:
    """What a source's config says about its rows. Names are in lower case."""

    #: Where paths start, which with None is beside the shard.
    media_root: str | None = None
    #: The members that the task reads, of `jpg` and `txt`. With None, any column may be wanted.
    task_members: frozenset[str] | None = None
    #: The columns that the config names inside `json`, and those that it names as members of their own.
    fields: frozenset[str] = frozenset()
    members: frozenset[str] = frozenset()
    #: Whether a function of the user's, or a field, may want the whole row.
    is_read_whole: bool = False
    #: The columns that `members` takes an image or a video from, and the suffix that it gives to an image.
    files: frozenset[str] = frozenset()
    image_suffix: str | None = None
    #: Further folders in which a row's files may lie.
    other_roots: tuple[str, ...] = ()

    @property
    def wants_all(self) -> bool:
        return self.is_read_whole or self.task_members is None

    def needed(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """All of them if one that is asked for is missing, so that the error can list those that exist."""
        names = {column.lower() for column in columns}
        named = self.fields | {member.partition(".")[0] for member in self.members - {"txt", *IMAGE_SUFFIXES}}
        if self.wants_all or not names >= named or (not named and names.isdisjoint(TEXT_FIELDS)):
            return set(columns)
        wanted = {*KEY_FIELDS, *named, *_columns_of(self.members, media)}
        return {column for column in columns if column.lower() in wanted} | self.of_the_task(columns, media)

    def of_the_task(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """Those that are read whatever the source's other keys say."""
        if self.task_members is None:
            return set(columns)
        wanted = _columns_of(self.task_members, media)
        return {column for column in columns if column.lower() in wanted}


def _columns_of(members: frozenset[str], media: Collection[str]) -> set[str]:
    images = (*IMAGE_FIELDS, FILE_FIELD, *map(str.lower, only_media(media)))
    return {*(TEXT_FIELDS if "txt" in members else ()), *(() if members.isdisjoint(IMAGE_SUFFIXES) else images)}


def only_media(media: Collection[str]) -> list[str]:
    """A table's only column of bytes holds its images or videos, whatever it is called."""
    return list(media) if len(media) == 1 else []
