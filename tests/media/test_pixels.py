"""The fused transform against the processors that it stands in for."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from torchvision import transforms
from torchvision.transforms import v2

from flamingo_data import FlamingoDataError, Loader
from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample
from flamingo_data.media import pixels
from flamingo_data.media.decoding import decode_image, image_size
from flamingo_data.media.transform import ImageTransform, checking_only
from tests.support.flamingo import MEAN, STD, clip_processor, grey_levels
from tests.support.shards import encode, picture, write_tar

SIZES = [(256, 256), (512, 384), (384, 683), (225, 227), (100, 61), (2, 2), (1500, 1100), (900, 10)]


def open_clip_processor():
    import open_clip

    return open_clip.image_transform(224, is_train=False)


def clip_from_transformers():
    from transformers import CLIPImageProcessor

    return CLIPImageProcessor()


def squashing_processor():
    return transforms.Compose([transforms.Resize((96, 128)), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def load(folder, files, processor, tokenizer, **options):
    members = [member for n, data in enumerate(files) for member in ((f"{n}.jpg", data), (f"{n}.txt", "a"))]
    shard = write_tar(folder / "0.tar", members)
    keys = {"batch_size": len(files), "evaluate": True, "workers": 0, "tokenizer": tokenizer, **options}
    loader = Loader(task="caption", sources=shard, image_processor=processor, **keys)
    return next(iter(loader))["images"][:, 0], loader


@pytest.mark.parametrize("make", [open_clip_processor, clip_from_transformers, squashing_processor])
def test_known_processors_are_fused_and_stay_within_two_grey_levels(make, tokenizer, tmp_path):
    processor = make()
    assert ImageTransform(processor).recipe
    files = [encode(picture(size=size, noise=90), quality=95, subsampling=n % 3) for n, size in enumerate(SIZES)]
    for data, ours in zip(files, load(tmp_path, files, processor, tokenizer)[0]):
        theirs = processor(Image.open(io.BytesIO(data)))
        theirs = theirs if torch.is_tensor(theirs) else torch.as_tensor(theirs["pixel_values"][0])
        assert (grey_levels(ours) - grey_levels(theirs)).abs().max() <= 2.001


class Resize(transforms.Resize):
    """Looks like the real one, and is not."""

    def forward(self, image):
        return super().forward(image).filter(ImageFilter.SMOOTH)


@pytest.mark.parametrize(
    "processor",
    [
        transforms.Compose([Resize((20, 20)), transforms.ToTensor()]),
        transforms.Compose([transforms.Resize(20), transforms.CenterCrop(30), transforms.ToTensor()]),
        v2.Compose([v2.Grayscale(), v2.Resize((8, 8)), v2.PILToTensor()]),
        lambda image: np.asarray(image.resize((5, 4)), np.float16).transpose(2, 0, 1),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_any_other_processor_is_called_as_it_is(processor, workers, tokenizer, tmp_path):
    data = encode(picture())
    ours = load(tmp_path, [data], processor, tokenizer, workers=workers, start_method="fork")[0][0]
    theirs = torch.as_tensor(processor(Image.open(io.BytesIO(data))))
    assert ours.dtype == theirs.dtype
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("processor", "options", "message"),
    [
        (transforms.Resize(8), {}, "ToTensor"),
        (object(), {}, "image_processor must be"),
        (np.array, {}, "channels, height, width"),
        (transforms.Normalize(MEAN, STD), {}, "fails on an RGB PIL image"),
        (transforms.PILToTensor(), {"uint8_images": True}, "uint8_images needs"),
    ],
)
def test_an_unusable_processor_is_refused_at_once(processor, options, message, tokenizer, tmp_path):
    with pytest.raises(FlamingoDataError, match=message):
        load(tmp_path, [b""], processor, tokenizer, **options)


def test_an_image_of_one_pixel_passes_through_an_unfused_hugging_face_processor(tokenizer, tmp_path):
    processor = clip_from_transformers()
    processor.resample = Image.Resampling.NEAREST
    assert not ImageTransform(processor).recipe
    images, _ = load(tmp_path, [encode(Image.new("RGB", (1, 1), (90, 90, 90)))], processor, tokenizer)
    assert grey_levels(images).round().unique().tolist() == [90]


def test_uint8_images_normalise_to_the_same_batch(documents, tokenizer):
    keys = {"task": "mmc4", "sources": documents, "batch_size": 4, "batches_per_epoch": 1, "tokenizer": tokenizer}
    [floats] = Loader(**keys, image_processor=clip_processor())
    loader = Loader(**keys, image_processor=clip_processor(), uint8_images=True)
    [batch] = loader
    assert batch["images"].dtype == torch.uint8
    assert torch.equal(loader.normalize(batch["images"], batch["num_images"]), floats["images"])


def test_fast_decode_stays_close_and_leaves_alone_what_it_would_not_speed_up(tokenizer, tmp_path):
    kinds = [((1003, 751), True), ((60, 45), True), ((1003, 751), False)]
    small = picture(size=(60, 45), noise=60)
    files = [encode(small.resize(size), quality=95, progressive=progressive) for size, progressive in kinds]
    exact, fast = (load(tmp_path, files, clip_processor(), tokenizer, fast_decode=on)[0] for on in (False, True))
    assert 0 < (grey_levels(exact[0]) - grey_levels(fast[0])).abs().mean() < 2
    assert torch.equal(exact[1], fast[1])
    assert torch.equal(exact[2], fast[2]) == (pixels.kernel is not None)


@pytest.mark.skipif(pixels.kernel is None, reason="installed without a compiler")
@settings(max_examples=150)
@given(st.tuples(*[st.integers(1, 130)] * 4), st.sampled_from(pixels.FILTERS), st.booleans(), st.integers(0, 99))
def test_the_kernel_and_the_fallback_give_the_same_pixels(sides, filter, flip, seed):
    rng = np.random.default_rng(seed)
    image, size = rng.integers(0, 256, (*sides[:2], 3), np.uint8), sides[2:]
    top, left = (int(rng.integers(side)) for side in size)
    crop = pixels.Crop(top, left, int(rng.integers(size[0] - top)) + 1, int(rng.integers(size[1] - left)) + 1)

    def run():
        resized = pixels.resize(image, size, crop, filter=filter, flip=flip)
        out = torch.ones(2, *resized.shape)
        pixels.Normalization(MEAN, STD).fill(out, [resized, None])
        return resized.tobytes(), out.numpy().tobytes()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pixels, "kernel", None)
        fallback = run()
    try:
        pixels.kernel.use_simd(False)
        assert run() == fallback
    finally:
        pixels.kernel.use_simd(True)
    assert run() == fallback


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_the_size_in_the_header_is_that_of_the_upright_image(kind):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        data = encode(picture(size=(48, 40)), kind, exif=exif)
        upright = (48, 40) if orientation > 4 else (40, 48)
        assert image_size(data, Limits()) == decode_image(data, Limits()).pixels.shape[:2] == upright


@pytest.mark.parametrize("size", [(30, 40), (140, 181)])
def test_lanczos_is_pillows(size):
    image = picture(size=(90, 70), noise=90)
    ours = pixels.resize(np.asarray(image), size, filter="lanczos").transpose(1, 2, 0)
    assert np.abs(ours.astype(int) - image.resize(size[::-1], Image.Resampling.LANCZOS)).max() <= 2


def test_a_processor_that_tiles_gets_the_flipped_image():
    def halves(image):
        return torch.stack(transforms.functional.pil_to_tensor(image.resize((8, 4))).split(4, dim=-1))

    image = picture(noise=90)
    ours = ImageTransform(halves).load(encode(image, "PNG"), Limits(), flip=True)
    assert np.array_equal(ours, halves(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)))


def test_checking_only_judges_images_as_loading_does():
    transform, rng = ImageTransform(clip_processor()), np.random.default_rng(0)
    files = [encode(picture(size=(70, 50), noise=90), progressive=n % 2) for n in range(2)] + [encode(picture(), "PNG")]
    files += [data[: rng.integers(len(data))] for data in files * 5]
    files += [data[:at] + rng.bytes(3) + data[at + 3 :] for data in files[:3] for at in rng.integers(0, len(data), 40)]

    def verdict(data):
        try:
            image = transform.load(data, Limits())
        except BadSample as bad:
            return str(bad)
        return image.shape, image.dtype

    loaded = [verdict(data) for data in files]
    with checking_only():
        assert [verdict(data) for data in files] == loaded
        assert not transform.load(files[0], Limits()).any()
    assert {type(each) for each in loaded} == {str, tuple}
