"""Fine-tunes SmolVLM on packed chats from Parquet, such as the_cauldron's or FineVision's.

    python scripts/finetune_smolvlm.py --train 'data/train-*.parquet' --validation data/validation.parquet

Without data it draws some coloured shapes, and teaches the model its own way to name them. That runs on a CPU.
"""

from __future__ import annotations

import argparse
import io
import itertools
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from flamingo_data import Loader, step_loss

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange", "black", "pink")


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", help="Parquet files with images and texts")
    parser.add_argument("--validation", help="the same, to measure the loss before and after")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=1, help="packed rows in a step")
    parser.add_argument("--max-tokens", type=int, default=1024, help="the length of a row")
    parser.add_argument("--longest-edge", type=int, default=512, help="512 is one tile; the model's own is 2048")
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--output", type=Path, help="a folder for the tuned model")
    args = parser.parse_args()
    if bool(args.train) != bool(args.validation):
        parser.error("give both --train and --validation, or neither")
    return args


def write_shapes(path: Path, colours: tuple[str, ...]) -> str:
    rows = []
    for colour, shape in itertools.product(colours, ("ellipse", "rectangle")):
        image, file = Image.new("RGB", (320, 240), "white"), io.BytesIO()
        getattr(ImageDraw.Draw(image), shape)((60, 50, 260, 190), fill=colour)
        image.save(file, "PNG")
        texts = [{"user": "Label it.", "assistant": f"shape={shape}; colour={colour}"}]
        rows.append({"images": [{"bytes": file.getvalue(), "path": None}], "texts": texts})
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


@torch.no_grad()
def mean_loss(model: Any, loader: Loader) -> float:
    model.eval()
    total = tokens = 0.0
    for batch in loader:
        total += batch.info.weight * step_loss(model, batch.to(model.device)).item()
        tokens += batch.info.weight
    return total / tokens


def fine_tune(args: argparse.Namespace, train: str, validation: str) -> None:
    torch.manual_seed(0)
    processor = AutoProcessor.from_pretrained(args.model, size={"longest_edge": args.longest_edge})
    model = AutoModelForImageTextToText.from_pretrained(args.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu").model.vision_model.requires_grad_(False)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.learning_rate)

    keys: dict[str, Any] = {"task": "conversation", "processor": processor, "packing": {"max_tokens": args.max_tokens}}
    loader = Loader(sources=train, batch_size=args.batch_size, batches_per_epoch=args.steps, **keys)
    held_out = Loader(sources=validation, batch_size=args.batch_size, evaluate=True, **keys)
    with loader, held_out:
        before = mean_loss(model, held_out)
        model.train()
        for step, batch in enumerate(loader, 1):
            loss = step_loss(model, batch.to(model.device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            print(f"step {step}: loss {loss.item():.3f} on {len(batch.info.keys)} chats", flush=True)
        print(f"validation loss: {before:.3f} before, {mean_loss(model, held_out):.3f} after")
    if args.output:
        model.save_pretrained(args.output)
        processor.save_pretrained(args.output)


def main() -> None:
    args = parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train = args.train or write_shapes(Path(folder, "train.parquet"), COLOURS[1:])
        fine_tune(args, train, args.validation or write_shapes(Path(folder, "validation.parquet"), COLOURS[:1]))


if __name__ == "__main__":
    main()
