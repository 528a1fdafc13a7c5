"""What running a task over data shows. Plain data, so that reporting it needs no torch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from flamingo_data.descriptions import FieldUse
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.validate.lengths import Lengths


@dataclass
class Yield:
    """What one source's task made of the samples that it was given."""

    source: str
    task: str
    samples: int = 0
    stats: Stats = field(default_factory=Stats)
    #: The task's similarity threshold, and the documents and images that it and others would keep.
    threshold: float | None = None
    documents_at: Counter[float] = field(default_factory=Counter)
    images_at: Counter[float] = field(default_factory=Counter)
    #: The images of accepted samples, by the number of tokens that stand for each.
    image_tokens: Counter[int] = field(default_factory=Counter)
    #: Of all accepted samples, if the task counts them.
    tokens: int = 0
    #: For a task on documents: the tokens that are trained on, and the samples' lengths.
    labels: int | None = None
    lengths: Lengths | None = None
    #: Of the first samples, if the task keeps track.
    fields: FieldUse | None = None

    @property
    def examples(self) -> dict[str, dict[str, str]]:
        """The first case of each reason for a skip."""
        firsts = {reason: incidents[0] for reason, incidents in self.stats.incidents.items()}
        return {reason: {"shard": it.shard, "key": it.key, "detail": it.detail} for reason, it in firsts.items()}

    @property
    def accepted(self) -> int:
        return self.samples - sum(self.stats.skipped.values())

    @property
    def share(self) -> float:
        return self.accepted / max(1, self.samples)

    @property
    def tokens_per_sample(self) -> float:
        return max(1, self.tokens / max(1, self.accepted))

    @property
    def tokens_per_image(self) -> dict[str, float] | None:
        if not (counts := self.image_tokens):
            return None
        mean = sum(tokens * images for tokens, images in counts.items()) / sum(counts.values())
        return {"least": min(counts), "mean": mean, "most": max(counts)}

    def thresholds(self) -> list[dict[str, float]]:
        return [
            {"threshold": at, "yield": kept / self.samples, "images_per_document": self.images_at[at] / max(1, kept)}
            for at, kept in sorted(self.documents_at.items())
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "task": self.task,
            "samples": self.samples,
            "accepted": self.accepted,
            "yield": self.share,
            "skipped": dict(self.stats.skipped.most_common()),
            "skipped_examples": self.examples,
            "notes": dict(self.stats.notes.most_common()),
            "tokens": self.tokens or None,
            "labels": self.labels,
            "length": self.lengths.as_json() if self.lengths and self.lengths.counts else None,
            "thresholds": self.thresholds(),
            "fields": self.fields and self.fields._asdict(),
            **({"tokens_per_image": self.tokens_per_image} if self.image_tokens else {}),
        }


@dataclass
class Trial:
    """What `validate --deep` found for one loader."""

    loader: str
    yields: list[Yield]
    #: The real batches that the next two were measured on.
    batches: int = 0
    samples_per_batch: float | None = None
    #: The share that is padding, of `tokens`, of `image_slots` and of any other mask in a batch.
    padding: dict[str, float] = field(default_factory=dict)
    tokens_per_batch: float = 0
    #: For the planned ranks, the busiest one's cost in a step over the mean.
    imbalance: dict[str, float] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        measured = {"batches": self.batches, "samples_per_batch": self.samples_per_batch, "padding": self.padding}
        measured["imbalance"] = self.imbalance
        return {"loader": self.loader, "sources": [each.as_json() for each in self.yields], **measured}
