"""Where the recordings are, and how they are compared."""

import functools
import gzip
import json
from pathlib import Path

FIXTURES = Path(__file__).parent.parent / "fixtures" / "released_1"
#: Every channel of every pixel in the shards is a multiple of this, so a decoder's rounding can be undone.
COLOUR_STEP = 32


def unpack(folder, fixtures=FIXTURES):
    """The shards are kept gzipped, since an MMC4 image must have 11 kB. Return a folder of them as plain tars."""
    for packed in fixtures.glob("shards/*/*.tar.gz"):
        (folder / packed.parent.name).mkdir(exist_ok=True)
        (folder / packed.parent.name / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
    return folder


def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))


@functools.cache
def tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_file=str(FIXTURES / "tokenizer.json"),
        eos_token="<|endoftext|>",
        bos_token="<s>",
        pad_token="<PAD>",
        additional_special_tokens=["<|endofchunk|>", "<image>"],
    )


def known_part(now, then):
    """`now` without the keys, at any depth, that were added since `then`."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: known_part(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [known_part(*pair) for pair in zip(now, then)]
    return now
