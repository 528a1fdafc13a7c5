"""The recorded runs over captions, texts, chats and pages, with a processor and without, and what is kept of them."""

import functools
import json
from itertools import islice

import numpy as np
import torch

from flamingo_data import Loader
from tests.released.data import FIXTURES, tokenizer
from tests.released.streams import describe

DOCUMENTS = FIXTURES.parent / "released_2"
#: So many batches are recorded, and states after these numbers of them. Whole passes end on the way.
BATCHES, STOPS = 9, (0, 2, 5)
#: Pixels are compared at so many places, in 32nds of a normalised unit, and may be off by one.
_PLACES, _LEVELS, _TOLERANCE = 64, 32, 1

_SHARDS = {
    "caption": "$data/photos/{0..1}.tar",
    "text": "$data/texts/{0..1}.tar",
    "conversation": "$data/dialogues/{0..1}.tar",
    "interleaved": "$data/pages/{0..1}.tar",
    "mmc4": "$data/mmc4/{0..1}.tar",
}


def source(kind, shards=None, **options):
    return {"name": kind, "shards": shards or _SHARDS[kind], "task": {"type": kind, **options}}


def case(processor, *sources, **keys):
    return {**({"processor": processor} if processor else {}), "sources": list(sources), "batch_size": 3, **keys}


def rows(max_tokens, **options):
    return {"packing": {"max_tokens": max_tokens, "block_rows": 2, **options}, "batch_size": 2}


ENDLESS = {"batches_per_epoch": 4}
FLIPS = {"flip_probability": 0.5}
SPLIT = {"split_documents": True}
FILMS = source("conversation", "$data/films/{0..1}.tar", video={"frames": 4, "tokens_per_second": 25})
ALL = [source(kind) for kind in _SHARDS]
WEIGHTED = [{**each, "weight": weight} for each, weight in zip(ALL, (3, 1, 2, 1.5, 1))]
NEVA = {"format": "neva", "max_tokens": 48, "max_images": 3, "placeholder": {"tokens": "<image>", "patch_size": 14}}

#: With a processor, a case without `batches_per_epoch` or weights is a whole pass.
CASES = {
    "captions": case("llava", source("caption", max_tokens=40, **FLIPS), **ENDLESS),
    "captions_pass": case("idefics3", source("caption", max_tokens=80, **FLIPS)),
    "captions_pass_said_to_continue": case("llava", source("caption"), epoch_mode="continue"),
    "captions_packed": case("qwen2.5", source("caption", max_tokens=50), **rows(96), **ENDLESS),
    "text": case("llava", source("text", max_tokens=64), **ENDLESS),
    "text_pass": case("qwen2.5", source("text", max_tokens=64)),
    "text_split": case("llava", source("text"), **rows(64, **SPLIT), **ENDLESS),
    "text_split_pass": case("qwen2.5", source("text"), **rows(160, **SPLIT)),
    "chats": case("idefics3", source("conversation", max_tokens=150, **FLIPS), **ENDLESS),
    "chats_pass": case("qwen2.5", source("conversation", max_tokens=110, system="a small cat")),
    "chats_pass_second_rank": case("llava", source("conversation"), batch_size=2, rank=1, world_size=2),
    "chats_packed": case("llava", source("conversation", max_tokens=90), **rows(160), **ENDLESS),
    "chats_packed_pass": case("qwen2.5", source("conversation"), **rows(200, max_patches=160)),
    "chats_packed_pass_said_to_continue": case("idefics3", source("conversation"), **rows(256), epoch_mode="continue"),
    "chats_evaluation": case("llava", source("conversation", max_tokens=90), batch_size=2, evaluate=True),
    "videos": case("qwen2.5", FILMS, **ENDLESS),
    "videos_pass": case("qwen2.5", {**FILMS, "task": {**FILMS["task"], "max_tokens": 80}}),
    "videos_packed_pass": case("qwen2.5", FILMS, **rows(200)),
    "pages": case("qwen2.5", source("interleaved", max_tokens=90, max_images=2, **FLIPS), **ENDLESS),
    "pages_pass": case("llava", source("interleaved", max_tokens=80)),
    "pages_packed": case("llava", source("interleaved", max_tokens=70), **rows(128), **ENDLESS),
    "pages_split": case("idefics3", source("interleaved", max_images=2), **rows(128, **SPLIT), **ENDLESS),
    "pages_split_pass": case("llava", source("interleaved", max_tokens=64, **FLIPS), **rows(160, **SPLIT)),
    "mmc4": case("llava", source("mmc4", max_tokens=80, max_num_images=3, **FLIPS), **ENDLESS),
    "mmc4_pass": case("qwen2.5", source("mmc4", max_tokens=80)),
    "mmc4_split": case("qwen2.5", source("mmc4", max_num_images=2), **rows(80, **SPLIT), **ENDLESS),
    "mix": case("llava", *WEIGHTED, **ENDLESS),
    "mix_packed_by_tokens": case("idefics3", *WEIGHTED, **rows(200), **ENDLESS, mix_by="tokens"),
    "mix_split": case("qwen2.5", *WEIGHTED, **rows(128, **SPLIT), **ENDLESS),
    "mix_packed_pass": case("llava", *ALL, **rows(512)),
    "plain_text": case(None, source("text", max_tokens=24), **ENDLESS),
    "plain_text_packed": case(None, source("text", max_tokens=24), **rows(48), **ENDLESS),
    "plain_text_split": case(None, source("text", max_tokens=24), **rows(24, **SPLIT), **ENDLESS),
    "plain_pages": case(None, source("interleaved", max_tokens=40, max_images=2, **FLIPS), **ENDLESS),
    "plain_pages_packed": case(None, source("interleaved", max_tokens=40, max_images=2), **rows(80), **ENDLESS),
    "plain_pages_split": case(None, source("interleaved", max_tokens=24, max_images=2), **rows(24, **SPLIT), **ENDLESS),
    "plain_neva": case(None, source("interleaved", **NEVA), **ENDLESS),
    "plain_neva_split_pass": case(None, source("interleaved", **NEVA), **rows(64, **SPLIT), epoch_mode="pass"),
}


@functools.cache
def _processor(name):
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(DOCUMENTS / "processors" / name)


def make_loader(data, name, **more):
    keys = json.loads(json.dumps(CASES[name]).replace("$data", json.dumps(str(data))[1:-1]))
    if "processor" in keys:
        keys["processor"] = _processor(keys["processor"])
    else:
        keys |= {"tokenizer": tokenizer(), "image_processor": {"size": 28, "mean": 0.5, "std": 0.5}}
    return Loader(seed=7, workers=0, window_samples=4, **keys, **more)


def steps(loader, name, count):
    """The next batches as plain data, each with its place in the run and its samples."""
    epochs = range(1 if CASES[name].get("evaluate") else count + 1)
    for batch in islice((batch for _ in epochs for batch in loader), count):
        samples = [f"{each['row']}:{each['key']}{'*' * each.get('filler', False)}" for each in loader.trace()]
        fields = {field: _summary(value) for field, value in batch.items()}
        yield {"step": f"{loader.epoch}:{loader.batches_done}", "samples": " ".join(samples), **fields}


def _summary(value):
    """Whole numbers are digested. Pixels depend on a resizer's rounding, so some are kept to compare loosely."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim >= 2):
        return _exact(value)
    places = (np.arange(1, _PLACES + 1) * (5**0.5 - 1) / 2 % 1 * value.numel()).astype(int)
    levels = (value.flatten()[places] * _LEVELS).round().to(torch.int8)
    return {"tensor": f"{value.dtype} {list(value.shape)}", "levels": levels.numpy().tobytes().hex()}


def _exact(value):
    if isinstance(value, torch.Tensor) and value.ndim >= 4:  # `describe` would take a mask for pixels.
        return [list(value.shape), describe(value.flatten())]
    return describe(value)


def without_rounding(now, then):
    """The step `now`, with the pixels of `then` wherever they are alike."""

    def levels(field):
        return np.frombuffer(bytes.fromhex(field["levels"]), np.int8).astype(int)

    alike = {
        name: {**now[name], "levels": field["levels"]}
        for name, field in then.items()
        if isinstance(field, dict) and isinstance(now.get(name), dict)
        if np.abs(levels(now[name]) - levels(field)).max() <= _TOLERANCE
    }
    return {**now, **alike}
