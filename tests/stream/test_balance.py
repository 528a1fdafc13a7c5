"""Ranks get steps of like cost, and that changes neither what is seen nor when."""

import json
import math
import random
from collections import Counter

import numpy as np
import pytest

from flamingo_data import Loader, PackableTask, Skip
from flamingo_data.errors import NoUsableDataError, StateError
from flamingo_data.task import BucketedTask, Planned
from tests.support.shards import write_shards
from tests.support.streams import take

ROW, RANKS, STEPS = 2048, 8, 128


class Sized(PackableTask):
    """A sample gives its tokens and patches. A third number makes it prove broken when it is decoded."""

    def __init__(self):
        self.prepared, self.decoded = [], []

    def prepare(self, sample):
        self.prepared.append(sample.key)
        tokens, patches, *is_broken = sample.json()
        return Planned((tokens, patches), 0, (sample.key, bool(is_broken)))

    def finish_planned(self, planned):
        key, is_broken = planned.plan
        self.decoded.append(key)
        return Skip("broken") if is_broken else (*planned.cost, key)

    def cost(self, example):
        return example.cost if isinstance(example, Planned) else example[:2]

    def collate_packed(self, rows):
        return rows


class Decoded(Sized):
    def prepare(self, sample):
        return self.finish_planned(super().prepare(sample))


def chat(number, has_images):
    rng = random.Random(number + has_images / 2)
    images = rng.choice([1] * 8 + [2, 4]) * has_images
    patches = sum(min(256, round(rng.lognormvariate(math.log(75), 0.9))) for _ in range(images))
    return {"json": [min(ROW, patches + 12 + round(rng.lognormvariate(3.4 if images else 5, 1.1))), patches]}


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    shards = [write_shards(tmp_path_factory.mktemp("chats"), [600], lambda n, k=kind: chat(n, k)) for kind in (1, 0)]
    return [{"name": name, "shards": each, "weight": weight} for name, each, weight in zip("it", shards, (7, 3))]


def packed(sources, task=None, block_rows=64, **keys):
    keys = {"batch_size": 1, "batches_per_epoch": 1000, "workers": 0, **keys}
    return Loader(
        sources=sources, task=task or Decoded(), packing={"max_tokens": ROW, "block_rows": block_rows}, **keys
    )


def imbalance(costs):
    """`costs` is (ranks, steps)."""
    return costs.max(0).sum() / costs.mean(0).sum()


@pytest.fixture(scope="module")
def job(chats):
    """Each rank's rows. As its lanes, they are the rows of one loader's batches."""
    batches = take(packed(chats, Sized(), batch_size=RANKS, lanes=RANKS), STEPS)
    assert take(packed(chats, Sized(), rank=5, world_size=RANKS), 3) == [[batch[5]] for batch in batches[:3]]
    return list(zip(*batches))


def totals(job, amount):
    return np.array([[sum(amount(*example) for example in row) for row in rows] for rows in job], float)


def test_rows_are_full_and_the_ranks_of_a_step_have_like_costs(job):
    assert totals(job, lambda tokens, patches, key: tokens).mean() > 0.99 * ROW
    assert imbalance(totals(job, lambda tokens, patches, key: patches)) < 1.15
    assert imbalance(totals(job, lambda tokens, patches, key: tokens**2)) < 1.3


def test_sources_keep_their_shares(job):
    with_images = totals(job, lambda tokens, patches, key: patches > 0)
    examples = totals(job, lambda *example: 1)
    for steps in slice(0, STEPS // 2), slice(STEPS // 2, STEPS):
        assert with_images[:, steps].sum() / examples[:, steps].sum() == pytest.approx(0.7, abs=0.01)


def test_an_example_comes_no_later_for_being_long(chats):
    sources, task = [{"shards": each["shards"]} for each in chats], Sized()
    rows = [row for [row] in packed(sources, task, 16, epoch_mode="pass", batches_per_epoch=None)]
    assert Counter(task.decoded) == dict.fromkeys(map(str, range(600)), 2)
    steps, lengths = zip(*((step, tokens) for step, row in enumerate(rows) for tokens, _, _ in row))
    assert abs(np.corrcoef(steps, lengths)[0, 1]) < 0.1


@pytest.mark.parametrize("amount", [lambda tokens, patches, key: patches, lambda tokens, patches, key: tokens**2])
def test_cost_has_no_trend_in_a_block_or_in_the_run(job, amount):
    by_step = totals(job, amount).mean(0)
    for time in np.arange(STEPS), np.arange(STEPS) % 64:
        assert abs(np.corrcoef(time, by_step)[0, 1]) < 3 / STEPS**0.5


@pytest.fixture(scope="module")
def flawed(tmp_path_factory):
    """Every fifth is broken, and some of those fill a row alone."""
    sizes = [[ROW if n % 15 == 0 else 200 + 37 * n % 700, n % 3, *[1] * (n % 5 == 0)] for n in range(90)]
    return write_shards(tmp_path_factory.mktemp("flawed"), [45, 45], lambda n: {"json": sizes[n]})


def keys_in(batches):
    return [key for batch in batches for row in batch for *_, key in row]


def test_an_example_that_proves_broken_leaves_its_row_and_is_counted(flawed):
    loader = packed(flawed, Sized(), 4, batch_size=2, epoch_mode="pass", batches_per_epoch=None)
    batches = [[row for row, is_filler in zip(batch, loader.filler) if not is_filler] for batch in loader]
    assert sorted(map(int, keys_in(batches))) == [n for n in range(90) if n % 5]
    assert (loader.stats()["delivered"], loader.stats()["skipped"]) == (72, {"broken": 18})


@pytest.mark.parametrize("stop", [1, 4, 7])
def test_a_resume_or_a_skip_gives_the_same_rows_and_decodes_no_others(flawed, stop):
    again, dry = Sized(), Sized()
    first, resumed, skipped = (packed(flawed, task, 4, batch_size=2) for task in (Sized(), again, dry))
    take(first, stop), skipped.skip(stop)
    assert skipped.state_dict() == first.state_dict()
    resumed.load_state_dict(json.loads(json.dumps(first.state_dict())))
    following = take(first, 9)
    for loader, task in (resumed, again), (skipped, dry):
        assert take(loader, 9) == following
        assert [key for key in task.decoded if int(key) % 5] == keys_in(following)
        assert loader.state_dict() == first.state_dict()


@pytest.mark.parametrize("keys", [{"workers": 3}, pytest.param({"workers": 2, "processes": 2}, marks=pytest.mark.slow)])
def test_workers_change_no_row_state_or_count(flawed, keys):
    with packed(flawed, Sized(), 4, batch_size=2) as alone, packed(flawed, Sized(), 4, batch_size=2, **keys) as helped:
        assert take(helped, 11) == take(alone, 11)
        assert helped.state_dict() == alone.state_dict()
        assert helped.stats()["skipped"] == alone.stats()["skipped"]


def test_a_resume_prepares_about_a_row_for_its_first_row(chats):
    first, second = packed(chats, Sized()), packed(chats, task := Sized())
    take(first, 5), second.load_state_dict(first.state_dict())
    assert take(second, 1) == take(first, 1)
    assert len(task.prepared) < 100  # A block has about 700.


def test_a_new_run_prepares_no_whole_block_for_its_first_row(chats):
    take(packed(chats, task := Sized()), 1)
    assert len(task.prepared) < 150


def test_long_rows_hold_no_more_examples_than_short_ones(chats):
    def state(tokens):
        keys = {"task": Sized(), "batch_size": 1, "batches_per_epoch": 50, "workers": 0}
        take(loader := Loader(sources=chats, packing={"max_tokens": tokens}, **keys), 20)
        return json.dumps(loader.state_dict())

    assert len(state(16 * ROW)) < 2 * len(state(ROW))


def test_data_that_all_proves_broken_stops_the_loader(tmp_path):
    shards = write_shards(tmp_path, [20], lambda n: {"json": [500, 1, 1]})
    with pytest.raises(NoUsableDataError, match="broken"):
        take(packed(shards, Sized(), 2, limits={"skips_at_start": 30}), 20)


def test_held_examples_whose_shard_is_gone_are_counted(tmp_path):
    shards = write_shards(tmp_path, [12, 12], lambda n: {"json": [ROW, 0]})
    take(first := packed(shards, block_rows=8), 1), first.close()
    (tmp_path / "001.tar").unlink()
    counting = packed(shards, block_rows=8)
    counting.load_state_dict(first.state_dict())
    batches = take(counting, 9)
    assert all(row for [row] in batches)
    assert counting.stats()["skipped"]["lost_with_shard"]


def test_a_stored_run_keeps_its_packer_unless_it_is_told_to_change(chats):
    first, second = packed(chats, block_rows=4, balance=False), packed(chats, block_rows=4)
    take(first, 3), second.load_state_dict(state := first.state_dict())
    assert take(second, 5) == take(first, 5)
    with pytest.raises(StateError, match="balance: the state has False, this loader has True"):
        packed(chats, block_rows=4, balance=True).load_state_dict(state)


def test_a_change_of_packer_loses_and_repeats_nothing(flawed):
    state, seen = None, []
    for balance, count in (False, 2), (True, 3), (False, 1), (True, 99):
        keys = {"epoch_mode": "pass", "batches_per_epoch": None, "on_change": "continue", "balance": balance}
        loader = packed(flawed, None, 4, **keys)
        if state:
            loader.load_state_dict(state)
        seen += keys_in(batch for _, batch in zip(range(count), loader))
        state = loader.state_dict()
    assert sorted(map(int, seen)) == [n for n in range(90) if n % 5]


class Shaped(BucketedTask):
    """Buckets whose batches cost 1, 3 and 9. Two samples in 400 prove broken."""

    def prepare(self, sample):
        return random.Random(sample.key).choice([1, 3, 9]), int(sample.key)

    def bucket(self, unfinished):
        return unfinished[0], 2

    def batch_cost(self, unfinished):
        return unfinished[0]

    def finish(self, unfinished):
        return unfinished if unfinished[1] % 200 else Skip("broken")

    def collate(self, examples):
        return examples


@pytest.fixture(scope="module")
def bucketed(tmp_path_factory):
    shards = write_shards(tmp_path_factory.mktemp("buckets"), [400], lambda n: {"txt": "."})
    shared = {"sources": shards, "task": Shaped(), "batches_per_epoch": 1000, "workers": 0, "world_size": 4, "rank": 0}
    return lambda **keys: Loader(**{**shared, **keys})


def test_ranks_take_buckets_of_like_cost_in_the_same_step(bucketed):
    def costs(**keys):
        return np.array([[batch[0][0] for batch in take(bucketed(rank=n, **keys), 160)] for n in range(4)], float)

    balanced, plain = costs(), costs(balance=False)
    assert imbalance(plain) > 1.7
    assert imbalance(balanced) - 1 < 0.7 * (imbalance(plain) - 1)
    assert balanced.mean() == pytest.approx(plain.mean(), rel=0.03)


def test_balanced_buckets_resume_exactly_with_other_workers(bucketed):
    first = bucketed()
    take(first, 21)
    with bucketed(workers=3) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert take(second, 60) == take(first, 60)
        assert second.state_dict() == first.state_dict()
