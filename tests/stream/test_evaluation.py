import pytest

from flamingo_data import FlamingoDataError, Loader, Skip
from flamingo_data.task import BucketedTask
from tests.support.flamingo import clip_processor
from tests.support.shards import document, write_tar
from tests.support.streams import Numbers, number_loader, number_shards, numbers, take


@pytest.mark.parametrize("sizes", [[23], [9, 1, 30], [4] * 11, [2]])
@pytest.mark.parametrize("world_size", [1, 2, 5, 12])
def test_every_sample_comes_exactly_once_across_ranks_with_the_same_draws(sizes, world_size, tmp_path):
    shards = number_shards(tmp_path, sizes, is_bad=lambda n: n % 6 == 1)
    alone = [pair for batch in number_loader(shards, evaluate=True) for pair in batch]
    assert [number for number, _ in alone] == [n for n in range(sum(sizes)) if n % 6 != 1]
    ranks = [
        number_loader(shards, evaluate=True, rank=r, world_size=world_size, window_samples=3) for r in range(world_size)
    ]
    assert sorted(pair for loader in ranks for batch in loader for pair in batch) == alone


@pytest.mark.parametrize("workers", [0, 2])
def test_a_pass_repeats_and_resumes(workers, tmp_path):
    sources = [
        {"shards": number_shards(tmp_path / "a", [7, 6]), "weight": 9},
        {"shards": number_shards(tmp_path / "b", [5])},
    ]
    loader = number_loader(sources, evaluate=True, workers=workers)
    whole = list(loader)
    assert numbers(whole) == [*range(13), *range(5)]
    for steps in range(len(whole) + 1):
        loader.set_epoch(steps + 1)
        take(loader, steps)
        resumed = number_loader(sources, evaluate=True, workers=workers)
        resumed.load_state_dict(loader.state_dict())
        assert list(resumed) == (whole[steps:] or whole)


def test_nothing_is_dropped_or_flipped_at_random(tokenizer, tmp_path):
    shard = write_tar(tmp_path / "0.tar", [(f"{n}.json", document(matches=[1])) for n in range(20)])
    [batch] = Loader(
        task="mmc4", sources=shard, batch_size=32, evaluate=True, tokenizer=tokenizer, image_processor=clip_processor()
    )
    assert len(batch["keys"]) == 20
    assert len(batch["images"].unique(dim=0)) == 1


def test_an_empty_pass_is_an_error(tmp_path):
    with pytest.raises(FlamingoDataError, match="bad: 5"):
        list(number_loader(number_shards(tmp_path, [5], lambda n: True), evaluate=True))


def test_one_of_several_ranks_says_why_it_has_nothing(tmp_path, caplog):
    keys = {"evaluate": True, "rank": 1, "world_size": 2}
    assert list(number_loader(number_shards(tmp_path, [6], lambda n: n % 2), **keys)) == []
    assert "Rank 1 has no usable sample in this pass: {'bad': 3}" in caplog.messages
    with pytest.raises(FlamingoDataError, match="missing shards"):
        list(number_loader(f"{tmp_path}/{{8..9}}.tar", **keys))


def test_a_pass_whose_buckets_all_fail_late_is_an_error(tmp_path):
    class Corrupt(Numbers, BucketedTask):
        def bucket(self, unfinished):
            return "all", 2

        def finish(self, unfinished):
            return Skip("corrupt")

    with pytest.raises(FlamingoDataError, match="corrupt: 5"):
        list(number_loader(number_shards(tmp_path, [5]), task=Corrupt(), evaluate=True))
