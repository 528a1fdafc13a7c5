"""Makes one output shard from one input shard. Nothing here knows where it runs, so the bytes are the same anywhere."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from flamingo_data.checkpoints import dtype_name
from flamingo_data.errors import BadSample, FlamingoDataError, ShardError, Skip, TaskError
from flamingo_data.limits import Limits
from flamingo_data.randomness import hash64
from flamingo_data.sources.records import Record
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.spec import SourceSpec
from flamingo_data.stream.stats import Tally
from flamingo_data.task import TaskInput, run_task
from flamingo_data.tasks.features import stored
from flamingo_data.text.embedding import TextEmbedder
from flamingo_data.tools.features.clips import Captioned
from flamingo_data.tools.features.visual import VisualEncoder
from flamingo_data.tools.writing.receipts import OF_A_SHARD
from flamingo_data.tools.writing.writer import RawSample


@dataclass(frozen=True)
class Extraction:
    """It is pickled to reach each worker, where its encoders load on first use."""

    #: Its task is a `ClipReader`.
    source: SourceSpec
    visual: VisualEncoder
    text: TextEmbedder
    limits: Limits
    seed: int
    batch_size: int
    decode_threads: int
    cpu_threads: int

    def settings(self) -> dict[str, Any]:
        """What all shards in one folder must share. Batch size and device change only rounding, so they may differ."""
        return {
            "features": stored.FORMAT_VERSION,
            "members": self.source.members,
            "clips": self.source.task.options(),
            "visual_encoder": self.visual.settings(),
            "text_encoder": self.text.settings(),
            "dtype": dtype_name(self.text.dtype),
            "seed": self.seed,
        }

    def samples(self, shard: int, tally: Tally) -> Generator[RawSample, None, None]:
        label, previous_key = self.source.shards.label(shard), None
        with _torch_threads(self.cpu_threads), closing(self._items(shard, tally)) as items:
            torch.manual_seed(hash64(self.seed))
            self.visual.load()
            self.text.load()
            while batch := list(itertools.islice(items, self.batch_size)):
                for item, features in zip(batch, self._encode(batch, shard)):
                    try:
                        if item.key == previous_key:
                            raise BadSample("duplicate_key", "the sample before it has the same key")
                        stored.check_values(features)
                    except Skip as skip:
                        tally.skip(skip, label, item.key)
                    else:
                        previous_key = item.key
                        yield item.key, stored.pack(features)

    def _items(self, shard: int, tally: Tally) -> Generator[Captioned, None, None]:
        """Usable samples in order. Threads decode the next ones while the encoders work."""
        with ThreadPoolExecutor(self.decode_threads) as pool, closing(self._records(shard, tally)) as records:
            started = ((record.key, pool.submit(self._decode, shard, record)) for record in records)
            ahead = deque(itertools.islice(started, self.batch_size + self.decode_threads))
            while ahead:
                key, future = ahead.popleft()
                ahead.extend(itertools.islice(started, 1))
                result = future.result()
                if isinstance(result, Skip):
                    tally.skip(result, self.source.shards.label(shard), key)
                else:
                    yield result

    def _records(self, shard: int, tally: Tally) -> Generator[Record, None, None]:
        try:
            yield from self.source.shards.read(shard, 0, ReadContext(self.limits))
        except ShardError as fault:
            tally.skip(Skip(OF_A_SHARD + fault.reason, fault.detail), self.source.shards.label(shard), "")

    def _decode(self, shard: int, record: Record) -> Captioned | Skip:
        given = [TaskInput(record, self.source.shards.label(shard), f"{self.seed}/{shard}/{record.key}")]
        task, members = self.source.task, self.source.members
        [(clip, *_)] = run_task(task, given, members=members, limits=self.limits, training=True, skip_errors=False)
        if isinstance(clip, FlamingoDataError):
            raise clip
        if isinstance(clip, Skip):
            return clip
        text = self.text.clean(clip.caption)
        return clip._replace(caption=text) if text.strip() else Skip("empty_caption", "cleaning left nothing of it")

    def _encode(self, batch: list[Captioned], shard: int) -> list[stored.Features]:
        torch.manual_seed(hash64(self.seed, shard, batch[0].key))  # For a user's encoder that samples.
        try:
            latents = self._latents(batch)
            embeddings, lengths = self.text.embed([self.text.tokenize(item.caption) for item in batch])
            texts = [rows[:length].cpu() for rows, length in zip(embeddings, lengths.tolist())]
        except FlamingoDataError:
            raise
        except Exception as cause:
            shapes = ", ".join(sorted({str(item.pixels.shape) for item in batch}))
            raise TaskError(
                f"An encoder failed on sample {batch[0].key!r} of {self.source.shards.label(shard)}, given pixels of "
                f"shape {shapes}: {type(cause).__name__}: {cause}. Check that the frames and size under 'clips' suit "
                "it; if memory ran out, lower batch_size. Finished shards are kept."
            ) from cause
        made_by = {
            "dtype": dtype_name(self.text.dtype),
            "visual_encoder": self.visual.label,
            "text_encoder": self.text.checkpoint.label,
            "cleaning": self.text.cleaning,
        }
        return [
            stored.Features(latent, text, self.text.max_length, {**made_by, "text": item.caption, **item.metadata})
            for item, latent, text in zip(batch, latents, texts)
        ]

    def _latents(self, batch: list[Captioned]) -> list[torch.Tensor]:
        """Clips of one shape are encoded together."""
        places: dict[tuple[int, ...], list[int]] = {}
        for place, item in enumerate(batch):
            places.setdefault(item.pixels.shape, []).append(place)
        latents: dict[int, torch.Tensor] = {}
        for group in places.values():
            pixels = torch.from_numpy(np.stack([batch[place].pixels for place in group]))
            latents.update(zip(group, self.visual(pixels).to("cpu", self.text.dtype)))
        return [latents[place] for place in range(len(batch))]


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """Rounding on a CPU depends on the number of threads, and torchrun and Dask each choose their own."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
