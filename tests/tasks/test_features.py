import io
import json
import math
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from flamingo_data import Loader, Sample
from flamingo_data.errors import ConfigError, MissingExtraError, NoUsableDataError
from flamingo_data.tasks.context import TaskContext
from flamingo_data.tasks.features import FeaturesTaskOptions, make_features_task
from flamingo_data.tasks.features.stored import Features, pack
from tests.support.commands import write_shard

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "features_v1"


def values(*shape, dtype=torch.bfloat16):
    """No value is zero, so padding shows."""
    return (torch.arange(math.prod(shape)) % 97 + 1).reshape(shape).to(dtype)


def ours(latent=None, embedding=None, max_length=8, **metadata):
    latent = values(4, 2, 3, 3) if latent is None else latent
    return pack(Features(latent, values(3, 6) if embedding is None else embedding, max_length, metadata))


def nemos(latent, embedding, metadata=None, dot="."):
    file = io.BytesIO()
    torch.save(latent, file)
    metadata = json.dumps(metadata or {"image_height": 512, "image_width": 684}).encode()
    return {f"{dot}pth": file.getvalue(), f"{dot}pickle": pickle.dumps(embedding), f"{dot}json": metadata}


def padded(rows, length=512):
    return torch.cat([rows, rows.new_zeros(length - len(rows), rows.shape[1])])[None]


def loader_of(tmp_path, samples, task=None, **options):
    write_shard(tmp_path / "0.tar", samples.items())
    options = {"batch_size": len(samples), "evaluate": True, "workers": 0, **options}
    return Loader(task={"type": "features", **(task or {})}, sources=[{"shards": tmp_path / "0.tar"}], **options)


def only_batch(tmp_path, samples, task=None, **options):
    [batch] = loader_of(tmp_path, samples, task, **options)
    assert batch["keys"] == list(samples)
    return batch


@pytest.mark.parametrize("workers", [0, 2])
def test_a_round_trip_pads_shapes_and_rebuilds_masks(tmp_path, workers):
    clip, image = values(4, 3, 2, 5), values(4, 1, 4, 3)
    samples = {
        "clip": ours(clip, values(2, 6), text="a clip", height=16, width=40, num_frames=9, framerate=12.5),
        "image": ours(image, values(8, 6), text="a photo", height=32, width=24, aesthetic_score=5.5),
    }
    batch = only_batch(tmp_path, samples, workers=workers)

    assert (batch["latent"].shape, batch["latent"].dtype) == ((2, 4, 3, 4, 5), torch.bfloat16)
    assert torch.equal(batch["latent"][0, :, :, :2], clip)
    assert torch.equal(batch["latent"][1, :, :1, :, :3], image)
    assert torch.equal(batch["latent_mask"], batch["latent"].ne(0).any(dim=1))
    assert torch.equal(batch["text_embedding"], torch.cat([padded(values(2, 6), 8), padded(values(8, 6), 8)]))
    assert batch["text_mask"].tolist() == [[True] * 2 + [False] * 6, [True] * 8]
    assert batch["text"] == ["a clip", "a photo"]
    numbers = torch.stack([batch[name] for name in ("height", "width", "num_frames", "fps", "aesthetic_score")], 1)
    expected = torch.tensor([[16, 40, 9, 12.5, math.nan], [32, 24, 1, math.nan, 5.5]])
    torch.testing.assert_close(numbers, expected, equal_nan=True)


def test_format_version_1_still_opens():
    """`prepare` wrote the fixture from a red image and a clip, with an encoder that returns the pixels."""
    [batch] = Loader(task="features", sources=[{"shards": VERSION_1}], batch_size=2, evaluate=True, workers=0)
    assert (batch["keys"], batch["text"]) == (["000000", "000001"], ["a red photo", "the clip of a café"])
    assert (batch["latent"].shape, batch["text_embedding"].shape) == ((2, 3, 5, 4, 8), (2, 16, 32))
    assert batch["latent"][0, :, 0, 3, 5].tolist() == [1, -1, -1]
    assert batch["latent_mask"].sum(dim=(1, 2, 3)).tolist() == [1 * 4 * 6, 5 * 4 * 8]
    assert batch["text_embedding"][1, 0, :3].tolist() == [-0.55078125, -1.203125, -0.92578125]
    assert batch["text_mask"].sum(dim=1).tolist() == [4, 6]
    assert [batch[name][1] for name in ("height", "width", "num_frames", "fps", "aesthetic_score")] == [
        4,
        8,
        5,
        24,
        5.5,
    ]


def test_the_mask_comes_from_the_stored_length_and_not_from_the_values(tmp_path):
    text = values(4, 6)
    text[1] = text[3] = 0
    assert only_batch(tmp_path, {"a": ours(embedding=text)})["text_mask"].tolist() == [[True] * 4 + [False] * 4]


def test_reused_memory_never_shows_in_the_padding(tmp_path):
    samples = {str(n): ours(embedding=values(500 - 60 * n, 1024), max_length=512) for n in range(8)}
    for batch in loader_of(tmp_path, samples, batch_size=1):
        assert torch.equal(batch["text_embedding"].ne(0).any(dim=2), batch["text_mask"])


def test_max_length_and_dtype_can_differ_from_the_stored_ones(tmp_path):
    samples = {"a": ours(embedding=values(3, 6)), "b": ours(values(4, 1, 1, 1, dtype=torch.float16), values(7, 6))}
    assert only_batch(tmp_path, samples)["latent"].dtype == torch.float32
    batch = only_batch(tmp_path, samples, {"max_length": 5, "dtype": "float16"})
    assert (batch["latent"].dtype, batch["text_embedding"].dtype) == (torch.float16, torch.float16)
    assert batch["text_mask"].sum(dim=1).tolist() == [3, 5]
    assert torch.equal(batch["text_embedding"][1], values(7, 6, dtype=torch.float16)[:5])


def spoiled(array, value):
    array.view(-1)[-1] = value
    return array


def with_record(**changes):
    members = ours()
    return {**members, "json": json.dumps({**json.loads(members["json"]), **changes}).encode()}


BAD = [
    ("non_finite_latent", ours(spoiled(values(4, 2, 3, 3), math.nan))),
    ("non_finite_latent", ours(spoiled(values(4, 2, 3, 3), -math.inf))),
    ("latent_too_large", ours(spoiled(values(4, 2, 3, 3), -1008))),
    ("non_finite_embedding", ours(embedding=spoiled(values(3, 6), math.nan))),
    ("wrong_shape", ours(values(4, 3, 3))),
    ("wrong_shape", ours(embedding=values(1, 3, 6))),
    ("corrupt_features", ours(values(4, 2, 3, 3, dtype=torch.int32))),
    ("corrupt_features", {**ours(), "safetensors": ours()["safetensors"][:-3]}),
    ("corrupt_features", {**ours(), "safetensors": save({"weight": values(2)})}),
    ("bad_text_length", with_record(text_length=4)),
    ("bad_text_length", with_record(text_length="3")),
    ("bad_text_length", with_record(max_length=10**12)),
    ("unknown_format", with_record(format=2)),
    ("wrong_shape", pack(Features(values(4, 1, 2, 2), values(3, 6), 8, {}, posterior_std=values(4, 1, 2, 1)))),
    ("wrong_shape", pack(Features(values(4, 1, 2, 2), values(3, 6), 8, {}, scaling=values(2, 3, 1)))),
    ("wrong_shape", pack(Features(values(4, 1, 2, 2), values(3, 6), 8, {}, empty_embedding=values(1, 5)))),
    ("unknown_format", {**ours(), "json": b"[]"}),
    ("malformed_json", {**ours(), "json": b"{"}),
    ("no_features", {"jpg": b"", "txt": b"a photo"}),
    ("corrupt_features", {**nemos(values(4, 1, 2, 2), padded(values(3, 6))), ".pth": b"PK cut short"}),
    ("corrupt_features", nemos(values(4, 1, 2, 2), "no array")),
    ("non_finite_latent", nemos(spoiled(values(4, 1, 2, 2), math.nan), padded(values(3, 6)))),
    ("wrong_shape", nemos(values(2, 4, 1, 2, 2), padded(values(3, 6)))),
    ("bad_text_length", nemos(values(4, 1, 2, 2), torch.zeros(1, 512, 6))),
]


@pytest.mark.parametrize(("reason", "members"), BAD, ids=[reason for reason, _ in BAD])
def test_a_bad_sample_is_a_counted_skip(tmp_path, reason, members):
    good = ours(spoiled(values(4, 2, 3, 3), 1000), height="tall", framerate=10**400)
    loader = loader_of(tmp_path, {"bad": members, "good": good}, {"allow_pickle": True})
    assert [batch["keys"] for batch in loader] == [["good"]]
    assert loader.stats()["skipped"] == {reason: 1}


def test_the_bound_on_latents_can_be_lifted(tmp_path):
    batch = only_batch(tmp_path, {"a": ours(values(4, 1, 1, 1) * 1024)}, {"max_magnitude": None})
    assert batch["latent"].max() == 4096


def test_features_from_different_encoders_are_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"a has 4 latent channels.*b has 16"):
        list(loader_of(tmp_path, {"a": ours(), "b": ours(values(16, 2, 3, 3))}))


@pytest.mark.parametrize("dot", [".", ""], ids=["doubled dot", "one dot"])
def test_nemos_layout_is_read_on_request(tmp_path, dot):
    image, clip = values(4, 1, 2, 2), values(4, 3, 2, 2)
    as_video = {"height": 16, "width": 16, "framerate": 24, "num_frames": 9}
    samples = {
        "000012": nemos(image, padded(values(5, 6)), dot=dot),
        "000013": nemos(clip[None], padded(values(512, 6, dtype=torch.float16)).numpy(), as_video, dot),
    }
    batch = only_batch(tmp_path, samples, {"allow_pickle": True, "dtype": "bfloat16"})
    assert torch.equal(batch["latent"][0, :, :1], image)
    assert torch.equal(batch["latent"][1], clip)
    assert torch.equal(batch["text_embedding"], torch.cat([padded(values(5, 6)), padded(values(512, 6))]))
    assert batch["text_mask"].sum(dim=1).tolist() == [5, 512]
    assert [batch[name].tolist() for name in ("height", "width", "num_frames")] == [[512, 16], [684, 16], [1, 9]]
    assert batch["fps"][1] == 24


def test_an_example_takes_no_padding_to_another_process():
    latent, text = values(2, 3, 1, 4).permute(3, 2, 1, 0), values(5, 64)
    task = make_features_task(TaskContext(), FeaturesTaskOptions(allow_pickle=True))
    example = task.prepare(Sample("a", nemos(latent, padded(text))))
    sent = pickle.dumps(example)
    assert len(sent) < padded(text).nbytes / 10
    _, *arrays = pickle.loads(sent)[:3]
    assert all(array.is_contiguous() and torch.equal(array, own) for array, own in zip(arrays, (latent, text)))


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_pickles_stay_shut_unless_asked_for_and_then_only_give_arrays(tmp_path):
    touches, latent, text = Touches(tmp_path / "ran"), values(4, 1, 2, 2), padded(values(3, 6))
    samples = {"a": nemos(latent, touches), "b": nemos(touches, text), "c": nemos(latent, text)}
    with pytest.raises(NoUsableDataError, match=r"(?s)pickle_not_allowed.*allow_pickle"):
        list(loader_of(tmp_path, samples, evaluate=False, batches_per_epoch=1))
    loader = loader_of(tmp_path, samples, {"allow_pickle": True})
    assert [batch["keys"] for batch in loader] == [["c"]]
    assert loader.stats()["skipped"] == {"corrupt_features": 2}
    assert not (tmp_path / "ran").exists()


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    samples = {"a": ours()}
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    with pytest.raises(MissingExtraError, match=r"flamingo_data\[features\]"):
        loader_of(tmp_path, samples)
