"""A config for each published layout. Run as a program, it trains on each for a while, and is then killed."""

import hashlib
import json
import os
import signal
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from flamingo_data import Loader
from tests.support.archives import write_archive
from tests.support.clips import clip
from tests.support.commands import put
from tests.support.layouts import LAYOUTS, SAMPLES, write_layouts
from tests.support.shards import tar_bytes
from tests.support.tokenizers import make_tokenizer
from tests.support.vlms import processor_of
from tests.tools.inspect.published import NUMBERS, png, write_published

STEPS_BEFORE_THE_KILL = 3
#: The samples of DataComp's pool that its subset leaves out.
UNLISTED = 6
_VIDEO = {"type": "video", "num_frames": 2, "size": 40}
_ACADEMIC = "llava_video/0_30_s_academic_v0_1/0_30_s_academic_v0_1"


class Run(NamedTuple):
    #: In its texts, `ROOT` stands for the folder or the store, and `HERE` for the folder.
    source: dict
    task: object
    #: In each sample; None for a video.
    images: object


def _run(shards, task, images, **keys):
    return Run({"shards": f"ROOT/{shards}", **keys}, task, images)


RUNS = {
    **{name: _run(*layout) for name, layout in LAYOUTS.items()},
    "img2dataset": _run("img2dataset/0000{0..1}.tar", "caption", 1, filter={"json[punsafe]": {"max": 0.5}}),
    "datacomp": _run(
        "datacomp/{a,b}/00000.tar", "caption", 1, include={"file": "ROOT/subset.npy", "field": "json[uid]"}
    ),
    "ratings": _run("ratings.parquet", {"type": "conversation", "keep_turns": {"relevance_ratings": {"min": 3}}}, 1),
    "alpaca": _run("alpaca/alpaca_data.json", "conversation", 0),
    "llama_factory_v1": _run("llama_factory_v1/chats.jsonl", "conversation", 1),
    "swift": _run("swift/labels/train.jsonl", "conversation", 1, media_root="ROOT/swift/files"),
    "qwen_vl_1": _run("qwen_vl_1/train.json", "conversation", 1, media_root="ROOT/qwen_vl_1/images/train"),
    "minicpm": _run("minicpm/json/chats.json", "conversation", 2, media_root="ROOT/minicpm"),
    "nemotron": _run("parts/ocr.jsonl", "conversation", 1, media_root="ROOT/parts/media/shard_00000{0..1}.tar"),
    "mammoth": _run(
        "mammoth/mammoth_si_10M.json", "conversation", 1, media_root="ROOT/mammoth/single_image_data/shard_{1,2}.tar.gz"
    ),
    "cambrian": _run(
        "cambrian/jsons/Cambrian7M.jsonl",
        "conversation",
        1,
        media_root=["ROOT/cambrian/coco.tar.gz", "ROOT/cambrian/gqa.tar.gz"],
    ),
    "llava_video": _run(
        _ACADEMIC + "_{cap,oe_qa}_processed.json",
        "conversation",
        None,
        media_root=f"ROOT/{_ACADEMIC}_videos_{{1..2}}.tar.gz",
    ),
    "openvid": _run("clips/OpenVid-1M.csv", _VIDEO, None, media_root="ROOT/clips/OpenVid_part{0..1}.zip"),
    "openvid_manifest": Run(
        {"manifest": "HERE/clips/OpenVid-1M.csv", "media_root": "ROOT/clips/OpenVid_part{0..1}.zip"}, _VIDEO, None
    ),
    "tsv": _run("captions.tsv", "caption", 1, media_root="ROOT/parts/media/shard_00000{0..1}.tar"),
    "saved_arrow": _run("saved_arrow/", "conversation", 2),
    "cached_arrow": _run("cached_arrow/parquet-train.arrow", "caption", 1),
}


def write_runs(root):
    """Sample n says "cat n.". Its images have its shade, and its clip starts with frame 10 n."""
    for write in write_layouts, write_published, _write_selected, _write_archived, _write_arrow:
        write(root)


def _write_selected(root):
    """Each also holds what its config must leave out."""
    import datasets

    uids = [hashlib.md5(b"%d" % n).hexdigest() for n in range(SAMPLES + UNLISTED)]
    for folder, numbers in zip("ab", (range(0, len(uids), 2), range(1, len(uids), 2))):
        samples = ({"png": png(n), "txt": f"cat {n}.", "json": {"uid": uids[n]}} for n in numbers)
        members = [(f"{key:09d}.{suffix}", data) for key, each in enumerate(samples) for suffix, data in each.items()]
        put(root / f"datacomp/{folder}/00000.tar", tar_bytes(members))
    np.save(
        root / "subset.npy", np.sort(np.array([(int(u[:16], 16), int(u[16:], 16)) for u in uids[:SAMPLES]], "u8,u8"))
    )
    rounds = ([{"user": "What?", "assistant": f"cat {each}."} for each in (99, n)] for n in NUMBERS)
    rows = [{"images": [{"bytes": png(n)}], "texts": it, "relevance_ratings": [1, 4]} for n, it in enumerate(rounds)]
    datasets.Dataset.from_list(rows).to_parquet(root / "ratings.parquet")


def _write_archived(root):
    import pandas

    def chat(n):
        question = [{"type": "image", "image": f"{n}.png"}, {"type": "text", "text": "What?"}]
        return {
            "id": n,
            "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": f"cat {n}."}],
        }

    put(root / "parts/ocr.jsonl", "\n".join(json.dumps(chat(n)) for n in NUMBERS))
    for part in 0, 1:
        write_archive(root / f"parts/media/shard_00000{part}.tar", {f"{n}.png": png(n) for n in NUMBERS[part::2]})
        clips = {f"mnt/part{part}/{n}.mp4": clip(2, first=10 * n) for n in NUMBERS[part::2]}
        write_archive(root / f"clips/OpenVid_part{part}.zip", clips)
    table = pandas.DataFrame({"caption": f'A "grey", plain cat {n}.', "aesthetic score": 5.4} for n in NUMBERS)
    table.assign(video=[f"{n}.mp4" for n in NUMBERS]).to_csv(root / "clips/OpenVid-1M.csv", index=False)
    table.assign(image=[f"{n}.png" for n in NUMBERS]).to_csv(root / "captions.tsv", sep="\t")


def _write_arrow(root):
    import datasets

    def loaded(name):
        return datasets.load_dataset("parquet", data_files=f"{root}/{name}/*.parquet", cache_dir=root.parent / "cache")

    loaded("cauldron").save_to_disk(root / "saved_arrow", num_shards={"train": 2})
    [cached] = loaded("hub_table")["train"].cache_files
    Path(cached["filename"]).parent.rename(root / "cached_arrow")


def run_config(name, root, here=None, **keys):
    source, task, images = RUNS[name]
    source = json.loads(json.dumps(source).replace("ROOT", str(root)).replace("HERE", str(here or root)))
    sizes = {} if images is None else {"image_processor": {"size": 28}}
    return {"sources": [source], "task": task, **sizes, "uint8_images": True, "batch_size": 4, "workers": 0, **keys}


def loader_of(name, root, here=None, **keys):
    keys = run_config(name, root, here, **keys)
    if name == "llava_video":
        return Loader(processor=processor_of("qwen2"), **{**keys, "uint8_images": False})
    return Loader(tokenizer=make_tokenizer(), **keys)


def trainer(name, root, here, storage_options, **keys):
    return loader_of(name, root, here, batches_per_epoch=6, lanes=2, storage_options=storage_options, **keys)


def summary(batch):
    tensors = {name: zlib.crc32(value.numpy().tobytes()) for name, value in batch.items() if hasattr(value, "numpy")}
    return [batch.info.keys, tensors]


def main(root, here, storage_options, output):
    saved, unfinished = {}, []
    for name in RUNS:
        loader = trainer(name, root, here, json.loads(storage_options))
        unfinished.append(batches := iter(loader))
        saved[name] = [summary(next(batches)) for _ in range(STEPS_BEFORE_THE_KILL)], loader.state_dict()
        next(batches)
    Path(output).write_text(json.dumps(saved))
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
