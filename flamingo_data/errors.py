"""Everything that this package raises."""

from __future__ import annotations


class FlamingoDataError(Exception):
    """Base of our errors. Each message names the cause and the fix."""


class ConfigError(FlamingoDataError, ValueError):
    """An argument, a config or a file that the user named is wrong."""


class MissingTokenError(ConfigError):
    """The tokenizer lacks a token that the task needs. A sample may be the first to show that."""


class MissingTokenizerError(ConfigError):
    """A task needs a tokenizer, and none was given."""


class MissingExtraError(FlamingoDataError, ImportError):
    """A feature needs a package that the base install leaves out."""


class StateError(FlamingoDataError, ValueError):
    """A saved state is missing, or does not fit this loader."""


class MissingLanesError(StateError):
    """The states of other ranks are needed too."""


class NoUsableDataError(FlamingoDataError, RuntimeError):
    """Samples or shards keep being rejected, so no batch can be filled."""


class StoreError(FlamingoDataError, OSError):
    """A store is unreachable, refuses access, or changed an object while it was being read."""


class TaskError(FlamingoDataError, RuntimeError):
    """A task or an image processor raised an exception."""


class WorkerError(FlamingoDataError, RuntimeError):
    """The worker process could not start, or died."""


class ShardError(FlamingoDataError, RuntimeError):
    """A shard is `missing`, `empty`, `damaged` or `unsorted`. Whole samples before the fault are still good."""

    def __init__(self, reason: str, detail: str, shard: str = "") -> None:
        super().__init__(reason, detail, shard)
        self.reason, self.detail, self.shard = reason, detail, shard

    def __str__(self) -> str:
        return f"Shard {self.shard} is {self.reason}: {self.detail}"


class Skip(Exception):
    """Return or raise this in a task to leave a sample out. It is counted under `reason`."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class BadSample(Skip):
    """A skip for broken data, as opposed to filtered data. It is also logged, with shard and key."""


class UnusedContent(BadSample):
    """A record has content that the task would leave out, such as a second image or more turns."""

    def __init__(self, field: str, what: str) -> None:
        field = field[:60]
        super().__init__(
            f"unused:{field}",
            f"its {field!r} holds {what}, which the task does not use. To use it, name it in the source's 'members'; "
            f"to train without it, give the source 'ignore: [{field}]'",
        )
        self.field, self.what, self.args = field, what, (field, what)
