"""Lets several workers make one shard: each writes parts of it, which are then joined."""

from __future__ import annotations

import itertools
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from flamingo_data.errors import ShardError
from flamingo_data.stream.stats import Incident, Stats
from flamingo_data.tools.features.extraction import Extraction, without_repeats
from flamingo_data.tools.features.inputs import Fingerprint, Inputs, Span, checksum
from flamingo_data.tools.writing.output import OutputFolder
from flamingo_data.tools.writing.receipts import OF_A_SHARD, Receipt, add_up
from flamingo_data.tools.writing.writer import RawSample


class Parts:
    """A part for each span of an input shard. They wait in a hidden output folder, so a rerun keeps them too."""

    def __init__(
        self,
        output: OutputFolder,
        name: str,
        inputs: Inputs,
        shard: int,
        spans: Sequence[Span],
        settings: dict[str, Any],
    ) -> None:
        self._output, self._name, self._inputs, self._shard, self._spans = output, name, inputs, shard, spans
        outline = inputs.outline(shard)
        made_from = {"settings": settings, "inputs": f"{outline.name}/{outline.excerpt}", "spans": spans}
        self._folder = OutputFolder(output.path / _folder_name(name), made_from)
        self._present: tuple[Fingerprint, list[str]] | None = None

    def claim(self, own: Sequence[int]) -> None:
        """Drop parts that were made from something else. Those that met an error or gave nothing are tried again."""
        self._folder.claim(overwrite=True)
        for part in own:
            if not (receipt := self._folder.receipt(_name(part))):
                continue
            content = self._content(part)
            if receipt.losses(OF_A_SHARD) or not (receipt.samples and content) or receipt.inputs not in ("", content):
                self._folder.discard([_name(part)], overwrite=True)
            elif not receipt.inputs:  # Release 0.1 kept no checksum.
                self._folder.save_receipt(_name(part), replace(receipt, inputs=content))

    def write(self, extraction: Extraction, part: int) -> Receipt:
        if receipt := self._folder.receipt(_name(part)):
            return receipt
        stats, sums = Stats(), list[int]()
        with closing(extraction.samples(self._shard, stats, sums, [self._spans[part]])) as samples:
            return self._folder.write(_name(part), samples, stats, lambda: checksum(sums))

    def join(self) -> bool:
        """Write the shard if all of its parts are there, and are of today's input. Two ranks may both find that."""
        found: dict[str, Receipt] = {}
        for name in map(_name, reversed(range(len(self._spans)))):  # The last is the likeliest to be missing.
            if not (receipt := self._folder.receipt(name)):
                return False
            found = {name: receipt, **found}
        # A rank that has yet to start may have left a part of other input. It will replace that, and then join.
        looked, contents = self._present = self._present or self._read_through()
        if any(each.inputs != now and not each.losses(OF_A_SHARD) for each, now in zip(found.values(), contents)):
            return False
        inputs = str(looked._replace(content=checksum(filter(None, contents))))
        stats, label = _stats_of(add_up(list(found.values()))), self._inputs.source.label(self._shard)
        paths = [self._folder.path / name for name, receipt in found.items() if receipt.samples]
        try:
            self._output.write(self._name, without_repeats(_samples_in(paths), stats, label), stats, lambda: inputs)
        except FileNotFoundError:
            if not self._output.receipt(self._name):
                raise
        remove_parts(self._output, self._name)
        return True

    def _read_through(self) -> tuple[Fingerprint, list[str]]:
        return self._inputs.look(self._shard), list(map(self._content, range(len(self._spans))))

    def _content(self, part: int) -> str:
        """Empty if the span cannot be read to its end."""
        with suppress(ShardError):
            return self._inputs.content(self._shard, self._spans[part])
        return ""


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


def _stats_of(receipt: Receipt) -> Stats:
    stats = Stats()
    stats.skipped.update(receipt.skipped)
    for reason, example in receipt.examples.items():
        place, _, detail = example.partition(": ")
        stats.incidents[reason] = [Incident(place, "", detail, is_error=False)]
    return stats
