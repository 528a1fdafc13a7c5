#!/usr/bin/env python
"""Trains a small Flamingo-style model from both loaders, with checkpoints that resume exactly.

Examples:
  python scripts/train_example.py                       # on generated data
  torchrun --nproc-per-node 2 scripts/train_example.py --checkpoint run.pt
  horovodrun -np 2 python scripts/train_example.py --laion_shards 'laion/*.tar' --mmc4_shards 'mmc4/*.tar' \\
      --tokenizer openai-community/gpt2

Run the same command again to go on from the checkpoint, on any number of ranks that divides --data_lanes.
"""

from __future__ import annotations

import argparse
import json
import os
import tempfile
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torchvision import transforms
from transformers import AutoTokenizer

from flamingo_data import add_data_args, gather_states, get_data, make_labels, sum_stats
from flamingo_data.tools.demo import write_demo_data

IMAGE_SIZE, PATCH, WIDTH, HEADS, LAYERS = 64, 16, 64, 4, 2
PATCHES = (IMAGE_SIZE // PATCH) ** 2


class TinyFlamingo(nn.Module):
    """A vision encoder, and a causal language model whose tokens attend to the latest image before them."""

    def __init__(self, vocabulary: int, max_tokens: int, image_id: int) -> None:
        super().__init__()
        self.image_id = image_id
        layer = {"dim_feedforward": 2 * WIDTH, "dropout": 0.0, "batch_first": True, "norm_first": True}
        self.patches = nn.Conv2d(3, WIDTH, PATCH, stride=PATCH)
        self.patch_places = nn.Parameter(torch.zeros(PATCHES, WIDTH))
        self.vision = nn.TransformerEncoderLayer(WIDTH, HEADS, **layer)  # type: ignore[arg-type]
        self.no_image = nn.Parameter(torch.zeros(1, 1, PATCHES, WIDTH))
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(max_tokens, WIDTH)
        self.layers = nn.ModuleList(nn.TransformerDecoderLayer(WIDTH, HEADS, **layer) for _ in range(LAYERS))  # type: ignore[arg-type]
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary))

    def forward(self, images: torch.Tensor, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The mean loss of the rows, from (B, N, 3, H, W) images and (B, L) ids. Padding is on the right."""
        (batch, slots), length, device = images.shape[:2], ids.shape[1], ids.device
        seen = self.vision(self.patches(images.flatten(0, 1)).flatten(2).transpose(1, 2) + self.patch_places)
        seen = torch.cat([self.no_image.expand(batch, -1, -1, -1), seen.unflatten(0, (batch, slots))], 1).flatten(1, 2)
        image_of_patch = torch.arange(slots + 1, device=device).repeat_interleave(PATCHES)
        other_images = (ids == self.image_id).cumsum(1)[:, :, None] != image_of_patch
        later_tokens = torch.ones(length, length, dtype=torch.bool, device=device).triu(1)

        hidden = self.tokens(ids) + self.places.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, seen, later_tokens, other_images.repeat_interleave(HEADS, 0))
        losses = functional.cross_entropy(self.head(hidden[:, :-1]).transpose(1, 2), labels[:, 1:], reduction="none")
        return (losses.sum(1) / (labels[:, 1:] != -100).sum(1).clamp(min=1)).mean()


class Cluster:
    """One process, torchrun or horovodrun. The loaders find their rank by themselves once this is set up."""

    def __init__(self) -> None:
        self.horovod: Any = None
        self.rank, self.size, local_rank = 0, 1, 0
        if "RANK" in os.environ:
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
            self.rank, self.size, local_rank = dist.get_rank(), dist.get_world_size(), int(os.environ["LOCAL_RANK"])
        elif {"HOROVOD_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"} & set(os.environ):
            import horovod.torch as hvd

            hvd.init()
            self.horovod, self.rank, self.size, local_rank = hvd, hvd.rank(), hvd.size(), hvd.local_rank()
        self.device = torch.device("cuda", local_rank) if torch.cuda.is_available() else torch.device("cpu")
        if torch.cuda.is_available():
            torch.cuda.set_device(self.device)

    def average(self, tensors: list[torch.Tensor]) -> None:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        if self.horovod:
            flat = self.horovod.allreduce(flat)
        elif self.size > 1:
            dist.all_reduce(flat.div_(self.size))
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors])):
            tensor.copy_(mean.view_as(tensor))


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--laion_shards", help="by default, generated data")
    parser.add_argument("--mmc4_shards", help="by default, generated data")
    parser.add_argument("--tokenizer", help="a hub name or a folder; by default, one for the generated data")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--steps", type=int, default=25, help="in each epoch")
    parser.add_argument("--global_batch", type=int, default=8, help="documents over all ranks; captions are twice that")
    parser.add_argument("--mmc4_textsim_threshold", type=float, default=0.24)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="file to save to, and to resume from if it exists")
    parser.add_argument("--checkpoint_steps", type=int, default=10)
    parser.add_argument("--trace", type=Path, help="JSON lines of each step's loss and of checksums of its samples")
    add_data_args(parser).set_defaults(mmc4_max_tokens=96)
    return parser.parse_args()


def make_loaders(args: argparse.Namespace, cluster: Cluster, tokenizer: Any) -> dict[str, Any]:
    if args.global_batch % cluster.size:
        raise SystemExit(f"--global_batch must be a multiple of the {cluster.size} ranks.")
    args.batch_size_mmc4, args.train_num_samples_mmc4 = (
        args.global_batch // cluster.size,
        args.steps * args.global_batch,
    )
    args.batch_size_laion, args.train_num_samples_laion = 2 * args.batch_size_mmc4, 2 * args.train_num_samples_mmc4
    crop = [transforms.Resize(IMAGE_SIZE), transforms.CenterCrop(IMAGE_SIZE)]
    processor = transforms.Compose([*crop, transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    return {kind: get_data(args, processor, tokenizer, kind) for kind in ("image_text", "mmc4")}


def save(path: Path, cluster: Cluster, trained: dict[str, Any], loaders: dict[str, Any]) -> None:
    states = {kind: gather_states(loader) for kind, loader in loaders.items()}  # Every rank takes part.
    if cluster.rank == 0:
        torch.save({**{name: part.state_dict() for name, part in trained.items()}, **states}, f"{path}.partial")
        os.replace(f"{path}.partial", path)


def train(args: argparse.Namespace, cluster: Cluster) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(args.tokenizer)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|endofchunk|>", "<image>"], "pad_token": "<PAD>"})
    loaders = make_loaders(args, cluster, tokenizer)
    laion, mmc4 = loaders.values()

    torch.manual_seed(args.seed)
    max_tokens = max(args.laion_max_tokens, args.mmc4_max_tokens)
    model = TinyFlamingo(len(tokenizer), max_tokens, tokenizer.convert_tokens_to_ids("<image>")).to(cluster.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    trained: dict[str, Any] = {"model": model, "optimizer": optimizer}
    if args.checkpoint and args.checkpoint.exists():
        checkpoint = torch.load(args.checkpoint, map_location="cpu", weights_only=True)
        for name, part in {**trained, **loaders}.items():
            part.load_state_dict(checkpoint[name])

    for epoch in range(laion.dataloader.epoch, args.epochs):
        laion.set_epoch(epoch)
        mmc4.set_epoch(epoch)
        for (images, (caption_ids, _)), (page_images, page_text) in zip(laion.dataloader, mmc4.dataloader):
            step = epoch * len(laion.dataloader) + laion.batches_done
            page_ids = torch.cat([ids for ids, _ in page_text])
            inputs = [
                (images[:, None], caption_ids, make_labels(caption_ids, tokenizer, interleaved=False)),
                (page_images, page_ids, make_labels(page_ids, tokenizer)),
            ]
            loss = torch.stack(
                [model(*(x.to(cluster.device, non_blocking=True) for x in part)) for part in inputs]
            ).sum()
            optimizer.zero_grad()
            loss.backward()
            cluster.average([loss.detach(), *(p.grad for p in model.parameters() if p.grad is not None)])
            optimizer.step()

            if args.trace:
                trace_step(args.trace, cluster, step, loss.item(), [*images, *page_images])
            if cluster.rank == 0 and (step == 1 or step % 10 == 0):
                print(f"epoch {epoch}  step {step}  loss {loss.item():.3f}", flush=True)
            if args.checkpoint and step % args.checkpoint_steps == 0:
                save(args.checkpoint, cluster, trained, loaders)

    for kind, loader in loaders.items():
        stats = sum_stats(gather_states(loader.stats()))
        if cluster.rank == 0:
            print(f"{kind}: delivered {stats['delivered']}, skipped {stats['skipped']}")


def trace_step(path: Path, cluster: Cluster, step: int, loss: float, samples: list[torch.Tensor]) -> None:
    checksums = gather_states([zlib.crc32(sample.numpy().tobytes()) for sample in samples])
    if cluster.rank == 0:
        with open(path, "a") as log:
            print(json.dumps({"step": step, "loss": loss, "samples_by_rank": checksums}), file=log)


def main() -> None:
    args, cluster = parse_args(), Cluster()
    with tempfile.TemporaryDirectory() as folder:
        if not (args.laion_shards and args.mmc4_shards and args.tokenizer):
            demo = write_demo_data(folder)
            args.laion_shards, args.mmc4_shards = args.laion_shards or demo.laion, args.mmc4_shards or demo.mmc4
            args.tokenizer = args.tokenizer or demo.tokenizer
        train(args, cluster)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
