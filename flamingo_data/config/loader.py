"""The keys of a loader's config, which are also the keywords of `Loader`."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Optional, Union

from pydantic import BeforeValidator, Field, model_validator

from flamingo_data import checks
from flamingo_data.checks import Count, Flag, Integer, Model, NonNegative, PathText
from flamingo_data.config.processors import ImageProcessorSetting, TokenizerSetting
from flamingo_data.config.sources import Sources, StorageOptions, TaskConfig, TaskSetting
from flamingo_data.errors import ConfigError
from flamingo_data.limits import MB, Limits

WINDOW_SAMPLES = 5_000
WINDOW_BYTES = 64 * MB
EpochMode = Literal["continue", "restart"]
ErrorPolicy = Literal["skip", "raise"]


class PackingConfig(Model):
    """Fills each row with several examples."""

    max_tokens: Optional[Count] = Field(None, description="The length of a row; by default the tasks' largest.")
    max_images: Optional[Count] = Field(None, description="Images in a row; by default the tasks' largest.")
    split_documents: Flag = Field(False, description="Split a long document instead of cutting it off.")
    block_rows: Count = Field(64, description="Rows that are packed together. More packs tighter, in more memory.")


class LoaderConfig(Model):
    """A flamingo_data loader."""

    sources: Sources = Field(description="A list of sources, or one shard pattern.")
    task: TaskSetting = Field(None, description="The task of the sources that have none of their own.")
    batch_size: Optional[Count] = Field(None, description="Rows in each rank's batch; left out with buckets.")
    batches_per_epoch: Optional[Count] = Field(None, description="On each rank; by default one pass over the data.")
    seed: Integer = Field(0, description="Fixes the order and every random choice; the same on all ranks.")
    workers: NonNegative = Field(4, description="Threads that prepare a rank's samples; 0 runs in the trainer's.")
    processes: Optional[Count] = Field(None, description="Processes that hold the workers; above 4, one for each.")
    tokenizer: TokenizerSetting = Field(None, description="A hub name or folder, with tokens to add; or a list.")
    image_processor: ImageProcessorSetting = Field(None, description="A hub name or folder; by default CLIP's.")
    evaluate: Flag = Field(False, description="Make one pass in the order of the data, with nothing random.")
    packing: Union[Flag, PackingConfig, None] = Field(False, description="True, or the options of packing.")
    uint8_images: Flag = Field(False, description="Leave normalising to normalize(), on the device.")
    fast_decode: Flag = Field(False, description="Decode large JPEGs at a reduced scale, with a small error.")
    resampled: Flag = Field(False, description="Draw shards with replacement.")
    epoch_mode: EpochMode = Field("continue", description="Whether an epoch starts where the last one ended.")
    lanes: Optional[Count] = Field(None, description="Logical readers over all ranks; by default up to 4 per rank.")
    window_samples: Count = Field(WINDOW_SAMPLES, description="The most samples in a lane's shuffle window.")
    window_bytes: Count = Field(WINDOW_BYTES, description="The most bytes in a lane's shuffle window.")
    state_dir: Optional[PathText] = Field(None, description="A folder for the state at the end of each epoch.")
    rank: Optional[NonNegative] = Field(None, description="The data-parallel rank; by default the launcher's.")
    world_size: Optional[Count] = Field(None, description="Data-parallel ranks; by default the launcher's.")
    storage_options: StorageOptions = Field(None, description="Options for an object store's client.", repr=False)
    limits: Annotated[Limits, BeforeValidator(lambda value: value or {})] = Field(
        default_factory=Limits, description="Changes to the bounds on input and on patience."
    )
    on_shard_error: ErrorPolicy = Field("skip", description="What a missing or damaged shard leads to.")
    on_task_error: ErrorPolicy = Field("raise", description="What an exception in a task or processor leads to.")
    start_method: Optional[Literal["fork", "spawn", "forkserver"]] = Field(None, description="As in multiprocessing.")
    pin_memory: Flag = Field(True, description="Pin batches when CUDA is present.")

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
