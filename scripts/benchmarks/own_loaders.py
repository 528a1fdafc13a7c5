"""Our loader, and the limit that reading and decoding put on any that decodes with libjpeg-turbo."""

from __future__ import annotations

import itertools
import queue
import threading
from collections.abc import Iterator
from typing import Any

from benchmarks.setting import DataSet, Setting, load_tokenizer
from flamingo_data import Sample, Skip
from flamingo_data.common.limits import Limits
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.media.decoding import Bytes, Pixels, decode_image
from flamingo_data.media.transform import ImageTransform
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext


def default(setting: Setting, data: DataSet) -> Iterator[Any]:
    with setting.loader(data) as loader:
        yield from loader


class _DecodeOnly(ImageTransform):
    def __init__(self) -> None:
        pass

    def load(self, data: Bytes, limits: Limits, flip: bool = False) -> Pixels:
        return decode_image(data, limits).pixels


def _decode(sample: Sample) -> object:
    return decode_image(sample.member(IMAGE_SUFFIXES, "no_image"), sample.limits)


def decode_only(setting: Setting, data: DataSet) -> Iterator[Any]:
    """Threads that read in order and decode. Documents are also matched and tokenised, to know which images count."""
    task: Any = make_task("mmc4", TaskContext(load_tokenizer(setting.tokenizer)))
    task.format.aspect.transform = _DecodeOnly()
    decode = task.prepare if data.kind == "mmc4" else _decode
    counted: queue.SimpleQueue[int] = queue.SimpleQueue()
    stop = threading.Event()

    def work(first: int) -> None:
        shards, count = TarSource(data.shards), 0
        for shard in itertools.count(first):
            for record in shards.read(shard % len(shards), 0, ReadContext()):
                if stop.is_set():
                    return
                try:
                    decode(Sample(record.key, record.read()))
                except Skip:
                    continue
                if (count := count + 1) % data.batch_size == 0:
                    counted.put(count)

    threads = [threading.Thread(target=work, args=(number,)) for number in range(setting.workers)]
    for thread in threads:
        thread.start()
    try:
        while counted.get(timeout=60):
            yield [range(data.batch_size)]
    finally:
        stop.set()
        for thread in threads:
            thread.join()
