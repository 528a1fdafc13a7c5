import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.shards import caption_shards, mmc4_shards

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def caches_kept_apart(tmp_path_factory):
    os.environ["FLAMINGO_DATA_COUNTS"] = str(tmp_path_factory.mktemp("counts"))
    os.environ["FLAMINGO_DATA_INDEXES"] = str(tmp_path_factory.mktemp("indexes"))


@pytest.fixture(scope="session")
def tokenizer():
    from tests.support.tokenizers import make_tokenizer

    return make_tokenizer()


@pytest.fixture(scope="session")
def captions(tmp_path_factory):
    """Four shards of twenty captions."""
    return caption_shards(tmp_path_factory.mktemp("captions"))


@pytest.fixture(scope="session")
def documents(tmp_path_factory):
    """Four shards of ten MMC4 documents."""
    return mmc4_shards(tmp_path_factory.mktemp("documents"))
