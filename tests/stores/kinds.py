"""The same shards in each kind of store, as the fixture `store` gives them."""

from contextlib import closing
from typing import NamedTuple

import pytest

from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ReadContext
from tests.support import servers
from tests.support.checksums import read_epoch

SHARDS = "{000..003}.tar"
PATIENT = {"retries": 200, "stall_seconds": 0.5}
HASTY = {"retries": 1}
S3 = pytest.param("s3", marks=pytest.mark.servers)
STORES = ["http", S3, "gs", "hf"]
HF_TOKEN = "hf_madeuptoken"


class Store(NamedTuple):
    root: str
    options: dict
    #: The server that sends the shards' bytes.
    server: servers.Server
    #: What to stop and start for a restart.
    processes: list

    def read(self, shards=SHARDS, read=read_epoch, **options):
        return read(f"{self.root}/{shards}", storage_options=self.options, **options)


def with_stores(*kinds):
    return pytest.mark.parametrize("store", kinds, indirect=True)


def asks_for_bytes(request):
    return "Range" in request.headers


def read_range(store, facts, offset, size, reading=None):
    with closing(open_bytes(f"{store.root}/000.tar", reading or ReadContext(), store.options, facts)) as source:
        return source.size(), source.read(offset, size)
