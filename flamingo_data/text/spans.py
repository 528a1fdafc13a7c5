"""Tokenises a text whose trained parts are known by position, so that no separator is ever searched for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from flamingo_data.errors import BadSample
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.labels import IGNORED
from flamingo_data.text.runs import RunEncoder, Tokens

_FIRST_GUESS_CHARACTERS_PER_TOKEN = 6
# A cut can fall inside a marker, and turn it into this many wrong tokens.
_UNSETTLED_TOKENS = 64
_ANCHORS = ("\n", "0", "a", "|")


@dataclass
class Transcript:
    text: str = ""
    #: The (start, end) of each run of characters to train on.
    spans: list[tuple[int, int]] = field(default_factory=list)
    #: The loss weight of each span, or nothing if all are 1.
    weights: Sequence[float] = ()

    @classmethod
    def of(cls, parts: Iterable[tuple[str, float]]) -> Transcript:
        """From pieces of text, each with its loss weight. One that weighs 0 is not trained on."""
        texts: list[str] = []
        spans, weights, length = [], [], 0
        for text, weight in parts:
            if weight:
                # Tokenizers join a space to the word after it, so a model must write that space too.
                spans.append((length - (bool(texts) and texts[-1].endswith(" ")), length + len(text)))
                weights.append(weight)
            texts.append(text)
            length += len(text)
        return cls("".join(texts), spans, weights if any(weight != 1 for weight in weights) else ())

    def token_weights(self, offsets: NDArray[np.int64], before: int = 0, after: int = 0) -> list[float]:
        """For the tokens with these offsets, and so many around them, or nothing if all are 1.

        A token that is not trained on gets any weight.
        """
        if not self.weights:
            return []
        spans = np.searchsorted([start for start, _ in self.spans], offsets[:, 1]) - 1
        return [1.0] * before + np.array(self.weights, float)[spans].tolist() + [1.0] * after


class Encoded(NamedTuple):
    ids: list[int]
    #: Unshifted: the id itself, or `IGNORED`.
    labels: list[int]
    #: See `Transcript.token_weights`.
    weights: list[float]


class SpanEncoder:
    """`markers` are tokens that shape a text. Like special tokens, they may only come from their own spelling."""

    def __init__(self, encoder: TextEncoder, markers: Sequence[str] = (), repeated_ids: Sequence[int] = ()) -> None:
        encoder.encode_with_offsets("")  # Refuses a slow tokenizer now, and not in a worker.
        encoder.reserve(markers)
        tokenizer = encoder.tokenizer
        self._tokens = RunEncoder(encoder, repeated_ids)
        self._spellings = {
            number: str(token) for number, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        self._spellings.pop(tokenizer.unk_token_id, None)
        self._spellings.update({encoder.token_id(marker): marker for marker in markers})

    def encode(
        self, transcript: Transcript, enough: int | None = None, *, part_tokens: bool = True, prefix: Sequence[int] = ()
    ) -> Encoded:
        """As `locate`, after the untrained ids of `prefix`."""
        ids, labels, offsets = self.locate(transcript, enough, part_tokens=part_tokens)
        weights = transcript.token_weights(offsets, len(prefix))
        return Encoded([*prefix, *ids], [IGNORED] * len(prefix) + labels, weights)

    def locate(
        self, transcript: Transcript, enough: int | None = None, *, part_tokens: bool = True
    ) -> tuple[list[int], list[int], NDArray[np.int64]]:
        """Ids, unshifted labels and offsets. Given `enough`, a long text may stop anywhere after that many tokens.

        A token that lies partly in a span is trained on, or with `part_tokens` is parted at the span's edge.
        """
        text, (ids, offsets) = self._head(transcript.text, enough)
        spans = np.array(transcript.spans, np.int64).reshape(-1, 2)
        if part_tokens and (cuts := _inside_tokens(offsets, np.unique(spans))):
            ids, offsets = self._parted(text, cuts)
        self._refuse_forgery(text, ids)

        # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
        starts, ends = np.minimum(offsets[:, 0], offsets[:, 1] - 1), offsets[:, 1]
        trained = np.searchsorted(spans[:, 0], ends) > np.searchsorted(spans[:, 1], np.maximum(starts, 0), "right")
        settled = len(ids) if len(text) == len(transcript.text) else len(ids) - _UNSETTLED_TOKENS
        return ids[:settled], np.where(trained, np.array(ids, np.int64), IGNORED)[:settled].tolist(), offsets[:settled]

    def continuation(self, text: str, enough: int) -> list[int]:
        """The ids of a text that follows another. Those of a long one stop somewhere after `enough`."""
        head, _ = self._head(text, enough)
        ids, _ = self._continuation(head)
        self._refuse_forgery(head, ids)
        return ids[: enough + 1]

    def _head(self, text: str, enough: int | None) -> tuple[str, Tokens]:
        wanted = (len(text) if enough is None else enough) + 2 * _UNSETTLED_TOKENS
        characters = wanted * _FIRST_GUESS_CHARACTERS_PER_TOKEN
        while True:
            tokens = self._tokens(text[:characters])
            if characters >= len(text) or len(tokens[0]) > wanted:
                return text[:characters], tokens
            characters *= 2

    def _parted(self, text: str, cuts: list[int]) -> Tokens:
        ids, first_offsets = self._tokens(text[: cuts[0]])
        offsets = [first_offsets]
        for start, end in zip(cuts, [*cuts[1:], len(text)]):
            more_ids, more_offsets = self._continuation(text[start:end])
            ids += more_ids
            offsets.append(more_offsets + start)
        return ids, np.concatenate(offsets)

    def _continuation(self, text: str) -> Tokens:
        """Tokenise behind a character that is then left out, since SentencePiece starts any text with a space."""
        for anchor in _ANCHORS:
            ids, offsets = self._tokens(anchor + text)
            if not _inside_tokens(offsets, np.array([1])):
                first = int(np.count_nonzero(offsets[:, 1] <= 1))
                return ids[first:], offsets[first:] - 1
        return self._tokens(text)

    def _refuse_forgery(self, text: str, ids: list[int]) -> None:
        """A normalising tokenizer can make a special token from look-alike characters, which cleaning leaves."""
        for number in self._spellings.keys() & ids:
            if ids.count(number) > text.count(self._spellings[number]):
                raise BadSample("forged_marker", f"the tokenizer turns part of the text into {self._spellings[number]}")


def _inside_tokens(offsets: NDArray[np.int64], places: NDArray[np.int64]) -> list[int]:
    """The places that some token lies on both sides of."""
    if not len(offsets):
        return []
    before = offsets[np.maximum(np.searchsorted(offsets[:, 0], places) - 1, 0)]
    return places[(before[:, 0] < places) & (places < before[:, 1])].tolist()
