"""Which file holds the image of a URL, for each way that download tools name their files."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Callable
from urllib.parse import unquote

from flamingo_data.common import checks
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.sources.rows.tables import read_table
from flamingo_data.sources.vocabulary import IMAGE_FILE_FIELDS
from flamingo_data.tools.convert.images import IMAGE_EXTENSIONS, ImageFolder

#: From a URL to the names that its file may have.
Naming = Callable[[str], tuple[str, ...]]

NAMINGS = ("sha256", "md5", "path", "img2dataset", "name")
_URLS_TO_TRY = 2000


def find_naming(choice: str | None, images: ImageFolder, urls: Callable[[], Iterator[str]]) -> Naming:
    """The naming that the user chose, or else the first that finds one of the first images."""
    first_urls = list(itertools.islice(urls(), _URLS_TO_TRY))
    for name in [checks.choice("--image-names", choice, NAMINGS)] if choice else NAMINGS:
        naming = _naming(name, images, urls)
        if choice or not first_urls or any(images.stamp(*naming(url)) for url in first_urls):
            return naming
    raise ConfigError(
        f"{images.path} holds none of the first {len(first_urls):,} images, such as {first_urls[0]:.200}, under any of "
        f"the namings {', '.join(NAMINGS)}. Check --image-dir, pass --allow-outside if it holds links, choose "
        "--image-names, or list each URL's file in an --image-table."
    )


def naming_from_table(table: str) -> Naming:
    rows = read_table(table, ["url", IMAGE_FILE_FIELDS])
    cells = ((row.get("url"), row.take(IMAGE_FILE_FIELDS)) for row in rows)
    return _look_up({url: path for url, path in cells if isinstance(url, str) and isinstance(path, str)})


def _naming(name: str, images: ImageFolder, urls: Callable[[], Iterator[str]]) -> Naming:
    if name == "img2dataset":
        return _look_up(dict(_img2dataset_files(images)))
    if name == "name":
        return _by_file_name(urls())
    return _by_path if name == "path" else lambda url: _by_hash(name, url)


def _look_up(files: dict[str, str]) -> Naming:
    return lambda url: (files[url],) if url in files else ()


def _by_hash(algorithm: str, url: str) -> tuple[str, ...]:
    digest = hashlib.new(algorithm, url.encode(errors="surrogatepass"), usedforsecurity=False).hexdigest()
    return tuple(digest + extension for extension in (*IMAGE_EXTENSIONS, ""))


def _by_path(url: str) -> tuple[str, ...]:
    """`host/folder/name?query`, as `wget --force-directories` saves it."""
    path = re.sub(r"^(\w+:)?//", "", url).partition("#")[0]
    return unquote(path), path


def _by_file_name(urls: Iterable[str]) -> Naming:
    """Many sites have a `logo.png`, so a name that two URLs share stands for neither."""

    def file_name(url: str) -> str:
        return unquote(re.split("[?#]", url)[0].rpartition("/")[2])

    owners: dict[str, str | None] = {}
    for url in urls:
        if owners.setdefault(file_name(url), url) != url:
            owners[file_name(url)] = None
    return lambda url: (file_name(url),) if owners.get(file_name(url)) else ()


def _img2dataset_files(images: ImageFolder) -> Iterator[tuple[str, str]]:
    """Its `files` format puts a JSON file with the URL beside each image."""
    for folder, names in images.walk():
        present = set(names)
        for name in names:
            stem, extension = os.path.splitext(name)
            if extension in IMAGE_EXTENSIONS and f"{stem}.json" in present:
                try:
                    yield str(json.loads(images.read(f"{folder}{stem}.json"))["url"]), folder + name
                except (Skip, ValueError, LookupError, TypeError):
                    continue  # The image will be counted as missing.
