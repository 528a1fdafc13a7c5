"""Counting samples as `flamingo-data validate` does, against iterating with webdataset."""

from __future__ import annotations

import statistics
import time

import webdataset

from benchmarks.setting import DataSet, Rows, Setting
from flamingo_data.tools.validate.survey import survey_shards


def measure(setting: Setting) -> Rows:
    rows = []
    for data in setting.sets:
        ours, theirs = map(statistics.median, zip(*(_seconds(data) for _ in range(setting.rounds))))
        rows.append({"data": data.name, "validate s": ours, "webdataset s": theirs, "speed-up": theirs / ours})
    return rows


def _seconds(data: DataSet) -> tuple[float, float]:
    start = time.perf_counter()
    counted = survey_shards(data.shards).samples
    middle = time.perf_counter()
    iterated = sum(1 for _ in webdataset.WebDataset(data.shards, shardshuffle=False))
    assert counted == iterated
    return middle - start, time.perf_counter() - middle
