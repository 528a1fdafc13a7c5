"""Pixels to latents. Both encoders take (B, 3, T, H, W) in [-1, 1], give (B, C, t, h, w), and load on first use."""

from __future__ import annotations

import functools
import inspect
import json
from abc import ABC, abstractmethod
from typing import Any, Callable, Optional

import torch

from flamingo_data import checks
from flamingo_data.checkpoints import Checkpoint, dtype_name, find_device, float_dtype
from flamingo_data.checks import Flag, PathText, Text
from flamingo_data.errors import ConfigError

_WHERE = "visual_encoder"


class VisualEncoder(ABC):
    #: Its name in each sample's metadata.
    label: str

    def __init__(self, device: str) -> None:
        self._device_setting = device
        self._loaded: tuple[Callable[[torch.Tensor], Any], torch.device] | None = None

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Everything that the latents depend on, as plain data."""

    @abstractmethod
    def _load(self, device: torch.device) -> Callable[[torch.Tensor], Any]: ...

    def load(self) -> tuple[Callable[[torch.Tensor], Any], torch.device]:
        if self._loaded is None:
            device = find_device(self._device_setting)
            if device.type == "cuda":
                torch.cuda.set_device(device)  # So that a user's `.cuda()` means this rank's GPU.
            self._loaded = self._load(device), device
        return self._loaded

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """Encode uint8 pixels, which are scaled on the device because bytes are cheaper to send there."""
        encode, device = self.load()
        with torch.no_grad():
            latents = encode(pixels.to(device).float().div_(127.5).sub_(1))
        if not isinstance(latents, torch.Tensor):
            raise ConfigError(f"{_WHERE} {self.label} must return a tensor, not a {type(latents).__name__}.")
        if latents.dim() != 5 or len(latents) != len(pixels) or not latents.numel():
            raise ConfigError(
                f"{_WHERE} {self.label} must return (B, C, t, h, w), but gave {tuple(latents.shape)} "
                f"for pixels of shape {tuple(pixels.shape)}."
            )
        return latents


class Autoencoder(VisualEncoder):
    """A diffusers autoencoder. One made for images encodes each frame by itself."""

    @checks.checked
    def __init__(
        self,
        device: str,
        *,
        name: PathText,
        subfolder: Optional[Text] = "",
        revision: Optional[Text] = None,
        compute_dtype: Text = "float32",
        tiling: Flag = False,
    ) -> None:
        super().__init__(device)
        self._checkpoint = Checkpoint.of(_WHERE, name, subfolder, revision)
        self._dtype = float_dtype(f"{_WHERE}.compute_dtype", compute_dtype)
        self.label, self._tiling = self._checkpoint.label, tiling

    def settings(self) -> dict[str, Any]:
        return {"model": self._checkpoint.identity(), "compute_dtype": dtype_name(self._dtype), "tiling": self._tiling}

    def _load(self, device: torch.device) -> Callable[[torch.Tensor], Any]:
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
        sees_time = any(isinstance(module, torch.nn.Conv3d) for module in getattr(model, "encoder", model).modules())
        return functools.partial(self._encode if sees_time else self._encode_frames, model)

    def _encode(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        result = model.encode(pixels.to(self._dtype), return_dict=False)[0]
        return result if isinstance(result, torch.Tensor) else result.mode()

    def _encode_frames(self, model: Any, pixels: torch.Tensor) -> torch.Tensor:
        return torch.stack([self._encode(model, frame) for frame in pixels.unbind(2)], dim=2)


class UsersEncoder(VisualEncoder):
    """A function, which gets `options` with every call, or a class, which is made from them once in each worker."""

    @checks.checked
    def __init__(self, device: str, *, callable: Text, options: Optional[dict[str, Any]] = None) -> None:
        super().__init__(device)
        self.label, self._options = callable, options or {}

    def settings(self) -> dict[str, Any]:
        return {"callable": self.label, "options": json.loads(json.dumps(self._options, default=str))}

    def _load(self, device: torch.device) -> Callable[[torch.Tensor], Any]:
        encoder = checks.import_object(f"{_WHERE}.callable", self.label)
        if inspect.isclass(encoder):
            encoder = checks.call_with_options(f"{_WHERE}.options", encoder, self._options)
        elif self._options and callable(encoder):
            return functools.partial(encoder, **self._options)
        if not callable(encoder):
            raise ConfigError(f"{_WHERE}.callable {self.label!r} must name a function, or a class with __call__.")
        return encoder.to(device).eval() if isinstance(encoder, torch.nn.Module) else encoder
