"""A folder of shards that remembers what made it, so that a rerun does only what is missing.

A run will `claim` it, `begin`, `write` each shard that has no `receipt`, and `finish`. Any number of processes may
do so at once. The object holds no open file and can be pickled.
"""

from __future__ import annotations

import fcntl
import itertools
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Callable

from flamingo_data.common.digests import digest
from flamingo_data.common.files import atomic_write
from flamingo_data.errors import ConfigError
from flamingo_data.sources.sizes import SIZES_FILE
from flamingo_data.stores.locations import TAR_SUFFIXES, label_of, scheme_of
from flamingo_data.stream.stats import Stats
from flamingo_data.tools.writing.receipts import Receipt
from flamingo_data.tools.writing.writer import RawSample, write_tar

FORMAT_VERSION = 1

#: Takes the number of shards to write, and gives a function to call with the number just written.
Progress = Callable[[int], AbstractContextManager[Callable[[int], object]]]

_RECORDS = ".flamingo_data"
_SETTINGS, _COMMITS = "settings.json", "commits.json"
_PLAN = "unfinished"  # Starts the name of a list of shards, which is there until a run has dealt with them all.
_PARTIAL = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial")  # As `atomic_write` names them.
_FIX = "Choose another output folder, or pass --overwrite to delete its shards and start again."


class OutputFolder:
    """`settings` is JSON-able data that names everything the shards' content depends on."""

    def __init__(self, path: str | os.PathLike[str], settings: Mapping[str, Any]) -> None:
        if scheme_of(os.fspath(path)) != "file":
            raise ConfigError(f"Cannot write to {label_of(os.fspath(path))}. Write to a local folder and upload it.")
        self.path = Path(path).expanduser().absolute()
        self._records = self.path / _RECORDS
        self._record = json.loads(json.dumps({"format": FORMAT_VERSION, "settings": settings}))

    def claim(self, overwrite: bool = False) -> None:
        """Make the folder ours, or refuse if it holds other shards. `overwrite` deletes those instead.

        Shards made with these same settings are kept either way, so every rank may pass `overwrite`.
        """
        # A refusal leaves someone else's folder untouched. The order matters: another rank may be starting.
        if not overwrite and (conflict := self._conflict()) and not self._records.exists():
            raise ConfigError(f"{conflict} {_FIX}")
        with self._lock():
            conflict = self._conflict()
            if conflict and not overwrite:
                raise ConfigError(f"{conflict} {_FIX}")
            if conflict or _load(self._records / _SETTINGS) != self._record:
                self._clear()
                _save(self._records / _SETTINGS, self._record)

    def begin(self, names: Iterable[str], beside_others: bool = False) -> None:
        """Mark the folder as unfinished. Unless it is `beside_others`, this plan replaces that of an earlier run."""
        names = sorted(names)
        with self._lock():
            _save(self._records / f"{_PLAN}{'-' + digest(names) if beside_others else ''}.json", names)

    def commits(self) -> dict[str, str]:
        """Of the hub's models that have made shards with these settings."""
        return (_load(self._records / _COMMITS) or {}) if _load(self._records / _SETTINGS) == self._record else {}

    def keep_commits(self, commits: Mapping[str, str]) -> None:
        """The first to be given are kept. Others are refused, since their models would give other shards."""
        if not commits:
            return
        with self._lock():
            if not (known := self.commits()):
                _save(self._records / _COMMITS, commits)
            elif known != commits:
                raise ConfigError(
                    f"{self.path} was begun with another commit of a model: {_difference('', known, commits)}. "
                    "Run the command again, and every worker will load the first."
                )

    def receipt(self, name: str) -> Receipt | None:
        """The receipt of a finished shard; None if it still has to be written."""
        try:
            receipt = Receipt(**_load(self._records / f"{name}.json"))
            return receipt if not receipt.samples or (self.path / name).stat().st_size == receipt.bytes else None
        except (TypeError, FileNotFoundError):
            return None

    def receipts(self) -> dict[str, Receipt]:
        names = sorted(name.removesuffix(".json") for name in _names_in(self._records) if name.endswith(".tar.json"))
        return {name: receipt for name in names if (receipt := self.receipt(name))}

    def save_receipt(self, name: str, receipt: Receipt) -> None:
        _save(self._records / f"{name}.json", asdict(receipt))

    def write(self, name: str, samples: Iterable[RawSample], stats: Stats, inputs: Callable[[], str] = str) -> Receipt:
        """Write the shard `name`, such as `00007.tar`. `samples` fills `stats` as it runs; `inputs` is called after."""

        def save_receipt(count: int, size: int) -> Receipt:
            self.save_receipt(name, receipt := Receipt.of(stats, count, size, inputs()))
            return receipt

        rest = iter(samples)
        first = next(rest, None)
        if first is None:
            (self.path / name).unlink(missing_ok=True)
            return save_receipt(0, 0)
        try:
            with atomic_write(self.path / name) as file:
                # The receipt comes first, so a shard without one is never ours to replace.
                return save_receipt(write_tar(file, itertools.chain([first], rest)), file.tell())
        except FileNotFoundError:
            # A scheduler may run a shard twice, and `finish` removes the slower writer's partial file.
            if receipt := self.receipt(name):
                return receipt
            raise

    def discard(self, stale: Collection[str], overwrite: bool) -> None:
        """Delete shards whose input has changed, or refuse if we may not."""
        if stale and not overwrite:
            which = min(stale) + (f" and {len(stale) - 1:,} more" if len(stale) > 1 else "")
            raise ConfigError(
                f"{self.path} holds {which}, made from other input or from files that have changed since. "
                "Choose another output folder, or pass --overwrite to replace the shards that differ."
            )
        for name in stale:
            # `sizes.json` would now be wrong, so it goes too, until `finish` writes it again.
            for path in (self.path / SIZES_FILE, self.path / name, self._records / f"{name}.json"):
                path.unlink(missing_ok=True)

    def remove_partial_files(self, names: Collection[str]) -> None:
        """Delete what killed writers of these shards left behind."""
        for folder in (self.path, self._records):
            for entry in _names_in(folder):
                if (partial := _PARTIAL.fullmatch(entry)) and partial[1].removesuffix(".json") in names:
                    (folder / entry).unlink(missing_ok=True)

    def finish(self, names: Iterable[str], given_up: Collection[str] = ()) -> list[Receipt]:
        """Write `sizes.json` for every shard finished so far, tidy up, and return the receipts of those in `names`.

        The shards in `given_up` cannot be made, and do not keep the folder marked as unfinished.
        """
        with self._lock():
            receipts = self.receipts()
            self.remove_partial_files({*receipts, "sizes", "settings"})
            if sizes := {name: receipt.samples for name, receipt in receipts.items() if receipt.samples}:
                _save(self.path / SIZES_FILE, sizes)
            for path, planned in _plans(self._records).items():
                if all(name in receipts or name in given_up for name in planned):
                    path.unlink(missing_ok=True)
        return [receipts[name] for name in names if name in receipts]

    def _data_files(self) -> list[str]:
        names = _names_in(self.path)
        return sorted(name for name in names if name.lower().endswith(TAR_SUFFIXES) or name in (SIZES_FILE, "__len__"))

    def _conflict(self) -> str | None:
        # Listed in this order because a receipt is written before its shard.
        files, records = self._data_files(), set(_names_in(self._records))
        record = _load(self._records / _SETTINGS)
        ours = isinstance(record, dict)
        for name in files:
            if not (ours and (name == SIZES_FILE or f"{name}.json" in records)):
                return f"{self.path} already holds {name}, which this command did not write."
        if not files or record == self._record:
            return None
        if record.get("format") != FORMAT_VERSION:
            return f"{self.path} was written by another version of flamingo_data, in format {record.get('format')}."
        difference = _difference("", record.get("settings"), self._record["settings"])
        return f"{self.path} was written with other settings: {difference}."

    def _clear(self) -> None:
        partials = filter(None, map(_PARTIAL.fullmatch, _names_in(self.path)))
        files = self._data_files() + [match[0] for match in partials if match[1].endswith((".tar", SIZES_FILE))]
        records = [self._records / name for name in _names_in(self._records) if name != "lock"]
        for path in [self.path / name for name in files] + records:
            path.unlink()

    @contextmanager
    def _lock(self) -> Iterator[None]:
        try:
            self._records.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._records / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise ConfigError(f"Cannot write to {self.path}: {error.strerror}. Choose another output folder.") from None
        try:
            with suppress(OSError):  # Some cluster file systems are mounted without locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def unwritten_shards(folder: str) -> list[str] | None:
    """What the runs that began in a folder have yet to write; None if all of them came to their end."""
    records = Path(folder, _RECORDS)
    if not (plans := _plans(records)):
        return None
    written = set(_names_in(records))
    return sorted({name for planned in plans.values() for name in planned if f"{name}.json" not in written})


def _plans(records: Path) -> dict[Path, list[str]]:
    plans = {records / name: _load(records / name) for name in _names_in(records) if name.startswith(_PLAN)}
    return {path: planned for path, planned in plans.items() if isinstance(planned, list)}


def _difference(name: str, before: Any, now: Any) -> str:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in {**before, **now}:
            if before.get(key) != now.get(key):
                return _difference(f"{name}.{key}".lstrip("."), before.get(key), now.get(key))
    return f"{name or 'the record'} was {before!r:.200} and is now {now!r:.200}"


def _names_in(folder: Path) -> list[str]:
    return os.listdir(folder) if folder.is_dir() else []


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _save(path: Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")
