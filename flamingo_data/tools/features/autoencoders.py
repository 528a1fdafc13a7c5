"""What diffusers' autoencoders say of themselves, each in its own words: the shapes they take, and their scaling."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

# These also encode whole groups of so many frames, with no first frame by itself.
_FRAME_GROUPS = {"AutoencoderKLCogVideoX": 8, "AutoencoderKLAllegro": 4}


class Compression(NamedTuple):
    #: Frames in each latent frame after the first.
    time: int = 1
    #: Pixels along a latent pixel's side.
    space: int = 1
    frame_group: int | None = None

    def takes(self, frames: int) -> bool:
        """Whether it encodes all of so many frames."""
        return (frames - 1) % self.time == 0 or bool(self.frame_group and frames % self.frame_group == 0)


def compression_of(model: Any) -> Compression:
    time = _stated(model, "temporal_compression_ratio", "scale_factor_temporal")
    space = _stated(model, "spatial_compression_ratio", "scale_factor_spatial")
    halvings = len(model.config.get("block_out_channels") or [None]) - 1
    return Compression(int(time or 1), int(space or 2**halvings), _FRAME_GROUPS.get(type(model).__name__))


def scaling_of(model: Any, channels: int, frames: int) -> torch.Tensor | None:
    """(2, C, 1 or T): what its pipelines subtract from a latent, and what they then multiply it by."""
    neutral = {"latents_mean": 0, "shift_factor": 0, "latents_std": 1, "scaling_factor": 1}
    stated = {name: value for name in neutral if (value := _stated(model, name)) is not None}
    if not stated:
        return None
    constants = (torch.as_tensor(value).to("cpu", torch.float32) for value in {**neutral, **stated}.values())
    # Cosmos has a constant for each channel and latent frame.
    mean, shift, std, factor = (
        each.reshape(channels, -1)[:, :frames] if each.numel() > 1 else each.expand(channels, 1) for each in constants
    )
    return torch.stack(torch.broadcast_tensors(mean + shift, factor / std))


def _stated(model: Any, *names: str) -> Any:
    """An attribute or a buffer comes first: LTX keeps its constants with its weights."""
    places = vars(model), dict(model.named_buffers(recurse=False)), model.config
    return next((place[name] for name in names for place in places if place.get(name) is not None), None)
