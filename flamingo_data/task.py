"""What the engine asks of a task, and what it gives one."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple

from torch.utils.data import default_collate

from flamingo_data.descriptions import FieldUse, Row
from flamingo_data.errors import ConfigError, FlamingoDataError, MissingTokenError, Skip, StoreError, TaskError
from flamingo_data.media.notes import Noting
from flamingo_data.media.pixels import Normalization
from flamingo_data.media.seeding import DrawingFrom
from flamingo_data.sample import Part, Sample

_BLOCK_IMAGES_PER_ROW = 4
_THE_TASK = "The task or image processor"


class ExampleSize(NamedTuple):
    tokens: int
    #: A video counts as one.
    images: int = 0
    #: The weight of each token's turn, or nothing if all are 1.
    weights: Sequence[float] = ()
    #: Whether its row's padding goes before it.
    ends_row: bool = False
    #: The tokens of a further row that it has, as a preference pair does.
    in_second_row: int = 0


class Task(ABC):
    """Turns samples into examples, and examples into batches. It holds no state, and runs on several threads."""

    #: How many samples a worker takes at a time. Make it 1 if an example is slow or large.
    samples_per_job = 8
    #: Whether `field_use` tells anything.
    accounts_for_fields = False
    #: Whether `loss_weighting` applies: it tells each `example_size`, and its batches have `labels` for each token.
    has_weighted_labels = False
    #: Whether a pass's last batch gets rows of filler. If not it is short, and only whole batches are filler.
    fills_batches = True
    #: What `Loader.normalize` does to this task's uint8 images, if not what the image processor would.
    normalization: Normalization | None = None

    @property
    def is_built_in(self) -> bool:
        return type(self).__module__.startswith("flamingo_data.")

    @abstractmethod
    def prepare(self, sample: Sample) -> Any:
        """Return an example, or return or raise a `Skip`."""

    def prepare_all(self, samples: list[Sample]) -> list[Any]:
        """What `attempt` makes of each sample of one job. A task overrides this only to be faster."""
        return [attempt(self.prepare, sample, sample) for sample in samples]

    def collate(self, examples: list[Any]) -> Any:
        """Return a batch. NumPy arrays in its dicts, lists and tuples reach the trainer as tensors."""
        return default_collate(examples)

    def example_size(self, example: Any) -> ExampleSize | None:
        """For `batch.info`, `stats()` and `loss_weighting`. A row must hold its examples back to back."""
        return None

    def example_record(self, example: Any) -> Any:
        """For `batch.info.records`: plain data that goes with an example, and not into the model."""
        return None

    def tokens_in_a_row(self, batch: Any) -> int:
        """The tokens in each row of a batch that `collate` made, with padding; 0 if that is not known."""
        ids: Any = batch.get("input_ids") if isinstance(batch, Mapping) else None
        return ids.shape[1] if getattr(ids, "ndim", 0) == 2 else 0

    def options(self) -> dict[str, Any]:
        """Settings, as plain data, that must not change when a run resumes."""
        return {}

    def advice(self, skipped: Mapping[str, int]) -> str:
        """What to change when these skips have left nothing to deliver."""
        return ""

    def describe(self, batch: Any) -> list[Row] | None:
        """The rows of a batch that `collate` made, for a preview. With None, it is shown field by field."""
        return None

    def field_use(self, sample: Sample) -> FieldUse:
        """With `accounts_for_fields`, what it does with each of a sample's fields. It may raise a `Skip`."""
        raise NotImplementedError

    def image_tokens(self, example: Any) -> Sequence[int]:
        """For validation: how many tokens stand for each image of an example."""
        return ()

    def threshold_variants(self) -> dict[float, Task]:
        """For validation: this task at its threshold, then at others, for one sample. Examples have `images`."""
        return {}

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> PackableTask:
        """The task that packs rows with these budgets, and collates them."""
        raise ConfigError(
            f"packing needs a task whose examples can share a row, which {type(self).__name__} is not. "
            "Turn packing off, or derive your task from flamingo_data.PackableTask."
        )

    def with_stand_ins(self, tasks: Sequence[Task], kinds: Collection[str]) -> Task:
        """The task that gives each batch a stand-in for those `kinds` of media that it lacks and `tasks` can have."""
        return self

    def lacking(self, examples: Sequence[Any]) -> Sequence[str]:
        """The kinds of media for which a batch of these examples gets a stand-in."""
        return ()

    def mixed_with(self, others: Sequence[Task]) -> Task:
        """The task that collates when the examples of `others` share batches with this one's."""
        steps = ("collate", "collate_packed", "cost") if isinstance(self, PackableTask) else ("collate",)
        for other in others:
            if any(getattr(type(other), step, None) is not getattr(type(self), step) for step in steps):
                raise ConfigError(
                    f"{type(self).__name__} and {type(other).__name__} make different kinds of batch, "
                    "so their sources cannot be mixed. Give each a loader of its own."
                )
        return self


class Pieces(list[Any]):
    """What `PackableTask.prepare` returns for a sample that it has split into several examples.

    `parts` says where in the sample each lies, in terms that no row length changes, such as its first and last token.
    A changed run prepares the sample again for each piece that still waited for a row, with that piece's part as
    `sample.part`. The task then returns `Pieces`, with parts, of only that stretch, or raises `lost_piece()`.

    Without parts, a piece that waited is delivered if the sample's pieces cost what they did, and else counted as lost.
    """

    def __init__(self, examples: Iterable[Any] = (), parts: Iterable[Part] = ()) -> None:
        super().__init__(examples)
        self.parts = list(parts)
        if self.parts and len(self.parts) != len(self):
            raise ValueError(f"Pieces has {len(self)} examples and {len(self.parts)} parts; give one part for each")


class Planned(NamedTuple):
    """An example whose cost is known, and whose media is still to be decoded. See `PackableTask.planning`."""

    cost: tuple[int, ...]
    #: Of the files that it keeps in memory.
    held_bytes: int
    #: What `finish_planned` needs. It may be pickled.
    plan: Any


def lost_piece() -> Skip:
    return Skip("piece_lost_in_change", "a piece of it waited for a row, and the changed task cannot tell which")


def block_budget(rows: int, tokens: int, images: int) -> tuple[int, int]:
    """Every lane holds a block of decoded images, so rows of many images make for a shorter block."""
    return rows * tokens, min(rows * images, _BLOCK_IMAGES_PER_ROW * max(rows, images))


class PackableTask(Task):
    """Several of its examples can share one row of a batch."""

    _budget: tuple[int, int]

    @abstractmethod
    def cost(self, example: Any) -> int | tuple[int, ...]:
        """The tokens that an example takes of a row, or its tokens and its images."""

    @abstractmethod
    def collate_packed(self, rows: list[list[Any]]) -> Any:
        """Return a batch from rows of examples, each within `budget`."""

    def budget(self) -> tuple[int, int]:
        """The tokens and the images that fit in a row."""
        return self._budget

    def block_budget(self, rows: int) -> tuple[int, int]:
        """A block of about `rows` rows ends once it has one of these amounts."""
        return block_budget(rows, *self.budget())

    def planning(self) -> PackableTask:
        """This task, with a `prepare` that may return `Planned` examples. Its `cost` must take those too."""
        return self

    def finish_planned(self, planned: Planned) -> Any:
        """Return the example, at no more than the planned cost, or return or raise a `Skip`."""
        raise NotImplementedError

    def packing_options(self) -> list[Any]:
        """What decides the rows, beyond `options`."""
        return [*self.budget()]

    def cutting_as(self, options: Mapping[str, Any]) -> PackableTask | None:
        """This task as it split samples when these of its `options` had these values, or None if it cannot tell.

        It finds the parts of pieces that an earlier release's state knows only by number. `splits`, if known, says
        whether samples were split at all.
        """
        return None if options.keys() - {"splits"} else self

    def with_rows_of(self, max_tokens: int | None, max_images: int | None) -> PackableTask:
        if max_tokens is None:
            raise ConfigError(f"{type(self).__name__} has no row length. Write 'packing: {{max_tokens: 2048}}'.")
        packer = copy.copy(self)
        packer._budget = max_tokens, max_images or max_tokens
        return packer


class BucketedTask(Task):
    """Each of its batches holds examples of one bucket. They wait unfinished, so `prepare` should decode nothing."""

    @abstractmethod
    def bucket(self, unfinished: Any) -> tuple[Hashable, int]:
        """The bucket for what `prepare` returned, and that bucket's batch size."""

    def batch_cost(self, unfinished: Any) -> int:
        """What a batch of its bucket costs the model, in any unit. Ranks take batches of like cost in one step."""
        return 0

    @abstractmethod
    def finish(self, unfinished: Any) -> Any:
        """Return the example to collate, or return or raise a `Skip`."""


def attempt(step: Callable[[Any], Any], argument: Any, sample: Sample, who: str = _THE_TASK) -> Any:
    """Run a task's step on behalf of `sample`. Return its result, its `Skip`, or the error to raise for it."""
    try:
        with DrawingFrom(sample.random), Noting(sample.notes):
            result = step(argument)
        if result is None:
            raise TypeError("the task returned None; return an example, or Skip('reason')")
    except Exception as error:
        return outcome_of(error, sample, who)
    return result


def outcome_of(error: Exception, sample: Sample, who: str = _THE_TASK) -> Skip | FlamingoDataError:
    """What `attempt` returns for a step that raised `error`."""
    if isinstance(error, Skip):
        error.__context__ = None
        return error.with_traceback(None)  # Its frames would keep the sample's bytes alive.
    if isinstance(error, (StoreError, MissingTokenError)):
        return error
    failure = TaskError(
        f"{who} failed on sample {sample.key!r} of shard {sample.shard}: "
        f"{type(error).__name__}: {error}. Fix it, or set on_task_error='skip' to count such samples and go on."
    )
    failure.__cause__ = error
    return failure
