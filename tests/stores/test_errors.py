"""A store that has answered is waited for, aloud; what cannot pass is named for what it is."""

import json
import os
import resource
import shutil
import threading
import time
from contextlib import closing, contextmanager

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, StoreError
from flamingo_data.stores import retries
from flamingo_data.stores.local import close_files
from flamingo_data.stores.object_stores import list_shards
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext
from tests.stores.kinds import HASTY, S3, SHARDS, STORES, asks_for_bytes, read_range, with_stores
from tests.support import servers
from tests.support.checksums import checksum_loader, read_epoch, read_keys

SLOW_DOWN = 503, {}, b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


class Clock(threading.Event):
    """In the place of a reader's `cancelled`, it adds up the pauses and takes none."""

    seconds = 0.0

    def wait(self, seconds):
        self.seconds += seconds
        return False


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_BACK_OFF_SECONDS", 0.25)
    monkeypatch.setattr(retries, "_LONGEST_BACK_OFF_SECONDS", 20)
    return Clock()


def read_waiting(store, clock, facts=None, **limits):
    return read_range(store, facts or ObjectFacts(), 5000, 100, ReadContext(Limits(**limits), cancelled=clock))[1]


@pytest.fixture
def wanted(folder):
    return (folder / "000.tar").read_bytes()[5000:5100]


def overwrite_in_place(path):
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.write(data.replace(b"\x07", b"\x08"))


@pytest.mark.parametrize("options", [{"evaluate": True}, {"batches_per_epoch": 200}])
def test_a_file_that_is_overwritten_in_place_is_an_error(folder, options):
    os.utime(folder / "000.tar", (0, 0))
    with checksum_loader(f"{folder}/000.tar", batch_size=1, **options) as loader:
        batches = iter(loader)
        next(batches)
        overwrite_in_place(folder / "000.tar")
        with pytest.raises(StoreError, match=r"000\.tar changed while it was being read"):
            list(batches)


def test_a_file_that_is_overwritten_between_two_ranges_is_an_error(folder):
    path, facts = folder / "000.tar", ObjectFacts()
    os.utime(path, (0, 0))
    open_bytes(str(path), ReadContext(), None, facts).read(0, 10)
    overwrite_in_place(path)
    with pytest.raises(StoreError, match="changed while it was being read"):
        open_bytes(str(path), ReadContext(), None, facts).read(10, 10)


@with_stores(S3, "gs")
@pytest.mark.parametrize("pattern", ["*/*.tar", "**/*.tar", "part-?/00[0-3].tar"])
def test_a_listing_omits_nothing_whichever_request_fails(store, folder, pattern):
    for part in range(4):
        shutil.copytree(folder, folder.parent / "copy", ignore=shutil.ignore_patterns("part-*"))
        (folder.parent / "copy").rename(folder / f"part-{part}")
    for shard in folder.glob("*.tar"):
        shard.unlink()
    names = [f"{store.root}/part-{part}/00{shard}.tar" for part in range(4) for shard in range(4)]
    assert list_shards(f"{store.root}/{pattern}", Limits(), store.options) == names
    for turn in range(len(store.server.requests)):
        to_come = store.server.fail_in_turn([None] * turn + [404 if turn % 2 else 503])
        assert (list_shards(f"{store.root}/{pattern}", Limits(), store.options), to_come) == (names, [])


@with_stores(S3, "gs")
@pytest.mark.parametrize(("fault", "message"), [(503, "Cannot list .*HTTP 503"), (403, "Check the credentials")])
def test_a_folder_that_cannot_be_listed_is_an_error(store, folder, fault, message):
    for part in "ab":
        (folder / part).mkdir()
        shutil.copy(folder / "000.tar", folder / part)
    store.server.fault = lambda request: fault if "prefix=b" in request.target else None
    with pytest.raises(StoreError, match=message):
        store.read("*/*.tar", limits=HASTY)


@with_stores(S3, "gs", "hf")
def test_a_file_without_a_known_suffix_is_not_taken_for_a_folder(store, folder):
    (folder / "000.tar").rename(folder / "shard")
    if store.root.startswith("hf"):
        hub = store.processes[0]
        entry = json.dumps([{"type": "file", "path": "shard", "size": 1, "oid": "0"}]).encode()
        hub.fault = lambda request: (200, {}, entry) if "paths-info" in request.path else None
    assert list_shards(f"{store.root}/shard", Limits(), store.options) == [f"{store.root}/shard"]


@with_stores("gs")
@pytest.mark.slow
def test_google_over_tls_is_read_in_a_forked_worker_after_its_parent(store, expected, certificate, monkeypatch):
    """With such an endpoint, gcsfs's default class would ask for the bucket's layout by gRPC."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    store.server.secure(certificate)
    store.options["endpoint_url"] = store.server.url
    for workers in (0, 2, 0):
        assert store.read("*.tar", workers=workers, start_method="fork", limits={"retries": 0})[0] == expected


@with_stores("gs")
@pytest.mark.slow
def test_a_zonal_bucket_is_left_to_the_driver_and_refused_after_a_fork(store, expected):
    store.server.fail_in_turn([400])
    with pytest.raises(StoreError, match=r"zonal: true"):
        store.read("000.tar")
    store.options["zonal"] = True
    assert store.read()[0] == expected
    with pytest.raises(ConfigError, match="start_method: spawn"):
        store.read(workers=1, start_method="fork")


@with_stores("gs")
def test_google_is_told_who_pays(store, wanted):
    store.options["requester_pays"] = "payer"
    assert read_range(store, ObjectFacts(), 5000, 100)[1] == wanted
    assert all("userProject=payer" in request.target for request in store.server.requests)


@with_stores(*STORES)
@pytest.mark.parametrize(
    "headers",
    [
        {"Retry-After": "280"},
        {"Retry-After": "Fri, 01 Jan 2021 00:04:40 GMT", "Date": "Fri, 01 Jan 2021 00:00:00 GMT"},
        {"RateLimit": '"resolvers";r=0;t=280'},
    ],
)
def test_a_store_is_left_alone_for_as_long_as_it_asks(store, clock, wanted, headers):
    to_come = store.processes[0 if store.root.startswith("hf") else -1].fail_in_turn([(429, headers, b"")])
    assert (read_waiting(store, clock), to_come) == (wanted, [])
    assert 280 <= clock.seconds <= 308


@with_stores(*STORES)
def test_a_store_that_is_busy_from_the_start_is_waited_for(store, clock, wanted, caplog):
    store.server.fault = lambda request: SLOW_DOWN if clock.seconds < 130 else None
    assert read_waiting(store, clock) == wanted
    (line,) = [record.getMessage() for record in caplog.records if record.name == "flamingo_data"]
    assert line.startswith(f"Waiting for {store.root}/000.tar: HTTP 503")


@with_stores("http")
def test_an_outage_is_waited_out_for_a_quarter_of_an_hour(store, clock, wanted):
    facts = ObjectFacts()
    read_waiting(store, clock, facts)
    store.server.fault = lambda request: "reset" if clock.seconds < 870 else None
    assert read_waiting(store, clock, facts) == wanted
    store.server.stop()
    for limits, seconds in [({}, 900), ({"outage_seconds": 60}, 60)]:
        clock.seconds = 0
        with pytest.raises(StoreError, match=r"refused\. It was waited for .* raise limits\.outage_seconds"):
            read_waiting(store, clock, **limits)
        assert clock.seconds == pytest.approx(seconds, abs=5)


@with_stores("http")
@pytest.mark.parametrize(("has_answered", "outage_seconds"), [(True, 900), (True, 10), (False, 900)])
def test_more_retries_never_wait_less(store, clock, monkeypatch, has_answered, outage_seconds):
    monkeypatch.setattr(retries, "_jittered", lambda seconds, least, most: seconds)
    if has_answered:
        read_waiting(store, clock)
    store.server.stop()
    waits = {}
    for most in 0, 3, 7, 8, 9, 60:
        clock.seconds = 0
        with pytest.raises(StoreError):
            read_waiting(store, clock, retries=most, outage_seconds=outage_seconds)
        waits[most] = round(clock.seconds)
    assert list(waits.values()) == sorted(waits.values())
    assert (waits[0], waits[3]) == (0, 2)
    assert waits[60] > waits[9] > 20


@with_stores("gs")
def test_a_failed_refresh_of_a_google_token_is_waited_out(store, serve, clock, wanted):
    from google.oauth2.credentials import Credentials

    issuer = serve(lambda request: (200, {}, b'{"access_token": "madeup", "expires_in": 1}'))
    store.options["token"] = Credentials(None, "madeup", token_uri=issuer.url, client_id="me", client_secret="madeup")
    assert read_waiting(store, clock) == wanted
    issuer.fault = lambda request: 400 if clock.seconds < 130 else None
    assert read_waiting(store, clock) == wanted
    assert clock.seconds >= 130
    assert {request.headers["Authorization"] for request in store.server.requests} == {"Bearer madeup"}


@with_stores(S3)
def test_a_failed_refresh_of_s3_keys_is_waited_out(store, clock, wanted, tmp_path, monkeypatch):
    keys = {"Version": 1, "AccessKeyId": store.options.pop("key"), "SecretAccessKey": store.options.pop("secret")}
    soon = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))  # So each request renews them.
    (tmp_path / "keys").write_text(json.dumps({**keys, "Expiration": soon}))
    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert read_waiting(store, clock) == wanted
    (tmp_path / "keys").rename(tmp_path / "away")

    def wait(seconds):
        clock.seconds += seconds
        if clock.seconds > 10:
            (tmp_path / "away").rename(tmp_path / "keys")

    clock.wait = wait
    assert read_waiting(store, clock) == wanted
    assert clock.seconds > 10


@with_stores(S3)
def test_an_expired_s3_token_is_read_again_from_its_file(store, clock, wanted, tmp_path, monkeypatch):
    file, key, secret = tmp_path / "credentials", store.options.pop("key"), store.options.pop("secret")
    profile = f"[default]\naws_access_key_id = {key}\naws_secret_access_key = {secret}\naws_session_token = "
    file.write_text(profile + "old")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file))
    assert read_waiting(store, clock) == wanted
    file.write_text(profile + "new")
    expired = 400, {}, b"<Error><Code>ExpiredToken</Code></Error>"
    store.server.fault = lambda request: expired if request.headers["X-Amz-Security-Token"] == "old" else None
    assert read_waiting(store, clock) == wanted


@with_stores(*STORES)
@pytest.mark.parametrize("fault", ["trickle", "trickle headers"])
def test_a_transfer_under_the_least_rate_is_started_again(store, folder, caplog, fault):
    facts, reading = ObjectFacts(), ReadContext(Limits(stall_seconds=1))
    read_range(store, facts, 0, 1)
    store.server.fail_in_turn([fault], asks_for_bytes)
    assert read_range(store, facts, 0, 50_000, reading)[1] == (folder / "000.tar").read_bytes()[:50_000]
    assert "limits.least_bytes_per_second" in caplog.text or "no answer for 1 s" in caplog.text


@pytest.mark.parametrize("fault", ["trickle", "cut"])
def test_a_few_bytes_do_not_renew_the_wait(serve, fault):
    def a_few_bytes(request):
        return 206, {"Content-Range": f"bytes {request.start}-9998/9999", "Content-Length": 9999}, b"x" * 99

    server = serve(a_few_bytes)
    server.fault = lambda request: fault
    reading = ReadContext(Limits(stall_seconds=0.1, outage_seconds=0.3))
    with closing(open_bytes(f"{server.url}/0.tar", reading)) as source, pytest.raises(StoreError, match="waited for"):
        source.read(0, 9999)


def test_a_pipe_that_trickles_is_given_up_on(folder):
    shards = [f"{folder}/000.tar", "pipe:while printf x; do sleep 0.02; done # 1.tar"]
    _, stats = read_keys(shards, limits={"stall_seconds": 1, "pipe_retries": 0})
    assert "limits.least_bytes_per_second" in stats["shard_error_examples"]["damaged"][0]["detail"]


@with_stores(*STORES)
@pytest.mark.parametrize("status", [404, 403])
def test_a_passing_denial_in_the_middle_of_a_shard_is_retried(store, clock, wanted, status):
    facts = ObjectFacts()
    read_waiting(store, clock, facts)
    to_come = store.server.fail_in_turn([status] * 3)
    assert (read_waiting(store, clock, facts), to_come) == (wanted, [])


@contextmanager
def no_descriptor_left():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@with_stores(*STORES)
def test_too_many_open_files_is_named_for_a_store(store, clock):
    read_waiting(store, clock)
    store.server.stop()  # Its connections end, so that a new one is needed.
    time.sleep(0.05)
    with no_descriptor_left(), pytest.raises(StoreError, match=r"Too many open files.*ulimit -n"):
        read_waiting(store, clock)


@pytest.mark.parametrize("prefix", ["", "pipe:cat "])
def test_too_many_open_files_is_named_for_a_file_and_a_pipe(folder, prefix):
    close_files()
    with no_descriptor_left(), pytest.raises(StoreError, match=r"Too many open files.*may have 3; .*ulimit -n"):
        open_bytes(f"{prefix}{folder}/000.tar", ReadContext()).read(0, 1)


@pytest.mark.parametrize(
    ("layer", "fix"),
    [("simplecache", "set cache: "), ("filecache", "set cache: "), ("zip://0.tar", "shards themselves")],
)
def test_a_chained_url_is_refused(web, layer, fix):
    with pytest.raises(ConfigError, match=f"chained fsspec URL.*{fix}"):
        checksum_loader(f"{layer}::{web.url}/{SHARDS}")


@with_stores(*STORES)
def test_ranges_share_a_connection_and_start_no_thread(store, monkeypatch):
    facts = ObjectFacts()
    read_range(store, facts, 0, 1)
    connections, threads = store.server.connections, []
    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: threads.append(thread) or start(thread))
    for offset in range(0, 400_000, 40_000):
        read_range(store, facts, offset, 30_000)
    assert (store.server.connections, threads) == (connections, [])


def test_a_proxy_is_used_with_its_password_unless_the_host_is_exempt(web, serve, folder, expected, monkeypatch):
    proxy = serve(servers.files(folder))
    monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//me:p%40ss@"))
    assert read_epoch(f"{web.url}/{SHARDS}")[0] == expected
    assert not web.requests
    assert all(request.target.startswith(web.url) for request in proxy.requests)
    assert {request.headers["Proxy-Authorization"] for request in proxy.requests} == {"Basic bWU6cEBzcw=="}
    monkeypatch.setenv("no_proxy", servers.LOOPBACK)
    exempt = serve(servers.files(folder))
    assert read_epoch(f"{exempt.url}/{SHARDS}")[0] == expected
    assert exempt.requests
