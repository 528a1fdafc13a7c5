"""Token ids as text in which each token can be told from the next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from flamingo_data.tools.preview.markup import Html, SizeLimit, joined, tag

_MOST_TOKENS_IN_A_PIECE = 16


class TokenRenderer:
    """Shows one tokenizer's ids as text, with special tokens and those that are trained on marked."""

    def __init__(self, tokenizer: Any, size_limit: SizeLimit) -> None:
        self._tokenizer, self._size_limit = tokenizer, size_limit
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = {*tokenizer.all_special_ids, *(number for number, token in added.items() if token.special)}

    def text(self, ids: Sequence[int], losses: Sequence[bool] | None = None, before: Sequence[int] = ()) -> Html:
        """`losses` says which tokens are trained on. `before` decides whether the first word starts with a space."""
        spans = self._spans(list(ids), losses or [False] * len(ids), list(before))
        return tag("p.text", self._size_limit.fill(spans), dir="auto")

    def summary(self, ids: Sequence[int]) -> Html:
        """For an image's placeholder, which may be hundreds of tokens."""
        names = self._tokenizer.convert_ids_to_tokens
        runs = [names(token) + f" × {count:,}" * (count > 1) for token, count in Counter(ids).items()]
        return tag("span", runs[0] if len(runs) == 1 else f"{len(ids):,} tokens", title=" ".join(runs))

    def _spans(self, ids: list[int], losses: Sequence[bool], before: list[int]) -> Iterator[Html]:
        """One for each token, or for the few that spell one character between them."""
        start = 0
        for end in range(1, len(ids) + 1):
            piece = ids[start:end]
            whole = self._decode(before + piece)
            may_grow = end < len(ids) and losses[end] == losses[start] and ids[end] not in self._special
            if whole.endswith("\ufffd") and may_grow and len(piece) < _MOST_TOKENS_IN_A_PIECE:
                continue
            first, *lines = _after(self._decode(before), whole).split("\n")
            text = joined([first, *(joined([tag("i.newline"), "\n", line]) for line in lines)])
            kind = "span" + ".loss" * losses[start] + ".special" * (piece[0] in self._special)
            yield tag(kind, text, title=" ".join(map(str, piece)))
            start, before = end, piece

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _after(known: str, whole: str) -> str:
    """`known` may end in part of a character that `whole` completes."""
    differences = (place for place, (old, new) in enumerate(zip(known, whole)) if old != new)
    return whole[next(differences, len(known)) :]
