"""The cache changes no byte, spares the store, and keeps its bound whatever happens to those who write it."""

import multiprocessing
import os
import random
import resource
import time
from contextlib import closing

import pytest

from flamingo_data import Loader
from flamingo_data.common.limits import MB
from flamingo_data.errors import ConfigError
from flamingo_data.stores.cache import Cache, storage_of
from flamingo_data.stores.opening import open_bytes
from flamingo_data.stores.streams import ObjectFacts, ReadContext
from tests.stores.kinds import S3, SHARDS, STORES, asks_for_bytes, with_stores
from tests.support import servers
from tests.support.checksums import Checksums

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def cache(tmp_path):
    return {"dir": tmp_path / "cache", "max_bytes": "8MiB"}


def read_cached(location, cache, cuts=(0, 10**9), options=None, in_ranges=True):
    """The bytes between the cuts, and how many came from the store."""
    reading, storage = ReadContext(), storage_of(options, Cache(**cache))
    with closing(open_bytes(location, reading, storage, ObjectFacts() if in_ranges else None)) as source:
        return b"".join(source.read(start, end - start) for start, end in zip(cuts, cuts[1:])), reading.bytes_fetched


def read_run(shards, cache, **options):
    """The batches of one pass in the order of the data, and its statistics."""
    options = {"batch_size": 4, "evaluate": True, "workers": 0, **options}
    with Loader(sources=[{"shards": shards, "cache": cache}], task=Checksums(), **options) as loader:
        return list(loader), loader.stats()


def fetches(server):
    """Requests for more than the one byte that shows an object's version."""
    return [each for each in server.requests if asks_for_bytes(each) and each.headers["Range"] != "bytes=0-0"]


def bytes_on_disk(cache):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in cache["dir"].iterdir())


def big_object(folder, megabytes, seed=0):
    data = random.Random(seed).randbytes(megabytes * MB + 77)
    (folder / f"big{seed}").write_bytes(data)
    return data


@with_stores(*STORES)
def test_a_second_run_fetches_nothing(store, folder, cache):
    read_run(f"{store.root}/{SHARDS}", cache, storage_options=store.options)
    assert fetches(store.server)
    store.server.requests.clear()
    shuffled = {"evaluate": False, "batches_per_epoch": 30, "workers": 1, "start_method": "fork"}
    batches, _ = read_run(f"{store.root}/{SHARDS}", cache, storage_options=store.options, **shuffled)
    assert batches == read_run(f"{folder}/{SHARDS}", None, **shuffled)[0]
    assert not fetches(store.server)


@with_stores("http", S3)
def test_a_second_pass_in_another_order_of_blocks_fetches_nothing(store, cache):
    options = {"evaluate": False, "epoch_mode": "pass", "shuffle": "blocks", "storage_options": store.options}
    first, _ = read_run(f"{store.root}/{SHARDS}", cache, seed=1, **options)
    assert any(request.start for request in fetches(store.server))
    store.server.requests.clear()
    second, stats = read_run(f"{store.root}/{SHARDS}", cache, seed=2, **options)
    orders = [[example[:2] for batch in batches for example in batch] for batches in (first, second)]
    assert orders[0] != orders[1]
    assert len(set(orders[0]) & set(orders[1])) == 96
    assert not fetches(store.server)
    assert stats["bytes_fetched"] <= len(store.server.requests)


@with_stores(*STORES)
@pytest.mark.parametrize("in_ranges", [True, False])
def test_it_does_not_matter_how_reads_are_cut(store, folder, cache, in_ranges):
    data, draw = (folder / "000.tar").read_bytes(), random.Random(0)
    store.server.fail_in_turn([None, "cut", 503], asks_for_bytes)
    for turn in range(4):
        cuts = [0, *sorted(draw.sample(range(len(data)), 9)), len(data) + 5]
        got, fetched = read_cached(f"{store.root}/000.tar", cache, cuts, store.options, in_ranges)
        assert got == data
        assert fetched <= 1 or not turn


@with_stores(*STORES)
def test_a_new_version_is_fetched(store, folder, cache):
    data, _ = read_cached(f"{store.root}/000.tar", cache, options=store.options)
    (folder / "000.tar").write_bytes(data[::-1])
    assert read_cached(f"{store.root}/000.tar", cache, options=store.options)[0] == data[::-1]


def test_an_object_that_shows_no_version_is_not_cached(serve, cache, caplog):
    bodies = [b"new", b"old"]
    server = serve(lambda request: (200, {}, bodies[-1]))
    assert read_cached(f"{server.url}/0.tar", cache)[0] == bodies.pop()
    assert read_cached(f"{server.url}/0.tar", cache)[0] == b"new"
    assert caplog.text.count("is not cached") == 1


@pytest.mark.parametrize("chunked", [False, True])
def test_a_server_that_ignores_range_is_cached_too(serve, folder, cache, chunked):
    server = serve(servers.files(folder, ranges=False, chunked=chunked))
    for _ in range(2):
        server.requests.clear()
        assert read_run(f"{server.url}/{SHARDS}", cache)[0] == read_run(f"{folder}/{SHARDS}", None)[0]
    assert not fetches(server)


def test_missing_and_empty_objects_are_still_counted(web, folder, cache):
    (folder / "001.tar").unlink()
    (folder / "002.tar").write_bytes(b"")
    assert read_run(f"{web.url}/{SHARDS}", cache)[1]["shard_errors"] == {"missing": 1, "empty": 1}


def test_the_newest_bytes_are_kept_within_the_bound(web, folder, cache):
    objects = [big_object(folder, 3, seed) for seed in range(4)]
    for seed, data in enumerate(objects):
        assert read_cached(f"{web.url}/big{seed}", cache)[0] == data
    assert 7 * MB < bytes_on_disk(cache) <= 8 * MB
    assert [read_cached(f"{web.url}/big{seed}", cache) for seed in (3, 2)] == [(objects[3], 1), (objects[2], 1)]
    assert read_cached(f"{web.url}/big0", cache) == (objects[0], 1 + len(objects[0]))
    assert read_cached(f"{web.url}/big1", {**cache, "max_bytes": 2 * MB})[0] == objects[1]
    assert bytes_on_disk(cache) <= 2 * MB


def test_a_larger_bound_keeps_what_is_there_and_adds_room(web, folder, cache):
    objects = [big_object(folder, 3, seed) for seed in range(6)]
    for count in 1, 2, 3:
        cache["max_bytes"] = 4 * count * MB
        fetched = [read_cached(f"{web.url}/big{seed}", cache) for seed in range(count)]
        assert fetched == [(data, 1) for data in objects[: count - 1]] + [(objects[count - 1], 3 * MB + 78)]
    for seed, data in enumerate(objects):
        assert read_cached(f"{web.url}/big{seed}", cache)[0] == data
    assert 11 * MB < bytes_on_disk(cache) <= 12 * MB
    assert read_cached(f"{web.url}/big5", cache) == (objects[5], 1)
    assert read_cached(f"{web.url}/big0", {**cache, "max_bytes": 9 * MB})[0] == objects[0]
    assert bytes_on_disk(cache) <= 9 * MB


def test_other_users_cannot_read_it(web, cache):
    read_cached(f"{web.url}/000.tar", cache)
    assert [path.stat().st_mode & 0o777 for path in (cache["dir"], *cache["dir"].iterdir())] == [0o700, 0o600]


def test_a_file_with_no_user_in_its_name_is_its_owners_and_is_made_private(web, folder, cache):
    data, _ = read_cached(f"{web.url}/000.tar", cache)
    (path,) = cache["dir"].iterdir()
    path = path.rename(path.with_name(f"flamingo-data-{8 * MB}.cache"))
    path.chmod(0o644)
    assert read_cached(f"{web.url}/000.tar", {**cache, "max_bytes": 16 * MB}) == (data, 1)
    assert path.stat().st_mode & 0o777 == 0o600


def test_another_users_files_are_left_alone(web, cache):
    cache["dir"].mkdir()
    theirs = cache["dir"] / f"flamingo-data-user{os.geteuid() + 1}-from0-{99 * MB}.cache"
    theirs.write_bytes(b"theirs")
    read_cached(f"{web.url}/000.tar", cache)
    assert theirs.read_bytes() == b"theirs"


def read_for_ever(url, cache, objects, rounds):
    while True:
        for seed, data in enumerate(objects):
            if read_cached(f"{url}/big{seed}", cache)[0] != data:
                os._exit(1)
            rounds.release()


@pytest.mark.slow
def test_processes_share_it_and_may_be_killed_at_any_time(web, folder, cache):
    cache["max_bytes"], objects = 2 * MB, [big_object(folder, 1, seed) for seed in range(3)]
    for turn in range(3):
        rounds = FORK.Semaphore(0)
        readers = [FORK.Process(target=read_for_ever, args=(web.url, cache, objects, rounds)) for _ in range(3)]
        for reader in readers:
            reader.start()
        has_read = all(rounds.acquire(timeout=20) for _ in range(6))
        time.sleep(turn * 0.003)
        for reader in readers:
            reader.kill()
            reader.join()
        assert (has_read, [reader.exitcode for reader in readers]) == (True, [-9] * 3)
        assert bytes_on_disk(cache) <= 2 * MB
        assert [read_cached(f"{web.url}/big{seed}", cache)[0] for seed in range(3)] == objects


@pytest.mark.parametrize("damage", ["flipped bytes", "cut short", "noise"])
def test_a_damaged_cache_is_mended(web, folder, cache, damage):
    data = big_object(folder, 1)
    read_cached(f"{web.url}/big0", cache)
    (path,) = cache["dir"].iterdir()
    stored = bytearray(path.read_bytes())
    stored[100_000::50_000] = bytes(byte ^ 1 for byte in stored[100_000::50_000])
    noise = random.Random(0).randbytes(len(stored))
    path.write_bytes({"flipped bytes": stored, "cut short": stored[:500_000], "noise": noise}[damage])
    assert read_cached(f"{web.url}/big0", cache)[0] == data
    assert read_cached(f"{web.url}/big0", cache) == (data, 1)


def test_a_full_disk_costs_only_speed(web, folder, cache, caplog):
    data, before = big_object(folder, 2), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MB, before[1]))  # Writes come up short and then fail, as on a full disk.
    try:
        first, (second, fetched) = read_cached(f"{web.url}/big0", cache)[0], read_cached(f"{web.url}/big0", cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert first == second == data
    assert MB < fetched < 1.5 * MB
    assert caplog.text.count("takes no more for now") == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"max_bytes": 200}, "cache.max_bytes must be at least 1,048,576 bytes"),
        ({"max_bytes": "plenty"}, "cache.max_bytes"),
        ({"dir": "s3://bucket/cache"}, "cache.dir must be a folder on this machine"),
        ({"dir": f"{os.devnull}/cache"}, "cache.dir .* cannot be used"),
        ({"size": 1}, "Unknown key 'size' in .*cache"),
    ],
)
def test_a_wrong_setting_is_an_error(web, cache, change, message):
    with pytest.raises(ConfigError, match=message):
        read_run(f"{web.url}/{SHARDS}", {**cache, **change})


def test_a_source_has_its_own_cache_or_the_loaders(web, cache, tmp_path):
    own = {"dir": tmp_path / "own", "max_bytes": 4 * MB}
    sources = [
        {"shards": f"{web.url}/000.tar", "cache": own},
        {"shards": f"{web.url}/001.tar", "storage_options": {"anon": True}},
    ]
    for _ in range(2):
        web.requests.clear()
        with Loader(sources=sources, task=Checksums(), batch_size=4, evaluate=True, workers=0, cache=cache) as loader:
            assert len(list(loader)) == 12
    assert not fetches(web)
    assert all(400_000 < bytes_on_disk(each) < 700_000 for each in (own, cache))
