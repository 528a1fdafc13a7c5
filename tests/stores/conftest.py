import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import huggingface_hub.constants
import pytest

from flamingo_data.stores import connections, retries
from tests.stores.kinds import HF_TOKEN, SHARDS, Store
from tests.support import servers
from tests.support.checksums import noise_shards, read_epoch, shorten_back_off


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Left to themselves, the clients look for credentials and send telemetry."""
    # These are never undone, because a client's retry can outlive its test.
    switches = ["AWS_EC2_METADATA_DISABLED", "NO_GCE_CHECK", "GCSFS_NO_TELEMETRY", "DO_NOT_TRACK"]
    os.environ.update(dict.fromkeys(switches, "true"))
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    for name in set(os.environ) - set(switches):
        if name.startswith(("AWS_", "GOOGLE_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    shorten_back_off(monkeypatch)
    retries.answered_stores.clear()  # Ports come round again.
    connections.redirecting_origins.clear()
    retries._last_warnings.clear()
    connections._proxy_for.cache_clear()

    strangers = []

    def guarded(function, host_of):
        def call(*arguments, **options):
            if (host := host_of(*arguments)) != servers.LOOPBACK:
                strangers.append(host)
                raise OSError(f"{host} is not loopback")
            return function(*arguments, **options)

        return call

    def address_of(client, address):
        return address[0] if isinstance(address, tuple) else servers.LOOPBACK

    monkeypatch.setattr(socket, "getaddrinfo", guarded(socket.getaddrinfo, lambda host, *_: host))
    monkeypatch.setattr(socket.socket, "connect", guarded(socket.socket.connect, address_of))
    yield
    assert not strangers


@pytest.fixture
def folder(tmp_path):
    noise_shards(tmp_path / "bucket")
    return tmp_path / "bucket"


@pytest.fixture
def expected(folder):
    return read_epoch(f"{folder}/{SHARDS}")[0]


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(respond, kind=servers.Server):
            server = kind(respond)
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def web(serve, folder):
    return serve(servers.files(folder))


@pytest.fixture
def store(request, serve, folder):
    """`folder` in the kind of store that the test's parameter names."""
    if request.param == "s3":
        s3 = serve(folder.parent, servers.S3)
        proxy = serve(s3.forward)
        options = {"endpoint_url": proxy.url, "key": servers.S3_KEY, "secret": servers.S3_SECRET}
        return Store("s3://bucket", options, proxy, [s3, proxy])
    if request.param == "gs":
        server = serve(servers.google_storage(folder))
        return Store("gs://bucket", {"endpoint_url": server.url, "token": "anon", "project": "none"}, server, [server])
    server = serve(servers.files(folder))
    if request.param == "hf":
        hub = serve(servers.hub(folder, HF_TOKEN, cdn=server.url))
        return Store("hf://datasets/owner/name", {"endpoint": hub.url, "token": HF_TOKEN}, server, [hub, server])
    return Store(server.url, {}, server, [server])


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    """One file with a self-signed certificate for loopback, and its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    path = tmp_path_factory.mktemp("tls") / "certificate.pem"
    request = f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName=IP:{servers.LOOPBACK}"
    subprocess.run([*request.split(), "-out", path, "-keyout", path], check=True, capture_output=True)
    return path
