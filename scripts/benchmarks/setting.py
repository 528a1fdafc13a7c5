"""What every part of the benchmark is given: the data, and OpenFlamingo's recipe for loading it."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import psutil

from flamingo_data.common.limits import MB, Limits
from flamingo_data.sources.patterns import expand_shards

Rows = list[dict[str, Any]]
SIDE = 224


@dataclass(frozen=True)
class DataSet:
    name: str
    kind: str
    shards: list[str]

    @classmethod
    def of(cls, kind: str, pattern: str) -> DataSet:
        shards = expand_shards(pattern, Limits())
        return cls(os.path.basename(os.path.dirname(shards[0])), kind, shards)

    @property
    def batch_size(self) -> int:
        return 32 if self.kind == "mmc4" else 64

    def pairs(self, count: int) -> list[tuple[bytes, bytes]]:
        """The first images that decode, with their captions."""
        from flamingo_data import Loader, Sample, Task
        from flamingo_data.common.media_types import IMAGE_SUFFIXES

        class Pairs(Task):
            def prepare(self, sample: Sample) -> tuple[bytes, bytes]:
                sample.image()
                return sample.member(IMAGE_SUFFIXES, "no_image"), sample.text().encode()

            def collate(self, examples: list[Any]) -> Any:
                return examples

        return next(iter(Loader(task=Pairs(), sources=self.shards, batch_size=count, evaluate=True, workers=0)))

    def repeated(self, times: int, folder: Path) -> DataSet:
        """The same shards under more names."""
        folder.mkdir(parents=True, exist_ok=True)
        links = [folder / f"{number:05d}.tar" for number in range(times * len(self.shards))]
        for link, shard in zip(links, self.shards * times):
            link.unlink(missing_ok=True)
            link.symlink_to(shard)
        return DataSet(f"{self.name} x{times}", self.kind, list(map(str, links)))


@dataclass(frozen=True)
class Setting:
    sets: list[DataSet]
    contenders: list[str]
    peers: Path
    scratch: Path
    tokenizer: str
    workers: int
    rounds: int
    seconds: float
    soak_seconds: float
    #: Which kinds the part `chats` measures.
    chats: list[str]
    #: How many members the part `archives` indexes, and in which kinds of file.
    members: int
    indexed: list[str]

    def args(self, data: DataSet, **changes: Any) -> SimpleNamespace:
        values = {"workers": self.workers, "seed": 0, "rank": 0, "world_size": 1, "dataset_resampled": True}
        recipe = {"mmc4_textsim_threshold": 0.24, "mmc4_min_num_images": 1, "mmc4_max_num_images": 6}
        args = SimpleNamespace(**values, **recipe)
        for name in ("laion", "mmc4"):
            setattr(args, f"{name}_shards", "::".join(data.shards))
            setattr(args, f"batch_size_{name}", data.batch_size)
            setattr(args, f"train_num_samples_{name}", 10**9)
        vars(args).update(changes)
        return args

    def loader(self, data: DataSet, **changes: Any) -> Any:
        """Ours, with default settings but for `changes`."""
        from flamingo_data import get_data

        return get_data(self.args(data, **changes), processor(), load_tokenizer(self.tokenizer), data.kind).dataloader


@cache
def processor() -> Any:
    import open_clip

    return open_clip.image_transform(SIDE, is_train=False)


@cache
def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endofchunk|>", "<image>"], "pad_token": "<PAD>"})
    return tokenizer


def process_tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def cpu_seconds() -> float:
    """Of this process and its living descendants."""
    return sum(sum(process.cpu_times()[:2]) for process in process_tree())


def memory_mb() -> float:
    """Of this process and its descendants, with shared pages counted once."""
    total = 0
    for process in process_tree():
        try:
            memory = process.memory_full_info()
        except psutil.NoSuchProcess:
            continue
        total += getattr(memory, "pss", memory.uss)
    return total / MB
