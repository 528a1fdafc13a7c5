"""Images with captions, from a folder of caption files or from a table."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date
from functools import partial

from flamingo_data.common.files import decode_text
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.sources.rows.cells import as_text, as_texts, is_blank
from flamingo_data.sources.rows.headers import column_name
from flamingo_data.sources.rows.values import as_json
from flamingo_data.sources.vocabulary import CAPTION_FIELDS, CAPTION_LIKE_FIELDS, IMAGE_FILE_FIELDS
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.convert.conversion import Conversion
from flamingo_data.tools.convert.entries import Entry, Sharding, find_tables, image_folder, keyed_rows
from flamingo_data.tools.convert.images import ImageFolder, files_in

_CAPTION_COLUMNS = (*CAPTION_FIELDS, *CAPTION_LIKE_FIELDS)
_CAPTION_EXTENSIONS = (".txt", ".caption")
# A dot would end the key, and webdataset passes over names that start with two underscores.
_UNFIT_FOR_A_KEY = re.compile("[%.\0-\x1f\udc80-\udcff]|^_(?=_)")


def pairs(
    inputs: list[str], image_dir: str | None, allow_outside: bool, sharding: Sharding, *, columns: list[str | None]
) -> Conversion:
    """`columns` are the user's names for a table's image and caption columns."""
    folders = [name for name in inputs if os.path.isdir(os.path.expanduser(name))]
    if folders and len(inputs) > 1:
        raise ConfigError("Pass one folder, or any number of tables. For several folders, pass their common parent.")
    if folders and not (image_dir or any(columns)):
        images = ImageFolder(folders[0], allow_outside)
        return sharding.convert("pairs", partial(_folder_entries, images), _from_files, images)
    tables = find_tables(inputs)
    image, caption = ([column_name(name)] if name else None for name in columns)
    entries = partial(_table_entries, tables, image or IMAGE_FILE_FIELDS, caption or _CAPTION_COLUMNS)
    return sharding.convert("pairs", entries, _from_row, image_folder(tables, image_dir, allow_outside))


def _table_entries(tables: list[str], image_columns: Sequence[str], caption_columns: Sequence[str]) -> Iterator[Entry]:
    for key, row in keyed_rows(tables, [image_columns, caption_columns]):
        # As in the loader, an image beats a column that says where it came from, and a blank caption gives way.
        embedded = [name for name in image_columns if name in row and _holds_image(row[name])]
        filled = [name for name in caption_columns if name in CAPTION_FIELDS and _is_filled(row.get(name))]
        image, caption = row.take(embedded or image_columns), row.take(filled or caption_columns)
        caption = caption.decode(errors="surrogateescape") if isinstance(caption, bytes) else caption
        files, listed = files_in(image), as_texts(caption)
        captions = [caption] if listed is None else listed or [""]
        for number, each in enumerate(captions):
            record = {"caption": each, "others": dict(row)}
            yield Entry(f"{key}_{number}" if len(captions) > 1 else key, row.place, record, files)


def _holds_image(cell: object) -> bool:
    return any(isinstance(file, bytes) for file in files_in(cell))


def _is_filled(cell: object) -> bool:
    return not is_blank(cell) and cell != []


def _from_row(entry: Entry, images: ImageFolder, stats: Stats) -> dict[str, bytes]:
    caption, others = entry.record["caption"], entry.record["others"]
    if not (len(entry.files) == 1 and entry.files[0]):
        raise Skip("no_image_path", "the image column must hold one file name or one image")
    # A spreadsheet saves the caption "true" or "2024-01-31" as another type.
    text = "" if is_blank(caption) else str(caption) if isinstance(caption, (bool, date)) else as_text(caption)
    if text is None:
        raise Skip("caption_not_text", f"the caption is neither text nor a list of texts: {caption!r:.80}")
    encoded = _encoded(text)
    suffix, image = images.read_image(entry.files[0])
    return {suffix: image, "txt": encoded, **({"json": as_json(others)} if others else {})}


def _folder_entries(images: ImageFolder) -> Iterator[Entry]:
    captioned = False
    for folder, names in images.walk():
        texts = (*_CAPTION_EXTENSIONS, ".json")
        pictures = [name for name in names if not name.lower().endswith(texts) and images.is_image(folder + name)]
        for stem, files in _match_files(names, pictures):
            paths = {role: folder + name for role, name in files.items()}
            captioned = captioned or {"image", "txt"} <= set(files)
            key = _UNFIT_FOR_A_KEY.sub(lambda match: f"%{ord(match[0]) & 0xFF:02X}", folder + stem)
            yield Entry(key, next(iter(paths.values())), paths, [(path,) for path in paths.values()])
    if not captioned:
        raise ConfigError(
            f"{images.path} holds no image with a caption file beside it, such as cat.jpg and cat.txt. "
            "If the captions are in a table, pass the table as --input."
        )


def _match_files(names: list[str], pictures: list[str]) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield a name for each sample of one folder, and its files by role."""
    by_parts = {(stem, extension.lower()): stem + extension for stem, extension in map(os.path.splitext, names)}
    claims = Counter(claim for name in pictures for claim in {name, os.path.splitext(name)[0]})
    unused = dict.fromkeys(name for name in names if name.lower().endswith(_CAPTION_EXTENSIONS))
    for name in pictures:
        stem, files = os.path.splitext(name)[0], {"image": name}
        for role, extensions in (("txt", _CAPTION_EXTENSIONS), ("json", (".json",))):
            for parts in ((base, extension) for base in (name, stem) for extension in extensions):
                if parts in by_parts:
                    files.setdefault(role, by_parts[parts])
                    unused.pop(by_parts[parts], None)
        yield (stem if claims[stem] == 1 else name), files
    yield from ((name, {"txt": name}) for name in unused)


def _from_files(entry: Entry, images: ImageFolder, stats: Stats) -> dict[str, bytes]:
    paths = entry.record
    if "image" not in paths:
        raise Skip("missing_image", "no image has this name")
    if "txt" not in paths:
        raise Skip("missing_caption", "no .txt or .caption file has this name")
    try:
        text = _encoded(decode_text(images.read(paths["txt"])))
    except UnicodeDecodeError:
        raise Skip("caption_not_utf8", f"save {paths['txt']} as UTF-8") from None
    suffix, image = images.read_image((paths["image"],))
    return {suffix: image, "txt": text, **({"json": images.read(paths["json"])} if "json" in paths else {})}


def _encoded(caption: str) -> bytes:
    if not caption.strip():
        raise Skip("empty_caption", "the caption is blank")
    try:
        return caption.strip().encode()
    except UnicodeEncodeError:
        raise Skip("caption_not_utf8", "the caption holds half of a surrogate pair") from None
