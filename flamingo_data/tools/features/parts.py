"""Lets several workers make one shard: each writes parts of it, which are then joined."""

from __future__ import annotations

import itertools
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from flamingo_data.stream.stats import Incident, Tally
from flamingo_data.tools.features.extraction import Extraction, Span, without_repeats
from flamingo_data.tools.writing.output import OutputFolder
from flamingo_data.tools.writing.receipts import OF_A_SHARD, Receipt, add_up
from flamingo_data.tools.writing.writer import RawSample


class Parts:
    """A part for each span of an input shard. They wait in a hidden output folder, so a rerun keeps them too."""

    def __init__(
        self, output: OutputFolder, name: str, spans: Sequence[Span], inputs: str, settings: dict[str, Any]
    ) -> None:
        self._output, self._name, self._spans, self._inputs = output, name, spans, inputs
        made_from = {"settings": settings, "inputs": inputs, "spans": spans}
        self._folder = OutputFolder(output.path / _folder_name(name), made_from)

    def claim(self, own: Sequence[int]) -> None:
        """Drop parts that were made from something else. Those that met a fault or gave nothing are tried again."""
        self._folder.claim(overwrite=True)
        for name in map(_name, own):
            if (receipt := self._folder.receipt(name)) and (receipt.losses(OF_A_SHARD) or not receipt.samples):
                self._folder.discard([name], overwrite=True)

    def write(self, extraction: Extraction, shard: int, part: int) -> Receipt:
        if receipt := self._folder.receipt(_name(part)):
            return receipt
        tally = Tally()
        with closing(extraction.samples(shard, tally, [self._spans[part]])) as samples:
            return self._folder.write(_name(part), samples, tally)

    def join(self, label: str) -> bool:
        """Write the shard if all of its parts are there. Two ranks may both find that they are."""
        found: dict[str, Receipt] = {}
        for name in map(_name, reversed(range(len(self._spans)))):  # The last is the likeliest to be missing.
            if not (receipt := self._folder.receipt(name)):
                return False
            found = {name: receipt, **found}
        tally = _tally_of(add_up(list(found.values())))
        paths = [self._folder.path / name for name, receipt in found.items() if receipt.samples]
        try:
            self._output.write(self._name, without_repeats(_samples_in(paths), tally, label), tally, self._inputs)
        except FileNotFoundError:
            if not self._output.receipt(self._name):
                raise
        remove_parts(self._output, self._name)
        return True


def remove_parts(output: OutputFolder, name: str = "*") -> None:
    """Of one shard, or of all."""
    for folder in output.path.glob(_folder_name(name)):
        shutil.rmtree(folder, ignore_errors=True)


def _folder_name(name: str) -> str:
    return f".parts-{name.removesuffix('.tar')}"


def _name(part: int) -> str:
    return f"{part:04d}.tar"


def _samples_in(paths: Sequence[Path]) -> Iterator[RawSample]:
    for path in paths:
        with tarfile.open(path, "r:", encoding="utf-8") as tar:
            for key, members in itertools.groupby(tar, lambda member: member.name.rpartition(".")[0]):
                files = ((member.name.rpartition(".")[2], tar.extractfile(member)) for member in members)
                yield key, {suffix: file.read() for suffix, file in files if file}


def _tally_of(receipt: Receipt) -> Tally:
    tally = Tally()
    tally.skipped.update(receipt.skipped)
    for reason, example in receipt.examples.items():
        place, _, detail = example.partition(": ")
        tally.incidents[reason] = [Incident(place, "", detail, is_fault=False)]
    return tally
