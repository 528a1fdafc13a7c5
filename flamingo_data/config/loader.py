"""The keys of a loader's config, which are also the keywords of `Loader`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flamingo_data.common import checks
from flamingo_data.common.checks import Count, Flag, Integer, Model, NonNegative, PathText, option
from flamingo_data.common.limits import MB, Limits
from flamingo_data.config.processors import ImageProcessorSetting, ProcessorSetting, TokenizerSetting
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting
from flamingo_data.errors import ConfigError
from flamingo_data.order.mixing import turning_points, weight_at
from flamingo_data.stores.cache import Cache, Storage, storage_of

WINDOW_SAMPLES = 5_000
WINDOW_BYTES = 64 * MB
EpochMode = Literal["continue", "restart", "pass"]
Shuffle = Literal["blocks", "shards"]
ChangePolicy = Literal["raise", "continue"]
LossWeighting = Literal["token", "sample", "sqrt"]
ErrorPolicy = Literal["skip", "raise"]
_Limits = Annotated[Limits, BeforeValidator(lambda value: value or {})]
_Folder = Annotated[Optional[PathText], BeforeValidator(lambda value: value or None)]
_Budget = Annotated[Optional[NonNegative], AfterValidator(lambda value: value or None)]  # 0 asks for the default.


class PackingConfig(Model):
    """Fills each row with several examples."""

    max_tokens: _Budget = option(None, "The length of a row; by default the tasks' largest.")
    max_images: _Budget = option(None, "Images in a row; by default the tasks' largest.")
    max_patches: _Budget = option(None, "With a processor, the image patches or tiles in a row.")
    split_documents: Flag = option(False, "Split a long document instead of cutting it off.")
    block_rows: Count = option(64, "Rows that are packed together. More are more even, in more memory.")
    layout: Optional[Literal["rows", "one_row"]] = option(
        None, "With a processor, what check_packing returns; by default that of a verified model."
    )


class LoaderConfig(Model):
    """A flamingo_data loader."""

    sources: Sources = Field(description="A list of sources, or one shard pattern.")
    task: TaskSetting = option(None, "The task of the sources that have none of their own.")
    batch_size: Optional[Count] = option(None, "Rows in each rank's batch; left out with buckets.")
    batches_per_epoch: Optional[Count] = option(None, "On each rank; by default one pass over the data.")
    seed: Integer = option(0, "Fixes the order and every random choice; the same on all ranks.")
    workers: NonNegative = option(4, "Threads that prepare a rank's samples; 0 runs in the trainer's.")
    processes: Optional[Count] = option(None, "Processes that hold the workers; above 4, one for each.")
    tokenizer: TokenizerSetting = option(None, "A hub name or folder, with tokens to add; or a list.")
    image_processor: ImageProcessorSetting = option(None, "A hub name or folder; by default CLIP's.")
    processor: ProcessorSetting = option(None, "A vision-language model's hub name or folder; batches then fit it.")
    evaluate: Flag = option(False, "Make one pass in the order of the data, with nothing random.")
    equal_steps: Flag = option(False, "In an evaluation pass, give all ranks as many full batches, with filler.")
    packing: Union[Flag, PackingConfig, None] = option(False, "True, or the options of packing.")
    balance: Flag = option(True, "With packing or buckets, give all ranks about the same work in each step.")
    stand_ins: Optional[list[Literal["image", "video"]]] = option(
        None, "Media that every batch must have; by default both, where ranks take steps together."
    )
    loss_weighting: LossWeighting = option("token", "Each of an example's n trained tokens weighs 1, 1/n or 1/√n.")
    batches_per_step: Count = option(1, "Batches that your own loop accumulates; adapters take the framework's.")
    uint8_images: Flag = option(False, "Leave normalising to normalize(), on the device.")
    fast_decode: Flag = option(
        False, "Decode large JPEGs at a reduced scale, with a small error, unless the C kernel reads them faster."
    )
    resampled: Flag = option(False, "Draw blocks, or shards, with replacement.")
    shuffle: Optional[Shuffle] = option(None, "What is permuted; by default blocks, or what a loaded state used.")
    mix_by: Literal["samples", "tokens"] = option("samples", "What the sources' weights are shares of.")
    on_change: ChangePolicy = option("raise", "What a state leads to if the run has changed since it was saved.")
    epoch_mode: Optional[EpochMode] = option(None, "By default continue; with a processor or repeat, pass.")
    lanes: Optional[Count] = option(None, "Logical readers over all ranks; by default up to 4 per rank.")
    window_samples: Count = option(WINDOW_SAMPLES, "The most samples in a lane's shuffle window.")
    window_bytes: Count = option(WINDOW_BYTES, "The most bytes in a lane's shuffle window.")
    state_dir: _Folder = option(None, "A folder for the state at the end of each epoch.")
    rank: Optional[NonNegative] = option(None, "The data-parallel rank; by default the launcher's.")
    world_size: Optional[Count] = option(None, "Data-parallel ranks; by default the launcher's.")
    group: Any = option(None, "In Python: the data-parallel ProcessGroup or DeviceMesh.", repr=False)
    storage_options: StorageOptions = option(None, "Options for an object store's client.", repr=False)
    cache: Optional[Cache] = option(None, "Keeps remote bytes on a local disk: {dir, max_bytes}.")
    limits: _Limits = option(Limits(), "Changes to the bounds on input and on retries.")
    on_shard_error: ErrorPolicy = option("skip", "What a missing or damaged shard leads to.")
    on_task_error: ErrorPolicy = option("raise", "What an exception in a task or processor leads to.")
    start_method: Optional[Literal["fork", "spawn", "forkserver"]] = option(None, "As in multiprocessing.")
    pin_memory: Flag = option(True, "Pin batches when CUDA is present.")

    @model_validator(mode="after")
    def _each_process_has_a_worker(self) -> LoaderConfig:
        if self.processes and self.processes > self.workers:
            raise ConfigError(
                f"processes is {self.processes}, but workers is {self.workers}, and each process needs a worker. "
                "Raise workers, or lower or unset processes."
            )
        return self

    @model_validator(mode="after")
    def _keys_suit_the_epoch(self) -> LoaderConfig:
        if self.equal_steps and not (self.evaluate or self.is_one_pass):
            raise ConfigError("equal_steps is for evaluate: true. In training, all ranks take equal steps anyway.")
        if self.epoch_mode == "pass" and not self.evaluate and (keys := self.keys_against_a_pass()):
            raise ConfigError(
                f"With epoch_mode: pass, an epoch has every sample once, so {keys[0]} cannot be honoured. Remove it, "
                "or use another epoch_mode. To take more or less of a source, set its repeat."
            )
        if self._has_repeats and not (self.evaluate or self.is_one_pass):
            other = f"epoch_mode: {self.epoch_mode}" if self.epoch_mode else self.keys_against_a_pass()[0]
            raise ConfigError(
                f"repeat is for epochs of whole passes, which {other} rules out. Remove that, or set the source's "
                "share of an endless stream with weight."
            )
        weights = [source.weight for source in self.sources]
        for step in turning_points(weights) if any(source.peak_weight for source in self.sources) else ():
            if not any(weight_at(weight, step) for weight in weights):
                raise ConfigError(f"At step {step:,} all weights are 0. Give some source a weight there.")
        return self

    def keys_against_a_pass(self) -> list[str]:
        weights = [source.weight for source in self.sources if source.peak_weight]
        given = {
            "batches_per_epoch": self.batches_per_epoch,
            "resampled": self.resampled,
            "mix_by": self.mix_by != "samples",
            "weight": len(weights) > 1 and any(weight != 1 for weight in weights),
        }
        return [key for key, is_set in given.items() if is_set]

    @classmethod
    def of(cls, keys: Any, where: str = "the config") -> LoaderConfig:
        return checks.validate(cls, keys, where=where)

    def changed(self, **keys: Any) -> LoaderConfig:
        return self.of({**self.given(), **keys})

    @property
    def storage(self) -> Storage:
        return storage_of(self.storage_options, self.cache)

    @property
    def is_one_pass(self) -> bool:
        """Whether a training epoch is. With a processor or `repeat` it is by default, unless a key rules that out."""
        suggests_it = self.processor is not None or self._has_repeats
        by_default = suggests_it and self.epoch_mode is None and not self.keys_against_a_pass()
        return not self.evaluate and (self.epoch_mode == "pass" or by_default)

    @property
    def _has_repeats(self) -> bool:
        return any(source.repeat != 1 for source in self.sources if source.peak_weight)

    @property
    def kind_of_epoch(self) -> str:
        """`evaluate`, or the `epoch_mode` that is in force."""
        return "evaluate" if self.evaluate else "pass" if self.is_one_pass else self.epoch_mode or "continue"

    @property
    def packs(self) -> PackingConfig | None:
        return PackingConfig() if self.packing is True else self.packing or None

    @property
    def has_buckets(self) -> bool:
        """As far as can be told without building the tasks, which may need a tokenizer."""
        tasks = (source.task or self.task for source in self.sources if source.peak_weight)
        return any(task.buckets if isinstance(task, TaskConfig) else hasattr(task, "bucket") for task in tasks)
