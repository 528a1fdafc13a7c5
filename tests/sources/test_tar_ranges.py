"""Ranges that tile a shard give each of its records once."""

import random
import tarfile

import pytest

from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.source import TarSource
from flamingo_data.stores.streams import ReadContext
from tests.sources.test_tar import DIALECTS, by_tarfile, flat
from tests.support import servers
from tests.support.shards import tar_bytes, write_tar


@pytest.fixture
def web(tmp_path):
    server = servers.Server(servers.files(tmp_path))
    yield server.url
    server.stop()


def archive(rng):
    dialect, members = rng.choice(DIALECTS), []
    folder = rng.choice(["", "é/", "f" * 90 + "/" + "k" * 60])
    for number in range(rng.randint(1, 25)):
        key = f"{folder}{number - (rng.random() < 0.1)}"
        for suffix in rng.sample(["jpg", "txt", "json"], rng.randint(1, 3)):
            size, nested = rng.choice([0, 30, 512, 3000, 20_000]), tar_bytes([("in.a", "x"), ("ner.b", "y")], dialect)
            members.append((f"{key}.{suffix}", rng.choices([rng.randbytes(size), bytes(size), nested], [20, 6, 1])[0]))
        members += rng.choice([[], [], [("folder/", b"")], [("README", b"text")]])
    return tar_bytes(members, dialect)


def scanned(location, cuts, reading=None):
    shards, reading, records, faults = TarSource([str(location)]), reading or ReadContext(), [], []
    edges = [0, *sorted(cuts), shards.size(0, reading)]
    for start, end in zip(edges, edges[1:]):
        try:
            records.extend(shards.scan(0, start, end, reading))
        except ShardError as error:
            faults.append(error.reason)
    return records, faults


@pytest.mark.parametrize("remote", [False, True])
def test_ranges_partition_any_archive(tmp_path, web, remote):
    path = tmp_path / "0.tar"
    for seed in range(15 if remote else 200):
        rng = random.Random(seed)
        data = b"".join(archive(rng) for _ in range(rng.choice([1, 1, 2])))
        path.write_bytes(data)
        cuts = rng.sample(range(1, len(data)), rng.choice([1, 5, 30]))
        records, faults = scanned(f"{web}/0.tar" if remote else path, cuts)
        assert not set(faults) - {"unsorted"}
        assert flat((record.key, record.read()) for record in records) == by_tarfile(data), seed
        whole, _ = scanned(path, [])
        assert [record.offset for record in records] == [record.offset for record in whole]


def test_a_cut_is_reported_by_one_range(tmp_path):
    data = tar_bytes([(f"{n}.bin", bytes([n]) * 9000) for n in range(30)], tarfile.GNU_FORMAT)
    for length in range(20_000, 290_000, 9973):
        (tmp_path / "0.tar").write_bytes(data[:length])
        records, faults = scanned(tmp_path / "0.tar", range(7000, length, 7000))
        assert faults == ["damaged"]
        assert [record.key for record in records] == [record.key for record in scanned(tmp_path / "0.tar", [])[0]]


def test_a_large_member_that_looks_like_the_shard_is_refused(tmp_path):
    members = [(f"{n}.bin", bytes([1]) * 9000) for n in range(40)]
    shard = write_tar(tmp_path / "0.tar", [*members[:5], ("nested.bin", tar_bytes(members)), *members[5:]])
    with pytest.raises(ConfigError, match=r"0\.tar.*shuffle: shards"):
        scanned(shard, [100_000, 200_000])


@pytest.mark.parametrize(("suffixes", "samples"), [(["jpg", "txt"], 4), (["json"], 10)])
def test_little_is_fetched_twice(tmp_path, web, suffixes, samples):
    rng, reading = random.Random(0), ReadContext()
    sizes = [
        (f"{n}.{suffix}", 50 if suffix == "txt" else rng.randint(30_000, 50_000))
        for n in range(80)
        for suffix in suffixes
    ]
    write_tar(tmp_path / "0.tar", [(name, rng.randbytes(size)) for name, size in sizes])
    size = (tmp_path / "0.tar").stat().st_size
    cuts = range(samples * 41_500, size, samples * 41_500)
    assert len(scanned(f"{web}/0.tar", cuts, reading)[0]) == 80
    print(reading.bytes_fetched / size, reading.requests / (len(cuts) + 1))
    assert reading.bytes_fetched <= 1.2 * size
    assert reading.requests <= 3 * (len(cuts) + 1) + 4
