"""Makes one output shard from one input shard. Nothing here knows where it runs, so the bytes are the same anywhere."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from flamingo_data.common.limits import Limits
from flamingo_data.common.model_folders import dtype_name
from flamingo_data.common.randomness import hash64
from flamingo_data.errors import BadSample, FlamingoDataError, ShardError, Skip, TaskError
from flamingo_data.sources.records import Record
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.running import TaskInput, run_task
from flamingo_data.stream.spec import SourceSpec
from flamingo_data.stream.stats import Stats
from flamingo_data.task import Task
from flamingo_data.tasks.features import stored
from flamingo_data.text.embedding import TextEmbedder
from flamingo_data.tools.features.clips import Captioned, ClipReader
from flamingo_data.tools.features.inputs import Inputs, Span, fetch_and_sum
from flamingo_data.tools.features.visual import Latents, VisualEncoder
from flamingo_data.tools.writing.receipts import OF_A_CAPTION, OF_A_SHARD
from flamingo_data.tools.writing.writer import RawSample

_LEAST_SAMPLES = 8
_MOST_SPANS = 256


class _DecodedClip(NamedTuple):
    span: Span
    clip: Captioned


@dataclass(frozen=True)
class Extraction:
    """A source and the encoders to run on it. It is pickled to each worker, where the encoders load on first use."""

    #: Its task is a `ClipReader`.
    source: SourceSpec
    visual: VisualEncoder
    #: None stores latents alone.
    text: TextEmbedder | None
    dtype: torch.dtype
    empty_prompt: bool
    limits: Limits
    seed: int
    batch_size: int
    decode_threads: int
    cpu_threads: int

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.source.shards, self.limits)

    def settings(self) -> dict[str, Any]:
        """What all shards in one folder must share. Batch size and device change only rounding, so they may differ."""
        return {
            "features": stored.FORMAT_VERSION,
            **{key: value for key, value in self.source.curation.fingerprint().items() if key != "ignore"},
            "members": self.source.curation.members,
            "clips": self.source.task.options(),
            "visual_encoder": self.visual.settings(),
            "text_encoder": self.text and self.text.settings(),
            "dtype": dtype_name(self.dtype),
            "seed": self.seed,
            **({} if self.empty_prompt else {"empty_prompt": False}),
        }

    def load(self, commits: Mapping[str, str]) -> dict[str, str]:
        """Load the encoders, those from the hub at these commits. Return the commits of all that come from there."""
        checkpoints = [*self.visual.checkpoints(), *(self.text.checkpoints() if self.text else [])]
        checkpoints = [each for each in checkpoints if each.is_on_hub]
        for each in checkpoints:
            each.commit = each.commit or commits.get(each.identity())
        with _torch_threads(self.cpu_threads):
            self._load()
        for each in checkpoints:
            each.commit = each.loaded_commit()
        return {each.identity(): each.commit for each in checkpoints if each.commit}

    def _load(self) -> None:
        torch.manual_seed(hash64(self.seed))
        self.visual.load()
        if self.text:
            self.text.load()

    def spans(self, shard: int) -> list[Span]:
        """Ranges of a few batches each. No batch crosses one, so the bytes do not depend on who encodes which."""
        source, reading, count = self.source.shards, ReadContext(self.limits), max(_LEAST_SAMPLES, 4 * self.batch_size)
        with suppress(ShardError):  # Reading it will report that.
            if size := source.size(shard, reading):
                with closing(source.read(shard, 0, reading)) as records:
                    first_span = next((record.offset for record in itertools.islice(records, count, None)), size)
                step = max(first_span, source.grain(shard, reading))
                step *= math.ceil(size / step / _MOST_SPANS)
                if step < size:
                    return [(start, min(start + step, size)) for start in range(0, size, step)]
        return [None]

    def samples(
        self, shard: int, stats: Stats, sums: list[int], spans: Sequence[Span] = ()
    ) -> Generator[RawSample, None, None]:
        """Of these spans, or of the whole shard. `sums` gains the checksum of each record that is read."""
        with closing(self._samples(shard, stats, sums, spans or self.spans(shard))) as samples:
            yield from without_repeats(samples, stats, self.source.shards.label(shard))

    def _samples(
        self, shard: int, stats: Stats, sums: list[int], spans: Sequence[Span]
    ) -> Generator[RawSample, None, None]:
        with _torch_threads(self.cpu_threads):
            self._load()
            reader = cast(ClipReader, self.source.task).fitted_to(self.visual.compression())
            with closing(self._items(reader, shard, spans, stats, sums)) as items:
                for batch in _batches(items, self.batch_size):
                    for item, features in zip(batch, self._encode(batch, shard)):
                        try:
                            stored.check_values(features)
                        except Skip as skip:
                            stats.skip(skip, self.source.shards.label(shard), item.key)
                        else:
                            self._count_cut(item, shard, stats)
                            yield item.key, stored.pack(features)

    def _items(
        self, reader: Task, shard: int, spans: Sequence[Span], stats: Stats, sums: list[int]
    ) -> Generator[_DecodedClip, None, None]:
        """Usable samples in order. Threads decode the next ones while the encoders work."""
        with ThreadPoolExecutor(self.decode_threads) as pool, closing(self._records(shard, spans, stats)) as records:
            decode = partial(self._decode, reader, shard, sums)
            started = ((span, record.key, pool.submit(decode, record)) for span, record in records)
            ahead = deque(itertools.islice(started, self.batch_size + self.decode_threads))
            while ahead:
                span, key, future = ahead.popleft()
                ahead.extend(itertools.islice(started, 1))
                result = future.result()
                if isinstance(result, Skip):
                    stats.skip(result, self.source.shards.label(shard), key)
                else:
                    yield _DecodedClip(span, result)

    def _records(self, shard: int, spans: Sequence[Span], stats: Stats) -> Generator[tuple[Span, Record], None, None]:
        for span in spans:
            try:
                with closing(self.inputs.records(shard, span)) as records:
                    yield from ((span, record) for record in records)
            except ShardError as error:
                stats.skip(Skip(OF_A_SHARD + error.reason, error.detail), self.source.shards.label(shard), "")

    def _decode(self, task: Task, shard: int, sums: list[int], record: Record) -> Captioned | Skip:
        sums.append(fetch_and_sum(record))
        given = [TaskInput(record, self.source.shards.label(shard), f"{self.seed}/{shard}/{record.key}")]
        curation = self.source.curation
        [(clip, *_)] = run_task(task, given, curation=curation, limits=self.limits, training=True, skip_errors=False)
        if isinstance(clip, FlamingoDataError):
            raise clip
        if isinstance(clip, Skip) or not self.text:
            return clip
        text = self.text.clean(clip.caption)
        return clip._replace(caption=text) if text.strip() else Skip("empty_caption", "cleaning left nothing of it")

    def _count_cut(self, item: Captioned, shard: int, stats: Stats) -> None:
        if not self.text:
            return
        encoder, _ = self.text.load()
        [(_, is_cut)] = encoder.encode_cut([item.caption], self.text.max_length)
        if is_cut:
            detail = f"it has more tokens than text_encoder.max_length, {self.text.max_length}"
            stats.skip(Skip(OF_A_CAPTION + "truncated", detail), self.source.shards.label(shard), item.key)

    def _encode(self, batch: list[Captioned], shard: int) -> list[stored.Features]:
        torch.manual_seed(hash64(self.seed, shard, batch[0].key))  # For a user's encoder that samples.
        try:
            latents = self._latents(batch)
            texts = _embedded(self.text, [item.caption for item in batch]) if self.text else None
            empty = self._empty_embedding
        except FlamingoDataError:
            raise
        except Exception as cause:
            shapes = ", ".join(sorted({str(item.pixels.shape) for item in batch}))
            raise TaskError(
                f"An encoder failed on sample {batch[0].key!r} of {self.source.shards.label(shard)}, given pixels of "
                f"shape {shapes}: {type(cause).__name__}: {cause}. Check that the frames and size under 'clips' suit "
                "it; if memory ran out, lower batch_size. Finished shards are kept."
            ) from cause
        made_by: dict[str, Any] = {"dtype": dtype_name(self.dtype), "visual_encoder": self.visual.label}
        made_by["text_encoder"] = self.text and self.text.checkpoint.label
        if self.text:
            made_by.update(cleaning=self.text.cleaning, mask_padding=self.text.mask_padding)
        records = [{**made_by, "text": item.caption, **item.metadata} for item in batch]
        max_length = self.text.max_length if self.text else 0
        return [
            stored.Features(latent, texts[row] if texts else None, max_length, records[row], std, scaling, empty)
            for row, (latent, std, scaling) in enumerate(latents)
        ]

    @cached_property
    def _empty_embedding(self) -> torch.Tensor | None:
        if not (self.text and self.empty_prompt):
            return None
        if self.text.mask_padding and not self.text.tokenize(""):
            # With no end token all is padding, which is zeros. One row of it keeps attention from an empty mask.
            return torch.zeros(1, self.text.embed([]).values.shape[2], dtype=self.dtype)
        return _embedded(self.text, [""])[0]

    def _latents(self, batch: list[Captioned]) -> list[Latents]:
        """One for each clip, without a batch axis. Clips of one shape are encoded together."""
        places: dict[tuple[int, ...], list[int]] = {}
        for place, item in enumerate(batch):
            places.setdefault(item.pixels.shape, []).append(place)
        latents: dict[int, Latents] = {}
        for group in places.values():
            values, std, scaling = self.visual(torch.from_numpy(np.stack([batch[place].pixels for place in group])))
            for row, place in enumerate(group):
                own_std = None if std is None else std[row].to("cpu", self.dtype)
                latents[place] = Latents(values[row].to("cpu", self.dtype), own_std, scaling)
        return [latents[place] for place in range(len(batch))]


def without_repeats(samples: Iterable[RawSample], stats: Stats, label: str) -> Iterator[RawSample]:
    """Neighbours with one key would read back as one sample."""
    previous_key = None
    for key, members in samples:
        if key == previous_key:
            stats.skip(BadSample("duplicate_key", "the sample before it has the same key"), label, key)
        else:
            yield key, members
        previous_key = key


def _embedded(text: TextEmbedder, captions: list[str]) -> list[torch.Tensor]:
    values, lengths = text.embed(list(map(text.tokenize, captions)))
    return [(rows[:length] if text.mask_padding else rows).cpu() for rows, length in zip(values, lengths.tolist())]


def _batches(items: Iterable[_DecodedClip], size: int) -> Iterator[list[Captioned]]:
    for _, of_one_span in itertools.groupby(items, attrgetter("span")):
        while batch := [each.clip for each in itertools.islice(of_one_span, size)]:
            yield batch


@contextmanager
def _torch_threads(count: int) -> Iterator[None]:
    """Rounding on a CPU depends on the number of threads, and torchrun and Dask each choose their own."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
