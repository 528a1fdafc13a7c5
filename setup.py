"""Builds the optional pixel kernel. Everything else is in pyproject.toml."""

from setuptools import Extension, setup

kernel = Extension(
    "flamingo_data.media._kernel",
    ["flamingo_data/media/_kernel.c"],
    # A fused multiply-add would round differently from the fallback.
    extra_compile_args=["-O3", "-ffp-contract=off"],
    # Without a compiler the package still installs, and gives the same pixels through torch.
    optional=True,
)

setup(ext_modules=[kernel])
