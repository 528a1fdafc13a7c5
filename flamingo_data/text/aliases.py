"""A sample's members under the suffixes that a task asks for: renamed, unpacked, or taken from a field of its JSON."""

from __future__ import annotations

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flamingo_data.errors import BadSample
from flamingo_data.limits import Limits
from flamingo_data.sources.tables.cells import as_text, is_blank
from flamingo_data.text.parsing import parse_json

_GZIP = ".gz"
_TEXTS = ("txt", "json")
#: A task that reads another kind of member, such as `nii.gz`, may want it packed.
_UNPACKED_WHEN_RENAMED = (*_TEXTS, "jpg", "png")
_FIELD = re.compile(r"((?:.*?\.)?json(?:\.gz)?)[.\[](.+)")


def aliased(members: Mapping[str, bytes], aliases: Mapping[str, Sequence[str]], limits: Limits) -> Mapping[str, bytes]:
    """Each key of `aliases` stands for the first of its names that is here: a suffix, or a field as `json.caption`.

    A member `KEY.SUFFIX.gz` also answers to `SUFFIX`, as in webdataset.
    """
    if aliases or any(suffix.endswith(_GZIP) for suffix in members):
        return _Aliased(members, aliases, limits)
    return members


class _Aliased(Mapping[str, bytes]):
    def __init__(self, members: Mapping[str, bytes], aliases: Mapping[str, Sequence[str]], limits: Limits) -> None:
        self._members, self._aliases, self._limits = members, aliases, limits
        self._documents: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Aliased, (self._members, self._aliases, self._limits)

    def __contains__(self, suffix: object) -> bool:
        return isinstance(suffix, str) and self._name_for(suffix) is not None

    def __iter__(self) -> Iterator[str]:
        yield from (suffix for suffix in self._members if suffix not in self._aliases)
        yield from (suffix for suffix in self._aliases if suffix in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, suffix: str) -> bytes:
        name = self._name_for(suffix)
        if name is None:
            raise KeyError(suffix)
        if not self._is_stored(name):
            return _as_member(self._field(name), name, suffix)
        if name.endswith(_GZIP) and suffix.endswith(_UNPACKED_WHEN_RENAMED):
            return self._unpacked(name)
        return self._stored(name)

    def _name_for(self, suffix: str) -> str | None:
        if suffix not in self._aliases:
            return suffix if self._is_stored(suffix) else None
        names = self._aliases[suffix]
        return next((name for name in names if self._is_stored(name) or not is_blank(self._field(name))), None)

    def _is_stored(self, suffix: str) -> bool:
        return suffix in self._members or suffix + _GZIP in self._members

    def _stored(self, suffix: str) -> bytes:
        return self._members[suffix] if suffix in self._members else self._unpacked(suffix + _GZIP)

    def _unpacked(self, suffix: str) -> bytes:
        is_text = suffix.removesuffix(_GZIP).endswith(_TEXTS)
        limit, reason = ("text_bytes", "text_too_large") if is_text else ("member_bytes", "member_too_large")
        most, parts = getattr(self._limits, limit), bytearray()
        file = gzip.GzipFile(fileobj=io.BytesIO(self._members[suffix]))
        try:
            while len(parts) <= most and (part := file.read(1 << 16)):
                parts += part
        except (OSError, EOFError, zlib.error) as error:
            raise BadSample("corrupt_member", f".{suffix} cannot be unpacked: {error}") from None
        if len(parts) > most:
            raise BadSample(reason, self._limits.exceeded(limit, f".{suffix} is large when it is unpacked"))
        return bytes(parts)

    def _field(self, name: str) -> Any:
        match = _FIELD.fullmatch(name)
        if not (match and self._is_stored(member := match[1].removesuffix(_GZIP))):
            return None
        if member not in self._documents:
            self._documents[member] = parse_json(self._stored(member), self._limits)
        value = self._documents[member]
        for step in re.findall(r"[^.\[\]]+", match[2]):
            if isinstance(value, list):
                value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
            elif isinstance(value, dict):  # A config's suffixes are in lower case.
                value = value.get(step, next((value[key] for key in value if key.lower() == step), None))
            else:
                return None
        return value


def _as_member(value: Any, name: str, suffix: str) -> bytes:
    if suffix.endswith("json") and not isinstance(value, str):
        return json.dumps(value).encode()
    if (text := as_text(value)) is None:
        advice = f"; name one of its items, as in {name}.0" if isinstance(value, list) else ""
        raise BadSample("bad_field", f"{name} is a {type(value).__name__}, not text{advice}")
    return text.encode(errors="surrogatepass")
