"""`prepare` and the `features` task against diffusers' own pipelines and transformer, with tiny random weights."""

import copy
import json
from types import SimpleNamespace

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.tools.features.autoencoders import compression_of, scaling_of
from tests.support.clips import clip
from tests.support.commands import refusal, run_json
from tests.support.encoders import TEXT_WIDTH, save_cogvideox_autoencoder, save_umt5, save_video_autoencoder
from tests.support.preparing import read_features, write_config
from tests.support.shards import jpeg, write_shards

pytestmark = pytest.mark.slow

CAPTIONS = ["a red  car &amp;amp; cafÃ©", "the clip of 猫 " * 9]
TOKENS = 16
# With it, a pipeline returns the latents that it would add noise to.
NO_NOISE = SimpleNamespace(add_noise=lambda latents, noise, timestep: latents, init_noise_sigma=1)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_umt5(folder / "umt5")
    save_video_autoencoder(folder / "wan")
    save_cogvideox_autoencoder(folder / "cogvideox")
    return folder


def pipeline_of(kind, vae, models):
    from transformers import AutoTokenizer, UMT5EncoderModel

    tokenizer, encoder = (each.from_pretrained(models / "umt5") for each in (AutoTokenizer, UMT5EncoderModel))
    pipeline = kind(tokenizer=tokenizer, text_encoder=encoder, vae=vae, transformer=None, scheduler=None)
    pipeline.scheduler = NO_NOISE
    return pipeline


def prepared(tmp_path, models, name, **text_options):
    """The pixels that the `video` task gives, and a function from the `features` task's options to its batch."""
    shards = write_shards(tmp_path / "raw", [2], lambda n: {"mp4": clip(9, first=300 * n), "txt": CAPTIONS[n]})
    clips, text = {"num_frames": 9, "size": [16, 32]}, {"name": models / "umt5", "max_length": TOKENS, **text_options}
    visual = {"name": models / name, "variance": True}
    run_json("prepare", write_config(tmp_path, shards, text, visual, clips=clips, dtype="float32", batch_size=2))

    def batch_of(sources, task, **options):
        return next(iter(Loader(task=task, sources=sources, batch_size=2, workers=0, **options)))

    def features(evaluate=True, **task):
        return batch_of(str(tmp_path / "out"), {"type": "features", "scale_latents": True, **task}, evaluate=evaluate)

    return batch_of(shards, {"type": "video", **clips}, evaluate=True)["video"], features


@torch.no_grad()
def test_wan(tmp_path, models):
    from diffusers import AutoencoderKLWan, WanVideoToVideoPipeline

    video, features = prepared(tmp_path, models, "wan")
    pipeline = pipeline_of(WanVideoToVideoPipeline, AutoencoderKLWan.from_pretrained(models / "wan"), models)
    text, empty = pipeline.encode_prompt(CAPTIONS, max_sequence_length=TOKENS)
    latents = pipeline.prepare_latents(video, 2, 4, 16, 32, torch.float32, torch.device("cpu"))
    torch.testing.assert_close(features()["latent"], latents)
    torch.testing.assert_close(features()["text_embedding"], text)
    torch.testing.assert_close(features(evaluate=False, cfg=1)["text_embedding"], empty)


@torch.no_grad()
def test_cogvideox(tmp_path, models, monkeypatch):
    from diffusers import AutoencoderKLCogVideoX, CogVideoXVideoToVideoPipeline

    video, features = prepared(tmp_path, models, "cogvideox", mask_padding=False, cleaning="none")
    vae = AutoencoderKLCogVideoX.from_pretrained(models / "cogvideox")
    pipeline = pipeline_of(CogVideoXVideoToVideoPipeline, vae, models)
    text, empty = pipeline.encode_prompt(CAPTIONS, max_sequence_length=TOKENS)
    torch.testing.assert_close(features()["text_embedding"], text)
    torch.testing.assert_close(features(evaluate=False, cfg=1)["text_embedding"], empty)

    # This pipeline samples the posterior, so both get the same noise.
    monkeypatch.setattr("flamingo_data.Sample.random", lambda *_: 7 / 2**53)
    batch = features(evaluate=False, sample_latents=True)
    generators = [torch.Generator().manual_seed(7) for _ in video]
    latents = pipeline.prepare_latents(video, 2, 4, 16, 32, torch.float32, torch.device("cpu"), generators)
    torch.testing.assert_close(batch["latent"].transpose(1, 2), latents[list(map(int, batch["keys"]))])


def test_a_wan_transformer_trains_from_bucketed_features_and_resumes_exactly(tmp_path, models):
    from diffusers import WanTransformer3DModel

    def members(n):
        if n % 3 == 0:
            return {"jpg": jpeg(20 * n, (48, 80)), "txt": f"photo {n}"}
        return {"mp4": clip(24, *[(48, 80), (80, 48)][n % 2], first=n, fps=(24, 60)[n % 3 - 1]), "txt": f"clip {n}"}

    clips = {"buckets": {"tiny": {1: 1, 5: 1, 9: [1, 2]}}, "bucket_shapes": {"tiny": [[16, 32], [32, 16]]}}
    clips |= {"sampler": "resample", "train_fps": 12}
    text, visual = {"name": models / "umt5", "max_length": TOKENS}, {"name": models / "wan", "variance": True}
    run_json(
        "prepare", write_config(tmp_path, write_shards(tmp_path / "raw", [12], members), text, visual, clips=clips)
    )
    task = {"type": "features", "buckets": {"tiny": {1: 3, 5: 2, 9: 2}}, "dtype": "float32"}
    task |= {"scale_latents": True, "sample_latents": True, "cfg": 0.2}

    def train(steps, saved=None, workers=0):
        torch.manual_seed(0)
        widths = {"in_channels": 4, "out_channels": 4, "text_dim": TEXT_WIDTH, "freq_dim": 8, "ffn_dim": 32}
        model = WanTransformer3DModel(num_attention_heads=2, attention_head_dim=12, num_layers=1, **widths)
        optimizer, losses, shapes = torch.optim.AdamW(model.parameters(), lr=0.01), [], set()
        with Loader(task=task, sources=str(tmp_path / "out"), batches_per_epoch=40, workers=workers) as loader:
            parts = model, optimizer, loader
            for part, state in zip(parts, saved or ()):
                part.load_state_dict(state)
            for step, batch in zip(steps, loader):
                torch.manual_seed(step)
                latent = batch["latent"]
                noise, sigma = torch.randn_like(latent), torch.rand(len(latent))
                noisy = torch.lerp(latent, noise, sigma.view(-1, 1, 1, 1, 1))
                loss = (model(noisy, sigma * 1000, batch["text_embedding"]).sample - (noise - latent)).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
                shapes.add(tuple(latent.shape))
                assert batch["latent_mask"].all()
                assert latent.shape[2] == 1 or batch["true_fps"].eq(12).all()
            states = [copy.deepcopy(part.state_dict()) for part in parts]
        return losses, shapes, [*states[:2], json.loads(json.dumps(states[2]))]

    losses, shapes, (weights, *_) = train(range(40))
    assert shapes == {(3, 4, 1, 4, 2), *((2, 4, t, *sides) for t in (2, 3) for sides in [(2, 4), (4, 2)])}
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    before, _, saved = train(range(13))
    after, _, (resumed_weights, *_) = train(range(13, 40), saved, workers=2)
    assert before + after == losses
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "clips", "message"),
    [
        ("wan", {"num_frames": 16}, "16 frames, but the autoencoder takes 4k + 1, such as 13 or 17"),
        ("cogvideox", {"num_frames": 12}, "such as 9 or 13"),
        ("cogvideox", {"size": [16, 20]}, "clips.size has 20, but the autoencoder takes multiples of 8"),
        ("wan", {"short_side": 30}, "clips.short_side has 30"),
        ("wan", {"size_multiple": 2}, "clips.size_multiple has 2"),
        ("wan", {"buckets": {"240p": {1: 1, 8: 1}}}, "clips.buckets gives clips of 8 frames"),
        ("wan", {"buckets": {"240p": {5: 1}}, "bucket_multiple": 2}, "bucket_multiple or bucket_shapes has"),
    ],
)
def test_shapes_that_the_autoencoder_would_trim_are_refused(tmp_path, models, name, clips, message):
    shards = write_shards(tmp_path / "raw", [1], lambda n: {"jpg": jpeg(), "txt": "a photo"})
    assert message in refusal("prepare", write_config(tmp_path, shards, models / "umt5", models / name, clips=clips))
    assert not list(tmp_path.glob("out/*.tar"))


def test_the_long_side_is_cropped_to_what_the_autoencoder_takes(tmp_path, models):
    shards = write_shards(tmp_path / "raw", [1], lambda n: {"mp4": clip(8), "txt": "a clip"})
    clips = {"num_frames": 8, "short_side": 32}
    run_json("prepare", write_config(tmp_path, shards, models / "umt5", models / "cogvideox", clips=clips))
    [each] = read_features(tmp_path / "out").values()
    assert (each["image_height"], each["image_width"], each["latent"].shape) == (32, 48, (4, 2, 4, 6))


def test_other_autoencoders_constants_are_found():
    import diffusers

    with torch.device("meta"):
        flux = diffusers.AutoencoderKL(shift_factor=0.5, scaling_factor=2)
        cosmos, ltx = diffusers.AutoencoderKLCosmos(), diffusers.AutoencoderKLLTXVideo()
    ltx.latents_mean, ltx.latents_std = torch.arange(128.0), torch.full((128,), 4.0)
    assert [compression_of(model)[:2] for model in (cosmos, ltx)] == [(8, 8), (8, 32)]
    assert scaling_of(flux, 4, 1).squeeze().tolist() == [[0.5] * 4, [2] * 4]
    assert scaling_of(ltx, 128, 3)[:, 5].tolist() == [[5], [0.25]]
    assert torch.equal(scaling_of(cosmos, 16, 3)[0], torch.tensor(cosmos.config.latents_mean).view(16, -1)[:, :3])
