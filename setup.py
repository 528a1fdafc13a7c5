"""Builds the optional pixel kernel. Everything else is in pyproject.toml."""

from glob import glob

from setuptools import Extension, setup

kernel = Extension(
    "flamingo_data.media._kernel",
    sorted(glob("flamingo_data/media/native/*.c")),
    depends=sorted(glob("flamingo_data/media/native/*.h")),
    # A fused multiply-add would round differently from the fallback.
    extra_compile_args=["-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    # Without a compiler the package still installs, and gives the same pixels through torch.
    optional=True,
)

setup(ext_modules=[kernel])
