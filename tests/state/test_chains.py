"""Random chains of resumes, skips and changes, over every kind of source, lose and repeat nothing.

CHAIN_SEEDS=first:last runs other chains than the usual ones. A failure prints the legs of its chain.
"""

import os
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from tests.support.chains.data import FEWEST_WORDS
from tests.support.chains.jobs import Cluster, resumed, run_job, steps_of
from tests.support.chains.ledgers import LEDGERS, EndlessPasses, WholePasses
from tests.support.chains.plans import Stint, draw_chain
from tests.support.chains.tasks import task_keys
from tests.support.servers import Server, files

# Short chains, which between them begin with every kind of source, every style and every epoch mode.
QUICK_SEEDS = (22, 56, 35, 25, 48, 82, 61, 73, 19, 20, 54)
SLOW_SEEDS = [seed for seed in range(40) if seed not in QUICK_SEEDS]
MOST_STEPS_TO_SETTLE = 400


def seeds():
    if asked := os.environ.get("CHAIN_SEEDS"):
        return range(*map(int, asked.split(":")))
    return [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)]


class Run:
    """A training run that is stopped and started again, with the account of all that it has delivered."""

    def __init__(self, sources, epoch_mode, folder, url, cluster):
        self.sources, self.folder, self.url, self.cluster = sources, folder, url, cluster
        self.ledger = LEDGERS[epoch_mode]()
        self.states, self.step, self.last_read = [], 0, {}
        for source in sources.values():
            source.write(folder)

    def change_to(self, settings):
        self.settings, shards = settings, settings.shards
        listed = [
            {"name": name, **self.sources[name].config(shards[name], self.folder, self.url), "weight": weight}
            for name, weight in settings.weights.items()
        ]
        words = max(source.shards[-1][-1].stop for source in self.sources.values())
        self.keys = {**settings.keys, **task_keys(settings, words), "sources": listed, "on_shard_error": "raise"}
        self.ledger.change({name: self.sources[name].words(shards[name]) for name in settings.in_use})
        self.last_read.update({name: shards[name] for name in settings.in_use})
        # Only in a pass of known length do ranks find its end without asking each other.
        is_length_known = settings.style == "plain" and not self.states
        self.in_processes = (
            isinstance(self.ledger, WholePasses) and settings.keys["world_size"] > 1 and not is_length_known
        )

    def job(self, stint, on_change, until_epoch=None):
        cluster = self.cluster if self.in_processes else None
        return run_job({**self.keys, "on_change": on_change}, self.states, stint, cluster, until_epoch)

    def enter(self, by_rank):
        for steps in zip(*by_rank):
            self.step += 1
            assert {(step.epoch, step.number) for step in steps} == {(steps[0].epoch, self.step)}
            self.ledger.reach(steps[0].epoch)
            for step in steps:
                if isinstance(self.ledger, EndlessPasses):
                    assert (len(step.rows), step.filler) == (self.settings.keys["batch_size"], 0)
                elif self.settings.style != "buckets":  # Those are emptied as they are when a pass ends.
                    assert len(step.rows) + step.filler == self.settings.keys["batch_size"]
                for example in examples_of([step]):
                    self.ledger.enter(example)

    def follow(self, leg):
        """The ledger judges one uninterrupted job. The leg's stints must give the same steps, and leave the state."""
        self.change_to(leg.settings)
        length = sum(stint.skipped + stint.taken for stint in leg.stints)
        whole = [outcome.steps for outcome in self.job(Stint(0, length + 1), "continue")]
        self.enter([steps[:length] for steps in whole])
        # The step after the last shows whether the leg has ended with an epoch.
        assert len({steps[length].epoch for steps in whole}) == 1
        if length:
            self.ledger.reach(whole[0][length].epoch)
        done = 0
        for number, stint in enumerate(leg.stints):
            own_state = stint.own_state and bool(number or not leg.needs_all_states)
            outcomes = self.job(stint._replace(own_state=own_state), "raise" if number else "continue")
            first, done = done + stint.skipped, done + stint.skipped + stint.taken
            assert [outcome.steps for outcome in outcomes] == [steps[first:done] for steps in whole]
            self.states = [outcome.state for outcome in outcomes]

    def finish_whole_passes(self):
        """The epoch under way, and one more."""
        by_rank = [outcome.steps for outcome in self.job(Stint(0, 0), "raise", self.ledger.epoch + 2)]
        assert len({len(steps) for steps in by_rank}) == 1
        self.enter(by_rank)

    def finish_endless_passes(self):
        """With every source back, on one lane, and with rows so short that packing keeps the order of documents."""
        last = self.settings
        style = {"text": "split", "packed_text": "split", "packed": "plain", "buckets": "plain"}.get(
            last.style, last.style
        )
        keys = {**last.keys, "world_size": 1, "lanes": 1, "batch_size": 64, "mix_by": "samples"}
        keys["batches_per_epoch"] = 10 * MOST_STEPS_TO_SETTLE
        weights = dict.fromkeys(self.last_read, 1)
        self.change_to(
            replace(
                last,
                style=style,
                weights=weights,
                shards=dict(self.last_read),
                keys=keys,
                row_length=FEWEST_WORDS,
                block_rows=1,
            )
        )
        with resumed({**self.keys, "on_change": "continue", "workers": 0}, self.states) as loader:
            self.ledger.reach(loader.epoch)
            self.ledger.settle(examples_of(islice(steps_of(loader), MOST_STEPS_TO_SETTLE)))


def examples_of(steps):
    return (example for step in steps for row in step.rows for example in row)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with closing(Cluster(tmp_path_factory.mktemp("cluster"))) as ranks:
        yield ranks


@pytest.fixture
def url(tmp_path):
    server = Server(files(tmp_path))
    yield server.url
    server.stop()


@pytest.mark.parametrize("seed", seeds())
def test_a_chain_loses_and_repeats_nothing(seed, tmp_path, url, cluster):
    sources, legs = draw_chain(seed)
    epoch_mode = legs[0].settings.keys["epoch_mode"]
    run = Run(sources, epoch_mode, tmp_path, url, cluster)
    print({name: (source.kind, [*map(len, source.shards)]) for name, source in sources.items()})
    for leg in legs:
        print(leg)
        run.follow(leg)
    if epoch_mode == "pass":
        run.finish_whole_passes()
    else:
        run.finish_endless_passes()
