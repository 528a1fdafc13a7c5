"""What `flamingo-data prepare` writes. Tests with an autoencoder are slow because diffusers takes long to import."""

import json
import sys
import tarfile

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from flamingo_data import Loader
from flamingo_data.text.embedding import TextEmbedder
from tests.support.clips import clip, numbers_of
from tests.support.commands import ROOT, put, read_samples, refusal, run, run_json, snapshot
from tests.support.encoders import save_cogvideox_autoencoder, save_image_autoencoder, save_umt5, save_video_autoencoder
from tests.support.preparing import members_of, mixed_shards, read_features, train_from, write_config
from tests.support.shards import jpeg, write_shards, write_tar


@pytest.fixture(scope="module")
def umt5(tmp_path_factory):
    return save_umt5(tmp_path_factory.mktemp("models") / "umt5")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    return save_video_autoencoder(tmp_path_factory.mktemp("models") / "wan" / "vae").parent


@pytest.fixture
def prepare(tmp_path, umt5):
    def features(source, visual_encoder="unchanged", text_encoder=umt5, **keys):
        run_json("prepare", write_config(tmp_path, source, text_encoder, visual_encoder, **keys), "--overwrite")
        return read_features(tmp_path / "out")

    return features


@pytest.mark.slow
def test_latents_and_embeddings_equal_the_libraries_own(tmp_path, prepare, umt5, wan):
    from diffusers import AutoencoderKLWan

    shards, clips = mixed_shards(tmp_path / "raw", [4]), {"num_frames": 5, "short_side": 32, "size_multiple": 8}
    pixels = prepare(shards, dtype="float32", clips=clips)
    features = prepare(shards, {"name": wan, "subfolder": "vae"}, batch_size=3, clips=clips)
    autoencoder, embedder = AutoencoderKLWan.from_pretrained(wan / "vae"), TextEmbedder(umt5)
    assert [tuple(each["latent"].shape) for each in features.values()] == [
        (4, 2, 4, 4),
        (4, 1, 4, 5),
        (4, 2, 4, 7),
        (4, 1, 7, 4),
    ]
    for key, each in features.items():
        with torch.no_grad():
            latent = autoencoder.encode(pixels[key]["latent"][None]).latent_dist.mode()[0]
        torch.testing.assert_close(each["latent"], latent.bfloat16())
        values, [length] = embedder(members_of(int(key))["txt"])
        torch.testing.assert_close(each["text_embedding"], values[0, :length])


@pytest.mark.slow
def test_an_image_autoencoder_encodes_each_frame(tmp_path, prepare):
    from diffusers import AutoencoderKL

    shards, folder = mixed_shards(tmp_path / "raw", [2]), save_image_autoencoder(tmp_path / "sd")
    pixels, features = prepare(shards, dtype="float32"), prepare(shards, folder, dtype="float32")
    assert [each["latent"].shape[:2] for each in features.values()] == [(4, 5), (4, 1)]
    with torch.no_grad():
        frames = AutoencoderKL.from_pretrained(folder).encode(pixels["0"]["latent"].transpose(0, 1)).latent_dist.mode()
    torch.testing.assert_close(features["0"]["latent"], frames.transpose(0, 1))


@pytest.mark.slow
def test_the_shipped_configs_prepare_and_train(tmp_path, umt5, wan, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "data" / "clips", [2], lambda n: {"mp4": clip(30, 240, 426, first=n), "txt": f"clip {n}"})
    config = yaml.safe_load((ROOT / "configs" / "prepare.yaml").read_text())
    save_umt5(wan / "text_encoder", tokenizer_folder=wan / "tokenizer")
    config["visual_encoder"]["name"] = config["text_encoder"]["name"] = str(wan)
    config["clips"]["bucket_shapes"] = {"240p": [[16, 32]]}
    assert run_json("prepare", put(tmp_path / "prepare.yaml", yaml.safe_dump(config)))["samples"] == 2
    batch = next(iter(Loader.from_config(ROOT / "configs" / "features.yaml", workers=0)))
    assert (batch["latent"].shape, batch["text_embedding"].shape) == ((16, 4, 5, 2, 4), (16, 512, 32))
    losses = train_from(tmp_path / "data" / "features", steps=30)
    assert sum(losses[-5:]) < sum(losses[:5]) / 2


@pytest.mark.slow
def test_the_shipped_cogvideox_config_prepares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "data" / "clips", [1], lambda n: {"mp4": clip(100, fps=16), "txt": "a clip"})
    save_umt5(tmp_path / "model" / "text_encoder", tokenizer_folder=tmp_path / "model" / "tokenizer")
    save_cogvideox_autoencoder(tmp_path / "model" / "vae")
    text = (ROOT / "configs" / "prepare" / "cogvideox.yaml").read_text()
    run_json(
        "prepare", put(tmp_path / "c.yaml", text.replace("THUDM/CogVideoX-2b", "./model").replace("480, 720", "16, 24"))
    )
    [each] = read_features(tmp_path / "data" / "features").values()
    assert (each["posterior_std"].shape, each["text_embedding"].shape) == ((4, 13, 2, 3), (226, 32))


def test_buckets_keep_each_samples_aspect_and_length(tmp_path, prepare):
    shapes = {"tiny": [[16, 32], [24, 24], [32, 16]]}
    clips = {"buckets": {"tiny": {1: 1, 5: [1, 8], 21: [[1, 1], 2]}}, "bucket_shapes": shapes}
    features = prepare(mixed_shards(tmp_path / "raw", [4]), clips=clips)
    assert [each["latent"].shape[1:] for each in features.values()] == [
        (5, 24, 24),
        (1, 24, 24),
        (5, 16, 32),
        (1, 32, 16),
    ]
    assert {each["resolution"] for each in features.values()} == {"tiny"}
    assert "empty_embedding" in features["0"]
    assert "empty_embedding" not in prepare(tmp_path / "raw", clips=clips, empty_prompt=False)["0"]


def test_the_shipped_features_config_has_a_batch_size_for_every_bucket_that_is_prepared():
    made, read = (yaml.safe_load((ROOT / "configs" / name).read_text()) for name in ("prepare.yaml", "features.yaml"))
    made, read = made["clips"]["buckets"], read["task"]["buckets"]
    assert {name: set(frames) for name, frames in made.items()} == {name: set(frames) for name, frames in read.items()}


@pytest.mark.parametrize("mask_padding", [True, False])
def test_the_empty_prompt_of_a_tokenizer_without_an_end_token(tmp_path, prepare, mask_padding):
    model = save_umt5(tmp_path / "umt5")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps({**tokenizer, "post_processor": None}))
    options = {"max_length": 8, "mask_padding": mask_padding}
    prepare(write_shards(tmp_path / "raw", [1], lambda n: members_of(1)), text_encoder={"name": model, **options})
    task = {"type": "features", "cfg": 1}
    [batch] = Loader(task=task, sources=str(tmp_path / "out"), batch_size=1, batches_per_epoch=1, workers=0)
    values, lengths = TextEmbedder(model, **options)(["", "a"])
    assert lengths[0] == 0
    assert torch.equal(batch["text_embedding"][0], values[0])
    assert batch["text_mask"].any()


def test_members_have_one_dot_no_pickle_and_say_what_made_them(tmp_path, prepare, umt5):
    members = [("a.mp4", clip(20, fps=30)), ("a.txt", "A  &amp; B\n"), ("a.json", {"aes": 5.5, "id": 7})]
    shard = write_tar(tmp_path / "raw.tar", members)
    text_encoder = {"name": umt5, "max_length": 64, "cleaning": "lower"}
    features = prepare(shard, text_encoder=text_encoder, clips={"num_frames": 5, "frame_interval": 2, "size": [20, 24]})
    with tarfile.open(tmp_path / "out" / "000000.tar") as tar:
        assert tar.getnames() == ["a.json", "a.safetensors"]
    latent, embedding = features["a"].pop("latent"), features["a"].pop("text_embedding")
    assert (latent.shape, embedding.shape) == ((3, 5, 20, 24), (6, 32))
    assert latent.dtype == embedding.dtype == torch.bfloat16
    assert features["a"].pop("empty_embedding").shape == (1, 32)
    assert features["a"] == {
        "format": 1,
        "dtype": "bfloat16",
        "visual_encoder": "tests.support.encoders:unchanged",
        "text_encoder": "umt5",
        "cleaning": "lower",
        "text": "a & b",
        "text_length": 6,
        "max_length": 64,
        "image_height": 20,
        "image_width": 24,
        "num_frames": 5,
        "framerate": 15,
        "true_fps": pytest.approx(30 * 4 / 9),  # Five frames, of which the last is nine after the first.
        "latent_shape": [3, 5, 20, 24],
        "mask_padding": True,
        "aesthetic_score": 5.5,
        "source": {"aes": 5.5, "id": 7},
    }


@pytest.mark.parametrize(
    ("size", "clips", "expected"),
    [
        ((640, 480), {}, (512, 684)),  # 682.67 rounds to 683, and then up.
        ((300, 401), {}, (684, 512)),  # 684.37 rounds down.
        ((640, 480), {"short_side": 64, "size_multiple": 16}, (64, 96)),
    ],
)
def test_an_image_becomes_one_frame_scaled_to_the_short_side(tmp_path, prepare, size, clips, expected):
    shard = write_tar(tmp_path / "raw.tar", [("a.jpg", jpeg(size=size)), ("a.txt", "a photo")])
    each = prepare(shard, clips=clips)["a"]
    assert each["latent"].shape == (3, 1, *expected)
    assert (each["image_height"], each["image_width"], each["num_frames"]) == (*expected, 1)


def test_the_encoder_gets_exactly_the_samplers_frames(tmp_path, prepare):
    shards = write_shards(tmp_path / "raw", [6], lambda number: {"mp4": clip(40), "txt": "a clip"})
    starts = {}
    for seed in (0, 1):
        features = prepare(shards, clips={"num_frames": 4, "frame_interval": 3, "short_side": 48}, seed=seed)
        numbers = [numbers_of(each["latent"].float()) for each in features.values()]
        assert {tuple(n - row[0] for n in row) for row in numbers} == {(0, 3, 7, 11)}
        starts[seed] = [row[0] for row in numbers]
    assert len(set(starts[0])) > 1
    assert starts[0] != starts[1]


def test_a_manifest_is_keyed_by_row_and_its_bad_rows_are_counted(tmp_path, umt5):
    files = {
        "a.mp4": clip(20),
        "short.mp4": clip(3),
        "cut.mp4": clip(20)[:900],
        "b.jpg": jpeg(),
        "white.jpg": jpeg(255),
    }
    for name, data in files.items():
        put(tmp_path / name, data)
    rows = [
        "a.mp4,a clip",
        "short.mp4,x",
        "cut.mp4,x",
        "gone.mp4,x",
        "a.mp4,",
        "white.jpg,x",
        "b.jpg,</s>",
        "b.jpg,café",
    ]
    manifest = put(tmp_path / "rows.csv", "\r\n".join(["file,captions", *rows]).encode("utf-8-sig"))
    config = write_config(tmp_path, {"manifest": manifest, "rows_per_shard": 3}, umt5, "nan_if_bright", batch_size=2)
    result = run_json("prepare", config)
    reasons = ["too_short", "corrupt_video", "missing_file", "no_caption", "non_finite_latent", "empty_caption"]
    assert result["skipped"] == dict.fromkeys(reasons, 1)
    assert {key: each["text"] for key, each in read_features(tmp_path / "out").items()} == {
        "000000": "a clip",
        "000007": "café",
    }
    assert json.loads((tmp_path / "out" / "sizes.json").read_text()) == {"000000.tar": 1, "000002.tar": 1}
    assert "1  missing_file, first 000003 of" in run("prepare", config).out


def test_a_latent_that_overflows_the_stored_dtype_is_skipped(tmp_path, umt5):
    shards = write_shards(tmp_path / "raw", [2], lambda number: {"jpg": jpeg(128 + 120 * number), "txt": "a photo"})
    large = {"callable": "tests.support.encoders:unchanged", "options": {"scale": 100_000}}
    result = run_json("prepare", write_config(tmp_path, shards, umt5, large, dtype="float16"))
    assert (result["samples"], result["skipped"]) == (1, {"non_finite_latent": 1})


def test_a_repeated_key_and_a_sliver_are_counted_and_members_can_be_renamed(tmp_path, umt5):
    members = [("a.jpg", jpeg()), ("a.alt", "one"), ("a.jpg", jpeg()), ("a.alt", "two")]
    shard = write_tar(tmp_path / "raw.tar", [*members, ("b.jpg", jpeg(size=(2000, 4))), ("b.alt", "a sliver")])
    result = run_json("prepare", write_config(tmp_path, {"shards": shard, "members": {"txt": "alt"}}, umt5, clips={}))
    assert (result["samples"], result["skipped"]) == (1, {"duplicate_key": 1, "frame_too_large": 1})


def test_threads_and_a_sampling_encoder_do_not_change_the_bytes(tmp_path, umt5):
    shards = mixed_shards(tmp_path / "raw")
    for threads in (1, 5):
        config = write_config(tmp_path, shards, umt5, "noisy", decode_threads=threads)
        run_json("prepare", config, "--output-dir", tmp_path / str(threads))
    assert len(read_samples(tmp_path / "1")) == 12
    assert snapshot(tmp_path / "1") == snapshot(tmp_path / "5")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"batchsize": 2}, "Did you mean 'batch_size'"),
        ({"clips": {"frames": 5}}, "Did you mean 'num_frames'"),
        ({"clips": {"size": 32, "short_side": 32}}, "clips.short_side has no effect"),
        ({"clips": {"buckets": {"240p": {5: 1}}, "short_side": 32}}, "no effect beside clips.buckets"),
        ({"clips": {"buckets": {"240p": {5: 1}}, "num_frames": 5}}, "num_frames has no effect with buckets"),
        ({"clips": {"buckets": {"240p": {5: 8}}}}, "between 0 and 1"),
        ({"output_dir": None}, "names no output_dir"),
        ({"text_encoder": {"dtype": "float32"}}, "Move it out of text_encoder"),
        ({"visual_encoder": {"name": "./nowhere"}}, "which is not a folder"),
        ({"visual_encoder": "nothing"}, "cannot be imported"),
        ({"visual_encoder": "WORDS"}, "must name a function"),
        ({"visual_encoder": "without_time"}, "must return (B, C, t, h, w), but gave (1, 3, 32, 32)"),
        ({"source": [{"shards": "a.tar"}, {"shards": "b.tar"}]}, "one set of shards"),
    ],
)
def test_a_wrong_config_is_refused_with_its_cause(tmp_path, umt5, keys, message):
    keys = {"source": mixed_shards(tmp_path / "raw", [1]), "text_encoder": umt5, **keys}
    assert message in refusal("prepare", write_config(tmp_path, **keys))
    assert not list(tmp_path.glob("out/*.tar"))


@pytest.mark.slow
def test_a_model_that_is_no_whole_autoencoder_is_refused(tmp_path, umt5, wan):
    def message(visual_encoder):
        return refusal("prepare", write_config(tmp_path, mixed_shards(tmp_path / "raw", [1]), umt5, visual_encoder))

    assert "subfolder" in message(wan)
    assert "no autoencoder of diffusers" in message(umt5)
    path = save_image_autoencoder(tmp_path / "sd") / "diffusion_pytorch_model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if name != "quant_conv.bias"}, path)
    assert "quant_conv.bias" in message(tmp_path / "sd")


@pytest.mark.parametrize(
    ("module", "extra", "words"),
    [("diffusers", "features", []), ("distributed", "dask", ["--scheduler", "tcp://127.0.0.1:0"])],
)
def test_a_missing_extra_is_named(tmp_path, umt5, monkeypatch, module, extra, words):
    config = write_config(tmp_path, mixed_shards(tmp_path / "raw", [1]), umt5, {"name": umt5})
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install 'flamingo_data[{extra}]'" in refusal("prepare", config, *words)


def test_without_a_text_encoder_latents_are_stored_alone_and_can_be_previewed(tmp_path, prepare):
    shards = write_shards(tmp_path / "raw", [3], lambda n: members_of(n) if n else {"mp4": members_of(n)["mp4"]})
    embedded, alone = prepare(shards), prepare(shards, text_encoder=None)
    assert [each["text"] for each in alone.values()] == ["", "photo 1", "a clip of 2"]
    assert len(embedded) == 2
    for key, features in embedded.items():
        assert torch.equal(alone[key]["latent"], features["latent"])
        assert not {"text_embedding", "empty_embedding", "text_length"} & set(alone[key])
    config = put(tmp_path / "train.yaml", f"{{task: features, sources: {tmp_path / 'out'}, batch_size: 3}}")
    assert run("preview", config, "--output", tmp_path / "page.html").status == 0
    assert "a clip of 2" in (tmp_path / "page.html").read_text()


def test_captions_that_are_cut_are_counted(tmp_path, umt5):
    shards = write_shards(tmp_path / "raw", [20], lambda n: {"jpg": jpeg(), "txt": "a photo " * (30 if n % 4 else 1)})
    config = write_config(tmp_path, shards, {"name": umt5, "max_length": 16})
    result = run_json("prepare", config)
    assert (result["samples"], result["skipped"], result["cut_captions"]) == (20, {}, {"truncated": 15})
    assert "max_length, 16" in run("prepare", config).out
