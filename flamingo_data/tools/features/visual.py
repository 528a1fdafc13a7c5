"""Pixels to latents. Both encoders take (B, 3, T, H, W) in [-1, 1], give (B, C, t, h, w), and load on first use."""

from __future__ import annotations

import functools
import inspect
import json
from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Optional

import torch
from pydantic import Field

from flamingo_data.common import checks
from flamingo_data.common.checks import Flag, Model, PathText, Text, option
from flamingo_data.common.model_folders import ModelFolder, dtype_name, find_device, float_dtype
from flamingo_data.errors import ConfigError
from flamingo_data.tools.features.autoencoders import Compression, compression_of, scaling_of

_WHERE = "visual_encoder"


class Latents(NamedTuple):
    #: (B, C, t, h, w)
    values: torch.Tensor
    #: As in `stored.Features`, the first with a batch axis.
    posterior_std: torch.Tensor | None = None
    scaling: torch.Tensor | None = None


class VisualEncoder(ABC):
    """Call it with a batch of pixels to get their latents. Its model loads on first use, in the worker."""

    #: Its name in each sample's metadata.
    label: str

    def __init__(self, device: str) -> None:
        self._device_setting = device
        self._loaded: tuple[Any, torch.device] | None = None

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Everything that the latents depend on, as plain data."""

    @abstractmethod
    def _load(self, device: torch.device) -> Any:
        """The model."""

    @abstractmethod
    def _encode(self, model: Any, pixels: torch.Tensor) -> Latents: ...

    def compression(self) -> Compression:
        return Compression()

    def checkpoints(self) -> list[ModelFolder]:
        return []

    def load(self) -> tuple[Any, torch.device]:
        if self._loaded is None:
            device = find_device(self._device_setting)
            if device.type == "cuda":
                torch.cuda.set_device(device)  # So that a user's `.cuda()` means this rank's GPU.
            self._loaded = self._load(device), device
        return self._loaded

    def __call__(self, pixels: torch.Tensor) -> Latents:
        """Encode uint8 pixels, which are scaled on the device because bytes are cheaper to send there."""
        model, device = self.load()
        with torch.no_grad():
            latents = self._encode(model, pixels.to(device).float().div_(127.5).sub_(1))
        values = latents.values
        if not isinstance(values, torch.Tensor):
            raise ConfigError(f"{_WHERE} {self.label} must return a tensor, not a {type(values).__name__}.")
        if values.dim() != 5 or len(values) != len(pixels) or not values.numel():
            raise ConfigError(
                f"{_WHERE} {self.label} must return (B, C, t, h, w), but gave {tuple(values.shape)} "
                f"for pixels of shape {tuple(pixels.shape)}."
            )
        return latents


class VisualEncoderOptions(Model):
    """The base of the two forms that a config's `visual_encoder` can take."""

    @abstractmethod
    def make(self, device: str) -> VisualEncoder: ...


class AutoencoderOptions(VisualEncoderOptions):
    """A diffusers autoencoder."""

    name: PathText = Field(description="A hub name or a folder.")
    subfolder: Optional[Text] = option("", "Its folder in a pipeline, such as vae.")
    revision: Optional[Text] = option(None, "A branch, tag or commit on the hub.")
    compute_dtype: Text = option("float32", "What the model runs in.")
    tiling: Flag = option(False, "Encode large frames in tiles, which saves memory.")
    variance: Flag = option(False, "Also store the posterior's standard deviation, for the task's sample_latents.")

    def make(self, device: str) -> VisualEncoder:
        return Autoencoder(device, self)


class CallableOptions(VisualEncoderOptions):
    """An encoder of the user's own."""

    callable: Text = Field(description="A function or a class, as module:name.")
    options: Optional[dict[str, Any]] = option(None, "Keywords for each call of the function, or to make the class.")

    def make(self, device: str) -> VisualEncoder:
        return UsersEncoder(device, self)


class Autoencoder(VisualEncoder):
    """A diffusers autoencoder. One made for images encodes each frame by itself."""

    def __init__(self, device: str, options: AutoencoderOptions) -> None:
        super().__init__(device)
        self._checkpoint = ModelFolder.of(_WHERE, options.name, options.subfolder, options.revision)
        self._dtype = float_dtype(f"{_WHERE}.compute_dtype", options.compute_dtype)
        self.label, self._tiling, self._variance = self._checkpoint.label, options.tiling, options.variance

    def settings(self) -> dict[str, Any]:
        return {
            "model": self._checkpoint.identity(),
            "compute_dtype": dtype_name(self._dtype),
            "tiling": self._tiling,
            **({"variance": True} if self._variance else {}),
        }

    def compression(self) -> Compression:
        model, _ = self.load()
        return compression_of(model)

    def checkpoints(self) -> list[ModelFolder]:
        return [self._checkpoint]

    def _load(self, device: torch.device) -> Any:
        diffusers = checks.import_extra("diffusers", "features", "A diffusers autoencoder")
        class_name = self._checkpoint.load(diffusers.AutoencoderKL.load_config).get("_class_name")
        kind: Any = getattr(diffusers, str(class_name), None)
        if not hasattr(kind, "encode"):
            raise ConfigError(
                f"{_WHERE} {self.label} ({class_name or 'no _class_name'}) is no autoencoder of "
                f"diffusers {diffusers.__version__}. In a pipeline, set 'subfolder: vae'; or use 'callable'."
            )
        lean = diffusers.utils.is_accelerate_available()  # Asking for it in vain prints a long warning.
        model = self._checkpoint.load_model(
            kind.from_pretrained, device, torch_dtype=self._dtype, low_cpu_mem_usage=lean
        )
        if self._tiling:
            try:
                model.enable_tiling()
            except (AttributeError, NotImplementedError):
                raise ConfigError(f"{class_name} cannot encode in tiles. Remove {_WHERE}.tiling.") from None
        return model

    def _encode(self, model: Any, pixels: torch.Tensor) -> Latents:
        if any(isinstance(module, torch.nn.Conv3d) for module in getattr(model, "encoder", model).modules()):
            values, *std = self._posterior(model, pixels)
        else:
            frames = [self._posterior(model, frame) for frame in pixels.unbind(2)]
            values, *std = (torch.stack(part, dim=2) for part in zip(*frames))
        return Latents(values, std[0] if std else None, scaling_of(model, *values.shape[1:3]))

    def _posterior(self, model: Any, pixels: torch.Tensor) -> list[torch.Tensor]:
        """Its mode, and with `variance` its standard deviation."""
        result = model.encode(pixels.to(self._dtype), return_dict=False)[0]
        mode = result if isinstance(result, torch.Tensor) else result.mode()
        if not self._variance:
            return [mode]
        if not hasattr(result, "logvar"):
            raise ConfigError(f"{type(model).__name__} gives no variance. Remove {_WHERE}.variance.")
        return [mode, result.std]


class UsersEncoder(VisualEncoder):
    """A function, which gets `options` with every call, or a class, which is made from them once in each worker."""

    def __init__(self, device: str, setting: CallableOptions) -> None:
        super().__init__(device)
        self.label, self._options = setting.callable, setting.options or {}

    def settings(self) -> dict[str, Any]:
        return {"callable": self.label, "options": json.loads(json.dumps(self._options, default=str))}

    def _load(self, device: torch.device) -> Any:
        encoder = checks.import_object(f"{_WHERE}.callable", self.label)
        if inspect.isclass(encoder):
            encoder = checks.call_with_options(f"{_WHERE}.options", encoder, self._options)
        elif self._options and callable(encoder):
            return functools.partial(encoder, **self._options)
        if not callable(encoder):
            raise ConfigError(f"{_WHERE}.callable {self.label!r} must name a function, or a class with __call__.")
        return encoder.to(device).eval() if isinstance(encoder, torch.nn.Module) else encoder

    def _encode(self, model: Any, pixels: torch.Tensor) -> Latents:
        return Latents(model(pixels))
