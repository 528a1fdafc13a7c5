"""Stops a run whose list can match no sample. It would remove nothing, and it may be a list of takedowns."""

from __future__ import annotations

import logging
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import islice

from flamingo_data.common.limits import MB, Limits
from flamingo_data.curation.fields import KEY, SampleFields
from flamingo_data.curation.key_shapes import KeyForm
from flamingo_data.curation.probe import first_records, shards_to_look_at
from flamingo_data.curation.side_files import as_key
from flamingo_data.curation.steps import Curation, Lookup
from flamingo_data.errors import ConfigError, ShardError, Skip
from flamingo_data.sources.records import Record
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext

logger = logging.getLogger("flamingo_data")

_KEYS_COMPARED = 16
_PARTS_OF_A_SHARD, _RECORDS_OF_A_PART = 8, 4
# A remote range is fetched whole.
_MOST_OF_A_PART = MB
_WAY_OUT = "If that is meant, give it may_match_nothing: true."


def check_lookups(curation: Curation, shards: Source, limits: Limits, where: str) -> None:
    """Raise a `ConfigError` if an exclusion list, or a table that a sample may lack, can match no sample.

    Other lists and tables need no check, since a sample without a match is counted.
    """
    for each in curation.exclude:
        _warn_of_odd_keys(each, _check(each, shards, limits, f"{where}.exclude"), f"{where}.exclude")
    joined = set()
    for each in curation.joins:
        if each.keeps_missing and (each.field.inner or each.field).member not in joined:
            _check(each, shards, limits, f"{where}.join")
        joined.add(each.member)


def _check(lookup: Lookup, shards: Source, limits: Limits, where: str) -> list[str]:
    """Return the samples' keys that it was compared with."""
    index, field = lookup.index, str(lookup.field)
    if lookup.may_match_nothing:
        return []
    if not index.examples:
        raise ConfigError(f"{where} holds no key, so it can match no sample. Check the file and its column. {_WAY_OUT}")

    def unlike_file() -> str | None:
        form = KeyForm(list(keys))
        files = index.examples.items()
        return next((name for name, own in files if not any(_could_match(lookup, form, key) for key in own)), None)

    keys, count, has_match = dict[str, None](), 0, False
    with closing(_records(shards, limits)) as records:
        for record in records:
            with suppress(Skip):
                sample = SampleFields(record.key, record.read().unpacking(limits), limits)
                count += 1
                if (key := as_key(sample.get(lookup.field))) is None:
                    continue
                has_match = has_match or (len(index.examples) == 1 and lookup.lists(key))
                keys[key.decode(errors="replace")] = None
            # The first keys usually settle it. Only a list that is about to be refused costs a longer look.
            if count >= _KEYS_COMPARED and (has_match or (count == _KEYS_COMPARED and keys and not unlike_file())):
                return list(keys)
    if count and not keys:  # With no sample at all, the loader will tell what is wrong with the shards.
        raise ConfigError(
            f"{where} can match no sample: in none of {count:,} is the field {field!r} a text or a whole number. "
            f"Name another field. {_WAY_OUT}"
        )
    if keys and not has_match and (name := unlike_file()):
        raise ConfigError(
            f"{where}: {name} can match no sample. Its keys look like {index.examples[name][-1]!r}, but the field "
            f"{field!r} holds {next(iter(keys))[:200]!r}. Write them alike, or name another column or field. {_WAY_OUT}"
        )
    return list(keys)


def _could_match(lookup: Lookup, form: KeyForm, listed: str) -> bool:
    endings = map(bytes.decode, lookup.index.endings if lookup.field.member == KEY else ())
    return any(form.allows(key, lookup.index.are_numbers) for key in (listed, *map(listed.removesuffix, endings)))


def _warn_of_odd_keys(lookup: Lookup, keys: list[str], where: str) -> None:
    """A line such as `002, asked for by its owner` excludes nothing. It may also be meant for other samples."""
    form = KeyForm(keys) if keys else None
    for name, listed in lookup.index.examples.items():
        odd = (key for key in listed if form and "#" not in key and not _could_match(lookup, form, key))
        if (key := next(odd, None)) is not None:
            logger.warning(
                f"{where}: {name} lists {key!r}, which is unlike keys such as {keys[0][:200]!r} and may exclude "
                "nothing. Put one key on each line, and any remark after a '#'."
            )


def _records(shards: Source, limits: Limits) -> Generator[Record, None, None]:
    """The first ones, and then some from all over, since a sorted mixture begins with one kind of key."""
    yield from first_records(shards, limits)
    reading = ReadContext(limits)
    for shard in shards_to_look_at(shards):
        with suppress(ShardError):
            size = shards.size(shard, reading) or 0
            for part in range(1, _PARTS_OF_A_SHARD if size else 0):
                start, end = size * part // _PARTS_OF_A_SHARD, size * (part + 1) // _PARTS_OF_A_SHARD
                with closing(shards.scan(shard, start, min(end, start + _MOST_OF_A_PART), reading)) as records:
                    yield from (each for each in islice(records, _RECORDS_OF_A_PART) if not each.problem)
