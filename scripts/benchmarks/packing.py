"""How much of a batch of documents is padding."""

from __future__ import annotations

from benchmarks.setting import Rows, Setting, load_tokenizer
from flamingo_data import Loader

_MODES = {"unpacked": False, "packed": True, "packed and split": {"split_documents": True}}


def measure(setting: Setting) -> Rows:
    rows = []
    for data in (data for data in setting.sets if data.kind == "mmc4"):
        for name, packing in _MODES.items():
            keys = {"task": "mmc4", "sources": data.shards, "batch_size": 32, "batches_per_epoch": 40}
            config = {**keys, "packing": packing, "workers": setting.workers}
            with Loader.from_config(config, load_tokenizer(setting.tokenizer), {"size": 8}) as loader:
                used = [
                    (
                        (b.get("segment_ids", b.get("attention_mask")) > 0).float().mean(),
                        b["num_images"].float().mean() / 6,
                    )
                    for b in loader
                ]
            tokens, images = (100 - 100 * float(sum(shares)) / len(used) for shares in zip(*used))
            shares = {"token padding %": tokens, "empty image slots %": images}
            rows.append({"data": data.name, "mode": name, **shares, "notes": loader.stats()["notes"]})
    return rows
