"""What a child process logs reaches the trainer's handlers, once."""

import time
from contextlib import ExitStack

import pytest

from tests.support import servers
from tests.support.checksums import noise_shards, read_keys


@pytest.mark.parametrize("start_method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_worker_says_what_it_waits_for(tmp_path, caplog, start_method):
    noise_shards(tmp_path, [8])
    with ExitStack() as stack:
        web = servers.Server(servers.files(tmp_path))
        stack.callback(web.stop)
        web.fail_in_turn([503], lambda request: request.headers["Range"] == "bytes=0-")
        read_keys(f"{web.url}/000.tar", workers=1, start_method=start_method)
    deadline = time.monotonic() + 10
    while not caplog.records and time.monotonic() < deadline:
        time.sleep(0.01)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("flamingo_data", "WARNING")
    assert record.getMessage().startswith(f"Waiting for {web.url}/000.tar: HTTP 503")
