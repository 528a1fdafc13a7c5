"""Shards read from any store, however it misbehaves, give the batches that local files give."""

import base64
import errno
import gzip
import json
import logging
import os
import sys
import threading
import time
import traceback
from contextlib import closing

import fsspec
import pytest

from flamingo_data import get_data, get_dataset_size
from flamingo_data.errors import ConfigError, MissingExtraError, NoUsableDataError, ShardError, StoreError
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext
from tests.stores.kinds import (
    HASTY,
    PATIENT,
    S3,
    SHARDS,
    STORES,
    asks_for_bytes,
    read_range,
    with_stores,
)
from tests.support import servers
from tests.support.checksums import checksum_loader, noise_shards, read_epoch, read_keys, state_after
from tests.support.flamingo import clip_processor, make_args
from tests.support.shards import caption_shards
from tests.support.streams import frozen


@with_stores(*STORES)
def test_a_store_gives_the_batches_of_local_files(store, folder):
    (batches, stats), (local_batches, local_stats) = store.read(), read_epoch(f"{folder}/{SHARDS}")
    assert batches == local_batches
    assert (stats["bytes_read"], stats["retries"], stats["shard_errors"]) == (local_stats["bytes_read"], 0, {})


@with_stores(*STORES)
@pytest.mark.slow
def test_passing_faults_change_no_batch(store, expected):
    faults = ["cut", 503, "abort", "reset", "stall", 429, "cut", "silence", 500, "abort"]
    to_come = store.server.fail_in_turn(faults, asks_for_bytes)
    batches, stats = store.read(limits=PATIENT)
    assert not to_come
    assert batches == expected
    assert stats["retries"] > 0
    assert not stats["shard_errors"]


@with_stores("http", S3)
def test_a_restart_of_the_server_changes_no_batch(store, expected):
    stalled = threading.Event()

    def restart():
        stalled.wait()
        for process in store.processes:
            process.stop()
        store.server.fault = lambda request: None
        time.sleep(0.3)
        for process in store.processes:
            process.start()

    # No shard gets to its end before the restart.
    store.server.fault = lambda request: (stalled.set() or "stall") if asks_for_bytes(request) else None
    thread = threading.Thread(target=restart)
    thread.start()
    assert store.read(limits={"retries": 200})[0] == expected
    thread.join()


def test_a_retry_asks_for_the_byte_reached_and_is_counted(web, folder):
    web.fail_in_turn(["cut", 503])
    keys, stats = read_keys(f"{web.url}/000.tar")
    reached = (folder / "000.tar").stat().st_size // 2 + 7
    assert [request.start for request in web.requests[:3]] == [0, reached, reached]
    assert (keys, stats["retries"]) == ([str(n) for n in range(24)], 2)


def test_progress_renews_the_retries(web, folder):
    web.fail_in_turn(["cut"] * 6)
    assert read_keys(f"{web.url}/000.tar", limits=HASTY)[0] == read_keys(f"{folder}/000.tar")[0]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_server_that_ignores_range_gives_the_shard_order(serve, folder, chunked):
    expected, _ = read_epoch(f"{folder}/{SHARDS}", shuffle="shards")
    server = serve(servers.files(folder, ranges=False, chunked=chunked))
    server.fail_in_turn(["cut", "abort", "cut", "cut", 503, "cut"])
    shards = f"{server.url}/{SHARDS}"
    assert read_epoch(shards)[0] == expected
    assert read_epoch(shards, state_after(13, shards))[0] == expected[13:]


@with_stores("gs")
def test_an_object_store_that_ignores_range_gives_the_shard_order(store, folder):
    respond = store.server.respond
    store.server.respond = lambda request: respond(request._replace(headers={}))
    assert store.read()[0] == read_epoch(f"{folder}/{SHARDS}", shuffle="shards")[0]


@pytest.mark.parametrize("kind", ["files", "gzip", "pipe", "gzip pipe"])
@pytest.mark.parametrize("steps", [3, 14, 25])
def test_resume_in_mid_epoch(folder, kind, steps):
    expected, _ = read_epoch(f"{folder}/{SHARDS}", shuffle="blocks" if kind == "files" else "shards")
    if "gzip" in kind:
        for shard in folder.iterdir():
            shard.write_bytes(gzip.compress(shard.read_bytes(), 1))
    shards = f"{'pipe:cat ' if 'pipe' in kind else ''}{folder}/{SHARDS}"
    assert read_epoch(shards, state_after(steps, shards))[0] == expected[steps:]


@with_stores(*STORES)
def test_resume_in_mid_epoch_from_a_store_even_after_a_move(store, folder, expected):
    state = state_after(14, f"{store.root}/{SHARDS}", storage_options=store.options)
    assert read_epoch(f"{folder}/{SHARDS}", state)[0] == expected[14:]
    store.server.fail_in_turn(["cut", 503, "abort"], asks_for_bytes)
    assert store.read(state=state_after(14, f"{folder}/{SHARDS}"))[0] == expected[14:]


@with_stores(*STORES)
def test_resume_deep_in_a_shard_jumps_there(store, folder):
    noise_shards(folder, [40], member_bytes=100_000)
    options = {"evaluate": True, "batch_size": 1}
    state = state_after(36, f"{folder}/000.tar", **options)
    batches, _ = store.read("000.tar", state=state, **options)
    assert batches == read_epoch(f"{folder}/000.tar", **options)[0][36:]
    first, second = [request.start for request in store.server.requests if asks_for_bytes(request)][:2]
    assert first == 0
    assert 3_500_000 < second < 3_700_000


@with_stores(*STORES)
@pytest.mark.parametrize("change", ["same size", "shorter", "deleted"])
def test_an_object_that_changes_while_it_is_read_is_an_error(store, folder, change):
    shard = folder / "000.tar"

    def fault(request):
        if request.start:
            store.server.fault = lambda request: None
            data = shard.read_bytes()
            shard.unlink()
            if change != "deleted":
                shard.write_bytes(data[::-1] if change == "same size" else data[:1000])
        return "cut" if request.headers.get("Range") == "bytes=0-" else None

    store.server.fault = fault
    with pytest.raises(StoreError, match=rf"000\.tar {'vanished' if change == 'deleted' else 'changed'} while"):
        store.read("000.tar", read_keys)


@with_stores(*STORES)
def test_a_range_costs_one_request_for_just_its_bytes(store, folder):
    data, facts, reading = (folder / "000.tar").read_bytes(), ObjectFacts(), ReadContext()
    read_range(store, facts, 0, 1)
    servers_asked = [process for process in store.processes if isinstance(process, servers.Server)]
    before = sum(len(server.requests) for server in servers_asked)
    with closing(open_bytes(f"{store.root}/000.tar", reading, store.options, facts)) as source:
        assert source.size() == len(data)
        for offset, size in [(100_000, 300_000), (7, 10), (len(data) - 5, 100), (len(data), 1)]:
            assert source.read(offset, size) == data[offset : offset + size]
    assert sum(len(server.requests) for server in servers_asked) - before == reading.requests == 3
    assert reading.bytes_fetched == 300_015
    store.server.fail_in_turn(["cut", 503, "abort"], asks_for_bytes)
    assert read_range(store, facts, 9, 50_000)[1] == data[9:50_009]


@with_stores(*STORES)
@pytest.mark.parametrize("kept", [slice(None, None, -1), slice(1000), None])
def test_every_range_is_checked_against_the_version_first_seen(store, folder, kept):
    shard, facts = folder / "000.tar", ObjectFacts()
    data = shard.read_bytes()
    read_range(store, facts, 0, 1)
    shard.unlink()
    if kept:
        shard.write_bytes(data[kept])
    with pytest.raises(StoreError, match=f"{'changed' if kept else 'vanished'} while it was being read"):
        read_range(store, facts, 5000, 10)


@with_stores("hf")
def test_an_expired_redirect_is_asked_for_again(store, folder):
    facts = ObjectFacts()
    read_range(store, facts, 0, 1)
    store.server.fail_in_turn([403])
    assert read_range(store, facts, 5000, 10)[1] == (folder / "000.tar").read_bytes()[5000:5010]


@with_stores("hf")
def test_the_hub_is_asked_once_for_each_shard(store, expected):
    assert store.read()[0] == expected
    facts, hub = ObjectFacts(), store.processes[0]
    hub.requests.clear()
    for offset in range(0, 400_000, 40_000):
        read_range(store, facts, offset, 10)
    assert len(hub.requests) == 1


def test_an_address_that_is_signed_for_one_range_is_asked_for_without_one(serve, web, folder):
    front, data = serve(servers.signpost(web.url)), (folder / "000.tar").read_bytes()
    for most_requests in 2, 1:  # Only the first answer shows that the server redirects.
        facts = ObjectFacts()
        front.requests.clear()
        for offset in range(0, 400_000, 40_000):
            with closing(open_bytes(f"{front.url}/000.tar", ReadContext(), None, facts)) as source:
                assert source.read(offset, 10) == data[offset : offset + 10]
        assert len(front.requests) == most_requests


@with_stores("hf")
def test_a_hub_that_sends_a_file_itself_is_asked_for_ranges(store, folder):
    hub, facts, data = store.processes[0], ObjectFacts(), (folder / "000.tar").read_bytes()
    send = servers.files(folder)
    hub.fault = lambda request: send(request._replace(target="/000.tar")) if "/resolve/" in request.path else None
    assert read_range(store, facts, 5000, 10) == (len(data), data[5000:5010])
    hub.requests.clear()
    assert read_range(store, facts, 9000, 10)[1] == data[9000:9010]
    assert [request.headers["Range"] for request in hub.requests] == ["bytes=9000-9009"]


def test_what_goes_forward_only_has_no_size(serve, folder):
    for location in (f"{serve(servers.files(folder, ranges=False)).url}/000.tar", f"pipe:cat {folder}/000.tar"):
        with closing(open_bytes(location, ReadContext(), None, ObjectFacts())) as source:
            assert source.size() is None
            assert source.read(5000, 10) == (folder / "000.tar").read_bytes()[5000:5010]


def test_a_file_that_shrinks_while_it_is_read_is_an_error(folder):
    with checksum_loader(f"{folder}/000.tar", evaluate=True, batch_size=1, window_samples=2) as loader:
        batches = iter(loader)
        next(batches)
        os.truncate(folder / "000.tar", 1000)
        with pytest.raises(StoreError, match="changed while it was being read"):
            list(batches)


@pytest.mark.parametrize("call", ["open", "pread", "fstat"])
def test_a_mount_that_fails_for_a_moment_changes_no_batch(folder, expected, monkeypatch, call):
    real, turns = getattr(os, call), iter(range(10**6))

    def stale_at_times(*arguments):
        if next(turns) in (0, 1, 2, 30, 31, 32):
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(*arguments)

    monkeypatch.setattr(os, call, stale_at_times)
    assert read_epoch(f"{folder}/{SHARDS}")[0] == expected


@with_stores(*STORES)
def test_missing_empty_and_cut_objects_are_counted(store, folder):
    (folder / "001.tar").unlink()
    (folder / "002.tar").write_bytes(b"")
    os.truncate(folder / "003.tar", 100_000)
    keys, stats = store.read(read=read_keys)
    assert keys == read_keys(f"{folder}/{SHARDS}")[0]
    assert stats["shard_errors"] == {"missing": 1, "empty": 1, "damaged": 1}
    assert stats["shard_error_examples"]["missing"][0]["shard"] == f"{store.root}/001.tar"
    with pytest.raises(ShardError, match=r"001\.tar is missing"):
        store.read(read=read_keys, on_shard_error="raise")


@with_stores(*STORES)
def test_a_pattern_that_matches_no_object_is_an_error(store):
    with pytest.raises(NoUsableDataError, match="missing shards: 2"):
        store.read("{7..8}.tar")


@with_stores(*STORES)
def test_a_refusal_is_an_error_and_is_not_retried(store):
    store.server.fault = lambda request: 403
    with pytest.raises(StoreError, match=r"000\.tar.*Check the credentials"):
        store.read("000.tar", read_keys)
    assert len(store.server.requests) <= 3


@with_stores(S3, "gs")
@pytest.mark.parametrize("fault", [503, 500, 429])
def test_a_driver_leaves_each_retry_to_us(store, fault):
    store.server.fault = lambda request: fault if asks_for_bytes(request) else None
    with pytest.raises(StoreError, match="after 2 attempts"):
        store.read("000.tar", read_keys, limits=HASTY)
    assert sum(map(asks_for_bytes, store.server.requests)) == 2
    store.server.fail_in_turn([fault] * 3, asks_for_bytes)
    assert store.read("000.tar", read_keys)[1]["retries"] == 3


@with_stores(S3)
def test_retries_that_the_user_gives_the_driver_are_kept(store):
    store.options["config_kwargs"] = {"retries": {"total_max_attempts": 2}}
    to_come = store.server.fail_in_turn([500], asks_for_bytes)
    assert (store.read("000.tar", read_keys)[1]["retries"], to_come) == (0, [])


@with_stores("gs")
def test_an_expired_google_token_is_a_passing_fault(store):
    respond, answers = store.server.respond, [(401, {}, b'{"error": {"code": 401, "message": "Invalid Credentials"}}')]
    store.server.respond = lambda request: answers.pop() if answers and asks_for_bytes(request) else respond(request)
    assert store.read("000.tar", read_keys)[1]["retries"] == 1


@with_stores(S3, "gs")
def test_a_listing_is_retried_up_to_the_limit(store, expected):
    to_come = store.server.fail_in_turn([503, 500, 503])
    assert (store.read("*.tar")[0], to_come) == (expected, [])
    store.server.fault = lambda request: 503
    with pytest.raises(StoreError, match="Cannot list"):
        store.read("*.tar", limits=HASTY)


@with_stores(*STORES)
def test_an_unreachable_store_is_an_error(store):
    for process in store.processes:
        process.stop()
    with pytest.raises(StoreError, match=r"000\.tar at byte 0 after 2 attempts: .*limits\.retries"):
        store.read("000.tar", read_keys, limits=HASTY)


@pytest.mark.parametrize(("fault", "message"), [(503, "HTTP 503"), ("silence", "timed out")])
def test_a_fault_that_does_not_pass_is_an_error(web, fault, message):
    web.fault = lambda request: fault
    with pytest.raises(StoreError, match=f"after 3 attempts: {message}"):
        read_keys(f"{web.url}/000.tar", limits={"retries": 2, "stall_seconds": 0.1})


def test_iterating_again_after_an_outage_loses_nothing(web, expected):
    shards, batches = f"{web.url}/{SHARDS}", []
    read_epoch(shards, batches_per_epoch=18)
    most = len(web.requests)
    web.requests.clear()
    web.fault = lambda request: 503 if len(web.requests) > most else None
    with checksum_loader(shards, limits=HASTY, workers=1, start_method="fork") as loader:
        with pytest.raises(StoreError, match="HTTP 503"):
            batches.extend(loader)
        web.fault = lambda request: None
        assert 0 < len(batches) < len(expected)
        assert batches + list(loader) == expected


def test_a_store_that_never_answered_is_given_up_on_sooner():
    with pytest.raises(StoreError, match=r"after 5 attempts: .*refused"):
        read_keys(f"http://{servers.LOOPBACK}:{servers.unused_port()}/000.tar")


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirects_keep_the_range_and_leave_the_password_behind(serve, web, expected, status):
    def redirect(request):
        if request.headers.get("Authorization") != f"Basic {base64.b64encode(b'user:p@ss').decode()}":
            return 401, {}, b""
        name = request.path.rpartition("/")[2]
        return status, {"Location": f"{web.url}/{name}" if "moved" in request.path else f"/moved/{name}"}, b""

    front = serve(redirect)
    web.fail_in_turn(["cut"])
    assert read_epoch(f"http://user:p%40ss@{servers.LOOPBACK}:{front.port}/{SHARDS}")[0] == expected
    assert any(request.start for request in web.requests)
    assert not any("Authorization" in request.headers for request in web.requests)


def test_https_checks_the_certificate(web, expected, certificate, monkeypatch):
    web.secure(certificate)
    shards = f"{web.url}/{SHARDS}"
    with pytest.raises(StoreError, match=r"self.signed certificate\. Point SSL_CERT_FILE"):
        read_epoch(shards)

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    web.fail_in_turn(["cut", "abort", "reset"])
    assert read_epoch(shards)[0] == expected


def test_redirects_that_lead_nowhere_are_an_error(serve):
    server = serve(lambda request: (302, {"Location": request.target}, b""))
    with pytest.raises(StoreError, match="redirects"):
        read_keys(f"{server.url}/000.tar")


@with_stores("http", S3, "gs")
def test_names_need_no_escaping(store, folder):
    (folder / "000.tar").rename(folder / "é 猫+1.tar")
    assert len(store.read("é 猫+1.tar", read_keys)[0]) == 24


@with_stores(S3, "gs", "hf")
@pytest.mark.parametrize("pattern", ["", "*", "00?.tar"])
def test_folders_and_globs_in_a_store(store, folder, expected, pattern):
    for name in ("000.parquet", "._000.tar"):
        (folder / name).write_text("no shard")
    assert store.read(pattern)[0] == expected


@with_stores(S3)
def test_subfolders_and_odd_names_in_a_bucket(store, folder):
    (folder / "a").mkdir()
    (folder / "000.tar").rename(folder / "a" / "x::memory.tar")
    assert len(store.read("a", read_keys)[0]) == 24
    assert len(store.read("**/*.tar", read_keys)[0]) == 96
    with pytest.raises(ConfigError, match=r"s3://bucket/b holds no \.tar"):
        store.read("b")


@with_stores(*STORES)
def test_sizes_in_a_store(store, folder):
    (folder / "sizes.json").write_text(json.dumps({f"00{n}.tar": 24 for n in range(4)}))
    assert len(store.read("{000..001}.tar", checksum_loader, batches_per_epoch=None)) == 12


def test_a_bucket_that_refuses_what_it_lacks_has_unknown_size(web, folder):
    web.fault = lambda request: None if request.path.endswith(".tar") else 403
    assert get_dataset_size(f"{web.url}/{SHARDS}") == (None, 4)
    web.fault = lambda request: 403
    with pytest.raises(StoreError, match=r"000\.tar: HTTP 403"):
        get_dataset_size(f"{web.url}/{SHARDS}")


@with_stores(*STORES)
@pytest.mark.slow
def test_a_forked_worker_reads_a_store_that_its_parent_also_uses(store, expected):
    limits = {"retries": 0, "stall_seconds": 20}
    assert store.read(limits=limits)[0] == expected
    assert store.read(workers=2, start_method="fork", limits=limits)[0] == expected
    assert store.read(limits=limits)[0] == expected


@with_stores("http", S3)
@pytest.mark.slow
def test_get_data_through_a_worker_and_faults(store, folder, tokenizer):
    def batches(shards, **changes):
        args = make_args(shards, samples=96, workers=2, data_start_method="fork", **changes)
        with get_data(args, clip_processor(), tokenizer, "image_text").dataloader as loader:
            return frozen(list(loader))

    local = batches(caption_shards(folder))
    store.server.fail_in_turn(["cut", 503, "abort", "reset"], asks_for_bytes)
    assert batches(f"{store.root}/{SHARDS}", data_storage_options=store.options) == local


def everything_shown(shards, caplog, **options):
    """Logs, statistics, state, and the error with its traceback."""
    shown = []
    with caplog.at_level(logging.DEBUG, "flamingo_data"):
        try:
            with checksum_loader(shards, limits=HASTY, **options) as loader:
                list(loader)
                shown += [loader.stats(), loader.state_dict()]
        except (ConfigError, NoUsableDataError, ShardError, StoreError) as error:
            shown += traceback.format_exception(type(error), error, error.__traceback__)
    return f"{shown} {caplog.text}"


@pytest.mark.parametrize("fault", [None, 403, 404, 503, "reset"])
@pytest.mark.parametrize("password", ["hunter2", "hunter2/hunter2", "hunter2?@hunter2"])
def test_passwords_and_signatures_are_never_shown(web, folder, caplog, fault, password):
    os.truncate(folder / "001.tar", 30_000)
    web.fault = lambda request: fault
    shards = f"http://me:{password}@{servers.LOOPBACK}:{web.port}/{SHARDS}?id=a@hunter2&sig=it's hunter2"
    shown = everything_shown(shards, caplog)
    assert ".tar" in shown
    assert "hunter2" not in shown


def test_a_signed_query_reaches_the_server_unchanged(web):
    read_keys(f"{web.url}/000.tar?X-Amz-Credential=a%2Fb&sig=c%2B+d~=")
    assert web.requests[0].target == "/000.tar?X-Amz-Credential=a%2Fb&sig=c%2B+d~="


def test_shards_that_differ_only_in_their_query_are_counted_apart(web):
    _, stats = read_keys([f"{web.url}/000.tar", f"{web.url}/download?id={{1..3}}"])
    assert stats["shard_errors"] == {"missing": 3}


@with_stores(S3)
@pytest.mark.parametrize("shards", [SHARDS, "*.tar"])
@pytest.mark.parametrize("wrong", [{"secret": "hunter2"}, {"key": "hunter2"}, {"secret_key": "hunter2"}])
def test_wrong_keys_are_an_error_that_does_not_show_them(store, caplog, shards, wrong):
    shown = everything_shown(f"{store.root}/{shards}", caplog, storage_options={**store.options, **wrong})
    assert "Check the credentials and storage_options" in shown
    assert not any(secret in shown for secret in ("hunter2", servers.S3_SECRET))


@with_stores("hf")
@pytest.mark.parametrize("pattern", [SHARDS, "*.tar"])
def test_a_hub_revision_is_asked_for(store, expected, pattern):
    assert store._replace(root=f"{store.root}@v1.0").read(pattern)[0] == expected
    assert {request.path.split("/")[-2] for request in store.processes[0].requests if ".tar" in request.path} == {
        "v1.0"
    }


@with_stores("hf")
def test_a_hub_token_goes_to_the_hub_alone(store, caplog):
    store.read()
    assert not any("Authorization" in request.headers for request in store.server.requests)
    shown = everything_shown(f"{store.root}/{SHARDS}", caplog, storage_options={**store.options, "token": "hunter2"})
    assert "set HF_TOKEN" in shown
    assert "hunter2" not in shown


@pytest.mark.parametrize(
    ("shards", "module", "extra"),
    [("s3://b/0.tar", "s3fs", "s3"), ("gs://b", "gcsfs", "gcs"), ("hf://datasets/a/b/*.tar", "huggingface_hub", "hf")],
)
def test_a_missing_extra_is_named_when_the_loader_is_made(monkeypatch, shards, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingExtraError, match=rf"pip install 'flamingo_data\[{extra}\]'"):
        checksum_loader(shards)


def test_other_fsspec_stores_work_and_unknown_ones_are_an_error(folder, expected):
    for shard in folder.iterdir():
        fsspec.filesystem("memory").pipe(f"/stores/{shard.name}", shard.read_bytes())
    assert read_epoch("memory://stores")[0] == expected
    with pytest.raises(ConfigError, match=r"s4://b/0\.tar.*Check the scheme"):
        checksum_loader("s4://b/0.tar")
