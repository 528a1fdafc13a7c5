"""What `convert` and `prepare` have written, worded for people."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flamingo_data.cli._console import counted


def describe(outcome: Mapping[str, Any], verb: str, other_losses: Mapping[str, Mapping[str, int]]) -> list[str]:
    """`other_losses` holds counts by reason, under their titles."""
    if outcome["samples"]:
        totals = f"{counted(outcome['samples'], 'sample')} in {counted(outcome['shards'], 'shard')}"
        lines = [f"{outcome['output_dir']}: {totals}, {outcome['bytes'] / 1e6:,.1f} MB."]
    else:
        lines = [f"No sample could be {verb}."]
    if outcome["kept"]:
        lines.append(f"Kept {counted(outcome['kept'], 'shard')} from an earlier run.")
    for title, counts in {"Samples left out": outcome["skipped"], **other_losses}.items():
        lines += [f"{title}:"] if counts else []
        lines += [f"  {count:>9,}  {why}, first {outcome['examples'][why]}" for why, count in counts.items()]
    return lines
