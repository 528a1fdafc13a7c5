"""Wrote tests/fixtures/released_1, with the code of release 0.1.0: python -m tests.released.record

Recording again with later code would pin that code instead. To add a case, run this on a checkout of the release.
config_keys.json is written from the manual, and not by this script.
"""

import base64
import gzip
import io
import json
import random
import shutil
import tarfile
import tempfile
from pathlib import Path

import av
import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.released import interface, streams
from tests.released.data import COLOUR_STEP, FIXTURES, unpack

WORDS = ["a", "photo", "of", "the", "red", "blue", "cat", "dog", "on", "wall", "tree", "under", "small", "old"]
draw = random.Random(1)


def words(least, most):
    return " ".join(draw.choices(WORDS, k=draw.randint(least, most)))


def pixels(height=8, width=8):
    """A colour for each half, so that a flip shows."""
    halves = np.array([[draw.randrange(8) * COLOUR_STEP for _ in "rgb"] for _ in "lr"], np.uint8)
    return np.tile(halves.repeat(width // 2, 0), (height, 1, 1))


def png(*size):
    file = io.BytesIO()
    Image.fromarray(pixels(*size)).save(file, "PNG")
    return file.getvalue()


def caption(number):
    members = {"png": png(), "txt": words(2, 12).encode()}
    fault = {2: {"txt": b"  "}, 5: {"png": png()[:40]}, 9: {"txt": None}, 12: {"txt": b"caf\xe9"}}
    return {**members, **fault.get(number % 17, {})}


def page(number):
    if number % 11 == 4:
        return {"json": b'{"text_list": ['}
    texts = [f"{words(3, 9)}." for _ in range(draw.randint(2, 7))]
    images = [png() for _ in range(draw.randint(1, len(texts)))]
    if number % 5 == 2:
        images[0] = b"no image"
    best = 0.2 if number % 9 == 6 else 0.6
    record = {
        "text_list": texts,
        "image_info": [{"image_base64": base64.b64encode(image.ljust(11_100, b"\0")).decode()} for image in images],
        "similarity_matrix": [[round(draw.uniform(0.1, best), 6) for _ in texts] for _ in images],
    }
    return {"json": json.dumps(record).encode()}


def chat(number):
    if number % 7 == 1:
        return caption(0)
    if number % 7 == 3:
        return {"png": png(), "json": json.dumps({"question": words(2, 4), "answers": WORDS}).encode()}
    turns = [{"from": role, "value": words(2, 5)} for role in ["human", "gpt"] * draw.randint(1, 2)]
    turns[0]["value"] = "<image>\n" * (number % 3) + turns[0]["value"]
    if number % 10 == 6:
        turns[1]["from"] = "human"
    images = {f"{index}.png": b"no image" if number == 5 else png() for index in range(number % 3)}
    return {**images, "json": json.dumps({"conversations": turns}).encode()}


def clip(number):
    height, width = draw.choice([(8, 16), (16, 8)])
    text = {"txt": None if number == 17 else words(2, 6).encode()}
    if number % 5 == 3:
        return {"png": png(height, width)[: 45 if number == 8 else None], **text}
    if number == 11:
        return {"mkv": b"no clip", **text}
    file = io.BytesIO()
    with av.open(file, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=10, height=height, width=width, pix_fmt="bgr0")
        for _ in range({0: 18, 6: 2}.get(number) or draw.randint(3, 8)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels(height, width), "rgb24")))
        container.mux(stream.encode())
    return {"mkv": file.getvalue(), **text}


def write_shards(name, prefix, make, sizes, cut_last=False, fixtures=FIXTURES):
    (fixtures / "shards" / name).mkdir(parents=True)
    for shard, size in enumerate(sizes):
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(sum(sizes[:shard]), sum(sizes[:shard]) + size):
                for suffix, content in make(number).items():
                    if content is not None:
                        info = tarfile.TarInfo(f"{prefix}{number:03d}.{suffix}")
                        info.size = len(content)
                        tar.addfile(info, io.BytesIO(content))
        content = file.getvalue()[: 5 * 2048 + 540 if cut_last and shard == len(sizes) - 1 else None]
        (fixtures / "shards" / name / f"{shard}.tar.gz").write_bytes(gzip.compress(content, mtime=0))


def write_inputs():
    write_shards("captions", "c", caption, [11, 9, 6, 10, 7, 8], cut_last=True)
    write_shards("mmc4", "m", page, [7, 9, 6])
    write_shards("chats", "t", chat, [11, 13])
    write_shards("clips", "v", clip, [13, 15])
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["<|endoftext|>", "<s>", "<PAD>", "<|endofchunk|>", "<image>"]
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([f"{word} {word}" for word in WORDS], trainer)
    saved = json.loads(backend.to_str())
    saved["model"]["merges"] = [" ".join(pair) for pair in saved["model"]["merges"]]  # As tokenizers 0.19 reads them.
    (FIXTURES / "tokenizer.json").write_text(json.dumps(saved) + "\n")


def lines(value, indent=""):
    """JSON with a line for each batch, state or parameter."""
    flat = json.dumps(value)
    is_batch = isinstance(value, list) and value and isinstance(value[0], str)
    is_record = isinstance(value, dict) and {"keys", "format"} & set(value)
    if len(flat) < 110 or is_batch or is_record or not isinstance(value, (dict, list)):
        return flat
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + lines(item, inner) for item in value) + f"\n{indent}]"
    items = (f"{inner}{json.dumps(key)}: {lines(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def write(name, value):
    """A recording that exists is kept."""
    path = FIXTURES / f"{name}.json"
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        path.write_text(lines(value) + "\n")


def record(scratch):
    if not (FIXTURES / "shards").exists():
        write_inputs()
    data = unpack(scratch)
    for name, case in streams.CASES.items():
        ranks = streams.start(data, case)
        stops = [[rank["states"][stop] for rank in ranks] for stop in range(len(case.stops))]
        write(f"streams/{name}", {"start": ranks, "resumed": [streams.resume(data, case, each) for each in stops]})

    following = {}
    for kind in streams.FOLDER_CASES:
        if not list(FIXTURES.glob(f"state_dir/{kind}-*")):
            streams.run_epochs(data, kind, FIXTURES / "state_dir", [0, 1], 2)
        copies = {size: shutil.copytree(FIXTURES / "state_dir", scratch / f"{kind}{size}") for size in (1, 2)}
        following[kind] = {str(size): streams.run_epochs(data, kind, copies[size], [2, 3], size) for size in copies}
    write("state_dir", following)

    public = {"names": interface.names(), "commands": interface.commands(), "data_args": interface.data_args()}
    write("interface", {**public, "stats": list(streams.make_loader(data, streams.CAPTIONS).stats())})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
