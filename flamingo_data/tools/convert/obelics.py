"""OBELICS rows: parallel lists of texts and image URLs, and a folder of the downloaded images."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from flamingo_data.errors import Skip
from flamingo_data.sources.rows.cells import as_text, is_blank, structured
from flamingo_data.sources.rows.values import as_json
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.convert.conversion import Conversion
from flamingo_data.tools.convert.downloads import Naming, find_naming, naming_from_table
from flamingo_data.tools.convert.entries import Entry, Sharding, find_tables, keyed_rows
from flamingo_data.tools.convert.images import ImageFolder
from flamingo_data.tools.writing.receipts import skip_image

_COLUMNS = ("images", "texts")


def obelics(
    inputs: list[str], image_dir: str, allow_outside: bool, sharding: Sharding, *, names: str | None, table: str | None
) -> Conversion:
    """A `table` says which file holds each URL's image. Without one, `names` says how the files are named."""
    tables, images = find_tables(inputs), ImageFolder(image_dir, allow_outside)

    def urls() -> Iterator[str]:
        return (url for _, row in keyed_rows(tables, _COLUMNS) for url in _urls(row))

    naming = naming_from_table(table) if table else find_naming(names, images, urls)
    return sharding.convert("obelics", partial(_entries, tables, naming), _members, images)


def _urls(record: dict[str, Any]) -> list[str]:
    return [url for url in _positions(record.get("images")) or [] if isinstance(url, str) and not is_blank(url)]


def _positions(cell: Any) -> list[Any] | None:
    items = structured(cell)
    if not isinstance(items, list):
        return None
    return [item if isinstance(item, str) else None if is_blank(item) else as_text(item) or item for item in items]


def _entries(tables: list[str], naming: Naming) -> Iterator[Entry]:
    for key, row in keyed_rows(tables, _COLUMNS):
        yield Entry(key, row.place, dict(row), [naming(url) for url in _urls(row)])


def _members(entry: Entry, images: ImageFolder, stats: Stats) -> dict[str, bytes]:
    urls, texts = (_positions(entry.record.get(column)) for column in _COLUMNS)
    metadata = structured(entry.record.get("metadata"))
    if urls is None or texts is None or len(urls) != len(texts):
        raise Skip("bad_record", "'images' and 'texts' must be lists of one length")
    urls = [None if is_blank(url) else url for url in urls]
    texts = [None if url is not None and is_blank(text) else text for url, text in zip(urls, texts)]
    if any({type(url), type(text)} != {str, type(None)} for url, text in zip(urls, texts)):
        raise Skip("bad_record", "each position must be text in one of 'images' and 'texts', and null in the other")

    members: dict[str, bytes] = {}
    suffixes: dict[int, str | None] = {}  # By the positions that stay.
    files, last_text = iter(entry.files), None
    for position, url in enumerate(urls):
        if url is not None:
            try:
                suffix, image = images.read_image(next(files))
            except Skip as skip:
                skip_image(stats, skip, f"{entry.place}, {url:.200}")
                continue
            suffixes[position] = name = f"{len(members)}.{suffix}"
            members[name], last_text = image, None
        elif last_text is not None and urls[position - 1] is not None:
            texts[last_text] += "\n\n" + texts[position]  # Close the gap that a missing image left.
        else:
            suffixes[position], last_text = None, position
    if not suffixes:
        raise Skip("empty_document", "it has no text, and no image was found")

    document = {**entry.record, "images": list(suffixes.values())}
    document.update(texts=[texts[position] for position in suffixes], urls=[urls[position] for position in suffixes])
    if isinstance(metadata, list) and len(metadata) == len(urls):
        document["metadata"] = as_json([metadata[position] for position in suffixes]).decode()
    return {"json": as_json(document), **members}
