"""Lets a manifest grow between runs. Its earlier rows keep their shards, and new rows form new shards."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from flamingo_data.errors import StateError
from flamingo_data.sources.manifest import ManifestSource
from flamingo_data.sources.source import Source
from flamingo_data.state.catalog import names_in
from flamingo_data.state.phases import SourcePlan
from flamingo_data.state.planner import Planner

_LAST_ROW = re.compile(r"\(rows \d+-(\d+)\)$")


def keep_shards(plan: SourcePlan, source: Source) -> int:
    """Cut a manifest's first shards as the saved run did. Return how many those are, or 0 for any other source."""
    fingerprint = plan.settings.get("shards", "")
    if not (isinstance(source, ManifestSource) and plan.catalog and "/" in fingerprint):
        return 0
    ends = [int(_LAST_ROW.findall(name)[0]) + 1 for name in names_in(plan.catalog)]
    if not source.begins_as(fingerprint):
        raise StateError(
            f"Cannot resume: {source.name} does not begin with the {ends[-1]:,} rows that the run's shards had, and "
            "rows are known by their numbers. Restore them, add new rows only at the end, and leave rows out with "
            "'exclude'. To go on with this data from its beginning, give the source a new name and set "
            "on_change: continue."
        )
    source.cut_after(ends)
    return len(ends)


@contextmanager
def trying_shards(plan: SourcePlan, source: Source) -> Iterator[None]:
    """Apply `keep_shards` only inside the block, to test whether `source` continues `plan`."""
    keep_shards(plan, source)
    yield
    if isinstance(source, ManifestSource):
        source.cut_after(())


@contextmanager
def resetting_manifest_cuts(planner: Planner) -> Iterator[None]:
    """Make the manifests forget the cuts of a state that was loaded earlier. An error in the block restores them."""
    manifests = [(each.shards, each.shards.ends) for each in planner.sources if isinstance(each.shards, ManifestSource)]
    try:
        for source, _ in manifests:
            source.cut_after(())
        yield
    except BaseException:
        for source, ends in manifests:
            source.cut_after(ends)
        raise
