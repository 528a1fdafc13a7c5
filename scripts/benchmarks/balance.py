"""How even the steps of 8 ranks are, and how full their rows: 70% image chats and 30% text, one row for each rank."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.chats import ROW_TOKENS, chat_data, loader, qwen3
from benchmarks.setting import Rows, Setting
from flamingo_data import Loader
from flamingo_data.loader import LoaderControl
from flamingo_data.tools.validate.imbalance import dry_items, imbalance, row_costs

_RANKS, _STEPS = 8, 256


def measure(setting: Setting) -> Rows:
    folder, processor = chat_data(setting), qwen3(setting.tokenizer)
    # A lane's rows are the same on any rank, so the rows of one loader's batches are those of 8 ranks.
    keys = {"batch_size": _RANKS, "lanes": _RANKS, "workers": setting.workers}
    return [_measure(LoaderControl(mixed_chats(processor, folder, balance=each, **keys))) for each in (True, False)]


def mixed_chats(processor: Any, folder: Path, **changes: Any) -> Loader:
    weights = {"images": 7, "texts": 3}
    sources = [{"shards": str(folder / kind / "*.parquet"), "weight": weight} for kind, weight in weights.items()]
    return loader(processor, folder, "images", **{"sources": sources, **changes})


def _measure(control: LoaderControl) -> dict[str, object]:
    task: Any = control.spec.collator
    # No image is broken, so either packer makes the same rows without decoding.
    with closing(dry_items(control, replace(control.spec.batching, plans=True))) as items:
        rows = [[*map(task.cost, row.value)] for row in islice(items, _RANKS * _STEPS)]
    patches, squares = np.array([*map(row_costs, rows)]).reshape(_STEPS, _RANKS, 2).T
    tokens = sum(tokens for row in rows for tokens, *_ in row)
    return {
        "balance": control.config.balance,
        "patches, fullest/mean": imbalance(patches),
        "squared lengths, fullest/mean": imbalance(squares),
        "real tokens %": f"{100 * tokens / len(rows) / ROW_TOKENS:.2f}",
    }
