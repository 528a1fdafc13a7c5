"""A resumed run equals the uninterrupted one, on any topology that fits its lanes."""

import gzip
import io
import json
import random
from pathlib import Path

import pytest
import torch

from flamingo_data import FlamingoDataError, Loader, get_data
from tests.support.flamingo import clip_processor, make_args
from tests.support.streams import Numbers, frozen, number_loader, number_shards, numbers, take

FIXTURES = Path(__file__).parents[1] / "fixtures"


def global_batches(loaders, steps):
    return [sorted(pair for batch in step for pair in batch) for step in zip(*(take(one, steps) for one in loaders))]


def random_source(rng, folder):
    sizes = [rng.choice([1, 5, 17, 40]) for _ in range(rng.choice([1, 2, 5, 13]))]
    sizes[0] += 30
    period = rng.choice([2, 3, 1000])
    shards = number_shards(folder, sizes, is_bad=lambda n: n % period == 1)
    if len(sizes) > 2 and rng.random() < 0.5:
        (folder / "001.tar").unlink()
        (folder / "002.tar").write_bytes((folder / "002.tar").read_bytes()[:2600])
    if rng.random() < 0.3:
        for path in folder.glob("*.tar"):
            path.write_bytes(gzip.compress(path.read_bytes()))
    return {"shards": shards, "weight": rng.choice([1, 2, 0.7])}


@pytest.mark.parametrize("seed", [*range(15), *(pytest.param(n, marks=pytest.mark.slow) for n in range(15, 40))])
def test_resume_at_random_steps_workers_windows_and_topologies(seed, tmp_path):
    rng = random.Random(seed)
    sources = [random_source(rng, tmp_path / str(index)) for index in range(rng.choice([1, 1, 2]))]
    lanes = rng.choice([1, 2, 4, 6, 12])
    global_batch = lanes * rng.choice([1, 2, 3])
    options = {
        "seed": seed,
        "batches_per_epoch": rng.choice([1, 4, 50]),
        "window_samples": rng.choice([1, 3, 16, 5000]),
        "window_bytes": rng.choice([50, 400, 1 << 20]),
        "resampled": rng.random() < 0.3,
        "epoch_mode": rng.choice(["continue", "continue", "restart"]),
        "shuffle": "shards" if seed % 3 == 0 else None,
    }

    def cluster(**changes):
        world_size = rng.choice([size for size in (1, 2, 3, 4) if lanes % size == 0])
        shape = {
            "world_size": world_size,
            "batch_size": global_batch // world_size,
            "workers": rng.choice([0, 0, 1, 3]),
        }
        return [number_loader(sources, rank=rank, **shape, **options, **changes) for rank in range(world_size)]

    stops = [rng.randrange(9) for _ in range(3)]
    expected = global_batches(cluster(lanes=lanes), sum(stops) + 5)
    loaders, received = cluster(lanes=lanes), []
    for steps in stops:
        received += global_batches(loaders, steps)
        states = json.loads(json.dumps([loader.state_dict() for loader in loaders]))
        loaders = cluster()
        for loader in loaders:
            loader.load_state_dict(states)
    assert received + global_batches(loaders, 5) == expected


@pytest.mark.parametrize("kind", ["image_text", "mmc4"])
def test_get_data_resumes_through_torch_load_with_weights_only(kind, captions, documents, tokenizer):
    def make(workers):
        args = make_args(documents if kind == "mmc4" else captions, samples=48, workers=workers)
        return get_data(args, clip_processor(), tokenizer, kind)

    first, second, file = make(2), make(3), io.BytesIO()
    take(first.dataloader, 5)
    torch.save(first.state_dict(), file)
    assert len(json.dumps(first.state_dict())) < 2000
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    second.set_epoch(0)
    assert second.batches_done == 5
    assert frozen(list(second.dataloader)) == frozen(list(first.dataloader))


def test_resume_prepares_nothing_that_was_delivered(tmp_path):
    class Recording(Numbers):
        def prepare(self, sample):
            prepared.append(int(sample.key))
            return super().prepare(sample)

    shards = number_shards(tmp_path, [100] * 4)
    first, second, prepared = number_loader(shards), number_loader(shards, task=Recording()), []
    delivered = numbers(take(first, 60))
    second.load_state_dict(first.state_dict())
    assert set(numbers(take(second, 5))) <= set(prepared)
    assert set(prepared).isdisjoint(delivered)


def test_data_may_move_between_folders_and_into_a_pipe(tmp_path):
    first = number_loader(number_shards(tmp_path / "here", [30] * 4), window_samples=4, shuffle="shards")
    moved = number_loader("pipe:cat " + number_shards(tmp_path / "there", [30] * 4), window_samples=4)
    take(first, 7)
    moved.load_state_dict(first.state_dict())
    assert take(moved, 9) == take(first, 9)
    in_blocks = number_loader(f"{tmp_path}/here/{{000..003}}.tar", window_samples=4)
    take(in_blocks, 1)
    with pytest.raises(FlamingoDataError, match="not through a pipe"):
        moved.load_state_dict(in_blocks.state_dict())


def test_another_global_batch_repeats_and_loses_nothing(tmp_path):
    shards = number_shards(tmp_path, [40] * 4)
    first = number_loader(shards, batches_per_epoch=40, shuffle="shards")
    second = number_loader(shards, batch_size=8, batches_per_epoch=20)
    before = numbers(take(first, 10))
    second.load_state_dict(first.state_dict())
    assert sorted(before + numbers(second)) == list(range(160))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 5}, "seed.*has 0.*has 5"),
        ({"window_samples": 9}, "window_samples"),
        ({"resampled": True}, "resampled"),
        ({"lanes": 2}, "lanes=4.*lanes=2"),
        ({"task": {"type": "caption", "max_tokens": 9}}, r"task\.max_tokens"),
        ({"task": "mmc4"}, r"task\.type"),
        ({"packing": True}, "packing"),
        ({"sources": "other.tar"}, "shard names"),
        ({"rank": 0, "world_size": 3}, "valid world sizes are 1, 2, 4"),
        ({"batch_size": 6}, "valid batch sizes are 4, 8, 12"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_by_name(change, message, captions, tokenizer):
    keys = {"task": "caption", "sources": captions, "batch_size": 4, "batches_per_epoch": 5, "tokenizer": tokenizer}
    with pytest.raises(FlamingoDataError, match=message):
        Loader(**{**keys, **change}).load_state_dict(Loader(**keys).state_dict())


def test_wrong_states_are_refused_and_change_nothing(tmp_path):
    shards = number_shards(tmp_path, [30] * 8)
    zero, one = (number_loader(shards, rank=rank, world_size=2) for rank in range(2))
    take(zero, 1)
    good = zero.state_dict()
    for state, message in [
        (one.state_dict(), "needs lanes 0, 2, 4, 6.*gather_states"),
        ([good, one.state_dict()], "disagree on batches_done"),
        ({"model": 1}, "no loader state"),
        ([], "no loader state"),
        ({**good, "format": 99}, "Upgrade"),
        ({**good, "epoch": "x"}, "damaged"),
        ({**good, "lanes": {lane: [0, 0, 0, -1, 0, 0] for lane in good["lanes"]}}, "damaged"),
        ({**good, "lanes": {lane: [0, 0, 0] for lane in good["lanes"]}}, "damaged"),
    ]:
        with pytest.raises(FlamingoDataError, match=message):
            zero.load_state_dict(state)
        assert zero.state_dict() == good


def test_a_shard_that_shrank_behind_a_pipe_is_noticed(tmp_path):
    first = number_loader("pipe:cat " + number_shards(tmp_path, [40] * 4))
    take(first, 20)
    second = number_loader("pipe:cat " + number_shards(tmp_path, [10] * 4))
    second.load_state_dict(first.state_dict())
    with pytest.raises(FlamingoDataError, match="fewer samples"):
        list(second)


def format_1_loader(folder):
    bad = lambda n: n % 5 == 0  # noqa: E731
    sources = [
        {"shards": number_shards(folder / "many", [25] * 6, bad), "weight": 2},
        {"shards": number_shards(folder / "one", [60], bad)},
    ]
    return number_loader(sources, seed=3, window_samples=7, batches_per_epoch=12)


def test_a_state_of_format_1_resumes_to_the_same_samples(tmp_path):
    saved = json.loads((FIXTURES / "state-format-1.json").read_text())
    loader = format_1_loader(tmp_path)
    loader.load_state_dict(saved["state"])
    assert frozen(take(loader, len(saved["next_batches"]))) == saved["next_batches"]


class TestStateDir:
    @pytest.fixture
    def make(self, captions, tokenizer, tmp_path):
        def make(epoch=0, **changes):
            args = make_args(captions, **{"data_state_dir": str(tmp_path / "states"), **changes})
            return get_data(args, clip_processor(), tokenizer, "image_text", epoch)

        return make

    def test_the_state_is_saved_before_the_last_batch_is_handed_over(self, make, tmp_path):
        data = make()
        saved = [len(list((tmp_path / "states").iterdir())) for _ in range(2) for _ in data.dataloader]
        assert saved == [0, 0, 0, 1, 1, 1, 1, 2]
        assert (tmp_path / "states" / "image_text-epoch00001-rank00000-of-00001.json").exists()

    @pytest.mark.filterwarnings("error::UserWarning")
    def test_set_epoch_in_a_new_process_takes_up_the_stream(self, make):
        stream = frozen(take(make().dataloader, 12))
        for epoch in (2, 1):
            data = make()
            data.set_epoch(epoch + 1)
            data.set_epoch(epoch)
            assert frozen(list(data.dataloader)) == stream[4 * epoch : 4 * epoch + 4]
        assert frozen(list(make(epoch=2).dataloader)) == stream[8:]

    def test_an_epoch_that_was_cut_short_is_saved_too(self, make):
        first, second = make(), make()
        take(first.dataloader, 2)
        first.set_epoch(1)
        second.set_epoch(1)
        assert frozen(list(second.dataloader)) == frozen(list(first.dataloader))

    def test_it_resumes_on_another_world_size(self, make):
        def rows(ranks):
            texts = [text for batches in ranks for _, text in batches]
            return sorted(row[real == 1].tolist() for ids, mask in texts for row, real in zip(ids, mask))

        pair = [take(make(rank=rank, world_size=2, batch_size=2).dataloader, 8)[4:] for rank in range(2)]
        assert rows([list(make(epoch=1).dataloader)]) == rows(pair)

    def test_a_missing_state_is_an_error(self, make):
        with pytest.raises(FlamingoDataError, match="state that ends epoch 2 is missing"):
            make().set_epoch(3)
