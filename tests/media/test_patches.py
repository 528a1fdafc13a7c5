"""Qwen's patches, from the kernel and without it, against the processor's."""

import numpy as np
import pytest
import torch
from transformers import Qwen2VLVideoProcessor

from flamingo_data.common.limits import Limits
from flamingo_data.media import pixels
from flamingo_data.media.buffers import BufferPool
from flamingo_data.media.decoding import decode_image, plain_jpeg_size
from flamingo_data.media.families import claimed_family
from flamingo_data.media.families.patches import as_patches
from flamingo_data.media.pixels import Normalization, Patching
from tests.support.flamingo import MEAN, STD
from tests.support.shards import encode, picture
from tests.support.vlms import processor_of


@pytest.mark.parametrize("patching", [Patching(16, 2, 2), Patching(14, 2, 2), Patching(3, 1, 1), Patching(5, 3, 4)])
def test_clips_become_the_processors_patches_on_every_path(patching, monkeypatch):
    side, merge, frames = patching
    shapes = [(length, 3, rows * side * merge, 3 * side * merge) for length, rows in ((1, 2), (4, 1), (5, 4))]
    clips = [np.random.default_rng(0).integers(0, 256, shape, np.uint8) for shape in shapes]
    sizes = {"patch_size": side, "merge_size": merge, "temporal_patch_size": frames}
    processor = Qwen2VLVideoProcessor(image_mean=MEAN, image_std=STD, do_resize=False, **sizes)
    theirs = processor(list(map(torch.from_numpy, clips)), input_data_format="channels_first", return_tensors="pt")

    ours = as_patches(BufferPool(), clips, patching, Normalization(MEAN, STD))
    torch.testing.assert_close(ours, theirs["pixel_values_videos"], rtol=0, atol=1e-5)
    monkeypatch.setattr(pixels, "kernel", None)
    assert torch.equal(as_patches(BufferPool(), clips, patching, Normalization(MEAN, STD)), ours)


@pytest.mark.skipif(not pixels.kernel, reason="needs the kernel")
@pytest.mark.parametrize(
    ("shape", "patching", "floats"),
    [
        ((1, 3, 8, 8), (4, 2, 2), 383),
        ((1, 3, 8, 12), (4, 2, 2), 576),
        ((3, 8, 8), (4, 2, 1), 192),
        ((1, 3, 8, 8), (0, 2, 1), 192),
        ((1, 3, 256, 256), (256, 1, 1), 3 * 256**2),
    ],
)
def test_the_kernel_refuses_patches_that_do_not_fit(shape, patching, floats):
    with pytest.raises(ValueError, match="patches"):
        Normalization().fill_patches(torch.empty(floats), [np.zeros(shape, np.uint8)], Patching(*patching))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0}])
@pytest.mark.parametrize("size", [(64, 48), (301, 97), (20, 33)])
def test_a_jpeg_in_one_step_has_the_pixels_of_two(size, options):
    family, data = claimed_family(processor_of("qwen3")), encode(picture(size=size, noise=60), **options)
    fused = family.render_jpeg(data, plain_jpeg_size(data, Limits()), Limits(), alone=True)
    decoded = decode_image(data, Limits()).pixels
    _, _, height, width = fused.values.shape
    assert fused.size == family.render(decoded, alone=True).size
    assert np.array_equal(fused.values[0], family.resized(decoded, (height, width)))
