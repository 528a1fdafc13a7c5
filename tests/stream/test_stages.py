"""The stage that docs/architecture.md shows needs nothing but its place in the assembly."""

import json
import re
from functools import partial
from pathlib import Path

import pytest

from flamingo_data.config import batching
from flamingo_data.stream.spec import Batching
from tests.support.streams import number_loader, number_shards, numbers, take


@pytest.mark.parametrize("stop", [1, 2, 7])
def test_the_manuals_new_stage_runs_and_resumes(stop, tmp_path, monkeypatch):
    shards = number_shards(tmp_path, [20] * 4)
    plain = numbers(take(number_loader(shards, batch_size=3, lanes=1), 6))
    page, names = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(# flamingo_data/stream/echo.py.*?)```", page, re.DOTALL)[1], names)
    monkeypatch.setattr(batching, "Batching", partial(Batching, stages=[names["Echo"]]))

    first, resumed = (number_loader(shards, batch_size=3, lanes=1) for _ in range(2))
    batches = take(first, stop)
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert numbers(batches + take(resumed, 12 - stop)) == [number for number in plain for _ in range(2)]
