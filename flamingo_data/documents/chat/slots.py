"""The places in a chat's text where an image or a video stands, and the files that belong there."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

from flamingo_data.common.media_types import IMAGE, VIDEO, kind_of_suffix
from flamingo_data.documents.document import USER, Media, Turn, TurnPart
from flamingo_data.documents.files import File, NamedFile, locate, media_members, member_file, named_files, reference_of
from flamingo_data.documents.record import TrackedRecord
from flamingo_data.documents.videos import VideoReference
from flamingo_data.errors import BadSample

# The line break after a placeholder belongs to it.
_PLACEHOLDER = re.compile(
    r"(?:<(?P<kind>image|video)>|<\|?image[ _]?(?P<number>[0-9]{1,4})\|?>|<img>(?P<path>[^<>\n]+)</img>)(?P<gap>\n?)"
)


@dataclass(eq=False)
class Slot:
    kind: str = IMAGE
    gap: str = "\n"
    #: The file or the index that it names, if any.
    target: Any = None
    #: For a placeholder that may turn out to be text, how it was written.
    written: str = ""
    #: As in `<image 2>`.
    number: int | None = None
    #: What a video's part asks for, by the fields of `ClipRequest`.
    wishes: Mapping[str, Any] | None = None


class Message(NamedTuple):
    """A turn whose slots have no files yet."""

    turn: Turn
    parts: Sequence[Union[str, Slot]]

    @classmethod
    def of(cls, role: str, parts: Sequence[str | Slot], **more: Any) -> Message:
        return cls(Turn(role, (), **more), parts)


def split(text: str) -> list[str | Slot]:
    """A text, cut at its placeholders."""
    parts: list[str | Slot] = []
    end = 0
    for match in _PLACEHOLDER.finditer(text):
        path, number = match["path"], match["number"]
        if path and not (kind_of_suffix(path.partition("?")[0].strip()) or "/" in path):
            continue  # It is a text about HTML.
        # Without a video, `<video>` is text too, unless it stands where LLaVA's placeholder would.
        stands_apart = (match.start() == 0 and match["gap"]) or text.endswith("\n<video>")
        may_be_text = number or (match["kind"] == VIDEO and not stands_apart)
        slot = Slot(match["kind"] or IMAGE, match["gap"], path and path.strip(), match[0] if may_be_text else "")
        slot.number = int(number) if number else None
        parts += [text[end : match.start()], slot]
        end = match.end()
    return [part for part in (*parts, text[end:]) if part]


class Files:
    """A record's images, or its videos, in order."""

    def __init__(self, record: TrackedRecord, kind: str) -> None:
        self._record, self.kind = record, kind
        self.named = self._named()
        members = media_members(record, kind)
        if self.is_chosen_by_source():
            self.named = []
        if members and all(each.label is None or not _is_member(record, each.value) for each in self.named):
            self.files = [member_file(record, suffix) for suffix in members]
        else:
            self.files = [file for each in self.named if (file := self.locate(each.value))]
        record.fields.used.update(each.field for each in self.named)

    def _named(self) -> list[NamedFile]:
        return named_files(self._record, self.kind)

    def locate(self, value: Any) -> File | None:
        return locate(self._record, value)

    def leave_out(self, names: Collection[str]) -> None:
        """Without the members that prove to be a video's frames, unless a field lists them here too."""
        if any(file.name in names for file in self.files):
            listed = [file for each in self.named if (file := self.locate(each.value))]
            is_whole = listed and len(listed) == len(self.named)
            self.files = listed if is_whole else [file for file in self.files if file.name not in names]

    def media(self, slots: Sequence[Slot]) -> list[Media]:
        files, limits = self.fill(slots), self._record.limits
        self._record.used_members.update(each.name for file in files for each in (file, *file.frames))
        references = self._references(slots, files)
        return [
            Media(file.read, limits, self.kind, gap=slot.gap, video=reference)
            for slot, file, reference in zip(slots, files, references)
        ]

    def _references(self, slots: Sequence[Slot], files: Sequence[File]) -> list[VideoReference]:
        return [VideoReference()] * len(slots)

    def is_chosen_by_source(self) -> bool:
        return any(kind_of_suffix(suffix) == self.kind for suffix in self._record.rules.made)

    def fill(self, slots: Sequence[Slot]) -> list[File]:
        """The file for each slot: the one that it names, or else the next that no other slot names."""
        pointed = [self._pointed_at(slot.target) for slot in slots]
        is_by_index = any(isinstance(slot.target, int) for slot in slots)
        if is_by_index and sorted(file.name for file in pointed if file) != sorted(file.name for file in self.files):
            pointed = [None] * len(slots)
        # Where a row holds its images, a part's path only says where one came from.
        is_held = len(self.files) == len(slots) and not any(map(self._path_of, self.files))
        if not (is_held and not any(pointed)):
            pointed = [file or self.locate(slot.target) for file, slot in zip(pointed, slots)]
        taken = {file.name for file in pointed if file}
        free = [file for file in self.files if file.name not in taken]
        if len(free) != pointed.count(None) or len(self.named) > max(len(self.files), len(slots)):
            raise self.mismatch(slots)
        waiting = iter(free)
        return [file or next(waiting) for file in pointed]

    def mismatch(self, slots: Sequence[Slot]) -> BadSample:
        kind, example = self.kind, "KEY.0.jpg" if self.kind == IMAGE else "KEY.0.mp4"
        detail = f"it has {len(slots)} <{kind}> and {len(self.files)} {kind}s"
        names = [reference_of(each) for each in (*(slot.target for slot in slots), *(n.value for n in self.named))]
        if any(isinstance(name, str) and "://" in name[:20] for name in names):
            detail += "; URLs are not fetched, so download them first"
        elif any(isinstance(name, str) for name in names):
            detail += f"; it names a file that is not among them, and in a tar needs a member such as {example}"
        return BadSample(f"{kind}_count_mismatch", detail)

    def labelled(self, slots: Sequence[Slot]) -> list[int]:
        """For numbered placeholders, the index of each one's file."""
        if len(self.named) == len(self.files) and all(each.label is not None for each in self.named):
            by_label = {each.label: index for index, each in enumerate(self.named)}
            return [by_label.get(slot.written.strip(), by_label.get(slot.number, -1)) for slot in slots]
        first = 0 if any(slot.number == 0 for slot in slots) else 1
        return [(slot.number or 0) - first for slot in slots]

    def _pointed_at(self, target: Any) -> File | None:
        """By its index, its member's suffix, its path, or the last part of that if no other has the same."""
        if (target := reference_of(target)) is None:
            return None
        for index, file in enumerate(self.files):
            if str(target).lower() in (str(index), file.name.lower()):
                return file
        listed = [reference_of(each.value) for each in self.named] if len(self.named) == len(self.files) else []
        paths = [self._path_of(file) or (listed and listed[index]) for index, file in enumerate(self.files)]
        name = posixpath.basename(str(target))
        alike = [f for f, path in zip(self.files, paths) if isinstance(path, str) and posixpath.basename(path) == name]
        exact = [file for file, path in zip(self.files, paths) if path == target]
        return next(iter(exact or (alike if len(alike) == 1 else [])), None)

    def _path_of(self, file: File) -> str | None:
        stored = self._record.sample.stored_members().stored.get(file.name, file.name)
        return stored if isinstance(stored, str) and stored != "base64" else None


def _is_member(record: TrackedRecord, value: Any) -> bool:
    return isinstance(value, str) and value in record.members


def with_media(messages: list[Message], images: Files, videos: Files) -> list[Turn]:
    """The turns, with a file in each slot. A chat that has no placeholder shows its files before the first question."""
    slots = [part for message in messages for part in message.parts if isinstance(part, Slot)]
    plain = [slot for slot in slots if slot.kind == IMAGE and slot.number is None and slot.target is None]
    if videos.files and not images.files and len(plain) == len(slots) == len(videos.files):
        for slot in slots:  # LLaVA-Video marks a video so.
            slot.kind = VIDEO
    as_text = {slot for slot in slots if slot.kind == VIDEO and slot.written and not videos.files}
    as_text.update(_unbound_numbers(slots, images))
    asking = next((number for number, message in enumerate(messages) if message.turn.role == USER), None)
    filled: dict[Slot, Media] = {}
    for files in (videos, images):
        own = [slot for slot in slots if slot.kind == files.kind and slot not in as_text]
        if not own and asking is not None:
            own = [Slot(files.kind) for _ in files.files]
            messages[asking] = messages[asking]._replace(parts=[*own, *messages[asking].parts])
        filled.update(zip(own, files.media(own)))
    return [message.turn._replace(parts=_parts(message, filled)) for message in messages]


def _unbound_numbers(slots: Sequence[Slot], images: Files) -> list[Slot]:
    """Gives each image to the first numbered placeholder that names it. The others only speak of it."""
    numbered = [slot for slot in slots if slot.number is not None]
    if not numbered or any(slot.kind == IMAGE and slot.number is None for slot in slots):
        return numbered
    if not images.files:
        raise images.mismatch(numbered)
    indices = images.labelled(numbered)
    if set(indices) != set(range(len(images.files))):
        return numbered
    for index in set(indices):
        numbered[indices.index(index)].target = index
    return [slot for slot in numbered if slot.target is None]


def _parts(message: Message, filled: dict[Slot, Media]) -> list[TurnPart]:
    """A placeholder that is text joins the texts around it again."""
    parts: list[TurnPart] = []
    joins = False
    for part in message.parts:
        if isinstance(part, Slot) and part in filled:
            parts.append(filled[part])
            joins = False
            continue
        text = part if isinstance(part, str) else part.written
        if (joins or isinstance(part, Slot)) and parts and isinstance(parts[-1], str):
            text = f"{parts.pop()}{text}"
        parts.append(text)
        joins = isinstance(part, Slot)
    return parts
