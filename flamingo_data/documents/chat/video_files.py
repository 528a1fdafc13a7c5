"""A chat's videos: clips, animations, and lists or folders of frames, each with what the record asks of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from flamingo_data.common.media_types import IMAGE, VIDEO, kind_of_suffix
from flamingo_data.documents.chat.slots import Files, Slot
from flamingo_data.documents.files import File, NamedFile, reference_of
from flamingo_data.documents.record import TrackedRecord, unpacked
from flamingo_data.documents.videos import BOUNDS, ClipRequest, VideoReference, as_positive, as_seconds, read_wishes
from flamingo_data.documents.vocabulary import FILE_KEYS
from flamingo_data.errors import BadSample
from flamingo_data.sources.payloads import payload_suffix
from flamingo_data.sources.rows.cells import is_missing


class VideoFiles(Files):
    def __init__(self, record: TrackedRecord) -> None:
        super().__init__(record, VIDEO)
        if any(_is_of_images(each.value) for each in self.named):  # The record's video members are then not all.
            self.files = [file for each in self.named if (file := self.locate(each.value))]

    def _named(self) -> list[NamedFile]:
        """A field's list of images is one video, unless they are animations."""
        named = super()._named()
        if len(named) < 2 or len({each.field for each in named}) > 1:
            return named
        suffixes, field = {_image_suffix(each.value) for each in named}, named[0].field
        are_animations = suffixes <= ({"gif", "webp"} if field.startswith("videos") else {"gif"})
        return named if None in suffixes or are_animations else [NamedFile(field, [each.value for each in named])]

    def locate(self, value: Any) -> File | None:
        if not isinstance(listed := unpacked(reference_of(value)), list):
            return super().locate(value)
        frames = [frame for frame in map(super().locate, listed) if frame]
        return _as_one(frames) if frames and len(frames) == len(listed) else None

    def claim_frames(self, images: Files, slots: Sequence[Slot]) -> None:
        """Take from the record's images those that are a video's frames, or an animation."""
        own = [slot for slot in slots if slot.kind == VIDEO and not slot.written]
        names = [*(each.value for each in self.named), *(slot.target for slot in own if slot.target is not None)]
        files = [*self.files, *filter(None, map(self.locate, filter(_is_of_images, names)))]
        is_alone = len(own) < 2 and len(self.named) < 2 and not any(slot.kind == IMAGE for slot in slots)
        if not files and is_alone and self._are_frames(images, names, bool(own)):
            self.files = files = [images.files[0] if len(images.files) == 1 else _as_one(images.files)]
            images.named = []
        images.leave_out({each.name for file in files for each in (file, *file.frames)})

    def _are_frames(self, images: Files, names: Sequence[Any], has_slot: bool) -> bool:
        """In a tar, members have other names than the record gives. One still alone may be a thumbnail."""
        if names:
            counts = {len(listed) if isinstance(listed := reference_of(name), list) else 1 for name in names}
            return all(map(_is_of_images, names)) and counts == {len(images.files)} and not images.named
        return has_slot and (len(images.files) > 1 or any(file.name.endswith("gif") for file in images.files))

    def _references(self, slots: Sequence[Slot], files: Sequence[File]) -> list[VideoReference]:
        """A part's wishes go before those beside the path in the record's field."""
        beside = {file.name: self._beside(each.value) for each, file in zip(self.named, self.files)}
        wishes = [{**beside.get(file.name, {}), **(slot.wishes or {})} for slot, file in zip(slots, files)]
        self._add_bounds(wishes)
        references = []
        for own, file in zip(wishes, files):
            request = ClipRequest(**own)
            if request.end <= request.start:
                raise BadSample("bad_field", f"its video ends at second {request.end:g}, which is not after its start")
            references.append(
                VideoReference(request, self._stated_fps(), [each.read for each in file.frames], file.stored)
            )
        return references

    def _beside(self, value: Any) -> Mapping[str, Any]:
        if not isinstance(value, dict):
            return {}
        fields = self._record.open(value)
        fields.used.update(FILE_KEYS)
        return read_wishes(fields)

    def _add_bounds(self, wishes: Sequence[dict[str, Any]]) -> None:
        """The record's own. Those that do not say which video they mean, or that a part denies, are left unused."""
        fields = self._record.fields
        for key, names in BOUNDS.items() if wishes else ():
            if not (name := fields.name_of(*names)):
                continue
            given = unpacked(fields.peek(name))
            values = given if isinstance(given, list) else [given]
            if len(values) != len(wishes) and not all(map(is_missing, values)):
                continue
            stated = [(own, as_seconds(name, value)) for own, value in zip(wishes, values) if not is_missing(value)]
            if all(own.setdefault(key, seconds) == seconds for own, seconds in stated):
                fields.take(name)

    def _stated_fps(self) -> float | None:
        """Beside a clip, a record's `fps` only describes the file, so it may hold anything."""
        fields = self._record.fields
        if not is_missing(rate := fields.take("sample_fps")):
            return float(as_positive("sample_fps", rate))
        try:
            return float(as_positive("fps", fields.peek("fps")))
        except BadSample:
            return None


def _as_one(frames: Sequence[File]) -> File:
    return File(" ".join(frame.name for frame in frames), frames[0].read, frames=frames)


def _is_of_images(value: Any) -> bool:
    return isinstance(unpacked(reference_of(value)), list) or bool(_image_suffix(value))


def _image_suffix(value: Any) -> str | None:
    if not isinstance(name := reference_of(value), str):
        return None
    suffix = payload_suffix(name) or name.strip().rpartition(".")[2].lower()
    return suffix if kind_of_suffix(suffix) == IMAGE else None
