"""Video examples into batches, and back into rows to show. Pixels stay bytes until they reach the trainer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from flamingo_data.common.checks import as_list
from flamingo_data.descriptions import Prompt, Row, Strip
from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.decoding import Pixels
from flamingo_data.media.pixels import Normalization
from flamingo_data.tasks.video.sampling import evenly_spaced


class _ToSignedUnit(Normalization):
    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        """uint8 to [-1, 1]. All channels are alike, so any shape will do."""
        return images.to(torch.float32, copy=True).div_(127.5).sub_(1)


NORMALIZATION: Normalization = _ToSignedUnit(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


class Frames(NamedTuple):
    pixels: Pixels  # (3, T, H, W)
    #: How many frames are not padding.
    real: int


def collate_frames(name: str, clips: list[Frames], length: int, extra_images: int, uint8: bool) -> dict[str, Any]:
    """(B, 3, length + extra_images, H, W) and its mask. Shorter clips repeat their last frame."""
    videos, mask = [], np.ones((len(clips), length + extra_images), bool)
    for row, clip in enumerate(clips):
        own = clip.pixels.shape[1]
        order = [*range(own), *[own - 1] * (length - own), *evenly_spaced(own, extra_images)]
        videos.append(clip.pixels if len(order) == own else clip.pixels.take(order, axis=1))
        mask[row, clip.real : length] = False
    return {name: Deferred(_stack, videos, uint8), f"{name}_mask": mask}


def collate_first_frames(clips: list[Frames], uint8: bool) -> Deferred:
    return Deferred(_stack, [np.ascontiguousarray(clip.pixels[:, 0]) for clip in clips], uint8)


def _stack(pool: BufferPool, arrays: list[Pixels], uint8: bool) -> torch.Tensor:
    out = pool.empty((len(arrays), *arrays[0].shape), torch.uint8 if uint8 else torch.float32)
    if uint8:
        np.stack(arrays, out=out.numpy())
    else:
        # With time folded into height, a video is one tall image.
        tall = (3, -1, arrays[0].shape[-1])
        NORMALIZATION.fill(out.view(len(arrays), *tall), [array.reshape(tall) for array in arrays])
    return out


def describe_row(batch: Mapping[str, Any], row: int, extra_images: int, tokenizers: Sequence[Any]) -> Row:
    length = batch["video"].shape[2] - extra_images
    frames, height, width = (int(batch[name][row]) for name in ("num_frames", "height", "width"))
    facts = [f"{frames:,} frames at {batch['fps'][row]:.3g} fps" if frames > 1 else "1 frame"]
    facts += [f"{length - frames:,} padding"] * (length > frames) + [f"{width} × {height}"]
    strips = []
    for name, score, half in ("video", "score", "chosen"), ("video_rejected", "score_rejected", "rejected"):
        if name in batch:
            video, real = batch[name][row], batch[f"{name}_mask"][row].tolist()
            title = f"{half}, score {batch[score][row]:g}" if score in batch else ""
            strips.append(Strip(video[:, :length], real[:length], NORMALIZATION, title))
            if extra_images:
                strips.append(Strip(video[:, length:], real[length:], NORMALIZATION, "extra images"))
    prompts = [  # Extra images repeat the prompt.
        Prompt(torch.atleast_2d(ids[row])[0], torch.atleast_2d(mask[row])[0], tokenizer)
        for tokenizer, ids, mask in zip(tokenizers, as_list(batch.get("prompt_ids")), as_list(batch.get("prompt_mask")))
    ]
    return Row(batch["keys"][row], [*strips, batch["text"][row], *prompts], facts)
