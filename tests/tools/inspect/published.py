"""Data sets in the folders that they are published in. Sample n says "cat n.", and its images have its shade."""

import csv
import io
import json

from tests.support.archives import write_archive
from tests.support.chats import picture, turns
from tests.support.commands import put
from tests.support.layouts import SAMPLES, shade
from tests.support.shards import tar_bytes

NUMBERS = range(SAMPLES)
HALVES = [NUMBERS[: SAMPLES // 2], NUMBERS[SAMPLES // 2 :]]
#: Each one's task, and the images in each of its samples; None for a video.
PUBLISHED = {
    "img2dataset": ("caption", 1),
    "image_folder": ("caption", 1),
    "saved_to_disk": ("caption", 1),
    "rated": ("conversation", 1),
    "alpaca": ("conversation", 0),
    "llama_factory_v1": ("conversation", 1),
    "swift": ("conversation", 1),
    "qwen_vl_1": ("conversation", 1),
    "minicpm": ("conversation", 2),
    "nemotron": ("conversation", 1),
    "mammoth": ("conversation", 1),
    "cambrian": ("conversation", 1),
    "llava_video": ("conversation", None),
    "openvid": ("conversation", None),
    "rlaif_v": ("preference", 1),
    "trl_pairs": ("preference", 0),
    "llama_factory_pairs": ("preference", 1),
    "swift_pairs": ("preference", 0),
}


def png(n, image=0):
    return picture(shade(n, image), 32, 32)


def write_lines(path, rows):
    return put(path, "".join(json.dumps(row) + "\n" for row in rows))


def write_table(path, rows):
    import pyarrow as pa
    import pyarrow.parquet as pq

    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(list(rows)), path)


def messages(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def llava(n, **media):
    return {"id": n, **media, "conversations": turns("<image>\nWhat?", f"cat {n}.")}


def write_published(root):
    for write in _captions, _chats, _archived, _videos, _pairs:
        write(root)


def _loose(folder, images=1):
    for n in NUMBERS:
        for image in range(images):
            put(folder / f"{n}{'b' * image}.png", png(n, image))


def _captions(root):
    import datasets

    table = datasets.Dataset.from_list([{"image": {"bytes": png(n)}, "text": f"cat {n}."} for n in NUMBERS])
    splits = datasets.DatasetDict(train=table, test=table).cast_column("image", datasets.Image())
    splits.save_to_disk(root / "saved_to_disk", num_shards={"train": 2, "test": 1})
    for shard, numbers in enumerate(HALVES):
        rows = {n: {"url": f"https://a.test/{n}.jpg", "caption": f"cat {n}.", "punsafe": 0.1} for n in numbers}
        members = [
            (f"{n}.{end}", it)
            for n, row in rows.items()
            for end, it in (("jpg", png(n)), ("json", json.dumps(row)), ("txt", row["caption"]))
        ]
        put(root / f"img2dataset/0000{shard}.tar", tar_bytes(members))
        write_table(root / f"img2dataset/0000{shard}.parquet", rows.values())
        put(root / f"img2dataset/0000{shard}_stats.json", json.dumps({"successes": len(numbers)}))
    for split in "train", "test":
        _loose(root / "image_folder" / split)
        rows = ({"file_name": f"{n}.png", "text": f"cat {n}."} for n in NUMBERS)
        write_lines(root / "image_folder" / split / "metadata.jsonl", rows)


def _chats(root):
    for split, name in (("train", "train-00000-of-00001-5f2a91bc"), ("restval", "restval-00000-of-00001-77aa01de")):
        rounds = ([{"user": "What?", "assistant": f"cat {n}." if split == "train" else "dog"}] for n in NUMBERS)
        rows = ({"images": [{"bytes": png(n)}], "texts": it, "relevance_ratings": [4]} for n, it in enumerate(rounds))
        write_table(root / f"rated/data/{name}.parquet", rows)
    rows = [{"instruction": "Say.", "input": "", "output": f"cat {n}.", "text": f"Say. cat {n}."} for n in NUMBERS]
    put(root / "alpaca/alpaca_data.json", json.dumps(rows, indent=4))

    def typed(n):
        question = [{"type": "image_url", "value": f"{n}.png"}, {"type": "text", "value": "What?"}]
        asked, answer = messages(question, [{"type": "text", "value": f"cat {n}."}])
        return {"messages": [{**asked, "loss_weight": 0.0}, {**answer, "loss_weight": 1.0}]}

    write_lines(root / "llama_factory_v1/chats.jsonl", map(typed, NUMBERS))
    _loose(root / "llama_factory_v1")
    boxes = {"query": "<image>Is <ref-object> at <bbox>?", "objects": {"ref": ["it"], "bbox": [[1, 1, 9, 9]]}}
    write_lines(
        root / "swift/labels/train.jsonl",
        ({**boxes, "response": f"cat {n}.", "images": [f"coco/{n}.png"]} for n in NUMBERS),
    )
    _loose(root / "swift/files/coco")
    rows = [{"conversations": turns(f"Picture 1: <img>{n}.png</img>\nWhat?", f"cat {n}.")} for n in NUMBERS]
    put(root / "qwen_vl_1/train.json", json.dumps(rows))
    _loose(root / "qwen_vl_1/images/train")
    put(root / "qwen_vl_1/images/a_val/0.png", png(9))
    files = ({"<image_00>": f"../images/{n}.png", "<image_01>": f"../images/{n}b.png"} for n in NUMBERS)
    rows = [
        {"image": it, "conversations": messages("<image_00><image_01>What?", f"cat {n}.")} for n, it in enumerate(files)
    ]
    put(root / "minicpm/json/chats.json", json.dumps(rows))
    _loose(root / "minicpm/images", 2)


def _archived(root):
    for subset, numbers in zip(("ocr_1", "ocr_2"), HALVES):  # Both have a member 0.png.
        folder, names = root / "nemotron" / subset, {n: f"{n - numbers[0]}.png" for n in numbers}
        parts = {n: [{"type": "image", "image": name}, {"type": "text", "text": "What?"}] for n, name in names.items()}
        write_lines(folder / f"{subset}.jsonl", ({"id": n, "messages": messages(parts[n], f"cat {n}.")} for n in parts))
        for shard in 0, 1:
            write_archive(folder / f"media/shard_00000{shard}.tar", {names[n]: png(n) for n in numbers[shard::2]})
    put(root / "mammoth/mammoth_si_10M.json", json.dumps([llava(n, image=f"set/{n}.png") for n in NUMBERS]))
    paths = {n: f"{'coco' if n in HALVES[0] else 'gqa'}/images/{n}.png" for n in NUMBERS}
    write_lines(root / "cambrian/jsons/Cambrian7M.jsonl", (llava(n, image=path) for n, path in paths.items()))
    write_archive(root / "cambrian/code.zip", {"train.py": b""})
    for shard, (name, numbers) in enumerate(zip(("coco", "gqa"), HALVES)):
        files = {f"single_image_data/set/{n}.png": png(n) for n in numbers}
        write_archive(root / f"mammoth/single_image_data/shard_{shard + 1}.tar.gz", files)
        write_archive(root / f"cambrian/{name}.tar.gz", {paths[n]: png(n) for n in numbers})


def _videos(root):
    from tests.support.clips import clip

    video, table = clip(16, 32, 32), io.StringIO()
    for shard, (kind, numbers) in enumerate(zip(("cap", "oe_qa"), HALVES)):
        folder, name = root / "llava_video/0_30_s_academic_v0_1", "0_30_s_academic_v0_1"
        put(folder / f"{name}_{kind}_processed.json", json.dumps([llava(n, video=f"ego/{n}.mp4") for n in numbers]))
        write_archive(folder / f"{name}_videos_{shard + 1}.tar.gz", {f"ego/{n}.mp4": video for n in NUMBERS[shard::2]})
        write_archive(root / f"openvid/OpenVid_part{shard}.zip", {f"{n}.mp4": video for n in numbers})
    header = ["video", "caption", "aesthetic score", "camera motion", "frame", "fps", "seconds"]
    csv.writer(table).writerows([header, *([f"{n}.mp4", f"cat {n}.", 5.4, "pan left", 16, 24.0, 0.7] for n in NUMBERS)])
    put(root / "openvid/data/train/OpenVid-1M.csv", table.getvalue())


def _pairs(root):
    def rlaif(n):
        image = {"image": {"bytes": png(n), "path": None}, "image_path": f"coco/{n}.jpg"}
        return {**image, "question": "What?", "chosen": f"cat {n}.", "rejected": "dog"}

    def trl(n):
        asked, answer = messages("What?", f"cat {n}.")
        return {"prompt": [asked], "chosen": [answer], "rejected": [{**answer, "content": "dog"}]}

    def llama_factory(n):
        asked, answer = turns("<image>What?", f"cat {n}.")
        return {
            "conversations": [asked],
            "chosen": answer,
            "rejected": {**answer, "value": "dog"},
            "images": [f"{n}.png"],
        }

    write_table(root / "rlaif_v/RLAIF-V-Dataset_000.parquet", map(rlaif, NUMBERS))
    write_table(root / "trl_pairs/data/train-00000-of-00001.parquet", map(trl, NUMBERS))
    put(root / "llama_factory_pairs/dpo.json", json.dumps(list(map(llama_factory, NUMBERS))))
    _loose(root / "llama_factory_pairs")
    rows = ({"messages": messages("What?", f"cat {n}."), "rejected_response": "dog"} for n in NUMBERS)
    write_lines(root / "swift_pairs/dpo.jsonl", rows)
