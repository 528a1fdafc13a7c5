"""Real model classes with tiny random weights, and visual encoders as users write them."""

from __future__ import annotations

import os
import time
from pathlib import Path

import torch

WORDS = ["a", "the", "red", "car", "clip", "photo", "number", "of", "café", "猫"]
TEXT_WIDTH = 32


def save_umt5(folder: Path, seed: int = 0, tokenizer_folder: Path | None = None) -> Path:
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    special = ["<pad>", "</s>", "<unk>"]
    pieces = [(token, 0.0) for token in special] + [(f"▁{word}", -1.0) for word in WORDS]
    pieces += [(character, -5.0) for character in "▁abcdefghijklmnopqrstuvwxyzABC0123456789&.,"]
    backend = Tokenizer(models.Unigram(pieces, unk_id=2))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    names = dict(zip(("pad_token", "eos_token", "unk_token"), special))
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names).save_pretrained(tokenizer_folder or folder)
    torch.manual_seed(seed)
    config = transformers.UMT5Config(
        vocab_size=len(pieces), d_model=TEXT_WIDTH, d_kv=8, d_ff=48, num_layers=2, num_heads=2, dropout_rate=0.5
    )
    transformers.UMT5EncoderModel(config).save_pretrained(folder)
    return folder


def save_video_autoencoder(folder: Path, seed: int = 0) -> Path:
    """Wan's, which compresses 4x8x8."""
    from diffusers import AutoencoderKLWan

    torch.manual_seed(seed)
    shape = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    AutoencoderKLWan(**shape, latents_mean=[-0.2, 0, 0.1, 0.3], latents_std=[0.5, 0.2, 1, 2]).save_pretrained(folder)
    return folder


def save_cogvideox_autoencoder(folder: Path) -> Path:
    from diffusers import AutoencoderKLCogVideoX

    torch.manual_seed(0)
    shape = {"block_out_channels": [8] * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
    AutoencoderKLCogVideoX(**shape).save_pretrained(folder)
    return folder


def save_image_autoencoder(folder: Path) -> Path:
    """Stable Diffusion's, which compresses 8x8."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=[8] * 4, norm_num_groups=4).save_pretrained(folder)
    return folder


def unchanged(pixels: torch.Tensor, scale: float = 1) -> torch.Tensor:
    return pixels * scale


def noisy(pixels: torch.Tensor) -> torch.Tensor:
    return pixels + torch.randn_like(pixels)


def nan_if_bright(pixels: torch.Tensor) -> torch.Tensor:
    return torch.stack([clip * torch.nan if clip.mean() > 0.9 else clip for clip in pixels])


def without_time(pixels: torch.Tensor) -> torch.Tensor:
    return pixels[:, :, 0]


class Watched(torch.nn.Module):
    """Writes each load and call to `folder/log`. While `folder/fail` exists, the call that it numbers raises.

    While `folder/meet` exists, loading waits until that many processes have loaded.
    """

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.folder, self.calls = Path(folder), 0
        self.log("load")
        while (self.folder / "meet").exists() and len(events(self.folder, "load")) < int(
            (self.folder / "meet").read_text()
        ):
            time.sleep(0.05)

    def log(self, event: str) -> None:
        with open(self.folder / "log", "a") as file:
            file.write(f"{event} {os.getpid()}\n")

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        if (self.folder / "fail").exists() and self.calls == int((self.folder / "fail").read_text()):
            raise RuntimeError("out of memory")
        self.log("call")
        return pixels[..., ::4, ::4]


def events(folder: Path, event: str) -> list[int]:
    """The process of each `load` or `call` of a `Watched`."""
    lines = (folder / "log").read_text().splitlines() if (folder / "log").exists() else []
    return [int(line.split()[1]) for line in lines if line.startswith(event)]
