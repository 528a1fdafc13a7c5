"""Shards of random bytes, and a loader whose batches show any byte that went wrong on the way."""

import json
import random
import zlib

from flamingo_data import Loader, Task
from flamingo_data.stores import retries
from tests.support.shards import write_shards


class Checksums(Task):
    def prepare(self, sample):
        return sample.key, zlib.crc32(b"".join(sample.values())), sample.random("draw")

    def collate(self, examples):
        return list(examples)


def noise_shards(folder, sizes=(24, 24, 24, 24), member_bytes=20_000):
    return write_shards(folder, sizes, lambda n: {"bin": random.Random(n).randbytes(member_bytes + n), "txt": str(n)})


def checksum_loader(shards, **options):
    """By default an epoch is a little more than one pass over `noise_shards`."""
    defaults = {"batch_size": 4, "batches_per_epoch": 26, "window_samples": 5, "workers": 0}
    return Loader(sources=[{"shards": shards}], task=Checksums(), **{**defaults, **options})


def read_epoch(shards, state=None, **options):
    """The batches of one epoch, and its statistics."""
    with checksum_loader(shards, **options) as loader:
        if state:
            loader.load_state_dict(state)
        return list(loader), loader.stats()


def read_keys(shards, **options):
    """The keys of one pass in the order of the data, and its statistics."""
    batches, stats = read_epoch(shards, evaluate=True, **options)
    return [key for batch in batches for key, _, _ in batch], stats


def shorten_back_off(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_BACK_OFF_SECONDS", 0.01)
    monkeypatch.setattr(retries, "_LONGEST_BACK_OFF_SECONDS", 0.1)


def state_after(steps, shards, **options):
    with checksum_loader(shards, **options) as loader:
        for _ in zip(range(steps), loader):
            pass
        return json.loads(json.dumps(loader.state_dict()))
