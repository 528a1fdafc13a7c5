"""A private, thread-safe copy of a user's tokenizer."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from typing import Any

from flamingo_data.common.digests import digest
from flamingo_data.errors import BadSample, ConfigError, MissingTokenError

IMAGE = "<image>"
END_OF_CHUNK = "<|endofchunk|>"

_FIRST_GUESS_CHARACTERS_PER_TOKEN = 6
# Where a text is cut can change its last few tokens, so these are never relied on.
_UNSETTLED_TOKENS = 8
_UNSETTLED_IN_A_WORD = 64
_LONGEST_WORD = 256
# Some tokenizers make one unknown token of a word of any length, or none of any number of spaces.
_MOST_CHARACTERS_PER_TOKEN = 1000
_MOST_REMOVAL_ROUNDS = 8
_PROBE = "A probe: 12 cafés, 猫."


class TextEncoder:
    """Tokenises as the user's tokenizer does, whatever its padding and truncation settings, and never changes it."""

    def __init__(self, tokenizer: Any) -> None:
        if not (callable(tokenizer) and hasattr(tokenizer, "get_vocab")):
            raise ConfigError(f"tokenizer must be a Hugging Face tokenizer, not {tokenizer!r}.")
        self.tokenizer = copy.deepcopy(tokenizer)
        self._vocabulary: dict[str, int] = self.tokenizer.get_vocab()
        self.eos: str = self.tokenizer.eos_token or ""
        self.eos_ids: list[int] = [self.tokenizer.eos_token_id] if self.eos else []
        self.pad_id: int | None = self.tokenizer.pad_token_id

        bare, whole = (self.tokenizer(_PROBE, add_special_tokens=add)["input_ids"] for add in (False, True))
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        #: The ids that the tokenizer puts around any text, such as a leading BOS.
        self.prefix: list[int] = whole[:start]
        self.suffix: list[int] = whole[start + len(bare) :]
        self._backend = self._fast_backend(bare)

        added = getattr(self.tokenizer, "added_tokens_decoder", {}).values()
        self._special_tokens = {*self.tokenizer.all_special_tokens, *(str(token) for token in added if token.special)}
        self.reserve([IMAGE, END_OF_CHUNK])

    def _fast_backend(self, probe_ids: list[int]) -> Any:
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if backend is None:
            return None
        backend.no_padding()
        backend.no_truncation()
        return backend if backend.encode(_PROBE, add_special_tokens=False).ids == probe_ids else None

    def reserve(self, markers: Iterable[str]) -> None:
        """Have `clean` remove these strings too."""
        self._special_tokens.update(markers)
        longest_first = sorted(filter(str.strip, self._special_tokens), key=lambda token: (-len(token), token))
        self._special = re.compile("|".join(map(re.escape, longest_first)))

    def fingerprint(self) -> str:
        """Tells tokenizers apart by what they do, so it survives saving, loading and library upgrades."""
        return digest((len(self._vocabulary), self.prefix, self.encode_bare(_PROBE), self.suffix), size=6)

    def has_token(self, token: str) -> bool:
        return token in self._vocabulary

    def token_id(self, token: str) -> int:
        """The id of a token that the task cannot do without. It must be found even where it touches a word."""
        if token not in self._vocabulary or self.encode_bare(f"a{token}b{token}").count(self._vocabulary[token]) != 2:
            raise MissingTokenError(
                f"The tokenizer has no {token} token. Add it as a special one before making the loader, and resize "
                "the model's embeddings: "
                f"tokenizer.add_special_tokens({{'additional_special_tokens': {_wanted_with(token)}}})"
            )
        return self._vocabulary[token]

    def required_pad_id(self) -> int:
        if self.pad_id is None:
            raise ConfigError(
                "The tokenizer has no pad token. Add one: tokenizer.add_special_tokens({'pad_token': '<PAD>'})"
            )
        return self.pad_id

    def clean(self, text: str) -> str:
        """Remove special tokens from a user's text, so that it stays text. Removal never forms a new one."""
        if not text.isascii():
            try:
                text.encode()
            except UnicodeEncodeError:
                raise BadSample("invalid_text", "it holds half of a surrogate pair") from None
        rounds = 0
        while self._special.search(text):
            # Each round peels one layer off nested tokens. A space ends that for good.
            text = self._special.sub("" if rounds < _MOST_REMOVAL_ROUNDS else " ", text)
            rounds += 1
        return text

    def encode(self, text: str, max_tokens: int) -> list[int]:
        """Ids with the tokenizer's own special tokens, cut on the right. Text past the cut is not tokenised."""
        return self.encode_all([text], max_tokens)[0]

    def encode_all(self, texts: list[str], max_tokens: int) -> list[list[int]]:
        return [ids for ids, _ in self.encode_cut(texts, max_tokens)]

    def encode_cut(self, texts: list[str], max_tokens: int) -> list[tuple[list[int], bool]]:
        """For each text, the ids of `encode`, and whether any were cut off."""
        room = max(0, max_tokens - len(self.prefix) - len(self.suffix))
        return [(self.prefix + ids[:room] + self.suffix, len(ids) > room) for _, ids in self._heads(texts, room)]

    def _heads(self, texts: list[str], tokens: int) -> Iterator[tuple[str, list[int]]]:
        heads = [_head(text, (tokens + _UNSETTLED_TOKENS) * _FIRST_GUESS_CHARACTERS_PER_TOKEN) for text in texts]
        most_characters = (tokens + _UNSETTLED_IN_A_WORD) * _MOST_CHARACTERS_PER_TOKEN
        for text, head, ids in zip(texts, heads, self._encode_bare(heads)):
            while len(head) < min(len(text), most_characters):
                wanted = tokens + (_UNSETTLED_TOKENS if text[len(head)] == " " else _UNSETTLED_IN_A_WORD)
                if len(ids) >= wanted:
                    break
                guess = len(head) * (wanted + 3 * _UNSETTLED_TOKENS) // max(len(ids), tokens // 4, 1)
                head = _head(text, min(guess, most_characters))
                ids = self.encode_bare(head)
            yield head, ids

    def encode_bare(self, text: str) -> list[int]:
        """All ids of `text`, with nothing put around them."""
        return self._encode_bare([text])[0]

    def _encode_bare(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return [list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]) for text in texts]
        # Only the batch methods release the GIL.
        encode_batch = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        return [encoding.ids for encoding in encode_batch(texts, add_special_tokens=False)]

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """`encode_bare`, and the characters that each token covers."""
        if self._backend is None:
            raise ConfigError("This task needs a fast tokenizer. Load it with AutoTokenizer and use_fast=True.")
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        return encoding.ids, encoding.offsets


def _head(text: str, characters: int) -> str:
    """At least so many characters, up to the end of a word if there is one nearby."""
    end = text.find(" ", characters, characters + _LONGEST_WORD)
    return text[: characters + _LONGEST_WORD if end < 0 else end]


def _wanted_with(token: str) -> list[str]:
    return [END_OF_CHUNK, IMAGE] if token in (IMAGE, END_OF_CHUNK) else [token]
