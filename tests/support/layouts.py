"""Data sets as they are published, which need no keys but their shards and their task."""

import gzip
import json

from PIL import Image

from tests.support.commands import put
from tests.support.shards import encode, tar_bytes

SAMPLES = 24

#: Each one's shards and task, and the images in each of its samples.
LAYOUTS = {
    "hub_table": ("hub_table/{0..1}.parquet", "caption", 1),
    "img2dataset_table": ("img2dataset_table/{0..1}.parquet", "caption", 1),
    "cauldron": ("cauldron/{0..1}.parquet", "conversation", 2),
    "finevision_text": ("finevision_text/{0..1}.parquet", "conversation", 0),
    "onevision": ("onevision/{0..1}.parquet", "conversation", 1),
    "llama_factory_lines": ("llama_factory_lines/{0..1}.jsonl", "conversation", 2),
    "llama_factory_list": ("llama_factory_list/{0..1}.json", "conversation", 2),
    "trl": ("trl/{0..1}.parquet", "conversation", 1),
    "trl_mixed_content": ("trl_mixed_content/{0..1}.parquet", "conversation", 1),
    "pages_with_images": ("pages_with_images/{0..1}.parquet", "interleaved", 2),
    "mint": ("mint/{0..1}.tar", "interleaved", 2),
    "timm": ("timm/_info.json", "caption", 1),
    "listed_zstd_tars": ("listed_zstd_tars/shards.txt", "caption", 1),
    "text_table": ("text_table/{0..1}.parquet", "text", 0),
    "text_gzip": ("text_gzip/{0..1}.jsonl.gz", "text", 0),
    "text_zstd": ("text_zstd/{0..1}.jsonl.zst", "text", 0),
    "text_tar": ("text_tar/{0..1}.tar", "text", 0),
}


def shade(number, image=0):
    return 8 * number + 4 * image


def _picture(number, image=0):
    return Image.new("RGB", (32, 32), (shade(number, image),) * 3)


def _png(number, image=0):
    return encode(_picture(number, image), "PNG")


def _turns(names, roles, *texts):
    return [dict(zip(names, turn)) for turn in zip(roles, texts)]


def _tables(n):
    text, stored, pair = f"cat {n}.", {"bytes": _png(n), "path": None}, [{"bytes": _png(n, i)} for i in (0, 1)]
    rounds = [{"user": "What?", "assistant": text, "source": "made up"}]
    question = [{"type": "image"}, {"type": "text", "text": "What?"}]
    roles = ("role", "content"), ("user", "assistant")
    return {
        "hub_table": {"image": stored, "caption": text},
        "img2dataset_table": {"key": f"{n:09d}", "jpg": _png(n), "caption": text, "similarity": 0.3},
        "cauldron": {"images": pair, "texts": rounds},
        "finevision_text": {"images": [], "texts": rounds, "source": "made up", "relevance_min": 3},
        "onevision": {
            "id": f"{n}",
            "image": stored,
            "conversations": _turns(("from", "value"), ("human", "gpt"), "<image>\nWhat?", text),
        },
        "trl": {"images": [stored], "messages": _turns(*roles, question, [{"type": "text", "text": text}])},
        "trl_mixed_content": {"images": [stored], "messages": _turns(*roles, question, text)},
        "pages_with_images": {"images": [pair[0], None, pair[1], None], "texts": [None, text, None, "More."]},
        "text_table": {"text": text, "url": "none"},
    }


def _write_table(path, rows):
    import datasets

    known = {"image": datasets.Image(), "images": datasets.List(datasets.Image())}
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json" if "mixed" in path.parent.name else None)
    for name in known.keys() & rows[0].keys():
        table = table.cast_column(name, known[name])
    path.parent.mkdir(exist_ok=True)
    table.to_parquet(path, batch_size=5)


def _tar(numbers, members_of):
    return tar_bytes([(f"{n}.{suffix}", data) for n in numbers for suffix, data in members_of(n).items()])


def _caption(n):
    return {"png": _png(n), "txt": f"cat {n}.".encode()}


def _mint(n):
    page = {"images": ["page_0_image_7", None, "page_1_image_2", None], "texts": [None, f"cat {n}.", None, "More."]}
    pages = encode(_picture(n), "TIFF", save_all=True, append_images=[_picture(n, 1)])
    return {"json": json.dumps(page).encode(), "tiff": pages}


def _chat(folder, n):
    for image in 0, 1:
        put(folder / f"pictures/{n} {image}.png", _png(n, image))
    messages = _turns(("role", "content"), ("user", "assistant"), "<image><image>What?", f"cat {n}.")
    return {"messages": messages, "images": [f"pictures/{n} {image}.png" for image in (0, 1)], "system": "Be brief."}


def write_layouts(root):
    import zstandard

    for shard, numbers in enumerate((range(SAMPLES // 2), range(SAMPLES // 2, SAMPLES))):
        tables = list(map(_tables, numbers))
        for name in tables[0]:
            _write_table(root / name / f"{shard}.parquet", [each[name] for each in tables])
        chats = [_chat(root / "llama_factory_lines", n) for n in numbers]
        put(root / f"llama_factory_lines/{shard}.jsonl", "\n".join(map(json.dumps, chats)))
        chats = [_chat(root / "llama_factory_list", n) for n in numbers]
        put(root / f"llama_factory_list/{shard}.json", json.dumps(chats, indent=2))
        put(root / f"mint/{shard}.tar", _tar(numbers, _mint))
        put(root / f"timm/{shard}.tar", _tar(numbers, _caption))
        put(root / f"listed_zstd_tars/{shard}.tar.zst", zstandard.compress(_tar(numbers, _caption)))
        lines = "".join(json.dumps({"text": f"cat {n}."}) + "\n" for n in numbers).encode()
        put(root / f"text_gzip/{shard}.jsonl.gz", gzip.compress(lines))
        put(root / f"text_zstd/{shard}.jsonl.zst", zstandard.compress(lines))
        put(root / f"text_tar/{shard}.tar", _tar(numbers, lambda n: {"txt": f"cat {n}.".encode()}))
    put(root / "listed_zstd_tars/shards.txt", "0.tar.zst\n1.tar.zst\n")
    put(root / "timm/2.tar", _tar([SAMPLES], _caption))
    splits = {"train": {"filenames": ["0.tar", "1.tar"], "num_samples": SAMPLES}, "val": {"filenames": ["2.tar"]}}
    put(root / "timm/_info.json", json.dumps({"splits": splits}))
