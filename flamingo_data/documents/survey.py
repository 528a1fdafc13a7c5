"""What becomes of the fields of a source's first samples, so that an unknown layout is an error on the first day."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice

from flamingo_data.common.limits import MB, Limits
from flamingo_data.descriptions import FieldUse
from flamingo_data.errors import ShardError
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import PIPE
from flamingo_data.stores.streams import ReadContext

_FIRST_SAMPLES, _FIRST_BYTES = 32, MB // 4


def surveyed_records(shards: Source, limits: Limits) -> Iterator[Record]:
    """With every column. A pipe gives none, since it may work only once."""
    if shards.label(0).startswith(PIPE):
        return
    room = _FIRST_BYTES
    # Trouble with the shard is counted, or raised, when a lane comes to it.
    with suppress(ShardError), closing(shards.with_every_column().read(0, 0, ReadContext(limits))) as records:
        for record in islice(records, _FIRST_SAMPLES):
            if not record.problem:
                yield record
            if (room := room - record.size) < 0:
                return


def merged_use(uses: Sequence[FieldUse]) -> FieldUse:
    used = dict.fromkeys(name for use in uses for name in use.used)
    return FieldUse(
        used=list(used),
        metadata=list(dict.fromkeys(name for use in uses for name in use.metadata if name not in used)),
        ignored=list(dict.fromkeys(name for use in uses for name in use.ignored)),
        unused={name: what for use in uses for name, what in use.unused.items()},
    )


def unused_content_message(name: str, use: FieldUse) -> str:
    found = "; ".join(f"{field!r} holds {what}" for field, what in islice(use.unused.items(), 8))
    return (
        f"The first samples of {name} have content that the task would leave out: {found}. It uses "
        f"{', '.join(use.used[:8])}. To use another field, name it in the source's 'members', as in "
        "members: {jpg: NAME} or members: {context: 'json[NAME]'}, or bring it into a known layout with 'map'. "
        f"To train without it, give the source 'ignore: [{', '.join(islice(use.unused, 8))}]'."
    )
