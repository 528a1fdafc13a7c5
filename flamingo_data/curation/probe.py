"""Looks at a source's first samples, so that a mistyped field stops a run before it starts."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice

from flamingo_data.common import checks
from flamingo_data.common.limits import MB, Limits
from flamingo_data.curation.fields import KEY, SampleFields
from flamingo_data.curation.steps import Curation
from flamingo_data.errors import ConfigError, ShardError, Skip
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext

_SHARDS = 16
_MOST_BYTES_OF_A_SHARD = 64 * MB
_MOST_NAMES = 100


def check_fields(curation: Curation, shards: Source, limits: Limits, where: str) -> None:
    """Raise a `ConfigError` if the config names a field that no sample has. The first sample usually shows all."""
    steps = list(curation.steps_and_fields())
    # A table's columns were checked when it was indexed, and it may have rows for few of the samples.
    joined = {each.member for each in curation.joins}
    joined |= {suffix for suffix, fields in curation.aliases.items() if any(each.member in joined for each in fields)}
    unseen = {field: None for _, fields in steps for field in fields if field.member not in joined}
    if not unseen:
        return
    containers, names, count = {field.member for field in unseen if field.path}, {KEY: None}, 0
    with closing(first_records(shards, limits)) as records:
        for record in records:
            with suppress(Skip):
                sample = SampleFields(record.key, record.read().unpacking(limits), limits)
                _check_keys(curation, sample)
                for step, fields in steps:
                    with suppress(Skip):  # A sample that is removed still shows which fields exist.
                        for field in fields:
                            if field in unseen and sample.has(field):
                                del unseen[field]
                        step(sample)
                if not unseen:
                    return
                if len(names) < _MOST_NAMES:
                    names.update(dict.fromkeys(sample.names(containers)))
                count += 1
    if count:  # Otherwise the loader will tell what is wrong with the shards.
        field = next(iter(unseen))
        raise ConfigError(
            f"{where} names the field {str(field)!r}, which none of {count:,} samples has. "
            f"{checks.suggestion(field, list(names)[:_MOST_NAMES])} If it is that rare, raise limits.skips_at_start."
        )


def shards_to_look_at(shards: Source) -> list[int]:
    """From the first to the last, since a field may have been added to a data set late."""
    count = min(_SHARDS, len(shards))
    return [number * (len(shards) - 1) // max(1, count - 1) for number in range(count)]


def first_records(shards: Source, limits: Limits) -> Generator[Record, None, None]:
    for shard in (chosen := shards_to_look_at(shards)):
        room = _MOST_BYTES_OF_A_SHARD
        with suppress(ShardError), closing(shards.read(shard, 0, ReadContext(limits))) as records:
            for record in islice(records, -(-limits.skips_at_start // len(chosen))):
                if not record.problem:
                    yield record
                if (room := room - record.size) < 0:
                    break


def _check_keys(curation: Curation, sample: SampleFields) -> None:
    """A list or table of files' names would match no sample. Only `exclude` takes a name for its sample."""
    own_name = sample.key.rpartition("/")[2]
    for each in (*curation.include, *curation.joins):
        name, dot, suffix = each.index.example.rpartition("/")[2].partition(".")
        if each.field.member == KEY and dot and suffix.lower() in sample.members and "." not in own_name:
            raise ConfigError(
                f"A list or table has the key {each.index.example!r}, but a sample's key has no suffix. "
                f"Write {name!r}, or name another field."
            )
