"""The loaders that `validate --deep` and `preview` look at: one rank, in this process, that saves nothing."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from flamingo_data.common.checks import as_list
from flamingo_data.common.media_types import IMAGE_SUFFIXES
from flamingo_data.config.files import read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.processors import TokenizerConfig
from flamingo_data.documents.vocabulary import REJECTED
from flamingo_data.errors import ConfigError, MissingTokenizerError, ShardError, Skip
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.sources.source import Source
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.stats import logger
from flamingo_data.task import Sample
from flamingo_data.text.encoder import END_OF_CHUNK, IMAGE
from flamingo_data.tools.saved_states import read_states
from flamingo_data.tools.validate.subjects import Subject

_OPENFLAMINGOS_TOKENS = {"special_tokens": [END_OF_CHUNK, IMAGE], "pad_token": "<PAD>"}
_TASK_BY_FIELD = {
    "text_list": "mmc4",
    "is_gpt": "mmc4",
    **dict.fromkeys(REJECTED, "preference"),
    "conversations": "conversation",
    "messages": "conversation",
    "texts": "interleaved",
}
_SAMPLES_TO_GUESS_FROM = _SHARDS_TO_GUESS_FROM = 10


def trial_loader(subject: Subject, tokenizer: str | None) -> Loader:
    """A loader for `validate --deep`: a single rank with an endless epoch. It counts errors instead of raising."""
    config = subject.config.changed(
        rank=0, world_size=1, lanes=None, batches_per_epoch=sys.maxsize, epoch_mode="continue", equal_steps=False
    )
    if not subject.is_config:
        task = config.task or _guess_task(subject.sources[0].shards)
        config = config.changed(task=task, batch_size=config.batch_size or 32)
    return _loader(config.changed(on_shard_error="skip", on_task_error="skip"), tokenizer)


class PreviewStart(NamedTuple):
    """Where a preview begins."""

    state: str | None = None
    #: What `loader.step` was once the first batch to show had been received.
    step: int | None = None
    rank: int | None = None


def preview_loader(
    path: str, batches: int, seed: int | None, tokenizer: str | None, image_processor: str | None, start: PreviewStart
) -> Loader:
    """A loader for `preview`, at the batch that `start` names.

    It is the state's or the config's own rank, or else rank 0 of the smallest world size that fits the config's
    lanes. A launcher's variables are ignored.
    """
    config, states = LoaderConfig.of(read_config(path), path), read_states(start.state) if start.state else []
    rank, world_size = config.rank or 0, config.world_size or _fewest_ranks(config)
    batches += start.step or 0
    if states:
        lanes, batches = states[0]["lanes"], states[0]["epoch_length"]
        rank, world_size = min(map(int, lanes)), states[0]["num_lanes"] // len(lanes)
    config = config.changed(
        rank=rank if start.rank is None else start.rank,
        world_size=world_size,
        batches_per_epoch=None if config.is_one_pass else config.batches_per_epoch or batches,
        seed=config.seed if seed is None else seed,
        image_processor=image_processor or config.image_processor,
    )
    loader = _loader(config, tokenizer)
    if states:
        loader.load_state_dict(states)
    if start.step:
        if start.step <= loader.step:
            raise ConfigError(
                f"The state was saved after step {loader.step:,}. Pass a later --step, or an earlier state."
            )
        loader.skip(start.step - 1 - loader.step)
    return loader


@contextmanager
def without_warnings() -> Iterator[None]:
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def _loader(config: LoaderConfig, tokenizer: str | None) -> Loader:
    if tokenizer:
        tokens = dict(config.tokenizer) if isinstance(config.tokenizer, TokenizerConfig) else _OPENFLAMINGOS_TOKENS
        config = config.changed(tokenizer={**tokens, "name": tokenizer})
    config = config.changed(workers=0, processes=None, state_dir=None, pin_memory=False)  # None changes a batch.
    try:
        return LoaderControl.build(config, is_alone=True)
    except MissingTokenizerError:
        raise ConfigError("The task needs a tokenizer. Pass --tokenizer with a folder or a hub name.") from None


def _fewest_ranks(config: LoaderConfig) -> int:
    """A config for a cluster may have more lanes than one rank's batch can draw from."""
    lanes, rows = config.lanes, config.batch_size
    return lanes // math.gcd(lanes, rows) if lanes and rows and not config.evaluate else 1


def _guess_task(shards: Source) -> str:
    for shard in range(min(len(shards), _SHARDS_TO_GUESS_FROM)):
        with suppress(ShardError), closing(shards.read(shard, 0, ReadContext())) as records:
            for record in islice(records, _SAMPLES_TO_GUESS_FROM):
                sample, fields = Sample(record.key, record.read()), None
                with suppress(Skip):
                    fields = sample.json()
                for field, task in _TASK_BY_FIELD.items():
                    if isinstance(fields, dict) and field in fields:
                        has_turns = field == "texts" and any(isinstance(each, dict) for each in as_list(fields[field]))
                        return "conversation" if has_turns else task
                if "txt" in sample and any(suffix in sample for suffix in IMAGE_SUFFIXES):
                    return "caption"
    raise ConfigError(f"Cannot tell the task from the first samples of {shards.label(0)}. Pass --task, or a config.")
