"""The recorded runs: how their loaders are made, and what is kept of each batch."""

import hashlib
import json
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torchvision import transforms

from flamingo_data import Loader, flatten_stats, get_data
from tests.released.data import COLOUR_STEP, FIXTURES, tokenizer

#: Added to every loader. If a default changes, the setting that keeps the released behaviour goes here.
RELEASED_KEYS = {"shuffle": "shards", "balance": False}
RELEASED_ARGS = {"data_shuffle": "shards"}


def make_loader(data, keys, **changes):
    """A `Loader`, or with `get_data` among the keys, OpenFlamingo's `dataloader` of that type."""
    text = json.dumps({"seed": 7, "workers": 0, **keys, **changes})
    for name, folder in ("$data", data), ("$fixtures", FIXTURES):
        text = text.replace(name, json.dumps(str(folder))[1:-1])
    keys = json.loads(text)
    if dataset_type := keys.pop("get_data", None):
        steps = [transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()]
        processor = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.5] * 3)])
        return get_data(SimpleNamespace(**RELEASED_ARGS, **keys), processor, tokenizer(), dataset_type).dataloader
    shared = {"image_processor": {"size": 8, "mean": 0.5, "std": 0.5}, "window_samples": 4, **RELEASED_KEYS}
    return Loader(tokenizer=tokenizer(), **{**shared, **keys})


class Case(NamedTuple):
    keys: dict
    #: States are saved after these numbers of batches.
    stops: tuple = (3, 6, 10)
    world_size: int = 1
    #: What is different in the run that resumes.
    resumed: dict = {}  # noqa: RUF012


CAPTIONS = {"task": "caption", "sources": "$data/captions/{0..4}.tar", "batch_size": 4, "batches_per_epoch": 6}
STRIPED = {**CAPTIONS, "sources": "$data/captions/{0..1}.tar", "window_samples": 2}
MMC4 = {**CAPTIONS, "task": {"type": "mmc4", "max_tokens": 48}, "sources": "$data/mmc4/{0..2}.tar", "batch_size": 2}
CHATS = {**CAPTIONS, "task": {"type": "conversation", "max_tokens": 200}, "sources": "$data/chats/{0..1}.tar"}
MIX = {
    **CAPTIONS,
    "sources": [
        {"name": "captions", "shards": CAPTIONS["sources"], "weight": 3},
        {"name": "pages", "shards": MMC4["sources"], "task": MMC4["task"], "weight": 1.5},
        {"name": "chats", "shards": CHATS["sources"], "task": CHATS["task"]},
    ],
}
PACKED = {
    **MMC4,
    "task": {"type": "mmc4", "max_tokens": 24, "max_num_images": 3},
    "packing": {"split_documents": True, "block_rows": 4},
}
BUCKETS = {
    "task": {
        "type": "video",
        "buckets": {"tiny": {1: [1.0, 3], 3: [0.9, 3], 5: [[1.0, 0.7], 2]}},
        "bucket_shapes": {"tiny": [[8, 16], [16, 8]]},
        "flip_probability": 0.5,
        "max_tokens": 12,
    },
    "sources": "$data/clips/{0..1}.tar",
    "batches_per_epoch": 6,
}
LAION_ARGS = {
    "get_data": "image_text",
    "laion_shards": CAPTIONS["sources"],
    "batch_size_laion": 4,
    "train_num_samples_laion": 24,
    "data_window_bytes": 500,
}
MMC4_ARGS = {
    "get_data": "mmc4",
    "mmc4_shards": MMC4["sources"],
    "batch_size_mmc4": 2,
    "train_num_samples_mmc4": 12,
    "mmc4_textsim_threshold": 0.24,
    "data_window_bytes": 150_000,
}
EVALUATION = {"evaluate": True}

CASES = {
    "captions": Case(CAPTIONS),
    "captions_two_lanes": Case({**CAPTIONS, "lanes": 2, "uint8_images": True}),
    "captions_resampled": Case({**CAPTIONS, "resampled": True}),
    "captions_restart": Case({**CAPTIONS, "epoch_mode": "restart"}),
    "captions_get_data": Case(LAION_ARGS),
    "faulty_shards": Case({**CAPTIONS, "sources": "$data/captions/{2..6}.tar"}),
    "gzip": Case({**CAPTIONS, "sources": "$fixtures/shards/captions/{0..2}.tar.gz", "lanes": 2}),
    "mmc4": Case(MMC4),
    "mmc4_get_data": Case(MMC4_ARGS),
    "conversation": Case(CHATS),
    "mix": Case(MIX),
    "packed": Case(PACKED, stops=(1, 3, 6, 10)),
    "packed_mix": Case({**MIX, "packing": {"max_tokens": 256, "split_documents": True, "block_rows": 2}}),
    "packed_on_two_ranks": Case(PACKED, resumed={"world_size": 2, "batch_size": 1}),
    "buckets": Case(BUCKETS),
    "buckets_two_ranks": Case(BUCKETS, stops=(3,), world_size=2),
    "evaluation": Case({**CAPTIONS, **EVALUATION}, stops=(2, 7)),
    "evaluation_mix": Case({**MIX, **EVALUATION}, stops=(2, 7), world_size=2),
    "evaluation_packed": Case({**PACKED, **EVALUATION}, stops=(1, 3, 8)),
    "evaluation_buckets": Case({**BUCKETS, **EVALUATION}, stops=(2,)),
    "striped": Case(STRIPED),
    "striped_three_ranks": Case({**STRIPED, "batch_size": 2}, world_size=3),
    "striped_grows": Case(STRIPED, stops=(4,), world_size=2, resumed={"world_size": 4, "batch_size": 2}),
    "striped_shrinks": Case(STRIPED, stops=(4,), world_size=2, resumed={"world_size": 1, "batch_size": 8}),
    "another_global_batch": Case(CAPTIONS, stops=(4,), resumed={"batch_size": 8}),
}
#: Two ranks wrote `state_dir`, for two epochs.
FOLDER_CASES = {
    "image_text": ({**LAION_ARGS, "batch_size_laion": 2}, "data_state_dir", "batch_size_laion"),
    "mmc4": (MMC4_ARGS, "data_state_dir", "batch_size_mmc4"),
    "loader": (CAPTIONS, "state_dir", "batch_size"),
}


def start(data, case):
    """Each rank's run from a fresh start, with a state at every stop."""
    ranks = []
    for rank in range(case.world_size):
        with make_loader(data, case.keys, rank=rank, world_size=case.world_size) as loader:
            ranks.append(_run(loader, 14, case.stops))
    return ranks


def resume(data, case, states, **changes):
    """Each rank's run from all ranks' `states`."""
    changes = {"world_size": case.world_size, **case.resumed, **changes}
    ranks = []
    for rank in range(changes["world_size"]):
        with make_loader(data, case.keys, rank=rank, **changes) as loader:
            loader.load_state_dict(states[rank] if len(states) == changes["world_size"] else states)
            ranks.append(_run(loader, 8))
    return ranks


def run_epochs(data, name, folder, epochs, world_size):
    """Each rank's batches in these epochs, as a train script with a state folder gets them."""
    keys, folder_key, size_key = FOLDER_CASES[name]
    changes = {folder_key: str(folder), size_key: keys[size_key] * 2 // world_size, "world_size": world_size}
    ranks = []
    for rank in range(world_size):
        with make_loader(data, keys, rank=rank, **changes) as loader:
            ranks.append([])
            for epoch in epochs:
                loader.set_epoch(epoch)
                ranks[-1] += map(describe, loader)
    return ranks


def _run(loader, most, stops=()):
    batches, steps, states = [], [], []
    for batch in _endless(loader):
        batches.append(describe(batch))
        steps.append(f"{loader.epoch}:{loader.batches_done}")
        if len(batches) in stops:
            states.append(loader.state_dict())
        if len(batches) == most:
            break
    counters = {name: count for name, count in flatten_stats(loader.stats()).items() if "seconds" not in name}
    states = json.loads(json.dumps([*states, loader.state_dict()]))
    return {"batches": batches, "steps": " ".join(steps), "counters": counters, "states": states}


def _endless(loader):
    yield from loader
    while _is_training(loader):
        yield from loader


def _is_training(loader):
    try:
        return len(loader) > 0
    except TypeError:
        return False


def describe(value):
    """A batch as plain data, in which a tensor is its dtype, its shape and a digest."""
    if isinstance(value, dict):
        if "segment_ids" in value:  # The recordings have a mask in packed batches too, which follows from these.
            value = {**value, "attention_mask": (value["segment_ids"] > 0).long()}
        return {name: describe(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.ndim >= 4:
        # Two corners tell which image or frame it is, and whether it was flipped.
        corners = value[..., 0, [0, -1]].double()
        numbers = ((corners if value.dtype == torch.uint8 else (corners + 1) * 127.5) / COLOUR_STEP).round().long()
    else:
        numbers = (value * 1000).round().long() if value.is_floating_point() else value
    digest = hashlib.sha256(json.dumps(numbers.tolist()).encode()).hexdigest()[:10]
    return f"{str(value.dtype).removeprefix('torch.')} {'x'.join(map(str, value.shape))} {digest}"
