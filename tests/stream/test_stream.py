"""The order of samples: reproducible, complete, and shared fairly among ranks."""

from collections import Counter

import pytest

from flamingo_data import FlamingoDataError, get_data
from tests.support.flamingo import clip_processor, make_args
from tests.support.streams import frozen, number_loader, number_shards, numbers, take


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["image_text", "mmc4"])
def test_batches_are_identical_for_any_workers_and_start_method(kind, method, captions, documents, tokenizer):
    def run(workers, method):
        shards = documents if kind == "mmc4" else captions
        args = make_args(shards, samples=24, workers=workers, data_start_method=method)
        with get_data(args, clip_processor(), tokenizer, kind).dataloader as loader:
            return frozen(take(loader, 30))

    inline = run(0, None)
    assert run(1, "fork") == inline
    assert run(3, method) == inline


def test_the_seed_decides_order_and_random_choices(captions, tmp_path):
    shards = number_shards(tmp_path, [30] * 8)
    first, again, other = (take(number_loader(shards, seed=seed), 20) for seed in (1, 1, 2))
    assert first == again
    assert numbers(first) != numbers(other)
    assert numbers(first) != sorted(numbers(first))


@pytest.mark.parametrize(
    ("sizes", "world_size", "batch_size"),
    [([24] * 8, 1, 4), ([24] * 8, 2, 4), ([96], 2, 4), ([96], 4, 1), ([8, 40, 16], 2, 4), ([64], 4, 4)],
)
def test_one_pass_gives_every_sample_once_over_all_ranks(sizes, world_size, batch_size, tmp_path):
    shards = number_shards(tmp_path, sizes)
    options = {
        "batch_size": batch_size,
        "batches_per_epoch": sum(sizes) // batch_size // world_size,
        "window_samples": 5,
        "shuffle": "shards",
    }
    ranks = [list(number_loader(shards, rank=rank, world_size=world_size, **options)) for rank in range(world_size)]
    assert sorted(number for batches in ranks for number in numbers(batches)) == list(range(sum(sizes)))


def test_short_epochs_go_through_whole_shards(tmp_path):
    loader = number_loader(number_shards(tmp_path, [50] * 4), window_samples=10, shuffle="shards")
    seen = []
    for epoch in range(10):
        loader.set_epoch(epoch)
        seen += numbers(loader)
    assert sorted(seen) == list(range(200))


def test_in_the_order_of_shards_a_batch_mixes_four(tmp_path):
    for batch in number_loader(number_shards(tmp_path, [50] * 8), batch_size=8, shuffle="shards"):
        assert len({number // 50 for number, _ in batch}) == 4


def test_passes_differ_in_order_and_in_random_choices(tmp_path):
    loader = number_loader(number_shards(tmp_path, [5] * 4))
    first, second = ([pair for batch in loader for pair in batch] for _ in range(2))
    assert sorted(dict(first)) == sorted(dict(second))
    assert list(dict(first)) != list(dict(second))
    assert set(first).isdisjoint(second)


def test_resampling_draws_shards_with_replacement(tmp_path):
    shards = number_shards(tmp_path, [2] * 16)
    counts = Counter(numbers(take(number_loader(shards, resampled=True), 160)))
    assert len(counts) == 32
    assert len(set(counts.values())) > 1


def test_every_rank_gets_full_batches_however_much_is_filtered(tmp_path):
    shards = number_shards(tmp_path, [3, 90, 1, 40, 7], is_bad=lambda n: n % 5 or 3 <= n < 60)
    for rank in range(3):
        batches = list(number_loader(shards, rank=rank, world_size=3, batches_per_epoch=12))
        assert [len(batch) for batch in batches] == [4] * 12


def test_one_sample_feeds_many_ranks(tmp_path):
    shards = number_shards(tmp_path, [1])
    assert numbers(number_loader(shards, rank=5, world_size=8)) == [0] * 20


def test_one_unusable_shard_at_the_start_is_not_taken_for_bad_data(tmp_path):
    shards = number_shards(tmp_path, [100, 100, 100, 100], is_bad=lambda n: n < 300)
    assert min(numbers(number_loader(shards, limits={"skips_at_start": 20}))) >= 300


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("limits", "extent"),
    [({}, "a whole pass"), ({"skips_at_start": 10}, r"10 samples in a row \(limits.skips_at_start")],
)
def test_nothing_usable_is_an_error_with_the_counts(limits, extent, workers, tmp_path):
    loader = number_loader(number_shards(tmp_path, [20] * 4, lambda n: True), limits=limits, workers=workers)
    with pytest.raises(FlamingoDataError, match=rf"(?s){extent}.*bad: \d+, such as '\d+' in .*\.tar"):
        list(loader)


@pytest.mark.parametrize("pattern", ["{0..3}.tar", "{00000..99999}.tar"])
def test_no_readable_shard_is_an_error(pattern, tmp_path):
    with pytest.raises(FlamingoDataError, match=r"(?s)missing shards: .*no such file.*Check the shard pattern"):
        list(number_loader(f"{tmp_path}/{pattern}"))


def test_a_long_run_of_skips_later_on_is_an_error_too(tmp_path):
    shards = number_shards(tmp_path, [200], is_bad=lambda n: n >= 10)
    loader = number_loader(shards, batch_size=1, window_samples=10, limits={"skips_in_a_row": 100})
    with pytest.raises(FlamingoDataError, match="skips_in_a_row"):
        take(loader, 11)
