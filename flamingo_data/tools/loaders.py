"""The loaders that `validate --deep` and `preview` look at: one rank, in this process, that saves nothing."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

from flamingo_data.common.limits import Limits
from flamingo_data.config.files import read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.curation import Curation
from flamingo_data.errors import ConfigError, MissingTokenizerError, ShardError
from flamingo_data.loader import Loader, LoaderControl
from flamingo_data.sources.records import Record
from flamingo_data.sources.sizes import INFO_FILE
from flamingo_data.sources.source import Source
from flamingo_data.stores.locations import name_of
from flamingo_data.stores.streams import ReadContext
from flamingo_data.stream.stats import logger
from flamingo_data.tools.configs import ModelNames, inspected_keys, names_a_config
from flamingo_data.tools.inspect.inspection import is_shard
from flamingo_data.tools.readers import best_trial, try_every_reader
from flamingo_data.tools.saved_states import read_states
from flamingo_data.tools.validate.subjects import Subject

_RECORDS_TO_TELL_BY = _SHARDS_TO_TELL_BY = 10


def trial_loader(subject: Subject) -> Loader:
    """A loader for `validate --deep`: a single rank with an endless epoch. It counts errors instead of raising."""
    config = subject.config.changed(
        rank=0,
        world_size=1,
        lanes=None,
        batches_per_epoch=sys.maxsize,
        epoch_mode="continue",
        equal_steps=False,
        sources=[source.model_copy(update={"repeat": 1}) for source in subject.config.sources],
    )
    if not subject.is_config:
        has_tasks = config.task or all(source.task for source in config.sources)
        task = config.task if has_tasks else _told_task(subject.sources[0].shards, config.limits)
        config = config.changed(task=task, batch_size=config.batch_size or (4 if config.processor else 32))
    return _loader(config.changed(on_shard_error="skip", on_task_error="skip"))


class PreviewStart(NamedTuple):
    """Where a preview begins."""

    state: str | None = None
    #: What `loader.step` was once the first batch to show had been received.
    step: int | None = None
    rank: int | None = None


def preview_loader(
    path: str, batches: int, seed: int | None, model: ModelNames, image_processor: str | None, start: PreviewStart
) -> Loader:
    """A loader for `preview`, at the batch that `start` names.

    It is the state's or the config's own rank, or else rank 0 of the smallest world size that fits the config's
    lanes. A launcher's variables are ignored.
    """
    is_config = names_a_config(path) or (os.path.isfile(path) and not is_shard(path) and name_of(path) != INFO_FILE)
    config = (
        model.applied(LoaderConfig.of(read_config(path), path))
        if is_config
        else LoaderConfig.of(inspected_keys(path, model))
    )
    states = read_states(start.state) if start.state else []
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
    loader = _loader(config)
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


def _loader(config: LoaderConfig) -> Loader:
    config = config.changed(workers=0, processes=None, state_dir=None, pin_memory=False)  # None changes a batch.
    try:
        return LoaderControl.build(config, is_alone=True)
    except MissingTokenizerError:
        raise ConfigError(
            "The task needs a tokenizer or a processor. For a Hugging Face model, pass --processor with its folder or "
            "its name, such as HuggingFaceTB/SmolVLM-256M-Instruct. Pass --tokenizer for any other."
        ) from None


def _fewest_ranks(config: LoaderConfig) -> int:
    """A config for a cluster may have more lanes than one rank's batch can draw from."""
    lanes, rows = config.lanes, config.batch_size
    return lanes // math.gcd(lanes, rows) if lanes and rows and not config.evaluate else 1


def _told_task(shards: Source, limits: Limits) -> str:
    for shard in range(min(len(shards), _SHARDS_TO_TELL_BY)):
        records: list[Record] = []
        with suppress(ShardError), closing(shards.read(shard, 0, ReadContext(limits))) as found:
            records += islice(found, _RECORDS_TO_TELL_BY)
        if trial := best_trial(try_every_reader(records, Curation(), limits)):
            return trial.task
    raise ConfigError(f"Cannot tell the task from the first samples of {shards.label(0)}. Pass --task, or a config.")
