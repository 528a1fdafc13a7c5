"""The keys of a loader's config, which are also the keywords of `Loader`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from flamingo_data import checks
from flamingo_data.checks import Count, Flag, Integer, Model, NonNegative, PathText, option
from flamingo_data.config.processors import ImageProcessorSetting, TokenizerSetting
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting
from flamingo_data.errors import ConfigError
from flamingo_data.limits import MB, Limits

WINDOW_SAMPLES = 5_000
WINDOW_BYTES = 64 * MB
EpochMode = Literal["continue", "restart"]
ErrorPolicy = Literal["skip", "raise"]
_Limits = Annotated[Limits, BeforeValidator(lambda value: value or {})]
_Folder = Annotated[Optional[PathText], BeforeValidator(lambda value: value or None)]
_Budget = Annotated[Optional[NonNegative], AfterValidator(lambda value: value or None)]  # 0 asks for the default.


class PackingConfig(Model):
    """Fills each row with several examples."""

    max_tokens: _Budget = option(None, "The length of a row; by default the tasks' largest.")
    max_images: _Budget = option(None, "Images in a row; by default the tasks' largest.")
    split_documents: Flag = option(False, "Split a long document instead of cutting it off.")
    block_rows: Count = option(64, "Rows that are packed together. More packs tighter, in more memory.")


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
    evaluate: Flag = option(False, "Make one pass in the order of the data, with nothing random.")
    packing: Union[Flag, PackingConfig, None] = option(False, "True, or the options of packing.")
    uint8_images: Flag = option(False, "Leave normalising to normalize(), on the device.")
    fast_decode: Flag = option(False, "Decode large JPEGs at a reduced scale, with a small error.")
    resampled: Flag = option(False, "Draw shards with replacement.")
    epoch_mode: EpochMode = option("continue", "Whether an epoch starts where the last one ended.")
    lanes: Optional[Count] = option(None, "Logical readers over all ranks; by default up to 4 per rank.")
    window_samples: Count = option(WINDOW_SAMPLES, "The most samples in a lane's shuffle window.")
    window_bytes: Count = option(WINDOW_BYTES, "The most bytes in a lane's shuffle window.")
    state_dir: _Folder = option(None, "A folder for the state at the end of each epoch.")
    rank: Optional[NonNegative] = option(None, "The data-parallel rank; by default the launcher's.")
    world_size: Optional[Count] = option(None, "Data-parallel ranks; by default the launcher's.")
    storage_options: StorageOptions = option(None, "Options for an object store's client.", repr=False)
    limits: _Limits = option(Limits(), "Changes to the bounds on input and on patience.")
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

    @classmethod
    def of(cls, keys: Any, where: str = "the config") -> LoaderConfig:
        return checks.validate(cls, keys, where=where)

    def changed(self, **keys: Any) -> LoaderConfig:
        return self.of({**dict(self), **keys})

    @property
    def packs(self) -> PackingConfig | None:
        return PackingConfig() if self.packing is True else self.packing or None

    @property
    def has_buckets(self) -> bool:
        """As far as can be told without building the tasks, which may need a tokenizer."""
        tasks = (source.task or self.task for source in self.sources if source.weight)
        return any(isinstance(task, TaskConfig) and task.buckets for task in tasks)
