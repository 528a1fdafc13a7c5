"""What the engine asks of a task, and what it gives one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Callable, TypeVar

from PIL import Image
from torch.utils.data import default_collate

from flamingo_data.errors import ConfigError, FlamingoDataError, Skip, StoreError, TaskError
from flamingo_data.limits import Limits
from flamingo_data.media.decoding import decode_image
from flamingo_data.randomness import uniform
from flamingo_data.text.parsing import parse_json, parse_text

T = TypeVar("T")

IMAGE_SUFFIXES = ("jpg", "png", "jpeg", "webp")
_DEFAULT_LIMITS = Limits()


class Sample(Mapping[str, bytes]):
    """One raw sample: its members' bytes by suffix. A reader that cannot give its result raises a `Skip`."""

    def __init__(
        self,
        key: str,
        members: Mapping[str, bytes],
        *,
        shard: str = "",
        limits: Limits = _DEFAULT_LIMITS,
        training: bool = True,
        random_key: object = None,
    ) -> None:
        self.key, self.shard, self.limits = key, shard, limits
        #: False in an evaluation pass.
        self.training = training
        self.notes: list[str] = []
        self._members, self._random_key = members, key if random_key is None else random_key

    def __getitem__(self, suffix: str) -> bytes:
        return self._members[suffix]

    def __contains__(self, suffix: object) -> bool:
        return suffix in self._members

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def member(self, suffixes: Sequence[str], reason: str) -> bytes:
        """The first of these members that the sample has. With none, it is skipped under `reason`."""
        for suffix in suffixes:
            if suffix in self._members:
                return self._members[suffix]
        found = ", ".join(f".{suffix}" for suffix in list(self)[:8]) or "none"
        raise Skip(reason, f"it has no .{' or .'.join(suffixes)} member; its members are {found}")

    def text(self, suffix: str = "txt") -> str:
        return parse_text(self.member([suffix], f"no_{suffix}"), self.limits)

    def json(self, suffix: str = "json") -> Any:
        return parse_json(self.member([suffix], f"no_{suffix}"), self.limits)

    def image(self, *suffixes: str) -> Image.Image:
        """An upright RGB image, by default from the first of `jpg`, `png`, `jpeg` and `webp`."""
        return Image.fromarray(decode_image(self.member(suffixes or IMAGE_SUFFIXES, "no_image"), self.limits).pixels)

    def random(self, purpose: str, number: int = 0) -> float:
        """A draw in [0, 1) that depends only on the seed, this sample's place in the stream, and the arguments."""
        return uniform(self._random_key, purpose, number)

    def chance(self, probability: float, purpose: str, number: int = 0) -> bool:
        """Whether a random flip or drop happens. In an evaluation pass it never does."""
        return self.training and probability > 0 and self.random(purpose, number) < probability

    def choose(self, options: Sequence[T], purpose: str, number: int = 0) -> T:
        return options[int(self.random(purpose, number) * len(options))]

    def note(self, what: str) -> None:
        """Count something that was lost from a sample that is still used, such as one corrupt image of several."""
        self.notes.append(what)


class Task(ABC):
    """Turns samples into examples, and examples into batches. It holds no state, and runs on several threads."""

    #: How many samples a worker takes at a time. Make it 1 if an example is slow or large.
    samples_per_job = 8

    @abstractmethod
    def prepare(self, sample: Sample) -> Any:
        """Return an example, or return or raise a `Skip`."""

    def prepare_all(self, samples: list[Sample]) -> list[Any]:
        """What `attempt` makes of each sample of one job. A task overrides this only to be faster."""
        return [attempt(self.prepare, sample, sample) for sample in samples]

    def collate(self, examples: list[Any]) -> Any:
        """Return a batch. NumPy arrays in its dicts, lists and tuples reach the trainer as tensors."""
        return default_collate(examples)

    def options(self) -> dict[str, Any]:
        """Settings, as plain data, that must not change when a run resumes."""
        return {}

    def advice(self, skipped: Mapping[str, int]) -> str:
        """What to change when these skips have left nothing to deliver."""
        return ""

    def mixed_with(self, others: Sequence[Task]) -> Task:
        """The task that collates when the examples of `others` share batches with this one's."""
        for other in others:
            if type(other).collate is not type(self).collate:
                raise ConfigError(
                    f"{type(self).__name__} and {type(other).__name__} make different kinds of batch, "
                    "so their sources cannot be mixed. Give each a loader of its own."
                )
        return self


class Pieces(list[Any]):
    """What `PackableTask.prepare` returns for a sample that it has split into several examples."""


class PackableTask(Task):
    """Several of its examples can share one row of a batch."""

    @abstractmethod
    def budget(self) -> tuple[int, ...]:
        """What fits in a row. The first amount is the one to fill, such as tokens."""

    @abstractmethod
    def block_budget(self, rows: int) -> tuple[int, ...]:
        """A block of about `rows` rows ends once it has one of these amounts."""

    @abstractmethod
    def packing_options(self) -> list[Any]:
        """What decides the rows, beyond `options`."""

    @abstractmethod
    def cost(self, example: Any) -> tuple[int, ...]: ...

    @abstractmethod
    def collate_packed(self, rows: list[list[Any]]) -> Any: ...


class BucketedTask(Task):
    """Each of its batches holds examples of one bucket. They wait unfinished, so `prepare` should decode nothing."""

    @abstractmethod
    def bucket(self, unfinished: Any) -> tuple[Hashable, int]:
        """The bucket for what `prepare` returned, and that bucket's batch size."""

    @abstractmethod
    def finish(self, unfinished: Any) -> Any:
        """Return the example to collate, or return or raise a `Skip`."""


def attempt(step: Callable[[Any], Any], argument: Any, sample: Sample) -> Any:
    """Run a task's step on behalf of `sample`. Return its result, its `Skip`, or the error to raise for it."""
    try:
        result = step(argument)
        if result is None:
            raise TypeError("the task returned None; return an example, or Skip('reason')")
    except Skip as skip:
        skip.__context__ = None
        return skip.with_traceback(None)  # Its frames would keep the sample's bytes alive.
    except StoreError as error:
        return error
    except Exception as cause:
        failure: FlamingoDataError = TaskError(
            f"The task or image processor failed on sample {sample.key!r} of shard {sample.shard}: "
            f"{type(cause).__name__}: {cause}. Fix it, or set on_task_error='skip' to count such samples and go on."
        )
        failure.__cause__ = cause
        return failure
    return result
