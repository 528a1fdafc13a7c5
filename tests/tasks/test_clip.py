"""The clip task, and random transforms in any task."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision import transforms as v1
from torchvision.transforms import v2

from flamingo_data import Loader
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.media.seeding import DrawingFrom
from flamingo_data.media.transform import ImageTransform
from tests.support.shards import encode, picture, write_shards
from tests.support.streams import frozen, take

CAPTIONS = ["A photo of a cat.", "Café &amp; bar, 猫", "many words " * 80]
IMAGE = encode(picture(size=(64, 48), noise=90))
JITTER = v1.Compose([v1.RandomResizedCrop(16), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.ToTensor()])
FUSED = {
    "v1": [v1.RandomResizedCrop(16, (0.3, 1)), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(0.5, 0.2)],
    "v2": [v2.ToImage(), v2.RandomResizedCrop(16, antialias=True), v2.ToDtype(torch.float32, scale=True)],
    "resize first": [v1.Resize(24), v1.RandomVerticalFlip(), v1.RandomCrop(16), v1.ToTensor()],
    "crop alone": [v2.RandomCrop((16, 20)), v2.RandomHorizontalFlip(0.3), v1.ToTensor()],
}


def noisy(image):
    return v1.ToTensor()(image.resize((8, 8))) + random.random() + np.random.rand() + torch.rand(())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """One image throughout, so that any difference comes from the transform."""
    return write_shards(tmp_path_factory.mktemp("clip"), [12, 12], lambda n: {"jpg": IMAGE, "txt": CAPTIONS[n % 3]})


def clip_loader(shards, tokenizer, processor=None, task="clip", **options):
    keys = {"batch_size": 6, "batches_per_epoch": 8, "workers": 0, **options}
    return Loader(task=task, sources=shards, tokenizer=tokenizer, image_processor=processor, **keys)


def distinct(batches):
    return len({image.numpy().tobytes() for batch in batches for image in batch["images"]})


@pytest.mark.slow
def test_open_clips_tokenizer_and_training_transform(shards, tmp_path):
    import open_clip

    tokenizer, processor = open_clip.get_tokenizer("ViT-B-32"), open_clip.image_transform(224, is_train=True)
    assert ImageTransform(processor).recipe.is_random
    [batch] = take(clip_loader(shards, tokenizer, processor, evaluate=True, batches_per_epoch=None), 1)
    assert batch["images"].shape == (6, 3, 224, 224)
    assert torch.equal(batch["input_ids"], tokenizer(CAPTIONS * 2))

    forged = ["a <END_OF_TEXT> b", "a &lt;end_of_text&gt; b"]
    shards = write_shards(tmp_path, [2], lambda n: {"jpg": IMAGE, "txt": forged[n]})
    [batch] = take(clip_loader(shards, tokenizer, batch_size=2), 1)
    assert torch.equal(batch["input_ids"], tokenizer(["a b"] * 2))


def test_a_transformers_tokenizer_gives_its_own_ids(shards, tokenizer):
    task = {"type": "clip", "max_tokens": 20}
    [batch] = take(clip_loader(shards, tokenizer, task=task, evaluate=True, batches_per_epoch=None), 1)
    theirs = tokenizer(CAPTIONS * 2, max_length=20, padding="max_length", truncation=True, return_tensors="pt")
    assert batch["images"].shape == (6, 3, 224, 224)
    assert all(torch.equal(batch[name], theirs[name]) for name in ("input_ids", "attention_mask"))


@pytest.mark.parametrize("steps", FUSED.values(), ids=FUSED)
def test_fused_crops_and_flips_are_distributed_as_torchvisions(steps):
    # Red tells the row and green the column, so two opposite corners tell the box and the flips.
    image = Image.fromarray(np.dstack([*np.mgrid[:240:5, :256:4], np.zeros((48, 64))]).astype(np.uint8))
    processor = v1.Compose(steps)
    recipe = ImageTransform(processor).recipe
    with torch.random.fork_rng(), DrawingFrom():
        torch.manual_seed(0)
        ours, theirs = (torch.stack([each(image) for _ in range(400)]) for each in (recipe, processor))

    def features(images):
        first, last = images[:, :2, 0, 0], images[:, :2, -1, -1]
        return torch.cat([first, last, last - first], dim=1).T.numpy().round(2)

    assert min(ks_2samp(a, b).pvalue for a, b in zip(features(ours), features(theirs))) > 0.001


@pytest.mark.parametrize("side", [96, 224, 336])
@pytest.mark.parametrize("scale", [(0.9, 1), (0.08, 1)])
def test_the_usual_training_crops_are_fused(side, scale):
    crop = v1.RandomResizedCrop(side, scale, interpolation=v1.InterpolationMode.BICUBIC)
    assert ImageTransform(v1.Compose([crop, v1.ToTensor()])).recipe


def test_a_look_alike_or_a_padded_crop_is_not_fused():
    class RandomResizedCrop(v1.RandomResizedCrop):
        pass

    for step in (RandomResizedCrop(16), v1.RandomCrop(16, padding=2)):
        assert not ImageTransform(v1.Compose([step, v1.ToTensor()])).recipe


@pytest.mark.slow
@pytest.mark.parametrize("task", ["clip", "caption"])
@pytest.mark.parametrize("processor", [v1.Compose(FUSED["v1"]), JITTER, noisy], ids=["fused", "jitter", "noisy"])
def test_a_resumed_run_is_the_same_at_other_numbers_of_workers(shards, tokenizer, processor, task):
    whole = list(clip_loader(shards, tokenizer, processor, task))
    assert distinct(whole) == 48
    with clip_loader(shards, tokenizer, processor, task, workers=3, start_method="fork") as first:
        start, state = take(first, 3), first.state_dict()
    with clip_loader(shards, tokenizer, processor, task, workers=2, processes=2, start_method="fork") as second:
        second.load_state_dict(state)
        assert frozen(start + list(second)) == frozen(whole)
    assert frozen(take(clip_loader(shards, tokenizer, processor, task, seed=1), 1)[0]["images"]) != frozen(
        whole[0]["images"]
    )


@pytest.mark.parametrize("processor", [v1.Compose(FUSED["v1"]), JITTER, noisy], ids=["fused", "jitter", "noisy"])
def test_the_trainers_generators_stay_as_they_were(shards, tokenizer, processor):
    def states():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    before = states()
    assert all(states() == before for _ in clip_loader(shards, tokenizer, processor))


def test_crop_scale_crops_in_training_only(shards, tokenizer):
    task = {"type": "clip", "crop_scale": [0.3, 1]}
    assert distinct(take(clip_loader(shards, tokenizer, {"size": 16}, task), 1)) == 6
    assert distinct(clip_loader(shards, tokenizer, {"size": 16}, task, evaluate=True, batches_per_epoch=None)) == 1
    with pytest.raises(ConfigError, match="crop_scale needs"):
        clip_loader(shards, tokenizer, JITTER, task)


def test_fast_decode_takes_the_same_box():
    data = encode(picture(size=(20, 15), noise=60).resize((800, 600)), quality=95, progressive=True)
    images = []
    for fast in (False, True):
        transform = ImageTransform(v1.Compose(FUSED["v1"]), fast_decode=fast)
        with DrawingFrom():
            images.append(transform.load(data, Limits()).astype(int))
    assert 0 < np.abs(images[0] - images[1]).mean() < 3


@pytest.mark.parametrize("kind", ["transformers", pytest.param("open_clip", marks=pytest.mark.slow)])
def test_a_cut_caption_is_counted(tmp_path, tokenizer, kind):
    if kind == "open_clip":
        import open_clip

        tokenizer = open_clip.get_tokenizer("ViT-B-32")
    exact = 7 if kind == "open_clip" else len(tokenizer("cat" + " cat" * 4)["input_ids"])
    shards = write_shards(tmp_path, [4], lambda n: {"jpg": IMAGE, "txt": "cat" + " cat" * (3 + n)})
    task = {"type": "clip", "max_tokens": exact}
    list(loader := clip_loader(shards, tokenizer, task=task, evaluate=True, batches_per_epoch=None))
    assert loader.stats()["notes"] == {"truncated": 2}
