"""A run that is changed at a resume repeats nothing and loses nothing."""

import json
import logging
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest

from flamingo_data import Loader, PackableTask, Skip, Task
from flamingo_data.errors import StateError
from flamingo_data.task import BucketedTask, Pieces
from tests.support.shards import write_shards
from tests.support.streams import number_loader, number_shards, numbers, take


class Named(Task):
    """An example is its sample's text and piece, and a draw that tells one pass's visit from another's."""

    def __init__(self, drops=0):
        self.drops = drops

    def prepare(self, sample):
        if self.drops and int(sample.key) % self.drops == 0:
            return Skip("dropped")
        return sample.text().rstrip("."), 0

    def collate(self, examples):
        return list(examples)

    def options(self):
        return {"drops": self.drops}


class Packed(Named, PackableTask):
    def prepare(self, sample):
        example = super().prepare(sample)
        return example if isinstance(example, Skip) or int(sample.key) % 4 else Pieces([example, (example[0], 1)])

    def cost(self, example):
        return 1 + sum(example[0].encode()) % 5

    def collate_packed(self, rows):
        return [example for row in rows for example in row]


class Bucketed(Named, BucketedTask):
    def bucket(self, unfinished):
        return sum(unfinished[0].encode()) % 3, 3

    def finish(self, unfinished):
        return unfinished


def write_source(folder, sizes):
    """Each shard's path, with its samples' texts."""
    folder.mkdir()
    write_shards(folder, sizes, lambda n: {"txt": f"{folder.name}{n}" + "." * (n % 5 * 200)})
    texts = iter(f"{folder.name}{n}" for n in range(sum(sizes)))
    return {str(path): [next(texts) for _ in range(size)] for path, size in zip(sorted(folder.glob("*.tar")), sizes)}


def ranks_of(keys, states=None, **changes):
    keys = {"workers": 0, "on_change": "continue", **keys, **changes}
    loaders = [Loader(**keys, rank=rank) for rank in range(keys["world_size"])]
    for loader in loaders if states else ():
        loader.load_state_dict(json.loads(json.dumps(states)))
    return loaders


def run(loaders, steps):
    """Each rank's batches, and then all states."""
    try:
        return [take(loader, steps) for loader in loaders], [loader.state_dict() for loader in loaders]
    finally:
        for loader in loaders:
            loader.close()


def examples(batches):
    return [tuple(example) for own in batches for batch in own for example in batch]


@pytest.fixture
def one_pass_only(monkeypatch):
    """Lanes end a pass at slightly different times. Marking what comes from later ones leaves the first to count."""
    from flamingo_data.order.passes import Order
    from flamingo_data.task import Sample

    later, slice_at, random_key, text = set(), Order.slice_at, Order.random_key, Sample.text

    def noting(order, lane, index):
        part = slice_at(order, lane, index)
        if part.pass_number:
            later.add(random_key(order, part.visit, part.shard))
        else:
            later.discard(random_key(order, part.visit, part.shard))
        return part

    monkeypatch.setattr(Order, "slice_at", noting)
    monkeypatch.setattr(Sample, "text", lambda s: "later" * (s._random_key.rpartition("/")[0] in later) + text(s))


@pytest.mark.parametrize("seed", range(18))
def test_any_chain_of_changes_gives_each_sample_of_a_pass_once(seed, tmp_path, one_pass_only):
    draw = random.Random(seed)
    data = {name: write_source(tmp_path / name, [draw.randint(8, 40) for _ in range(5)]) for name in "abc"}
    task, shuffle = (Named, Packed, Bucketed)[seed % 3](), "shards" if seed % 6 > 3 else None
    regrouping = {Packed: {"packing": {"max_tokens": 7, "block_rows": 3}}}.get(type(task), {})
    listed = {name: draw.sample(sorted(shards), 3) for name, shards in data.items()}
    first = {name: set(shards) for name, shards in listed.items()}
    seen, states, removed, names = [], None, set(), "ab"

    for stretch in range(5):
        if stretch:
            names = draw.sample("abc", draw.randint(1, 3)) if stretch < 4 else "abc"
        for name in names if stretch and draw.random() < 0.6 else ():
            if draw.random() < 0.5 and len(listed[name]) > 2:
                removed.add(listed[name].pop(draw.randrange(len(listed[name]))))
            elif stretch < 3 and (unused := sorted(set(data[name]) - set(listed[name]) - removed)):
                listed[name].insert(draw.randint(0, 2), unused[0])
        sources = [{"name": name, "shards": list(listed[name]), "weight": draw.randint(2, 3)} for name in names]
        sizes = {"world_size": draw.randint(1, 3), "batch_size": None if type(task) is Bucketed else draw.randint(1, 2)}
        keys = {"sources": sources, "task": task, "batches_per_epoch": 7, "shuffle": shuffle, **sizes, **regrouping}
        steps = draw.randint(1, 2) if stretch < 4 else 700 // (sizes["world_size"] * (sizes["batch_size"] or 2))
        if stretch == 2:  # In the middle of a chain, a plain resume is still exact.
            expected = run(ranks_of(keys, states), steps + 3)
            head, middle = run(ranks_of(keys, states), 3)
            tail, states = run(ranks_of(keys, middle, on_change="raise"), steps)
            assert ([first + second for first, second in zip(head, tail)], states) == expected
            seen += examples(expected[0])
        else:
            batches, states = run(ranks_of(keys, states), steps)
            seen += examples(batches)

    counts = Counter(example for example in seen if not example[0].startswith("later"))
    assert max(counts.values()) == 1
    kept = [text for name, shards in listed.items() for shard in shards for text in data[name][shard]]
    pieces = [(text, 1) for text in kept if type(task) is Packed and int(text[1:]) % 4 == 0]
    # A shard that is added once some lane has begun the second pass joins that one.
    added = {text for name in listed for shard in set(listed[name]) - first[name] for text in data[name][shard]}
    joined = {(text[5:], piece) for text, piece in seen if text[5:] in added}
    assert set(counts) | joined >= {*((text, 0) for text in kept), *pieces}


@pytest.fixture
def two(tmp_path):
    data = {name: write_source(tmp_path / name, [30] * 3) for name in "ab"}
    sources = [{"name": name, "shards": list(shards)} for name, shards in data.items()]
    return {"sources": sources, "task": Named(), "batch_size": 4, "batches_per_epoch": 50, "world_size": 1}


def weighted(keys, *weights):
    return {**keys, "sources": [{**source, "weight": weight} for source, weight in zip(keys["sources"], weights)]}


def test_a_changed_run_is_the_same_in_other_processes(two):
    keys = {**two, "task": Packed(), "packing": {"max_tokens": 7, "block_rows": 4}}
    _, states = run(ranks_of(keys), 3)
    changed = {**weighted(keys, 1, 3), "world_size": 3, "batch_size": 1}
    assert run(ranks_of(changed, states, workers=2, processes=2), 9) == run(ranks_of(changed, states), 9)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda keys: weighted(keys, 1, 2), "weights"),
        (lambda keys: {**keys, "sources": keys["sources"][:1]}, "b is gone"),
        (lambda keys: {**keys, "sources": keys["sources"][::-1]}, "another order"),
        (lambda keys: {**keys, "task": Named(drops=3)}, "a.task.drops"),
        (lambda keys: {**keys, "world_size": 3}, "world size 3"),
        (lambda keys: {**keys, "batch_size": 3}, "batch"),
        (lambda keys: {**keys, "shuffle": "shards"}, "shuffle"),
        (
            lambda keys: {**keys, "sources": [{**each, "shards": each["shards"][1:]} for each in keys["sources"]]},
            "1 rem",
        ),
    ],
)
def test_a_change_is_refused_by_name_or_logged_in_one_line(change, named, two, caplog):
    _, states = run(ranks_of(two), 3)
    with pytest.raises(StateError, match=f"{named}.*on_change: continue"):
        ranks_of(change(two), states, on_change="raise")
    with caplog.at_level(logging.WARNING, "flamingo_data"):
        loaders = ranks_of(change(two), states)
    [line] = caplog.messages
    assert named in line
    assert loaders[0].step == 3


def test_the_seed_cannot_change(two):
    with pytest.raises(StateError, match="another seed"):
        ranks_of(two, run(ranks_of(two), 1)[1], seed=1)


@pytest.mark.parametrize("weights", [(0.75, 0.25), (1 / 3, 1 / 9), (3e-9, 1e-9)])
def test_weights_in_the_same_proportion_are_the_same_run(weights, two):
    _, states = run(ranks_of(weighted(two, 3, 1)), 5)
    resumed = run(ranks_of(weighted(two, *weights), states, on_change="raise"), 9)[0][0]
    assert (
        resumed
        == run(ranks_of(weighted(two, 3, 1)), 14)[0][0][5:]
        == run(ranks_of(weighted(two, *weights)), 14)[0][0][5:]
    )


def test_one_source_never_moves_another(two):
    def of_a(keys, steps):
        return [text for text, _ in examples(run(ranks_of(keys, lanes=1), steps)[0]) if text[0] == "a"]

    alone = of_a({**two, "sources": two["sources"][:1]}, 10)
    assert of_a({**two, "sources": two["sources"][::-1]}, 20) == alone == of_a(weighted(two, 1, 3), 40)


def test_a_rank_needs_only_its_own_state_unless_shards_or_lanes_change(two):
    keys = {**two, "world_size": 2}
    _, states = run(ranks_of(keys), 3)
    changed = {**keys, "sources": keys["sources"][1:]}
    own = ranks_of(changed)
    for loader, state in zip(own, states):
        loader.load_state_dict(state)
    assert run(own, 5) == run(ranks_of(changed, states), 5)
    fewer = {**keys, "sources": [{**each, "shards": each["shards"][1:]} for each in keys["sources"]]}
    with pytest.raises(StateError, match="all ranks' states"):
        ranks_of(fewer, states[0])


def test_a_state_folder_serves_a_changed_run(two, tmp_path):
    keys = {**two, "world_size": 2, "batches_per_epoch": 3, "state_dir": tmp_path / "states"}
    _, states = run(ranks_of(keys), 3)
    fewer = {**keys, "sources": [{**each, "shards": each["shards"][1:]} for each in keys["sources"]]}
    loaders = ranks_of(fewer)
    for loader in loaders:
        loader.set_epoch(1)
    assert run(loaders, 2) == run(ranks_of(fewer, states, state_dir=None), 2)


@pytest.mark.parametrize("shuffle", ["blocks", "shards"])
@pytest.mark.parametrize("on_change", ["raise", "continue"])
def test_other_data_under_the_same_names_is_refused_and_moved_data_is_not(on_change, shuffle, tmp_path):
    def loader(name):
        return number_loader(f"{tmp_path / name}/*.tar", shuffle=shuffle, on_change=on_change)

    for name, text in ("first", "cat"), ("other", "dog"):
        (tmp_path / name).mkdir()
        write_shards(tmp_path / name, [20] * 3, lambda number, text=text: {"txt": text})
    shutil.copytree(tmp_path / "first", tmp_path / "moved")
    first, moved = loader("first"), loader("moved")
    take(first, 2)
    with pytest.raises(StateError, match="holds other data"):
        loader("other").load_state_dict(first.state_dict())
    moved.load_state_dict(first.state_dict())
    assert take(moved, 9) == take(first, 9)


def test_shards_of_one_name_are_told_apart_by_their_folders(tmp_path):
    a, b = write_source(tmp_path / "a", [12, 12]), write_source(tmp_path / "b", [12, 12])
    keys = {"task": Named(), "batch_size": 1, "batches_per_epoch": 99, "world_size": 1}
    before, states = run(ranks_of(keys, sources=list(a)), 5)
    pulled, *rest = [*a, *b]
    before = [text for text, _ in examples(before) if text not in a[pulled]]
    after = [text for text, _ in examples(run(ranks_of(keys, states, sources=rest), 36 - len(before))[0])]
    assert sorted(before + after) == sorted(text for shard in rest for text in {**a, **b}[shard])


@pytest.mark.parametrize("batches", [0, 7])
def test_a_state_of_whole_shards_keeps_its_order_until_blocks_are_asked_for(tmp_path, batches):
    shards = number_shards(tmp_path, [20] * 4)
    old = number_loader(shards, shuffle="shards", lanes=1)
    before = numbers(take(old, batches))
    kept, upgraded = number_loader(shards), number_loader(shards, shuffle="blocks", on_change="continue")
    for loader in kept, upgraded:
        loader.load_state_dict(old.state_dict())
    assert take(kept, 30) == take(old, 30)
    assert sorted(before + numbers(take(upgraded, 20 - batches))) == list(range(80))
    assert len({number // 20 for number in numbers(take(upgraded, 3))}) > 2


def test_a_state_of_format_1_moves_to_blocks_and_repeats_nothing(tmp_path):
    shards = number_shards(tmp_path, [20] * 4)
    old = number_loader(shards, shuffle="shards", lanes=1)
    before = numbers(take(old, 7))
    # 28 turns, and 8 samples taken from the first window of the second shard.
    positions = {"plan": 0, "lanes": {"0": [28, 0, 0, 1, 0, 8]}, "epoch_start": {"0": [0] * 6}}
    upgraded = number_loader(shards, shuffle="blocks", on_change="continue")
    upgraded.load_state_dict({**old.state_dict(), "format": 1, **positions})
    assert sorted(before + numbers(take(upgraded, 13))) == list(range(80))


def test_a_new_loader_reports_the_keys_that_every_saved_state_has(two):
    """torch.distributed.checkpoint loads by them."""

    def keys(state, prefix=""):
        nested = (
            keys(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name}
            for name, value in state.items()
        )
        return set().union(*nested)

    released = json.loads((Path(__file__).parents[1] / "fixtures" / "state-format-1.json").read_text())
    fresh = ranks_of(two)[0].state_dict()
    assert keys(fresh) == keys(run(ranks_of(two), 3)[1][0]) == keys(ranks_of(two, shuffle="shards")[0].state_dict())
    assert set(fresh) == set(released.get("state", released))
