"""Are the shards whole? One report for the counts and the problems of any number of sources."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flamingo_data.shards import size_check
from flamingo_data.shards.shard_set import ShardSet, TarShards
from flamingo_data.shards.streams import Reading
from flamingo_data.shards.survey import PROBLEM_KINDS, Problem, Survey


@dataclass
class Integrity:
    shards: int = 0
    bytes: int = 0
    #: Samples of each source, in the order they were added.
    totals: list[int] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    layouts: Counter[str] = field(default_factory=Counter)
    problems: list[Problem] = field(default_factory=list)
    sizes_written: list[str] = field(default_factory=list)

    def add(
        self, shards: ShardSet, survey: Survey, reading: Reading, patterns: Sequence[str], write_sizes: bool
    ) -> None:
        """Take in a source's survey, and compare it with `sizes.json` or write that file."""
        self.shards += len(shards)
        self.totals.append(survey.samples)
        self.problems += survey.problems
        for count in survey.counts:
            self.sizes[shards.label(count.shard)] = count.samples
            self.bytes += count.bytes
            self.layouts.update(count.layouts)
        if isinstance(shards, TarShards):
            found = size_check.size_problems(shards, survey, reading, patterns)
            # Writing settles wrong counts, but a lost shard is still reported this last time.
            self.problems += [problem for problem in found if not write_sizes or problem.kind == "missing"]
            if write_sizes:
                self.sizes_written += size_check.write_sizes_beside(shards, survey, reading)

    def as_json(self) -> dict[str, Any]:
        by_kind = {kind: [each.shard for each in self.problems if each.kind == kind] for kind in PROBLEM_KINDS}
        return {
            "shards": self.shards,
            "samples": sum(self.totals),
            "bytes": self.bytes,
            **by_kind,
            "problems": [problem._asdict() for problem in self.problems],
            "members": dict(self.layouts.most_common()),
            "sizes": self.sizes,
            "sizes_written": self.sizes_written,
        }
