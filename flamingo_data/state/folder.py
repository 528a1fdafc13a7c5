"""A folder in which each rank keeps the states that end its epochs."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flamingo_data.common.files import atomic_write, decode_text
from flamingo_data.errors import StateError
from flamingo_data.order.layout import Layout


class StateDir:
    def __init__(self, path: str | os.PathLike[str], name: str) -> None:
        self._path, self._name = Path(path).expanduser().absolute(), name
        self._is_resumed = False
        self._run: dict[str, Any] = {}
        try:  # Now, and not at the end of the first epoch.
            self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._cannot_write(error) from None

    def claim(self, fingerprint: Mapping[str, Any], epoch_length: int | None, layout: Layout) -> None:
        """Refuse a new run at its first batch if the folder holds another's states."""
        if not self._run:
            run = {"fingerprint": fingerprint, "global_batch": layout.global_batch, "num_lanes": layout.lanes}
            run.update({"epoch_length": epoch_length} if epoch_length else {})
            for file in self._path.glob(f"{self._name}-epoch00000-rank00000-of-[0-9]*[0-9].json"):
                self._check_owner(file, run)
            self._run = run

    def take_over(self) -> None:
        """Allow overwriting the folder's states. A resumed run may have other settings, and repeats some epochs."""
        self._is_resumed = True

    def save(self, state: dict[str, Any], layout: Layout) -> None:
        path = self._file(state["epoch"], layout.rank, layout.world_size)
        if path.exists():  # Two loaders that began together have both found the folder empty.
            self._check_owner(path, self._run)
        try:
            with atomic_write(path) as file:
                file.write(json.dumps(state).encode())
        except OSError as error:
            raise self._cannot_write(error) from None

    def load(self, epoch: int, layout: Layout, of_all_ranks: bool = False) -> list[Any]:
        """The states that end `epoch`: this rank's own, or all from another world size, whichever is newer."""
        ranks = range(layout.world_size) if of_all_ranks else [layout.rank]
        choices = [[self._file(epoch, rank, layout.world_size) for rank in ranks]]
        for first in self._path.glob(f"{self._name}-epoch{epoch:05d}-rank00000-of-[0-9]*[0-9].json"):
            if (world_size := int(first.stem.rpartition("-")[2])) != layout.world_size:
                choices.append([self._file(epoch, rank, world_size) for rank in range(world_size)])
        complete = [files for files in choices if all(file.exists() for file in files)]
        if not complete:
            missing = next(file for file in choices[0] if not file.exists())
            raise StateError(
                f"Cannot start epoch {epoch + 1}: the state that ends epoch {epoch} is missing; it would be "
                f"{missing}. Resume from an earlier epoch, point at the run's own state folder, or unset the "
                "state folder to start a new order."
            )
        return [_read(file) for file in max(complete, key=lambda files: files[0].stat().st_mtime_ns)]

    def _check_owner(self, file: Path, run: Mapping[str, Any]) -> None:
        if self._is_resumed:
            return
        saved = _read(file)
        if key := next((key for key, value in run.items() if saved.get(key) != value), None):
            what = "data or settings" if key == "fingerprint" else key
            raise StateError(
                f"{file} is the state of another loader, which differs in its {what}. Give each loader and each run "
                "a state folder of its own, or empty this one to start over."
            )

    def _file(self, epoch: int, rank: int, world_size: int) -> Path:
        return self._path / f"{self._name}-epoch{epoch:05d}-rank{rank:05d}-of-{world_size:05d}.json"

    def _cannot_write(self, error: OSError) -> StateError:
        return StateError(f"Cannot save the loader's state in {self._path}: {error.strerror}. Choose another folder.")


def _read(file: Path) -> Any:
    try:
        return json.loads(decode_text(file.read_bytes()))
    except (OSError, ValueError) as error:
        raise StateError(f"Cannot read the state {file}: {error}. Resume from an earlier epoch.") from None
