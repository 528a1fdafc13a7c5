"""The side of the page: what the positions hold, what was skipped, the fields, and the form of a batch."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from flamingo_data.descriptions import FieldUse
from flamingo_data.tools.preview.fields import worded
from flamingo_data.tools.preview.markup import Html, clipped, joined, tag
from flamingo_data.tools.preview.rows import meter

_MOST_ENTRIES = 30
_OPEN_REASONS = 3
_LEGEND = {"loss": "Trained on", "context": "Read, with no loss", "image": "Image placeholders", "padding": "Padding"}


def panels(summary: Mapping[str, Any]) -> Iterator[Html]:
    stats = summary["stats"]
    if tokens := summary["tokens"]:
        shares = (
            _line(joined([tag(f"i.swatch.{kind}"), name]), f"{tokens[kind] / sum(tokens.values()):.1%}")
            for kind, name in _LEGEND.items()
        )
        yield _panel("Tokens", sum(tokens.values()), meter(tokens), *shares)
    if len(sources := stats["delivered_by_source"]) > 1:
        yield _counts("Sources", sources)
    yield _errors("Skipped samples", stats["skipped"], stats["skipped_examples"])
    if stats["shard_errors"]:
        yield _errors("Failed shards", stats["shard_errors"], stats["shard_error_examples"])
    if stats["notes"]:
        yield _counts("Losses within kept samples", stats["notes"])
    for source, use in summary["record_fields"].items():
        lines = (tag("p.facts", line) for line in FieldUse(**use).lines())
        yield _panel(f"Fields of {clipped(source)}", None, *lines)
    if summary["batches"]:
        yield _panel("The first batch", None, *(_field(*each) for each in summary["batches"][0]["fields"].items()))


def _panel(title: str, total: int | None, *body: Html) -> Html:
    return tag("section.panel", tag("h2", title, None if total is None else tag("span.count", f"{total:,}")), *body)


def _line(name: Html, value: str, element: str = "div") -> Html:
    return tag(f"{element}.line", tag("span", name), tag("span.count", value))


def _commonest(counts: Mapping[str, int]) -> list[tuple[str, int]]:
    return sorted(counts.items(), key=lambda entry: -entry[1])[:_MOST_ENTRIES]


def _rest(counts: Mapping[str, int]) -> Html:
    hidden = len(counts) - _MOST_ENTRIES
    return tag("p.note", f"And {hidden:,} more kinds, which --json lists.") if hidden > 0 else Html()


def _counts(title: str, counts: Mapping[str, int]) -> Html:
    lines = (_line(tag("code", clipped(name)), f"{count:,}") for name, count in _commonest(counts))
    return _panel(title, sum(counts.values()), *lines, _rest(counts))


def _errors(title: str, counts: Mapping[str, int], examples: Mapping[str, Sequence[Mapping[str, str]]]) -> Html:
    reasons = [
        tag(
            "details",
            _line(tag("code.reason", clipped(reason)), f"{count:,}", "summary"),
            tag("ul", *map(_incident, examples.get(reason, ()))),
            open="" if rank < _OPEN_REASONS else None,
        )
        for rank, (reason, count) in enumerate(_commonest(counts))
    ]
    none = tag("p.note", "None on the way to these batches.")
    return _panel(title, sum(counts.values()), *(reasons or [none]), _rest(counts))


def _incident(incident: Mapping[str, str]) -> Html:
    key = joined([tag("code.key", clipped(incident["key"])), " in "]) if "key" in incident else None
    detail = tag("p", clipped(incident["detail"], 400)) if incident["detail"] else None
    shard = incident["shard"].removeprefix(os.path.join(os.getcwd(), ""))
    return tag("li", key, tag("code.shard", clipped(shard)), detail)


def _field(name: str, facts: Mapping[str, Any]) -> Html:
    shape, rest = worded(facts)
    return tag("div.field", _line(tag("code", name), shape), tag("p.facts", rest))
