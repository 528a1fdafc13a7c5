"""Tells plain metadata from content that a reader has left: media, turns, options, a label or a loss flag.

Training on the rest of such a record would teach something that the data does not say.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any

from flamingo_data.common.media_types import IMAGE_SUFFIXES, kind_of_suffix
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.document import CHAT, Content
from flamingo_data.documents.record import JsonFields, TrackedRecord, texts_in, unpacked
from flamingo_data.errors import Skip, UnusedContent
from flamingo_data.sources.payloads import payload_suffix
from flamingo_data.sources.rows.cells import is_blank
from flamingo_data.sources.vocabulary import SYSTEM_FIELDS

_PLACEHOLDER = re.compile(r"<(?:image|video)>")
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{.{0,200}?["'](?:role|from|content|value)["']\s*:""", re.DOTALL)
_PLAIN_TEXT = re.compile(r"https?://.*|[\w ?-]{0,32}")
_WORD = re.compile(r"[a-z]+|\d+")
_OF_PROMPTS = frozenset((*names.CONTEXT, *names.HISTORY, *names.TEMPLATE_INPUTS, *SYSTEM_FIELDS))
_ASKING = frozenset((*names.QUESTION, *names.ASKED)) - {"user", "human"}
_LONGEST_PATH = 2048
# A long list is of one kind, so its first items tell.
_ITEMS_LOOKED_AT = 64


def unused_content(record: TrackedRecord, content: Content) -> Iterator[UnusedContent]:
    """One for each field and member that holds content, and that nothing has used."""
    judge = _Judge(record, content)
    return chain(judge.fields(), judge.members())


def is_plain_beside_a_caption(fields: Any) -> bool:
    """A quick look at parsed JSON. If it says yes, `unused_content` would find nothing there."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if isinstance(value, (str, list, dict)) and name not in names.PLAIN and not _PLAIN_TEXT.fullmatch(str(value)):
            return False
    return True


def field_use(record: TrackedRecord, content: Content) -> FieldUse:
    judge = _Judge(record, content)
    unused = {skip.field: skip.what for skip in chain(judge.fields(), judge.members())}
    in_json = record.json if isinstance(record.json, dict) else {}
    members = [suffix for suffix in record.sample if suffix != "json" and suffix not in judge.reported]
    labels = {**{name: name for name in members}, **{name.lower(): f"json[{name}]" for name in in_json}}
    taken = record.used_members | judge.own.used | record.rules.used
    taken |= {name for name, value in judge.own.values.items() if record.used_members.intersection(texts_in(value))}
    visible = {*record.members, *judge.own.values}
    listed = {label: name for name, label in labels.items() if name not in unused and not name.startswith("__")}
    return FieldUse(
        used=[label for label, name in listed.items() if name in visible and name in taken],
        metadata=[label for label, name in listed.items() if name in visible and name not in taken],
        ignored=[label for label, name in listed.items() if name not in visible],
        unused=unused,
    )


class _Judge:
    def __init__(self, record: TrackedRecord, content: Content) -> None:
        self._record, self._content, self._is_chat = record, content, content.kind == CHAT
        #: The members that a field names, and so stands for in a message.
        self.reported: set[str] = set()
        try:
            self.own = record.fields
        except Skip:  # Broken JSON says nothing, and the reader did not need it.
            self.own = record.set_json(None)

    def fields(self) -> Iterator[UnusedContent]:
        for fields in (self.own, *self._record.nested):
            for name in sorted(fields.values.keys() - names.PLAIN - fields.used - self._record.rules.used):
                value = fields.values[name]
                if what := (self._is_chat and self._by_name(name, value, fields)) or self._by_value(name, value):
                    yield UnusedContent(name, what)

    def members(self) -> Iterator[UnusedContent]:
        record = self._record
        for suffix in record.members:
            if suffix == "json" or suffix in record.used_members or suffix in self.reported:
                continue
            stem = suffix.partition(".")[0]
            if suffix in record.rules.used or stem in record.rules.used:
                continue
            if suffix in record.rules.made and suffix != "txt" and not kind_of_suffix(suffix):
                if suffix not in self.own.used and suffix not in record.rules.ignored:
                    yield UnusedContent(suffix, "what 'members' has put under a name that the task does not ask for")
            elif suffix.endswith(".json"):
                with suppress(Skip):
                    if what := self._by_value(stem, record.sample.json(suffix)):
                        yield UnusedContent(suffix, what)
            elif (kind := kind_of_suffix(suffix)) and not self._is_spare(suffix, stem, kind):
                yield UnusedContent(suffix, names.MEDIA_IN_WORDS[kind])

    def _is_spare(self, suffix: str, stem: str, kind: str) -> bool:
        """Another file of the picture that is shown, or one that `members` has passed over in choosing."""
        if not self._shown(kind):
            return False
        is_other_format = suffix in IMAGE_SUFFIXES and not self._is_chat
        return is_other_format or _says_origin(stem) or any(kind_of_suffix(s) == kind for s in self._record.rules.made)

    def _shown(self, kind: str | None) -> int:
        return sum(media.kind == kind for media in self._content.media)

    def _by_name(self, name: str, value: Any, fields: JsonFields) -> str | None:
        """What only matters to a chat."""
        if is_blank(value) or value in ([], {}):
            return None
        words = _words(name)
        if (name in names.OPTIONS or names.ONE_OPTION.fullmatch(name)) and not self._is_said(unpacked(value)):
            return "options"
        if (name in _OF_PROMPTS or _is_second_question(name, fields)) and not self._is_said(unpacked(value)):
            return "a part of the prompt"
        if name in names.READING and fields.used & _ASKING and not (self._content.media or self._is_said(value)):
            return "what the question is about"
        if name in names.IMAGE_SIZES and fields is not self.own:
            return "a size for its image"
        if name in names.VERDICTS and value in (0, "false", "False"):
            return "a preference label"
        if (name in names.CLIP_BOUNDS or (name in names.CLIP_SPANS and _is_span(value))) and self._shown("video"):
            return "the bounds of a video"
        if fields is self.own:
            is_flag = (name in names.RECORD_WEIGHTS and value != 1) or (name in names.TURN_WEIGHTS and value == 0)
        else:
            is_flag = not names.LOSS_WORDS.isdisjoint(words) and isinstance(value, (int, float))
        if is_flag:
            return "a loss flag"
        kind = next((names.MEDIA_WORDS[word] for word in words if word in names.MEDIA_WORDS), None)
        if kind and not self._content.media and _says_origin(name) and value not in names.NO_FILE:
            return f"the name of {names.MEDIA_IN_WORDS[kind]}"
        return None

    def _by_value(self, name: str, value: Any, count: int = 1) -> str | None:
        """`count` is the length of the list that the value is in."""
        if isinstance(value, str):
            return self._in_text(name, value, count)
        if isinstance(value, list):
            items = (self._by_value(name, item, len(value)) for item in value[:_ITEMS_LOOKED_AT])
            return next(filter(None, items), None)
        if not isinstance(value, dict):
            return None
        fields = JsonFields(value, self._record.rules.ignored)
        for asking, answering in names.TURN_SHAPES:
            if fields.name_of(*asking) and fields.name_of(*answering):
                spoken = [fields.peek(*answering), None if asking == names.ROLE else fields.peek(*asking)]
                return None if self._is_said(spoken) else "turns"
        inner = (
            self._by_value(name if key in names.FILE_KEYS else key, item, count)
            for key, item in fields.values.items()
            if key not in names.PLAIN and key not in self._record.rules.used
        )
        return next(filter(None, inner), None)

    def _in_text(self, name: str, text: str, count: int) -> str | None:
        record = self._record
        if text in record.members and (kind := kind_of_suffix(text)):  # That is how a row names its files.
            if text in record.used_members or self._is_spare(text, name, kind) or text in record.rules.used:
                return None
            self.reported.add(text)
            return names.MEDIA_IN_WORDS[kind]
        if kind := kind_of_suffix(payload_suffix(text)):
            return names.MEDIA_IN_WORDS[kind]
        if _TURNS_AS_TEXT.match(text):
            return self._by_value(name, turns) if isinstance(turns := unpacked(text), list) else "turns"
        if len(text) > _LONGEST_PATH or "." not in text or "\n" in text or _says_prose(name):
            return None
        is_url = "://" in text
        kind = kind_of_suffix(text.partition("?")[0].strip())
        if not kind or (is_url and not self._is_chat):  # Crawled data lists the links of its page.
            return None
        is_origin = (_says_origin(name) or name in names.BARE_ORIGINS) and count <= self._shown(kind)
        return None if is_origin else f"the {'URL' if is_url else 'path'} of {names.MEDIA_IN_WORDS[kind]}"

    def _is_said(self, value: Any) -> bool:
        """Many data sets hold one chat in two forms."""
        if isinstance(value, dict) and "type" in value:
            value = [value.get("text"), value.get("value")]
        if isinstance(value, (list, dict)):
            return all(map(self._is_said, value.values() if isinstance(value, dict) else value))
        pieces = _PLACEHOLDER.split(value) if isinstance(value, str) else ()
        return all(self._content.says(piece.strip()) for piece in pieces if piece.strip())


def _is_second_question(name: str, fields: JsonFields) -> bool:
    """Such as an `input` beside the `question` that was read. One that holds that question is another form of it."""
    if name not in _ASKING or not isinstance(text := fields.values[name], str):
        return False
    read = [each for each in map(fields.values.get, fields.used & _ASKING) if isinstance(each, str)]
    return bool(read) and not any(each.strip() and each.strip() in text for each in read)


def _is_span(value: Any) -> bool:
    ends = unpacked(value)
    return isinstance(ends, list) and len(ends) == 2 and all(isinstance(end, (int, float)) for end in ends)


@lru_cache(4096)
def _words(name: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(name))


@lru_cache(4096)
def _says_origin(name: str) -> bool:
    """Such as `image_path` or `original_url`, and not `mask_path` or `image_path_2`."""
    words = {*_words(name)}
    return bool(words & names.LOCATOR_WORDS) and words <= {
        *names.LOCATOR_WORDS,
        *names.MEDIA_WORDS,
        *names.ORIGIN_WORDS,
    }


@lru_cache(4096)
def _says_prose(name: str) -> bool:
    """The alt text of a web image is often a file's name."""
    words = _words(name)
    return not names.PROSE_WORDS.isdisjoint(words) and words[-1] not in names.MEDIA_WORDS
