"""Takes batches from a loader, and puts the page together."""

from __future__ import annotations

import base64
import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib import resources
from itertools import islice
from typing import Any

from flamingo_data.common.limits import MB
from flamingo_data.descriptions import Passage, Row
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.tasks.survey import refuse_unused_content
from flamingo_data.tools.preview.fields import FieldRenderer, count_rows, describe, flatten
from flamingo_data.tools.preview.markup import OPENING, Html, SizeLimit, clipped, tag
from flamingo_data.tools.preview.rows import KINDS, RowRenderer, count_positions
from flamingo_data.tools.preview.stats_panels import panels

#: For the batches. The part that crosses it and the side of the page come on top.
MOST_BYTES = 16 * MB


class PreviewPage:
    """The HTML page of a loader's batches. `add` each batch as it comes, so that none has to be kept."""

    def __init__(self, loader: Loader, title: str, rows: int) -> None:
        self._loader, self._title, self._most_rows = loader, clipped(title), rows
        self._size_limit = SizeLimit(MOST_BYTES)
        self._cards, self._fields = RowRenderer(self._size_limit), FieldRenderer(loader.tokenizer, self._size_limit)
        self._sections: list[Html] = []
        self._batches: list[dict[str, Any]] = []
        self._tokens: Counter[str] = Counter()
        spec = LoaderControl(loader).spec
        uses = {source.name: refuse_unused_content(source, spec.limits) for source in spec.sources}
        self._field_uses = {name: use._asdict() for name, use in uses.items() if use}

    @property
    def is_full(self) -> bool:
        return self._size_limit.ran_out

    def add(self, batch: Any) -> None:
        rows, fields = count_rows(batch), {name: describe(leaf) for name, leaf in flatten(batch).items()}
        self._batches.append({"rows": rows, "fields": fields})
        described = LoaderControl(self._loader).spec.collator.describe(batch)
        described = described and _with_keys(described, self._loader.trace())
        for row in described or ():
            self._tokens.update(count_positions(row))
        shown = f"the first {self._most_rows:,} of " * (rows > self._most_rows) + f"{rows:,} row" + "s" * (rows != 1)
        heading = tag("h2", f"Batch {len(self._batches)}", tag("span.count", shown))
        cards = islice(self._cards.of(described) if described else self._fields.rows(batch), self._most_rows)
        self._sections.append(tag("section.batch", heading, tag("div.grid", self._size_limit.fill(cards))))

    def summary(self) -> dict[str, Any]:
        """Plain data. It counts whole batches, also the rows that are not shown."""
        return {
            "batches": self._batches,
            "tokens": {kind: self._tokens[kind] for kind in KINDS} if self._tokens else None,
            "record_fields": self._field_uses,
            "cut_short": self.is_full,
            "stats": self._loader.stats(),
        }

    def html(self) -> str:
        style = resources.files("flamingo_data.tools.preview").joinpath("style.css").read_text("utf-8")
        digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
        policy = f"default-src 'none'; img-src data:; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
        head = tag(
            "head",
            tag("meta", charset="utf-8"),
            tag("meta", http_equiv="Content-Security-Policy", content=policy),
            tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
            tag("title", f"{self._title} · flamingo-data preview"),
            tag("style", Html(style)),
        )
        return f"{OPENING}{tag('html', head, self._body(self.summary()), lang='en')}\n"

    def _body(self, summary: Mapping[str, Any]) -> Html:
        stats = summary["stats"]
        totals = {"delivered": stats["delivered"], "skipped": sum(stats["skipped"].values())}
        top = tag(
            "header.top",
            tag("div", tag("p.brand", "flamingo-data preview"), tag("h1", self._title)),
            tag("dl", *(tag("div", tag("dd", f"{count:,}"), tag("dt", name)) for name, count in totals.items())),
        )
        notice = f"The page reached its limit of {MOST_BYTES // MB} MB, so it ends early. Ask for fewer --rows."
        main = tag("main", tag("p.notice", notice) if self.is_full else None, *self._sections)
        return tag("body", top, main, tag("aside", *panels(summary)))


def _with_keys(rows: list[Row], trace: Sequence[Mapping[str, Any]]) -> list[Row]:
    """A batch that goes into a model as it is has no keys of its own."""
    for number, row in enumerate(rows):
        keys = [sample["key"] for sample in trace if sample["row"] == number]
        if keys and all(isinstance(part, Passage) and not part.key for part in row.parts):
            parts = [part._replace(key=key) for part, key in zip(row.parts, keys) if isinstance(part, Passage)]
            rows[number] = row._replace(key=None if row.key is None else keys[0], parts=parts)
    return rows
