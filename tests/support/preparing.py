"""Inputs and configs for `flamingo-data prepare`."""

from __future__ import annotations

import json
from pathlib import Path

import torch
import yaml
from safetensors.torch import load

from tests.support.clips import clip
from tests.support.commands import read_samples
from tests.support.shards import jpeg, write_shards


def members_of(number: int) -> dict:
    """Even numbers are clips and odd ones images, in two shapes each."""
    if number % 2:
        return {"jpg": jpeg(40 + number * 5, (48, 40) if number % 4 == 1 else (30, 50)), "txt": f"photo {number}"}
    return {"mp4": clip(20, 48, 80 if number % 4 else 48, first=number), "txt": f"a clip of {number}"}


def mixed_shards(folder: Path, sizes=(4, 4, 4)) -> str:
    return write_shards(folder, sizes, members_of)


def write_config(folder: Path, source, text_encoder, visual_encoder="unchanged", **keys) -> Path:
    """A plain word for `visual_encoder` names a callable in `tests.support.encoders`."""
    if isinstance(visual_encoder, str):
        visual_encoder = {"callable": f"tests.support.encoders:{visual_encoder}"}
    config = {
        "source": source,
        "output_dir": folder / "out",
        "clips": {"num_frames": 5, "short_side": 32},
        "visual_encoder": visual_encoder,
        "text_encoder": text_encoder,
        **keys,
    }
    path = folder / "prepare.yaml"
    path.write_text(yaml.safe_dump(json.loads(json.dumps(config, default=str))))
    return path


def watched(folder: Path) -> dict:
    return {"callable": "tests.support.encoders:Watched", "options": {"folder": folder}}


def read_features(folder: Path) -> dict[str, dict]:
    """Each sample's metadata and arrays, read without our own reader."""
    samples = read_samples(folder)
    return {key: {**json.loads(each["json"]), **load(each["safetensors"])} for key, each in samples.items()}


def train_from(shards: Path, steps: int) -> list[float]:
    """The losses of a small text-conditioned model that learns to predict the latents' channel means."""
    from flamingo_data import Loader

    loader = Loader(task="features", sources=[{"shards": shards}], batch_size=4, batches_per_epoch=steps, workers=1)
    torch.manual_seed(0)
    model, losses = torch.nn.LazyLinear(4), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for batch in loader:
        text = batch["text_embedding"].float().sum(1) / batch["text_mask"].sum(1, keepdim=True)
        error = model(text)[:, :, None, None, None] - batch["latent"].float()
        loss = error.square().mean(1)[batch["latent_mask"]].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
