"""Tokenises a text in which one token stands thousands of times in a row, as it does for an image or a clip."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from flamingo_data.text.encoder import TextEncoder

#: Ids, and the (start, end) of each one's characters.
Tokens = tuple[list[int], NDArray[np.int64]]

_SHORTEST_RUN = 8


class RunEncoder:
    """The tokenizer gets only the ends of a run, which may take in a space. The tokens between them are counted."""

    def __init__(self, encoder: TextEncoder, repeated_ids: Collection[int]) -> None:
        self._encoder, added = encoder, encoder.tokenizer.added_tokens_decoder
        spellings = {str(added[number]): number for number in repeated_ids if number in added}
        self._ids = {text: number for text, number in spellings.items() if self._plain(text * 3)[0] == [number] * 3}
        runs = (f"({token})(?:{token}){{{_SHORTEST_RUN - 1},}}" for token in map(re.escape, self._ids))
        self._run = re.compile("|".join(runs)) if self._ids else None

    def __call__(self, text: str) -> Tokens:
        if not (self._run and (runs := list(self._run.finditer(text)))):
            return self._plain(text)
        tokens = [run[run.lastindex or 0] for run in runs]
        widths = np.array(list(map(len, tokens)))
        starts, ends = np.array([run.span() for run in runs]).T + np.stack([widths, -widths])
        ids, offsets = self._plain("".join(text[a:b] for a, b in zip([0, *ends], [*starts, len(text)])))
        removed = np.cumsum([0, *(ends - starts)])
        seams = np.searchsorted(offsets[:, 0], starts - removed[:-1]).tolist()
        all_ids, all_offsets = ids[: seams[0]], [offsets[: seams[0]]]
        for number, (token, seam, following) in enumerate(zip(tokens, seams, [*seams[1:], len(ids)])):
            places = np.arange(starts[number], ends[number], len(token))
            all_ids += [self._ids[token]] * len(places) + ids[seam:following]
            all_offsets += [places[:, None] + [0, len(token)], offsets[seam:following] + removed[number + 1]]
        return all_ids, np.concatenate(all_offsets)

    def _plain(self, text: str) -> Tokens:
        ids, offsets = self._encoder.encode_with_offsets(text)
        return ids, np.array(offsets, np.int64).reshape(-1, 2)
