"""Features as a model trains on them: in buckets, scaled, sampled, and with captions dropped."""

import json
from collections import Counter
from pathlib import Path

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, NoUsableDataError
from flamingo_data.tasks.features.stored import Features, pack
from tests.support.commands import write_shard

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHAPES = [("small", 1, (2, 1, 4, 6)), ("small", 1, (2, 1, 6, 4)), ("small", 5, (2, 2, 4, 6)), ("big", 5, (2, 2, 8, 8))]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    def members(number):
        resolution, frames, shape = SHAPES[number % 4]
        metadata = {"text": f"clip {number}", "resolution": resolution, "num_frames": frames}
        scaling = torch.tensor([[[1.0], [2.0]], [[0.5], [-2.0]]])
        arrays = torch.full(shape, 0.25), scaling, -torch.ones(1, 6)
        return pack(Features(torch.full(shape, 3.0), torch.ones(3, 6), 8, metadata, *arrays))

    path = tmp_path_factory.mktemp("features") / "0.tar"
    write_shard(path, [(str(number), members(number)) for number in range(24)])
    return path


def loader_of(shards, task, **options):
    size = {} if "buckets" in task else {"batch_size": 4}
    length = {} if options.get("evaluate") else {"batches_per_epoch": 30}
    return Loader(task={"type": "features", **task}, sources=str(shards), **{"workers": 0, **size, **length, **options})


def test_one_batch_size_serves_every_shape_and_nothing_is_padded(shard):
    loader = loader_of(shard, {"buckets": 4, "max_length": 2}, evaluate=True)
    batches = list(loader)
    assert sorted(int(key) for batch in batches for key in batch["keys"]) == list(range(24))
    assert sorted(len(batch["keys"]) for batch in batches) == [2] * 4 + [4] * 4
    assert all(batch["latent_mask"].all() for batch in batches)
    assert loader.stats()["notes"] == {"text_truncated": 24}


def test_batch_sizes_go_by_resolution_and_frames(shard):
    loader = loader_of(shard, {"buckets": {"small": {1: 3, "5": 2}}})
    assert {tuple(batch["latent"].shape) for batch in loader} == {(3, 2, 1, 4, 6), (3, 2, 1, 6, 4), (2, 2, 2, 4, 6)}
    assert list(loader.stats()["skipped"]) == ["no_bucket"]


def test_shards_that_state_no_shape_can_be_bucketed():
    batches = loader_of(FIXTURES / "features_v1", {"buckets": 2}, evaluate=True)
    assert [batch["latent"].shape for batch in batches] == [(1, 3, 1, 4, 6), (1, 3, 5, 4, 8)]


def test_latents_are_raw_unless_scaled_and_an_evaluation_pass_draws_nothing(shard):
    def channels(task):
        batch = next(iter(loader_of(shard, {"buckets": 6, **task}, evaluate=True)))
        assert all(batch["text"])
        return [batch["latent"][:, channel].unique().tolist() for channel in range(2)]

    assert channels({}) == [[3], [3]]
    assert channels({"scale_latents": True, "sample_latents": True, "cfg": 1}) == [[1], [-2]]


def test_sampled_latents_follow_the_posterior_and_are_drawn_anew_in_each_pass(shard):
    batches = list(loader_of(shard, {"buckets": 2, "scale_latents": True, "sample_latents": True}))
    for channel, expected in enumerate([(1, 0.125), (-2, 0.5)]):
        values = torch.cat([batch["latent"][:, channel].flatten() for batch in batches])
        assert (values.mean().item(), values.std().item()) == pytest.approx(expected, abs=0.03)
    assert len({tuple(row.flatten().tolist()) for batch in batches for row in batch["latent"]}) == 60


def test_a_dropped_caption_becomes_the_empty_prompts_embedding(shard):
    rows = Counter(
        (bool(text), embedding.sum().item(), mask.sum().item())
        for batch in loader_of(shard, {"cfg": 0.25})
        for text, embedding, mask in zip(batch["text"], batch["text_embedding"], batch["text_mask"])
    )
    assert set(rows) == {(True, 18, 3), (False, -6, 1)}
    assert 15 < rows[False, -6, 1] < 45


def test_a_resumed_run_in_a_worker_process_draws_the_same(shard):
    task = {"buckets": 4, "scale_latents": True, "sample_latents": True, "cfg": 0.5}
    whole, first = list(loader_of(shard, task)), loader_of(shard, task)
    list(zip(range(7), first))
    with loader_of(shard, task, workers=2) as second:
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        rest = list(second)
    assert [batch["text"] for batch in rest] == [batch["text"] for batch in whole[7:]]
    assert all(torch.equal(ours["latent"], theirs["latent"]) for ours, theirs in zip(rest, whole[7:]))


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"scale_latents": True}, "no_scaling.*Remove scale_latents"),
        ({"sample_latents": True}, "no_variance.*variance: true"),
        ({"cfg": 0.01}, "no_empty_prompt.*Remove cfg"),
        ({"cfg": 0.01, "buckets": 1}, "no_empty_prompt.*Remove cfg"),
        ({"buckets": {"240p": {5: 1}}}, "no_bucket.*one batch size"),
    ],
)
def test_what_a_shard_lacks_is_not_made_up(task, message):
    with pytest.raises(NoUsableDataError, match=f"(?s){message}"):
        list(loader_of(FIXTURES / "features_v1", task, limits={"skips_at_start": 4}))


def test_unmasked_text_cannot_be_cut_to_another_length(tmp_path):
    features = Features(torch.ones(2, 1, 1, 1), torch.ones(8, 6), 8, {"mask_padding": False})
    write_shard(tmp_path / "0.tar", [("a", pack(features))])
    with pytest.raises(NoUsableDataError, match="remove the task's max_length"):
        list(loader_of(tmp_path / "0.tar", {"max_length": 4}))


@pytest.mark.parametrize("buckets", [True, 0, {}, {"240p": {17: [1.0, 4]}}])
def test_wrong_buckets_are_refused(shard, buckets):
    with pytest.raises(ConfigError, match="buckets"):
        loader_of(shard, {"buckets": buckets})


def test_stored_optional_arrays_still_open():
    """`prepare` wrote the fixture from a clip, with a tiny Wan autoencoder, `variance` and `clips.buckets`."""
    task = {"buckets": {"tiny": {5: 1}}, "sample_latents": True}
    [raw] = loader_of(FIXTURES / "features_v1_optional", task, evaluate=True)
    [scaled] = loader_of(FIXTURES / "features_v1_optional", {**task, "scale_latents": True}, evaluate=True)
    mean, std = torch.tensor([[-0.2, 0, 0.1, 0.3], [0.5, 0.2, 1, 2]])[..., None, None, None]
    torch.testing.assert_close(scaled["latent"], (raw["latent"] - mean) / std)
    assert (raw["latent"].shape, raw["text"], raw["true_fps"].item()) == ((1, 4, 2, 2, 4), ["a red car"], 24)
    dropped = next(iter(loader_of(FIXTURES / "features_v1_optional", {**task, "cfg": 1})))
    assert (dropped["text"], dropped["text_mask"].sum()) == ([""], 1)


@pytest.mark.parametrize("task", [{}, {"buckets": 2}, {"max_length": 4}])
def test_stored_latents_alone_still_open(task):
    """`prepare` wrote the fixture from a black and a white image, with `text_encoder: null`. One has no caption."""
    [batch] = loader_of(FIXTURES / "prepared_latents/out", task, evaluate=True)
    assert (batch["latent"].shape, batch["latent"].mean((1, 2, 3, 4)).tolist()) == ((2, 3, 1, 4, 4), [-1, 1])
    assert batch["text"] == ["a black wall", ""]
    assert not {"text_embedding", "text_mask"} & set(batch)


def test_cfg_empties_the_caption_of_a_latent_alone():
    assert set(next(iter(loader_of(FIXTURES / "prepared_latents/out", {"cfg": 1})))["text"]) == {""}


def test_latents_alone_share_no_batch_with_embeddings_and_a_lost_embedding_is_counted(tmp_path):
    latent = torch.ones(2, 1, 2, 2)
    embedded = pack(Features(latent, torch.ones(3, 6), 8, {}))
    alone, lost = (pack(Features(latent, None, 0, {"text_encoder": name})) for name in (None, "umt5"))
    write_shard(tmp_path / "mixed.tar", [("a", embedded), ("b", alone)])
    with pytest.raises(ConfigError, match="b has 2 latent channels and no text embedding"):
        list(loader_of(tmp_path / "mixed.tar", {}, evaluate=True))
    write_shard(tmp_path / "lost.tar", [("a", lost), ("b", alone)])
    loader = loader_of(tmp_path / "lost.tar", {}, evaluate=True)
    assert ([batch["keys"] for batch in loader], loader.stats()["skipped"]) == ([["b"]], {"corrupt_features": 1})
