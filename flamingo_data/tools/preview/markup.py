"""Builds HTML in which every string is text unless `tag` made it, and keeps a page within its size."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable

#: How every page begins. A file that does may be replaced.
OPENING = "<!DOCTYPE html>\n<!-- Written by flamingo-data preview -->\n"

_VOID = ("img", "meta")
# Controls, halves of surrogate pairs, and the marks that would reverse the text around them.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Html(str):
    """Text that is already markup, and needs no more escaping."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """`name` may carry classes, as in `div.row.wide`. A child that is None is left out."""
    element, *classes = name.split(".")
    attributes = {"class": " ".join(classes).strip() or None, **attributes}
    pairs = (f' {key.replace("_", "-")}="{_escaped(value)}"' for key, value in attributes.items() if value is not None)
    opening = f"<{element}{''.join(pairs)}>"
    return Html(opening if element in _VOID else f"{opening}{joined(children)}</{element}>")


def joined(children: Iterable[object]) -> Html:
    return Html("".join(each if isinstance(each, Html) else _escaped(each) for each in children if each is not None))


def _escaped(value: object) -> str:
    return html.escape(_UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], str(value)))


def clipped(value: object, most: int = 200) -> str:
    """Both ends of a long text are kept, since paths and keys differ at the end."""
    text = str(value)
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


def card(key: object, facts: Iterable[str], *body: object, wide: bool = False) -> Html:
    """One row of a batch."""
    header = tag("header", tag("code.key", clipped(key)), tag("span.facts", " · ".join(facts)))
    return tag("article.row.wide" if wide else "article.row", header, *body)


class SizeLimit:
    """The bytes that a page has left."""

    def __init__(self, most_bytes: int) -> None:
        self._left = most_bytes
        self.ran_out = False

    def fill(self, parts: Iterable[Html]) -> Html:
        """Join parts until the limit is reached. They must be made lazily, and may use `fill` themselves."""
        kept, left = [], self._left
        for part in parts:
            if left <= 0:
                self.ran_out = True
                break
            kept.append(part)
            left = self._left = left - len(part.encode())
        return joined(kept)
