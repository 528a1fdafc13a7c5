"""The findings of `validate`, worded for people."""

from __future__ import annotations

from collections.abc import Iterator

from flamingo_data.cli._console import counted
from flamingo_data.inspection.integrity import Integrity
from flamingo_data.shards.survey import PROBLEM_KINDS

_LISTED_PROBLEMS = 20
_LISTED_LAYOUTS = 5


def integrity_lines(report: Integrity) -> Iterator[str]:
    yield f"{counted(report.shards, 'shard')}, {counted(sum(report.totals), 'sample')}, {report.bytes / 1e6:,.1f} MB"
    if sizes := sorted(filter(None, report.sizes.values())):
        yield f"  samples per shard: {sizes[0]:,} to {sizes[-1]:,}, median {sizes[len(sizes) // 2]:,}"
        common = [f"{layout:.80} ({count:,})" for layout, count in report.layouts.most_common(_LISTED_LAYOUTS)]
        yield f"  members: {', '.join(common)}{', ...' if len(report.layouts) > _LISTED_LAYOUTS else ''}"
    for kind in PROBLEM_KINDS:
        if problems := [problem for problem in report.problems if problem.kind == kind]:
            yield f"{kind} ({len(problems):,}):"
            yield from (f"  {problem.shard}: {problem.detail}" for problem in problems[:_LISTED_PROBLEMS])
            if len(problems) > _LISTED_PROBLEMS:
                yield f"  and {len(problems) - _LISTED_PROBLEMS:,} more, which --json lists"
            if kind == "wrong_size":
                yield "  If the shards are right, --write-sizes corrects sizes.json."
    yield from (f"Wrote {path}" for path in report.sizes_written)
