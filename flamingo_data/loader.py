"""`Loader`: epochs, state and statistics around a stream of batches. `LoaderControl` is its side for adapters."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NoReturn

import torch

from flamingo_data.batch import BatchInfo, with_info
from flamingo_data.common import checks
from flamingo_data.config.assembly import Assembly, assemble
from flamingo_data.config.files import Config, read_config
from flamingo_data.config.loader import LoaderConfig
from flamingo_data.config.remembered import with_saved_options
from flamingo_data.errors import ConfigError, MissingLanesError
from flamingo_data.order.layout import Layout
from flamingo_data.runtime.accumulation import Accumulation
from flamingo_data.runtime.agreement import Agreement
from flamingo_data.runtime.copies import WorkerCopies
from flamingo_data.runtime.equal_steps import EqualSteps
from flamingo_data.runtime.membership import NOT_A_DATASET, Membership
from flamingo_data.runtime.prefetcher import Prefetcher
from flamingo_data.state.epochs import Epochs
from flamingo_data.state.folder import StateDir
from flamingo_data.state.phases import Phase
from flamingo_data.state.positions import Position
from flamingo_data.stream.bottleneck import Bottleneck
from flamingo_data.stream.pipeline import PositionedBatch, Samples, StreamSpec
from flamingo_data.stream.spec import LoaderSpec
from flamingo_data.stream.stats import RunningStats, logger
from flamingo_data.tasks.survey import refuse_unused_content

_STATE_NAME = "loader"


class Loader:
    """Iterating gives one epoch of batches. docs/reference/config.md describes every keyword."""

    @checks.takes_keys_of(LoaderConfig)
    def __init__(self, **keys: Any) -> None:
        self._initialize(LoaderConfig.of(keys))

    def _initialize(self, config: LoaderConfig, state_name: str = _STATE_NAME, is_alone: bool = False) -> None:
        """Set up what lasts as long as this object does."""
        self._state_name, self._is_alone = state_name, is_alone
        self._statistics, self._bottleneck, self._has_warned = RunningStats(), Bottleneck(), False
        self._accumulation = Accumulation()
        self._configure(config)
        for source in () if is_alone else self._spec.sources:  # The tools report it in their own way.
            refuse_unused_content(source, config.limits)
        #: The tokenizer that was given, or the one that the config names.
        self.tokenizer = self._context.tokenizer
        #: The processor that was given, or the one that the config names.
        self.processor = self._context.processor

    def _configure(self, config: LoaderConfig) -> None:
        """Build the parts that depend on the config, and stand before the first batch."""
        assembly = _keeping_processors(assemble(config))
        self._given = assembly.config, assembly.run_state.fingerprint
        self._membership = Membership(config.rank, config.world_size, config.group)
        self._copies = WorkerCopies()
        folder = None if config.evaluate else config.state_dir
        self._state_dir = StateDir(folder, self._state_name) if folder else None
        self._prefetcher = Prefetcher(config.pin_memory and torch.cuda.is_available(), config.start_method)
        self._use(assembly)
        self._samples, self._rows, self._real_rows = Samples(), 0, 0

    def _use(self, assembly: Assembly) -> None:
        self._config, self._spec, self._context, self._run_state = assembly
        config = self._config
        self._epochs = Epochs(self._spec.epoch_length, self._spec.continues, self._spec.training)
        world_size = self._layout.world_size
        has_peers = world_size > 1 and not self._is_alone
        self._equal_steps = EqualSteps(config.group, world_size) if self._spec.fills and has_peers else None
        self._agreement = Agreement(self._run_state, compares_length=not config.batches_per_epoch)
        self._stated_length = 0

    @classmethod
    def from_config(cls, config: Config, tokenizer: Any = None, image_processor: Any = None, **changes: Any) -> Loader:
        """From a YAML file or a mapping. Arguments take the place of the config's keys."""
        given = {"tokenizer": tokenizer, "image_processor": image_processor}
        keys = {**read_config(config), **{name: value for name, value in given.items() if value is not None}, **changes}
        return checks.call_with_options("the config" if isinstance(config, Mapping) else str(config), cls, keys)

    def __iter__(self) -> Iterator[Any]:
        """The rest of the current epoch, or the next epoch if that one is over."""
        finished = False
        while not finished:
            batch, finished = self._next()
            if batch is not None:
                handed = [batch]
                del batch  # Holding on to it would keep its memory from the pool for one step longer.
                yield handed.pop()

    def __len__(self) -> int:
        """Batches per epoch on each rank. A pass with equal steps is shorter if samples are skipped."""
        if length := self._spec.epoch_length or (self._spec.fills and self._steps_in_a_pass()):
            self._stated_length = length
            return length
        if self._spec.fills:
            raise TypeError("With packing or buckets a pass has no length: it ends with its data.")
        raise TypeError("An evaluation pass has no length: it ends with its data. With equal_steps it has one.")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError(NOT_A_DATASET)

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def epoch(self) -> int:
        return self._epochs.progress.epoch

    @property
    def batches_done(self) -> int:
        """Batches of the current epoch that were received, also those before a resume."""
        return self._epochs.progress.done

    @property
    def step(self) -> int:
        """Batches since the run began, also those before a resume or a change."""
        return self._epochs.progress.position.step

    @property
    def filler(self) -> list[bool]:
        """For each row of the last batch, whether it is only there for equal steps."""
        return [row >= self._real_rows for row in range(self._rows)]

    @property
    def data_parallel_group(self) -> Any:
        """The `group` that was given, or that a framework's adapter found. None stands for all processes."""
        return self._config.group

    def set_epoch(self, epoch: int) -> None:
        """The next epoch continues the stream; the current one starts again, unless its state was just loaded."""
        epoch, before = checks.validate(checks.NonNegative, epoch, "epoch"), self._epochs.progress
        if self._state_dir and epoch == before.epoch + 1 and before.done and not before.finished:
            self._state_dir.save(self.state_dict(), self._layout)  # The epoch was cut short, and ends here.
        self._copies.position_set()
        self._epochs.set(epoch)
        self._recover()

    def state_dict(self) -> dict[str, Any]:
        """Plain data that says where this rank stands after the last batch that it received."""
        self._recover()
        return self._run_state.encode(self._epochs.progress)

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Go on from this rank's state, or from the list of all ranks' states, which may be of another world size."""
        self._load(state)

    def skip(self, batches: int) -> None:
        """Go where so many batches would have led, also into later epochs. They are in no statistics."""
        dry = replace(self._spec, is_dry_run=True)
        for _ in range(checks.validate(checks.NonNegative, batches, "batches")):
            if self._advance(dry).batch is None and dry.training:  # A change has left nothing of that pass.
                self._advance(dry)
        if self._equal_steps:
            self._equal_steps.forget_filler()  # That of a skipped batch has no pixels.

    def trace(self) -> list[dict[str, Any]]:
        """The samples of the last batch, each with its `source`, `shard`, `key` and `row`."""
        sources = self._spec.sources
        return [
            {"source": sources[source].name, "shard": sources[source].shards.label(shard), "key": key, "row": row}
            | ({"filler": True} if row >= self._real_rows else {})
            for source, shard, key, row, *_ in self._samples
        ]

    def progress(self) -> dict[str, float]:
        """The passes that the run has made over each source, as far as this rank's lanes tell."""
        position, names = self._epochs.progress.position, [source.name for source in self._spec.sources]
        return dict(zip(names, self._run_state.passes_made(self._spec.seed, position)))

    def stats(self) -> dict[str, Any]:
        """Counts and timings of the batches that this object has delivered, and of what was skipped on the way."""
        return self._statistics.as_dict()

    def close(self) -> None:
        """Stop the worker processes now, instead of when the loader is collected. Iterating again starts others."""
        self._prefetcher.close()

    def normalize(self, images: torch.Tensor, num_images: torch.Tensor | None = None) -> torch.Tensor:
        """What `uint8_images` left undone, on the images' device. Given `num_images`, empty slots become zero."""
        if not self._context.uint8_images or images.dtype != torch.uint8:
            raise ConfigError("normalize() takes the uint8 images of a loader with uint8_images set.")
        if normalization := getattr(self._spec.collator, "normalization", None):
            return normalization(images)
        assert self._context.transform.recipe
        result = self._context.transform.recipe.normalization(images)
        if num_images is not None:
            counts = num_images.to(images.device, non_blocking=images.device.type != "cpu")
            empty = torch.arange(images.shape[1], device=images.device) >= counts[:, None]
            result.masked_fill_(empty.view(*empty.shape, *[1] * (images.ndim - 2)), 0)
        return result

    @property
    def _layout(self) -> Layout:
        return self._run_state.layout

    def _load(self, states: Any, any_layout: bool = False) -> None:
        """With `any_layout`, another world size or batch size needs no `on_change`."""
        config = with_saved_options(*self._given, states)
        if config is self._config:
            progress = self._run_state.load(states, any_layout)
        else:
            assembly = assemble(config)
            progress = assembly.run_state.load(states, any_layout)
            self._use(assembly)
        self._epochs.restore(progress)
        self._copies.position_set()
        if self._state_dir:
            self._state_dir.take_over()
        self._samples, self._rows = [], 0

    def _recover(self) -> None:
        """After a jump to an epoch, take up the stream from the state folder if there is one."""
        if self._epochs.jumped and self._state_dir:
            epoch = self.epoch
            try:
                self._load(self._state_dir.load(epoch - 1, self._layout))
            except MissingLanesError:
                self._load(self._state_dir.load(epoch - 1, self._layout, of_all_ranks=True))
            self._epochs.set(epoch)
            # The user loaded nothing, so the next `set_epoch` means what it says.
            self._epochs.move_to(self._epochs.progress)

    def _next(self) -> tuple[Any, bool]:
        began = time.perf_counter()
        output = self._advance(self._spec)
        self._samples, self._rows, self._real_rows = output.samples, output.rows, output.real_rows
        if output.batch is None and not self._spec.training:
            skipped = dict(output.stats.skipped)
            logger.warning("Rank %d has no usable sample in this pass: %s", self._layout.rank, skipped)
        while self._run_state.planner.prober.readings:
            output.stats.add_traffic(self._run_state.planner.prober.readings.pop())
        output.stats.filler_rows += sum(self.filler) if self._spec.fills else 0
        now = time.perf_counter()
        self._statistics.record(output.stats, int(output.batch is not None), now - began)
        self._bottleneck.record(now, now - began, output.stats.seconds)
        names, progress = [source.name for source in self._spec.sources], self._epochs.progress
        info = BatchInfo(output.samples, names, output.rows, output.real_rows, output.weight)
        if self._spec.training and output.batch is not None:
            per_step, length = self._config.batches_per_step, self._spec.epoch_length
            self._accumulation.add(info, progress, per_step, length, self._weight_ahead)
        return with_info(output.batch, info), progress.finished

    def _weight_ahead(self, batches: int) -> float:
        """The weight of the next batches of this epoch. They are made now, but the position stays."""
        progress, total = self._epochs.progress, 0.0
        if progress.finished or (self._equal_steps and self._equal_steps.is_exhausted_at(progress.position)):
            return total
        try:
            for output in islice(self._prefetcher.peek(self._stream(self._spec)), batches):
                total += output.weight
                if output.ends_pass:
                    break
        except BaseException:
            self.close()
            raise
        return total

    def _advance(self, spec: LoaderSpec) -> PositionedBatch:
        self._membership.check(self._layout, self._run_state.fingerprint)
        self._copies.before_batch()
        self._recover()
        if self._state_dir:
            self._state_dir.claim(self._run_state.fingerprint, self._spec.epoch_length, self._layout)
        if self._epochs.jumped and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The loader starts at epoch {self.epoch} without a saved state. Its order is reproducible, "
                "but it is not the interrupted run's, so samples may repeat. To resume exactly, checkpoint "
                "state_dict() and call load_state_dict(), or set data_state_dir (state_dir in a config).",
                stacklevel=4,
            )
        self._epochs.move_to(before := self._epochs.upcoming())
        try:
            self._agreement.before_batch(before)
            receive, equal = partial(self._prefetcher.next, self._stream(spec)), self._equal_steps
            steps = partial(self._steps_in_a_pass, before.position)
            output = equal.next(before, receive, steps) if equal else receive()
            progress = self._epochs.advance(output.position, int(output.batch is not None), output.ends_pass)
            self._agreement.after_batch(progress)
            if progress.done == self._stated_length > 0 and not progress.finished:
                logger.warning(
                    "This pass has more than the %d batches that len(loader) gave, and a loop that stops there misses "
                    "the rest. 'flamingo-data validate SHARDS' checks the recorded sizes.",
                    progress.done,
                )
            if progress.finished and self._state_dir:
                self._state_dir.save(self._run_state.encode(progress), self._layout)
            self._epochs.move_to(progress)
            if progress.finished and spec.training:
                self._copies.epoch_finished()
            is_waiting = equal and not progress.finished and equal.is_exhausted_at(progress.position)
            self._prefetcher.set_next_stream(None if is_waiting else self._stream(spec))
        except BaseException:
            self.close()  # Iterating again starts anew after the last batch that was handed over.
            raise
        return output

    def _stream(self, spec: LoaderSpec) -> StreamSpec:
        upcoming = self._epochs.upcoming()
        done = 0 if spec.continues else upcoming.done
        return StreamSpec(spec, self._run_state.phase, self._layout, upcoming.position, done)

    def _steps_in_a_pass(self, position: Position | None = None) -> int | None:
        return None if self._spec.batching.stages else self._run_state.steps_in_a_pass(position)


def _keeping_processors(assembly: Assembly) -> Assembly:
    """Put the tokenizer and processors into the config in place of their names, so that they are loaded only once."""
    config, keys = assembly.config, ("tokenizer", "image_processor", "processor")
    loaded = {key: getattr(assembly.context, key) for key in keys if getattr(config, key) is not None}
    return assembly._replace(config=config.model_copy(update=loaded))


class LoaderControl:
    """What adapters and tools need of a `Loader` beyond its public members. It is internal to the package.

    It holds nothing of its own, so make one where it is needed: `LoaderControl(loader).config`. Read its properties
    each time, since loading a state or `reconfigure` may replace them.
    """

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    @staticmethod
    def build(config: LoaderConfig, *, epoch: int = 0, state_name: str = _STATE_NAME, is_alone: bool = False) -> Loader:
        """A loader from a config that is already validated.

        It starts at `epoch`, but unlike `set_epoch` reads no `state_dir` yet, which leaves time to load a state.
        `state_name` tells its files from those of other loaders in that folder. With `is_alone` it makes one rank's
        batches while no other rank runs, does not try to take equal steps with them, and only skips unused content.
        """
        loader = Loader.__new__(Loader)
        loader._initialize(config, state_name, is_alone)
        loader._epochs.set(epoch)
        return loader

    @property
    def config(self) -> LoaderConfig:
        """The keys in force, with any that a loaded state has set."""
        return self._loader._config

    @property
    def layout(self) -> Layout:
        """The rank, world size, lanes and batch size, also where the config left them to be found."""
        return self._loader._layout

    @property
    def spec(self) -> LoaderSpec:
        """The opened sources with their tasks, and the task that collates."""
        return self._loader._spec

    @property
    def phase(self) -> Phase:
        """How each source is cut and ordered, since the run began or was last changed."""
        return self._loader._run_state.phase

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch that was just received is its epoch's last."""
        return self._loader._epochs.progress.finished

    def reconfigure(self, **keys: Any) -> None:
        """Change keys that a framework knows only later, such as the rank. The loader goes back to its first batch.

        It keeps its statistics, tokenizer and processors.
        """
        config = self.config.changed(**keys)
        self._loader.close()
        self._loader._configure(config)

    def resume(self, states: Any) -> None:
        """As `load_state_dict`, but another world size or batch size needs no `on_change`."""
        self._loader._load(states, any_layout=True)

    def accumulate(self, batches: int, epoch_limit: int | None = None) -> None:
        """Tell `step_loss` that the framework steps after so many batches, and divides each loss by that number."""
        if batches > 1 and self.config.batches_per_step not in (1, batches):
            raise ConfigError(
                f"batches_per_step is {self.config.batches_per_step}, but the framework accumulates {batches} batches. "
                "Leave batches_per_step out."
            )
        accumulation = self._loader._accumulation
        accumulation.framework_batches, accumulation.epoch_limit = batches, epoch_limit

    def accept_new_order(self) -> None:
        """Do not warn of starting at a later epoch without a state, because the caller has told the user."""
        self._loader._has_warned = True
