"""Makes a `DataSet` of a group of files, by reading a few of its samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from flamingo_data.common.limits import MB, Limits
from flamingo_data.common.media_types import IMAGE, VIDEO
from flamingo_data.config.sources import EnergonSourceConfig
from flamingo_data.descriptions import FieldUse
from flamingo_data.documents.chat.reader import CAPTION_PROMPTS
from flamingo_data.documents.document import CHAT, Document, Media, Pair, Turn
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.sources.rows.source import RowSource
from flamingo_data.sources.sizes import samples_by_shard
from flamingo_data.sources.source import FileSource, Source
from flamingo_data.sources.splits import TRAIN
from flamingo_data.stores.locations import label_of, name_of, scheme_of, split_joined
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tools.inspect.findings import DataSet
from flamingo_data.tools.inspect.groups import FileGroup, short_form
from flamingo_data.tools.inspect.layout import find_layout
from flamingo_data.tools.inspect.media import MediaFinder, MediaPlace
from flamingo_data.tools.inspect.sampling import Glimpse
from flamingo_data.tools.readers import Parsed

_MOST_BYTES_TO_COUNT = 2_000 * MB
_TURNS_SHOWN, _CHARACTERS_SHOWN = 4, 160


class Placed(NamedTuple):
    data_set: DataSet
    #: The folders and archives of its media.
    claims: Sequence[str]


def from_files(group: FileGroup, finder: MediaFinder | None, limits: Limits) -> Placed:
    """Tars need no `finder`. It may raise an `UnknownLayoutError`, a `ShardError` or a `ConfigError`."""
    forms = _patterns(group.files, limits)
    keys = {"shards": forms if len(forms) > 1 else forms[0]}
    splits = {split: len(files) for split, files in sorted(group.by_split.items())}
    return _described(group.name, keys, open_shards(forms, limits), splits, group.split, finder, limits)


def from_energon(name: str, folder: str, limits: Limits) -> Placed:
    shards = EnergonSourceConfig(energon=folder).open(limits, None)
    return _described(name, {"energon": folder}, shards, {TRAIN: len(shards)}, TRAIN, None, limits)


def _described(
    name: str,
    keys: dict[str, Any],
    shards: Source,
    splits: dict[str, int],
    split: str,
    finder: MediaFinder | None,
    limits: Limits,
) -> Placed:
    def reopen(mapping: RowMapping) -> Glimpse:
        return Glimpse(open_shards(keys["shards"], limits, mapping=mapping), limits)

    glimpse = Glimpse(shards, limits)
    trial, members, ignored = find_layout(glimpse, reopen if isinstance(shards, RowSource) else None, limits)
    accepted, size = trial.accepted, glimpse.size()
    addresses = [it for each in accepted for it in map(each.address, range(len(each.content.media))) if it]
    place = MediaPlace("inside the shards")
    if addresses and finder and isinstance(shards, FileSource):
        place = finder.find(addresses, shards.locations)
    root = place.root[0] if len(place.root) == 1 else list(place.root)
    more = {"media_root": root, "members": members, "ignore": list(ignored)}
    counts = {kind: [sum(it.kind == kind for it in each.content.media) for each in accepted] for kind in (IMAGE, VIDEO)}
    data_set = DataSet(
        name=name,
        task=trial.task,
        source={**keys, **{key: value for key, value in more.items() if value}},
        splits=splits,
        split=split,
        samples=size.samples,
        is_exact=size.is_exact,
        bytes=size.bytes,
        fields=_briefly(trial.use),
        ignored=ignored,
        media={kind: (min(each), max(each)) for kind, each in counts.items() if any(each)},
        media_place=place.words,
        example=list(_example(accepted)),
        looked_at=len(trial.results),
        skipped=dict(Counter([*(skip.reason for skip in trial.skips), *(f"{e.reason} shard" for e in glimpse.errors)])),
        has_video_captions=all(counts[VIDEO]) and all(map(_is_captioned, accepted)),
        is_slow_to_count=size.bytes > _MOST_BYTES_TO_COUNT and _is_counted_by_download(shards, limits),
        problem=place.problem,
    )
    return Placed(data_set, place.claims)


def _patterns(files: list[str], limits: Limits) -> list[str]:
    """In a pattern, `${` reads the environment and `::` may begin a command, which no file's name must do."""
    if not any("${" in file or len(split_joined(file)) > 1 for file in files):
        return short_form(files, lambda pattern: open_shards(pattern, limits).locations)
    if scheme_of(files[0]) != "file":
        raise ConfigError("No config can name a remote file with '::' or '${' in its path. Rename it.")
    return [f"file://{quote(file, errors='surrogateescape')}" for file in files]


def _briefly(use: FieldUse) -> FieldUse:
    """The first of a list's files stands for them all."""
    numbered = [name for name in use.used if name.partition(".")[0].isdecimal()]
    return use._replace(used=[name for name in use.used if name not in numbered[1:]])


def _is_counted_by_download(shards: Source, limits: Limits) -> bool:
    if not (isinstance(shards, FileSource) and shards.is_remote(0)) or shards.counts_from_footers:
        return False
    with suppress(ConfigError):
        return samples_by_shard(shards.locations[:1], ReadContext(limits)) == [None]
    return True


def _is_captioned(parsed: Parsed) -> bool:
    """Whether the reader had to make up its question."""
    return isinstance(chat := parsed.content, Document) and chat.turns[0].text.strip() in CAPTION_PROMPTS


def _example(accepted: Sequence[Parsed]) -> Iterator[str]:
    for parsed in accepted:
        with suppress(Skip):
            document = parsed.content.select(None, [media for media in parsed.content.media if media.error])
            turns = [(turn.role if document.kind == CHAT else "", turn) for turn in document.turns]
            if isinstance(document, Pair):
                turns = [*turns[-2:], ("chosen", document.chosen[-1]), ("rejected", document.rejected[-1])]
            yield from (f"{role}: {_shown(turn, parsed)}".removeprefix(": ") for role, turn in turns[:_TURNS_SHOWN])
            yield from [f"and {len(turns) - _TURNS_SHOWN:,} more turns"] * (len(turns) > _TURNS_SHOWN)
            return


def _shown(turn: Turn, parsed: Parsed) -> str:
    parts = (_in_words(part, parsed) if isinstance(part, Media) else part for part in turn.parts[:_CHARACTERS_SHOWN])
    text = " ".join(" ".join(part[: 2 * _CHARACTERS_SHOWN] for part in parts if isinstance(part, str)).split())
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def _in_words(media: Media, parsed: Parsed) -> str:
    if address := parsed.address(parsed.content.media.index(media)):
        return f"[{media.kind} {name_of(label_of(getattr(address, 'location', address)))}]"
    with suppress(Skip):
        if media.kind == IMAGE:
            height, width = media.size()
            return f"[image {width}x{height}]"
    return f"[{media.kind}]"
