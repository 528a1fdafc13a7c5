"""A task with no images, for tests of the stream itself, and ways to compare batches."""

import numpy as np
import torch

from flamingo_data import Loader, Skip, Task
from tests.support.shards import write_shards


class Numbers(Task):
    """Gives each sample's number and a random draw. Samples whose text is "bad" are skipped."""

    def prepare(self, sample):
        if sample.text().startswith("bad"):
            return Skip("bad")
        return int(sample.key), sample.random("draw")

    def collate(self, examples):
        return list(examples)


def number_shards(folder, sizes, is_bad=lambda number: False):
    return write_shards(folder, sizes, lambda n: {"txt": ("bad" if is_bad(n) else "good") + "." * (n % 7 * 10)})


def number_loader(shards, **options):
    sources = [{"shards": shards}] if isinstance(shards, str) else shards
    defaults = {"task": Numbers(), "batch_size": 4, "batches_per_epoch": 5, "workers": 0}
    return Loader(sources=sources, **{**defaults, **options})


def numbers(batches):
    return [number for batch in batches for number, _ in batch]


def take(loader, count):
    """The next `count` batches, going on into later epochs."""
    batches = []
    while len(batches) < count:
        for batch in loader:
            batches.append(batch)
            if len(batches) == count:
                break
    return batches


def frozen(value):
    """A form of a batch that compares bit for bit with ==."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), tuple(value.shape), hash(np.asarray(value).tobytes())
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    return [frozen(item) for item in value] if isinstance(value, (list, tuple)) else value
