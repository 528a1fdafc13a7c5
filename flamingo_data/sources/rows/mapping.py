"""Which of a table's columns a source's task and keys ask for."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from flamingo_data.sources.archives.members import Archives
from flamingo_data.sources.vocabulary import CAPTION_FIELDS, FILE_FIELD, IMAGE_FIELDS, KEY_FIELDS, TEXT_FIELDS

# Stored states depend on records' sizes and on the digest of a shard's first record, and both of those on these
# columns. So they stay as they are when the vocabulary grows.
_MEASURED_TEXTS = ("text", "caption", "txt")
_MEASURED_IMAGES = ("image", "images", "img", "image_path", "image_bytes", "file_name", *IMAGE_SUFFIXES)
DIGESTED_FILES = (*_MEASURED_IMAGES, "video", "videos", "video_path", *VIDEO_SUFFIXES)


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
    #: Where files are looked for first, and whether the folders are then tried too.
    archives: Archives | None = None
    has_folders: bool = True
    #: Whether the task hands its rows to the user, who wants every path as it is written.
    keeps_paths: bool = False
    #: Whether rows are only read for a state's digest, for which they are interpreted as little as possible.
    is_for_digest: bool = False

    @property
    def wants_all(self) -> bool:
        return self.is_read_whole or self.task_members is None

    def for_digest(self) -> RowMapping:
        """The mapping for a state's digest, which keeps only where the files lie."""
        return RowMapping(
            self.media_root,
            other_roots=self.other_roots,
            archives=self.archives,
            has_folders=self.has_folders,
            is_for_digest=True,
        )

    def needed(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """The columns to read, where `media` are those that hold bytes.

        That is all of them if one that is asked for is missing, so that the error can list those that exist.
        """
        names = {column.lower() for column in columns}
        named = self.fields | {member.partition(".")[0] for member in self.members - {"txt", *IMAGE_SUFFIXES}}
        if self.wants_all or not names >= named or (not named and names.isdisjoint(TEXT_FIELDS)):
            return set(columns)
        images = (
            *IMAGE_FIELDS,
            FILE_FIELD,
            *only_media([each for each in media if each.lower() not in CAPTION_FIELDS]),
        )
        wanted = {
            *KEY_FIELDS,
            *named,
            *_columns_of(self.members | (self.task_members or set()), CAPTION_FIELDS, images),
        }
        return {column for column in columns if column.lower() in wanted} | self.measured(columns, media)

    def measured(self, columns: Sequence[str], media: Collection[str]) -> set[str]:
        """The columns whose values count in a record's size. They are read whatever the source's other keys say."""
        if self.task_members is None:
            return set(columns)
        wanted = _columns_of(self.task_members, _MEASURED_TEXTS, (*_MEASURED_IMAGES, *only_media(media)))
        return {column for column in columns if column.lower() in wanted}


def only_media(media: Collection[str]) -> list[str]:
    """A table's only column of bytes holds its images or videos, whatever it is called. It comes in lower case."""
    return [column.lower() for column in media] if len(media) == 1 else []


def _columns_of(members: Collection[str], texts: Sequence[str], images: Sequence[str]) -> set[str]:
    return {*(texts if "txt" in members else ()), *(images if any(each in IMAGE_SUFFIXES for each in members) else ())}
