"""A sample's caption: chosen, cleaned, dropped for guidance, and tokenised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from flamingo_data.common import checks
from flamingo_data.errors import BadSample, ConfigError, Skip
from flamingo_data.formats.slots import pad
from flamingo_data.media.notes import note
from flamingo_data.sources.rows.cells import as_text, as_texts, is_blank
from flamingo_data.sources.rows.headers import column_name
from flamingo_data.sources.vocabulary import CAPTION_FIELDS
from flamingo_data.task import Sample
from flamingo_data.text.cleaning import clean_text
from flamingo_data.text.encoder import TextEncoder

_MOST_DEFAULT_TOKENS = 512


@dataclass(frozen=True)
class Captions:
    """Finds and cleans a sample's caption. The fields are the task's options of the same names."""

    #: A field of the row or the `json` member. Without one: the `txt` member, then the usual fields.
    caption_field: str | None
    require_caption: bool
    cleaning: str
    keep: str
    keep_chinese: bool

    def choose(self, sample: Sample, fields: Mapping[str, Any]) -> str:
        """One clean caption: a random one, or the first in an evaluation pass. Raise `Skip` if there is none."""
        listed = self._listed(sample, fields)
        caption = ""
        if listed:
            caption = sample.choose(listed, "caption") if sample.training else listed[0]
            try:
                caption.encode()
            except UnicodeEncodeError:
                raise BadSample("invalid_text", "its caption holds half of a surrogate pair") from None
            caption = clean_text(caption, self.cleaning, keep=self.keep, keep_chinese=self.keep_chinese)
        if self.require_caption and not caption:
            raise Skip("empty_caption", "cleaning left nothing") if listed else Skip("no_caption")
        return caption

    def _listed(self, sample: Sample, fields: Mapping[str, Any]) -> list[str]:
        if self.caption_field is not None:
            found = fields.get(self.caption_field, fields.get(column_name(self.caption_field)))
        else:
            found = "txt" in sample and sample.text().strip()
            found = found or next((fields[name] for name in CAPTION_FIELDS if _is_filled(fields.get(name))), None)
        if (listed := as_texts(found)) is not None:  # A table's cell may have reached the shard as it was printed.
            found = listed
        captions = [as_text(each) for each in (found if isinstance(found, list) else [found]) if not is_blank(each)]
        if None in captions:
            raise BadSample("bad_field", f"a caption must be text or a list of texts, not {found!r:.80}")
        return [caption.strip() for caption in captions if caption]


def _is_filled(value: Any) -> bool:
    return not is_blank(value) and value not in ([], {}) and value is not False


class Tokenizers:
    """The loader's tokenizers: none, one, or a list.

    Each pads to a fixed length, as text encoders for diffusion expect.
    """

    def __init__(self, tokenizers: Any, max_tokens: int | list[int | None] | None) -> None:
        self._is_list = isinstance(tokenizers, (list, tuple))
        self.given = given = checks.as_list(tokenizers)
        self._encoders = [TextEncoder(tokenizer) for tokenizer in given]
        self._pad_ids = [encoder.required_pad_id() for encoder in self._encoders]
        lengths = max_tokens if isinstance(max_tokens, list) else [max_tokens] * len(given)
        if len(lengths) != len(given):
            raise ConfigError(f"max_tokens lists {len(lengths)} lengths for {len(given)} tokenizers. Give one each.")
        self._lengths = [_length(encoder, length) for encoder, length in zip(self._encoders, lengths)]

    def encode(self, text: str) -> list[list[int]]:
        """Ids from each tokenizer. A cut is counted as the note `truncated`."""
        rows = []
        for encoder, most in zip(self._encoders, self._lengths):
            [(ids, is_cut)] = encoder.encode_cut([encoder.clean(text)], most)
            rows.append(ids)
            if is_cut:
                note("truncated", text)
        return rows

    def collate(self, encoded: Sequence[list[list[int]]], extra_copies: int) -> dict[str, Any]:
        """`prompt_ids` and `prompt_mask`: (B, L), or (B, 1 + extra_copies, L). A list of tokenizers gives lists."""
        padded = [pad(rows, filler, most) for rows, filler, most in zip(zip(*encoded), self._pad_ids, self._lengths)]
        batch = {}
        for name, arrays in zip(("prompt_ids", "prompt_mask"), zip(*padded)):
            shaped = [np.repeat(array[:, None], 1 + extra_copies, 1) if extra_copies else array for array in arrays]
            batch[name] = shaped if self._is_list else shaped[0]
        return batch

    def options(self) -> dict[str, Any]:
        return {"tokenizers": [encoder.fingerprint() for encoder in self._encoders], "max_tokens": self._lengths}


def _length(encoder: TextEncoder, asked: int | None) -> int:
    if asked is None:
        return min(int(encoder.tokenizer.model_max_length), _MOST_DEFAULT_TOKENS)
    special_tokens = len(encoder.prefix) + len(encoder.suffix)
    return checks.validate(Annotated[int, Field(gt=special_tokens)], asked, "max_tokens")
