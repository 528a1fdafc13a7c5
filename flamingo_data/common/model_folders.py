"""Where a pretrained model comes from, and where it runs. Nothing is loaded until it is asked for."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, Optional, TypeVar

import torch

from flamingo_data.common import checks
from flamingo_data.common.digests import digest, sampled_digest
from flamingo_data.errors import ConfigError

T = TypeVar("T")

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MODEL_FILES = (".json", ".safetensors", ".bin", ".model")
_FIRST_FILES = ("config.json", "tokenizer_config.json", "tokenizer.json", "spiece.model")
_LOCAL_RANKS = ("LOCAL_RANK", "HOROVOD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


@dataclass
class ModelFolder:
    """A model on the Hugging Face hub, or in a folder."""

    #: The key that names it in a config, for messages.
    where: str
    name: str
    subfolder: str = ""
    revision: str | None = None
    #: What `revision` stood for in an earlier run. It is loaded instead, however the hub has moved on.
    commit: str | None = None

    @classmethod
    def of(cls, where: str, name: Any, subfolder: Any = "", revision: Any = None) -> ModelFolder:
        name = checks.validate(checks.PathText, name, f"{where}.name")
        subfolder = checks.validate(checks.Text, subfolder or "", f"{where}.subfolder")
        revision = checks.validate(Optional[checks.Text], revision, f"{where}.revision")
        path = os.path.abspath(os.path.expanduser(name))
        if not os.path.isdir(path) and not name.startswith(("/", ".", "~")):
            return cls(where, name, subfolder, revision)
        if not os.path.isdir(folder := os.path.join(path, subfolder)):
            raise ConfigError(f"{where} names {folder}, which is not a folder. Give a model's folder or hub name.")
        return cls(where, path, subfolder)

    @property
    def is_on_hub(self) -> bool:
        return not os.path.isabs(self.name)

    @property
    def label(self) -> str:
        """Its name, without the part of a path that differs between machines."""
        name = os.path.basename(self.name) if os.path.isabs(self.name) else self.name
        return "/".join(filter(None, (name, self.subfolder)))

    def identity(self) -> str:
        """Changes when a folder's files do, but not when it moves."""
        if self.is_on_hub:
            return f"{self.label}@{self.revision or 'main'}"
        paths = sorted(Path(self.name, self.subfolder).iterdir())
        files = [(path.name, sampled_digest(path)) for path in paths if path.suffix in _MODEL_FILES and path.is_file()]
        return f"{self.label}#{digest(files)}"

    def loaded_commit(self) -> str | None:
        """The hub's commit that `load` has left in the cache."""
        from huggingface_hub import try_to_load_from_cache

        files = (os.path.join(self.subfolder, name) for name in _FIRST_FILES)
        paths = (try_to_load_from_cache(self.name, file, revision=self.commit or self.revision) for file in files)
        return next((path.rpartition("/snapshots/")[2].partition("/")[0] for path in paths if type(path) is str), None)

    def load(self, from_pretrained: Callable[..., T], **options: Any) -> T:
        try:
            return from_pretrained(
                self.name, subfolder=self.subfolder, revision=self.commit or self.revision, **options
            )
        except MemoryError:
            raise
        except Exception as error:  # The hub, safetensors and each library have errors of their own.
            cause = " ".join(str(error).split())[:400].rstrip(".")
            raise ConfigError(
                f"Cannot load {self.where} from {os.path.join(self.name, self.subfolder).rstrip('/')}: {cause}. "
                "Check its name and subfolder; without a network, name a local folder."
            ) from error

    def load_model(self, from_pretrained: Callable[..., Any], device: torch.device, **options: Any) -> Any:
        """A model in evaluation mode. Libraries fill missing weights with noise; here that is an error."""
        model, report = self.load(from_pretrained, output_loading_info=True, **options)
        if missing := sorted(report["missing_keys"]):
            raise ConfigError(
                f"{self.where} {self.label} lacks {len(missing):,} of the weights of {type(model).__name__}, "
                f"such as {missing[0]}. Download it again, or name another model."
            )
        return model.to(device).eval().requires_grad_(False)


def float_dtype(name: str, value: Any) -> torch.dtype:
    return _DTYPES[checks.choice(name, dtype_name(value) if isinstance(value, torch.dtype) else value, _DTYPES)]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_device(setting: str) -> torch.device:
    """`auto` is this process's GPU, or the CPU if there is none."""
    if setting in ("auto", "cuda") and torch.cuda.is_available():
        local_rank = next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "0")
        return torch.device("cuda", int(local_rank) % torch.cuda.device_count())
    try:
        return torch.empty(0, device="cpu" if setting == "auto" else setting).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].rstrip(". ")
        raise ConfigError(f"device {setting!r} cannot be used: {cause}. Set it to 'auto' or 'cpu'.") from None
