"""Whether a list's key could be a sample's, as far as some samples' keys tell."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence

_ALIKE = bytes.maketrans((string.ascii_letters + string.digits).encode(), b"a" * 62)
_WORD = re.compile(r"[^\W_]+")
_PADDED = re.compile(r"(?<![^\W_])0\d")
_HASH = re.compile(r"(?=.*[a-fA-F])[0-9a-fA-F-]{8,}")
# From the narrowest on. Punctuation is judged apart.
_ALPHABETS = [re.compile(rf"[{letters}\W_]*") for letters in (r"\d", r"\da-f", r"\dA-F")]
# With so many keys for each layout, those that were seen are taken to be all.
_KEYS_FOR_A_LAYOUT = 4


def by_shape(keys: Sequence[bytes]) -> dict[bytes, bytes]:
    """One of the keys for each length and placing of punctuation."""
    return {key.translate(_ALIKE): key for key in keys}


class KeyForm:
    """What some samples' keys have in common. Keys that share nothing allow any other."""

    def __init__(self, keys: Sequence[str]) -> None:
        layouts, lengths = set(map(_layout, keys)), set(map(len, keys))
        self._layouts = layouts if len(layouts) * _KEYS_FOR_A_LAYOUT <= len(keys) else None
        self._marks = set.intersection(*map(set, layouts)) - {"a"}
        self._alphabet = next((each for each in _ALPHABETS if all(map(each.fullmatch, keys))), None)
        self._has_numbers = any(key.isdigit() for key in keys)
        self._is_padded = any(map(_PADDED.search, keys))
        # Plain numbers have one length only by chance.
        has_width = self._is_padded or any(map(_HASH.fullmatch, keys))
        self._length = lengths.pop() if has_width and len(lengths) == 1 else None

    def allows(self, key: str, is_number: bool) -> bool:
        """A key that was stored as a number has lost any zeros in front."""
        layout = _layout(key)
        if (self._layouts and layout not in self._layouts) or not self._marks <= set(layout):
            return False
        if self._alphabet and not self._alphabet.fullmatch(key):
            return False
        if is_number and key.isdigit():
            return self._has_numbers
        if self._length:
            return len(key) == self._length
        return not key.isdigit() or (self._has_numbers and (self._is_padded or not _PADDED.match(key)))


def _layout(key: str) -> str:
    """Its punctuation, with an `a` for each word or number."""
    return _WORD.sub("a", key)
