"""MMC4's release: numbered zips of JSON lines, and one folder of images for each zip."""

from __future__ import annotations

import gzip
import json
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import blake2b
from typing import IO, Any

import pybase64

from flamingo_data.common.limits import MB, Limits
from flamingo_data.errors import ConfigError, Skip
from flamingo_data.sources.rows.json_reader import JsonText, split_lines
from flamingo_data.sources.rows.values import as_json
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.convert.conversion import Conversion, DamagedInput, Job
from flamingo_data.tools.convert.images import ImageFolder
from flamingo_data.tools.convert.inputs import find_inputs
from flamingo_data.tools.writing.receipts import skip_image
from flamingo_data.tools.writing.writer import RawSample

_LISTS = ("text_list", "image_info")
# zipfile raises the last two for a password and for a compression that it lacks.
_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error, RuntimeError, NotImplementedError)


def mmc4(zip_files: Sequence[str], image_dir: str, allow_outside: bool) -> Conversion:
    paths, missing = find_inputs(zip_files, (".zip", ".jsonl"))
    images = ImageFolder(image_dir, allow_outside)
    jobs: dict[int, _Zip] = {}
    for path in paths:
        digits = _shard_number(path)
        number = int(digits)
        if number in jobs:
            raise ConfigError(f"{jobs[number].path} and {path} are both shard {number}. Pass only one of them.")
        downloaded = f"{os.path.basename(path).partition('.')[0]}_images"  # As MMC4's downloader names it.
        folder = next(filter(images.has_folder, (digits, str(number), downloaded)), str(number))
        jobs[number] = _Zip(f"{number:05d}.tar", path, images, folder)
    if not any(images.has_folder(job.folder) for job in jobs.values()):
        if not images.has_loose_images():
            first = next(iter(jobs.values()))
            raise ConfigError(
                f"{image_dir} has no images, and no folder for any of the zips. The images of {first.path} belong in "
                f"{os.path.join(image_dir, first.folder)}. Check --image-dir, or pass --allow-outside for a link."
            )
        jobs = {number: replace(job, folder=os.curdir) for number, job in jobs.items()}
    return Conversion({"format": "mmc4"}, jobs.values, adds_to_folder=True, missing_inputs=missing)


def _shard_number(path: str) -> str:
    """From the name and never from the place in a list, because the release has gaps."""
    name = os.path.basename(path).lower()
    numbers = re.findall("shard[_-]?([0-9]+)", name) or re.findall("[0-9]+", re.sub("mmc4|(?<![a-z])v[0-9]+", "", name))
    if len(numbers) != 1:
        raise ConfigError(f"Cannot tell the shard number of {path}. Name it like docs_shard_12_v2.jsonl.zip.")
    return numbers[0]


@dataclass
class _Zip(Job):
    name: str
    path: str
    images: ImageFolder
    folder: str

    def fingerprint(self) -> str:
        files: list[str] = []
        with suppress(OSError):
            files = sorted(os.listdir(os.path.join(self.images.path, self.folder)))
        status = os.stat(self.path)
        stamps = [(name, self.images.stamp(f"{self.folder}/{name}")) for name in files]
        return blake2b(as_json([status.st_size, int(status.st_mtime), stamps]), digest_size=16).hexdigest()

    def samples(self, stats: Stats) -> Iterator[RawSample]:
        for number, line in enumerate(self._lines()):
            place = f"{self.path}, line {number + 1}"
            try:
                if line.problem:
                    raise Skip("bad_record", line.problem.detail)
                if line.text:
                    document = _document(line.text)
                    for image in document["image_info"]:
                        self._embed(image, stats, place)
                    yield f"{self.name.removesuffix('.tar')}_{number:06d}", {"json": as_json(document)}
            except Skip as skip:
                stats.skip(skip, place, "")

    def _embed(self, image: dict[str, Any], stats: Stats, place: str) -> None:
        """An entry without its image stays, because the similarity matrix has a row for it."""
        try:
            image["image_base64"] = pybase64.b64encode_as_string(
                self.images.read(f"{self.folder}/{image.get('image_name')}")
            )
        except Skip as skip:
            if "image_base64" not in image:
                skip_image(stats, skip, place)

    def _lines(self) -> Iterator[JsonText]:
        try:
            for file in self._open_each():
                yield from split_lines(iter(partial(file.read, MB), b""), 0, Limits())
        except _READ_ERRORS as error:
            raise DamagedInput(f"{self.path} cannot be read ({error}). Download it again.") from None

    def _open_each(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        if self.path.lower().endswith((".jsonl", ".gz")):
            with gzip.open(self.path) if self.path.lower().endswith(".gz") else open(self.path, "rb") as plain:
                yield plain
            return
        with zipfile.ZipFile(self.path) as archive:
            names = [name for name in archive.namelist() if not os.path.basename(name).startswith(".")]
            if not (names := sorted(name for name in names if name.lower().endswith((".jsonl", ".json")))):
                raise zipfile.BadZipFile("it holds no .jsonl file")
            for name in names:
                with archive.open(name) as member:
                    yield member


def _document(line: bytes) -> dict[str, Any]:
    try:
        document = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise Skip("bad_json", str(error)) from None
    if not (isinstance(document, dict) and all(isinstance(document.get(key), list) for key in _LISTS)):
        raise Skip("bad_record", "a document needs the lists 'text_list' and 'image_info'")
    if not all(isinstance(image, dict) for image in document["image_info"]):
        raise Skip("bad_record", "each entry of 'image_info' must be an object")
    return document
