"""What `convert` and `prepare` have written, worded for people."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from flamingo_data.cli._console import counted

if TYPE_CHECKING:
    from flamingo_data.tools.convert.conversion import Outcome as Converted
    from flamingo_data.tools.features.preparation import Outcome as Prepared


def describe(outcome: Converted | Prepared, verb: str, other_losses: Mapping[str, Mapping[str, int]]) -> list[str]:
    """`other_losses` holds counts by reason, under their titles."""
    if outcome.samples:
        totals = f"{counted(outcome.samples, 'sample')} in {counted(outcome.shards, 'shard')}"
        lines = [f"{outcome.output_dir}: {totals}, {outcome.bytes / 1e6:,.1f} MB."]
    else:
        lines = [f"No sample could be {verb}."]
    if outcome.kept:
        lines.append(f"Kept {counted(outcome.kept, 'shard')} from an earlier run.")
    for title, counts in {"Samples left out": outcome.skipped, **other_losses}.items():
        lines += [f"{title}:"] if counts else []
        lines += [f"  {count:>9,}  {reason}, first {outcome.examples[reason]}" for reason, count in counts.items()]
    return lines
