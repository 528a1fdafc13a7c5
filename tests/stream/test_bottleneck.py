"""A trainer that waits is told once what for."""

import time

import pytest

from flamingo_data.stream import bottleneck
from flamingo_data.stream.bottleneck import Bottleneck
from tests.support.streams import Numbers, number_loader, number_shards, take


@pytest.mark.parametrize(
    ("waited", "stages", "advice"),
    [
        (0.05, {"prepare": 0.9}, None),
        (0.5, {"read": 0.8, "prepare": 0.1}, "50% of its time, mostly for reading shards. Set cache"),
        (0.2, {"read": 0.1, "prepare": 0.8}, "Raise workers"),
        (0.5, {"prepare": 0.01}, "uint8_images"),
    ],
)
def test_over_a_tenth_of_the_time_is_logged_once(waited, stages, advice, caplog):
    watch = Bottleneck()
    watch.record(0, 30, {"read": 30})
    for second in range(1, 200):
        watch.record(second, waited, stages)
    assert [advice in line for line in caplog.messages] == ([True] if advice else [])


class SlowToCollate(Numbers):
    def collate(self, examples):
        time.sleep(0.02)
        return examples


def test_a_loader_names_its_slow_stage(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(bottleneck, "_FEWEST_SECONDS", 0)
    take(number_loader(number_shards(tmp_path, [200]), task=SlowToCollate()), 25)
    [line] = caplog.messages
    assert "collate" in line
