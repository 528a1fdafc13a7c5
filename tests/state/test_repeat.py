"""`repeat` gives each sample its share of turns, whatever the ranks, resumes and changes.

Run as a program, this file records the states that later releases must go on from.
"""

import json
import math
import random
import tempfile
from collections import Counter
from contextlib import closing
from fractions import Fraction
from itertools import islice
from pathlib import Path

import pytest

from flamingo_data.errors import ConfigError, StateError
from tests.state.test_chains import Run
from tests.state.test_changes import Named, ranks_of, write_source
from tests.stream.test_whole_passes import epoch_of, texts
from tests.support.chains.jobs import Cluster
from tests.support.chains.ledgers import WholePasses
from tests.support.chains.plans import EPOCH_MODES, draw_chain
from tests.support.servers import Server, files
from tests.support.streams import take

RECORDING = Path(__file__).parents[1] / "fixtures" / "state-format-3-repeat.json"
SIZES = [300, 7, 41, 1, 52]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("repeat") / "a", SIZES)


def keys_of(shards, repeat, **keys):
    return {
        "sources": {"shards": [*shards], "repeat": repeat},
        "task": Named(),
        "batch_size": 4,
        "world_size": 1,
    } | keys


def counted(loaders):
    return Counter(texts(map(epoch_of, loaders)))


def every(data, shards=None):
    return [text for shard in shards or data for text in data[shard]]


@pytest.mark.parametrize(("repeat", "world_size"), [(2, 3), (0.5, 2), (1 / 3, 1), (1.4, 3), (0.3, 1)])
def test_each_sample_has_had_its_share_after_every_epoch(data, repeat, world_size):
    loaders, total = ranks_of(keys_of(data, repeat, world_size=world_size)), Counter()
    share, steps = Fraction(repeat).limit_denominator(10), len(loaders[0])
    assert steps == math.ceil(share * sum(SIZES) / (4 * world_size))
    for epoch in range(1, 5):
        by_rank = [epoch_of(loader) for loader in loaders]
        assert {len(batches) for batches in by_rank} <= {steps, steps - (world_size == 1)}
        total.update(now := texts(by_rank))
        assert abs(len(now) - share * sum(SIZES)) < 1
        assert all(abs(total[text] - share * epoch) < 1 for text in every(data))
    assert loaders[0].progress() == {"sources[0]": pytest.approx(repeat)}


def test_one_pass_comes_after_the_other_and_a_half_is_random(data):
    [twice] = ranks_of(keys_of(data, 2))
    assert len(set(texts([take(twice, 100)]))) == 400
    halves = [counted(ranks_of(keys_of(data, 0.5, seed=seed))) for seed in (0, 1)]
    assert 70 < len(halves[0] & halves[1]) < 130
    assert 70 < sum(int(text[1:]) % 2 for text in halves[0]) < 130


def test_sources_are_interleaved_by_what_they_give(data, tmp_path):
    small = write_source(tmp_path / "b", [10])
    sources = [{"shards": [*data], "repeat": 0.25}, {"shards": [*small], "repeat": 10}]
    [loader] = ranks_of(keys_of(data, 1, sources=sources))
    assert Counter(text[0] for text in texts([take(loader, 10)])) == pytest.approx({"a": 20, "b": 20}, abs=4)
    [evaluation] = ranks_of(keys_of(data, 1, sources=sources, evaluate=True))
    assert texts([epoch_of(evaluation)]) == sorted(every(data) + every(small))


def changed_half(data):
    """Three ranks begin an epoch, and one goes on with other blocks, without a shard, and with a new one in front."""
    shards = [*data]
    loaders = ranks_of(keys_of(shards[:4], 0.5, world_size=3))
    seen = texts([take(loader, 5) for loader in loaders])
    keys = keys_of([shards[4], shards[2], shards[3], shards[0]], 0.5, window_samples=9)
    [changed] = ranks_of(keys, [loader.state_dict() for loader in loaders])
    return keys, {"seen": seen + texts([take(changed, 5)]), "state": changed.state_dict()}


@pytest.mark.parametrize("writer", ["this_release", "earlier_release"])
def test_the_other_half_comes_in_the_next_epoch_also_after_a_change(data, writer):
    keys, saved = changed_half(data)
    saved = saved if writer == "this_release" else json.loads(RECORDING.read_text())
    loaders = ranks_of(keys, [saved["state"]], on_change="raise")
    seen = Counter(saved["seen"]) + counted(loaders) + counted(loaders)
    assert {seen[text] for text in every(data, keys["sources"]["shards"])} == {1}
    assert len(epoch_of(loaders[0])) <= len(loaders[0]) == 50


@pytest.mark.parametrize(("steps", "this_epoch"), [(0, 3), (10, 1)])
def test_another_repeat_holds_from_the_first_epoch_that_has_not_begun(data, steps, this_epoch):
    [loader] = ranks_of(keys_of(data, 1, epoch_mode="pass"))
    list(loader)
    loader.set_epoch(1)
    seen, states = Counter(texts([list(islice(loader, steps))])), [loader.state_dict()]
    with pytest.raises(StateError, match="repeat"):
        ranks_of(keys_of(data, 3), states, on_change="raise")
    changed = ranks_of(keys_of(data, 3), states)
    assert seen + counted(changed) == dict.fromkeys(every(data), this_epoch)
    assert counted(changed) == dict.fromkeys(every(data), 3)


@pytest.mark.parametrize(
    ("repeat", "keys", "message"),
    [
        (2, {"batches_per_epoch": 5}, "batches_per_epoch rules out"),
        (2, {"epoch_mode": "continue"}, "epoch_mode: continue rules out"),
        (0.001, {}, "less than one of the 401 samples"),
        (0, {}, "repeat"),
    ],
)
def test_a_repeat_that_cannot_be_honoured_is_refused(data, repeat, keys, message):
    with pytest.raises(ConfigError, match=message):
        len(ranks_of(keys_of(data, repeat, **keys))[0])


class RepeatedPasses(WholePasses):
    """In each run of epochs that a word has been in use for, it has come within one of its share."""

    def __init__(self, repeats):
        super().__init__()
        self._repeats, self._ahead = repeats, {}

    def change(self, words):
        super().change(words)
        self._ahead = {word: ahead for word, ahead in self._ahead.items() if word in self._in_use}

    def enter(self, example):
        super(WholePasses, self).enter(example)

    def reach(self, epoch):
        if epoch == self.epoch:
            return
        for name, words in self._words.items():
            for word in words & self._in_use:
                self._ahead[word] = self._ahead.get(word, 0) + self.counts[word] - self._repeats[name]
                assert abs(self.counts[word] - self._repeats[name]) < 1, f"epoch {self.epoch}, word {word} of {name}"
                assert abs(self._ahead[word]) < 1, f"by epoch {self.epoch}, word {word} of {name}"
        self.epoch, self.counts = epoch, Counter()


class RepeatedRun(Run):
    def __init__(self, repeats, *arguments):
        super().__init__(*arguments)
        self.repeats, self.ledger = repeats, RepeatedPasses(repeats)

    def change_to(self, settings):
        super().change_to(settings)
        for source in self.keys["sources"]:
            source["repeat"] = self.repeats[source["name"]]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [seed for seed in range(200, 230) if EPOCH_MODES[seed % len(EPOCH_MODES)] == "pass"])
def test_a_chain_gives_each_sample_its_share(seed, tmp_path):
    sources, legs = draw_chain(seed)
    repeats = dict(zip(sources, random.Random(seed).choices([1, 1.25, 1.5, 1.5, 2, 2.75], k=3)))
    server = Server(files(tmp_path))
    try:
        with closing(Cluster(tmp_path)) as cluster:
            run = RepeatedRun(repeats, sources, "pass", tmp_path, server.url, cluster)
            for leg in legs:
                run.follow(leg)
            run.finish_whole_passes()
    finally:
        server.stop()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        _, recorded = changed_half(write_source(Path(folder, "a"), SIZES))
    RECORDING.write_text(json.dumps(recorded) + "\n")
