"""Weights that follow a schedule or count tokens, and the ways to look into a run."""

from collections import Counter

import pytest

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from tests.state.test_changes import Bucketed, Named, Packed, examples, ranks_of, run, two, weighted  # noqa: F401
from tests.support.shards import caption_shards
from tests.support.streams import Numbers, frozen, number_loader, number_shards, numbers, take

KINDS = {
    "rows": {},
    "packed": {"task": Packed(), "packing": {"max_tokens": 7, "block_rows": 3}},
    "buckets": {"task": Bucketed(), "batch_size": None},
}


def share_of_a(batches):
    return sum(text[0] == "a" for text, _ in examples([batches])) / len(examples([batches]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_schedule_goes_in_a_line_stays_at_its_end_and_resumes(kind, two):  # noqa: F811
    keys = {**weighted(two, {0: 9, 200: 1}, {0: 1, 200: 9}), **KINDS[kind]}
    [batches], _ = run(ranks_of(keys), 300)
    shares = [share_of_a(batches[start : start + 50]) for start in range(0, 300, 50)]
    assert shares == pytest.approx([0.8, 0.6, 0.4, 0.2, 0.1, 0.1], abs=0.04)
    _, states = run(ranks_of(keys, workers=2), 61)
    assert run(ranks_of(keys, states, on_change="raise"), 60)[0] == [batches[61:121]]


def test_a_source_is_not_read_while_its_weight_is_0(two):  # noqa: F811
    [batches], _ = run(ranks_of(weighted(two, 1, {9: 0, 10: 1})), 30)
    assert (share_of_a(batches[:10]), share_of_a(batches[10:])) == (1, pytest.approx(0.5, abs=0.05))
    with pytest.raises(ConfigError, match="At step 10 all weights are 0"):
        ranks_of(weighted(two, {0: 1, 10: 0}, {0: 1, 10: 0, 20: 1}))


class Long(Packed):
    def cost(self, example):
        return 6 if example[0][0] == "a" else 1


def test_weights_can_be_shares_of_tokens(two):  # noqa: F811
    keys = {**weighted(two, 3, 1), "task": Long(), "packing": {"max_tokens": 7, "block_rows": 3}, "mix_by": "tokens"}
    [batches], _ = run(ranks_of(keys), 100)
    counts = Counter(text[0] for text, _ in examples([batches]))
    assert 6 * counts["a"] / counts["b"] == pytest.approx(3, rel=0.05)
    assert run(ranks_of(keys, run(ranks_of(keys), 31)[1]), 20)[0] == [batches[31:51]]
    with pytest.raises(ConfigError, match="count their tokens"):
        ranks_of(two, mix_by="tokens")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_skipping_lands_where_batches_would_have(kind, workers, two):  # noqa: F811
    [taking], [skipping] = (ranks_of({**two, **KINDS[kind]}, batches_per_epoch=5, workers=n) for n in (0, workers))
    take(taking, 13)
    skipping.skip(13)
    assert (skipping.step, skipping.epoch, skipping.stats()["batches"]) == (13, 2, 0)
    assert run([skipping], 6) == run([taking], 6)


def test_skipping_allows_for_images_that_only_decoding_finds_broken(tmp_path, tokenizer):
    shards = caption_shards(tmp_path)
    for shard in tmp_path.glob("*.tar"):  # Ends some JPEGs where their pixels begin.
        shard.write_bytes(shard.read_bytes().replace(b"\xff\xda\x00\x0c", b"\xff\xd9\x00\x0c", 3))
    keys = {"task": "caption", "sources": shards, "batch_size": 4, "batches_per_epoch": 30, "tokenizer": tokenizer}
    taking, skipping = Loader(**keys, workers=0), Loader(**keys, workers=0)
    take(taking, 11)
    skipping.skip(11)
    assert taking.stats()["skipped"]["corrupt_image"]
    assert frozen(take(skipping, 3)) == frozen(take(taking, 3))


def test_a_trace_names_each_sample_of_the_last_batch(two):  # noqa: F811
    [loader] = ranks_of({**two, **KINDS["packed"]})
    assert loader.trace() == []
    batch, trace = take(loader, 3)[-1], loader.trace()
    assert [f"{each['source']}{int(each['key'])}" for each in trace] == [text for text, _ in batch]
    assert all(each["shard"].endswith(f"{each['source']}/{int(each['key']) // 30:03d}.tar") for each in trace)
    assert sorted({each["row"] for each in trace}) == [0, 1, 2, 3]


def test_progress_counts_passes_through_resumes_and_changes(two):  # noqa: F811
    [loader] = ranks_of(weighted(two, 3, 1))
    assert loader.progress() == {"a": 0, "b": 0}
    _, states = run([loader], 45)
    assert loader.progress() == pytest.approx({"a": 1.5, "b": 0.5}, abs=0.1)
    [changed] = ranks_of(two, states, batch_size=3)
    assert changed.progress() == pytest.approx(loader.progress())
    take(changed, 60)
    assert (changed.step, changed.progress()) == (105, pytest.approx({"a": 2.5, "b": 1.5}, abs=0.1))


def test_a_batch_mixes_many_shards_and_a_pass_covers_them(tmp_path):
    loader = number_loader(number_shards(tmp_path, [100] * 40), task=Numbers(), batch_size=64)
    batches = [numbers([batch]) for batch in take(loader, 62)]
    assert sum(len({number // 100 for number in batch}) for batch in batches) / 62 > 0.8 * 32
    assert sum(number + 1 in batch for batch in batches for number in batch) < 0.015 * 4000
    assert len({number for batch in batches for number in batch}) > 0.97 * 62 * 64
