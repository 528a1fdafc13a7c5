"""What OpenFlamingo's train script passes to `get_data`."""

from types import SimpleNamespace

import torch
from torchvision import transforms

MEAN, STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def clip_processor(size=32):
    resize = transforms.Resize(size, transforms.InterpolationMode.BICUBIC)
    return transforms.Compose(
        [resize, transforms.CenterCrop(size), transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    )


def grey_levels(images):
    """Normalised (..., 3, H, W) back on the scale of 0 to 255."""
    return (images * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None]) * 255


def make_args(shards, batch_size=4, samples=16, **changes):
    values = {"workers": 0, "seed": 0, "world_size": 1, "mmc4_textsim_threshold": 0.24}
    values.update(mmc4_min_num_images=1, mmc4_max_num_images=6)
    for name in ("laion", "mmc4"):
        values.update(
            {f"{name}_shards": shards, f"batch_size_{name}": batch_size, f"train_num_samples_{name}": samples}
        )
    return SimpleNamespace(**{**values, **changes})
