"""Ranges that tile a shard give each of its records once."""

import io
import pickle
import random
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.tar import ranges as tar_ranges
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from tests.sources.test_tar import DIALECTS, by_tarfile, flat, rewritten
from tests.support import servers
from tests.support.commands import put
from tests.support.shards import tar_bytes, write_tar

V7 = "v7"


@pytest.fixture
def web(tmp_path):
    server = servers.Server(servers.files(tmp_path))
    yield server.url
    server.stop()


@pytest.fixture(params=["walked", "searched", "remote"])
def location(request, tmp_path, monkeypatch):
    """Of `0.tar`, for each way into it. Files too large to walk are searched."""
    if request.param == "searched":
        monkeypatch.setattr(tar_ranges, "_WALKED_MEMBERS", 0)
        monkeypatch.setattr(tar_ranges, "_WALKED_MEMBERS_OF_A_SHARD", 0)
    return f"{request.getfixturevalue('web') if request.param == 'remote' else tmp_path}/0.tar"


def packed(members, dialect, rng):
    """A member whose content is text is a link."""
    out = io.BytesIO()
    for name, data in members:
        info, is_link = tarfile.TarInfo(name), isinstance(data, str)
        info.type = tarfile.DIRTYPE if name.endswith("/") else rng.choice([b"1", b"2"]) if is_link else tarfile.REGTYPE
        info.linkname, data = (data, b"") if is_link else ("", data)
        info.size, info.mtime = len(data), rng.choice([0, 1.5, 1.5])
        header = info.tobuf(tarfile.USTAR_FORMAT if dialect == V7 else dialect)
        out.write(rewritten(header, 257, bytes(255)) if dialect == V7 else header)
        out.write(data + bytes(-len(data) % 512))
    return out.getvalue() + bytes(rng.choice([1024, 1024 + -(out.tell() + 1024) % 10240]))


def archive(rng):
    dialect, members = rng.choice([*DIALECTS, V7]), []
    folder = rng.choice(["", "é/", "v1.2/" if dialect == V7 else "f" * 90 + "/" + "k" * 60])
    target = "t" * (150 if dialect in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT) else 9)
    sizes = rng.choice([[0, 30, 512, 3000], [0, 30, 512, 3000, 20_000], [30, 20_000, 40_000]])
    for number in range(rng.randint(1, 40)):
        key = f"{folder}{number - (rng.random() < 0.2)}"
        for suffix in rng.sample(["jpg", "txt", "json"], rng.randint(1, 3)):
            size, inner = rng.choice(sizes), [(f"in{n}.jpg", b"x" * rng.choice([1, 9000])) for n in range(3)]
            contents = [rng.randbytes(size), bytes(size), packed(inner, dialect, rng), target]
            members.append((f"{key}.{suffix}", rng.choices(contents, [30, 8, 1, 2])[0]))
        members += rng.choice([[], [], [("folder/", b"")], [("README", b"text")]])
    return packed(members, dialect, rng)


def scanned(location, cuts, reading=None, rng=None):
    """The ranges are read in any order, and their records put back in the shard's."""
    shards, reading, found, faults = TarSource([str(location)]), reading or ReadContext(), {}, []
    edges = [0, *sorted(cuts), shards.size(0, reading)]
    ranges = list(zip(edges, edges[1:]))
    for start, end in rng.sample(ranges, len(ranges)) if rng else ranges:
        try:
            found.setdefault(start, []).extend(shards.scan(0, start, end, reading))
        except ShardError as error:
            faults.append(error.reason)
    return [record for start in sorted(found) for record in found[start]], faults


def places(records):
    return [(record.key, record.offset, list(record.members)) for record in records]


def read_whole(path):
    records = []
    try:
        records.extend(TarSource([str(path)]).read(0, 0, ReadContext()))
    except ShardError as error:
        return records, error.reason
    return records, None


SEEDS = range(60)


@pytest.mark.slow
def test_ranges_partition_any_archive(tmp_path, location):
    for seed in SEEDS[:: 6 if location.startswith("http") else 1]:
        rng = random.Random(seed)
        data = b"".join(archive(rng) for _ in range(rng.choice([1, 1, 1, 2])))
        (tmp_path / "0.tar").write_bytes(data)
        cuts = rng.sample(range(1, len(data), rng.choice([1, 1, 32])), rng.choice([1, 5, 25]))
        records, faults = scanned(location, {cut - rng.choice([0, 1]) for cut in cuts} - {0}, rng=rng)
        assert not set(faults) - {"unsorted"}, seed
        assert flat((record.key, record.read()) for record in records) == by_tarfile(data), seed
        assert places(records) == places(read_whole(tmp_path / "0.tar")[0]), seed


def plain(count, size=9000):
    return [(f"{n}.bin", bytes([1 + n % 255]) * size) for n in range(count)]


def test_a_cut_is_reported_by_one_range(tmp_path, location):
    data = tar_bytes(plain(30), tarfile.GNU_FORMAT)
    for length in range(20_000, 290_000, 69_973 if location.startswith("http") else 9973):
        (tmp_path / "0.tar").write_bytes(data[:length])
        records, faults = scanned(location, range(17_000, length, 17_000))
        assert faults == ["damaged"]
        assert places(records) == places(read_whole(tmp_path / "0.tar")[0])


def test_a_corrupt_header_is_reported_once_and_nothing_repeats(tmp_path, location):
    members = plain(40)
    for broken in range(0, 40, 13 if location.startswith("http") else 1):
        data = bytearray(tar_bytes(members, tarfile.GNU_FORMAT))
        data[broken * 9728 + 1] ^= 1
        (tmp_path / "0.tar").write_bytes(data)
        records, faults = scanned(location, range(31_000, len(data), 31_000))
        found = flat((record.key, record.read()) for record in records)
        assert faults == ["damaged"]
        assert found[:broken] == members[:broken]
        assert found == [member for member in members if member in found]


@pytest.mark.parametrize("place", [0, 5, 40])
@pytest.mark.parametrize("inner", [plain(3), plain(2, 200_000), plain(100)], ids=["small", "few", "large"])
def test_a_member_that_looks_like_the_shard_is_never_taken_for_it(request, tmp_path, location, inner, place):
    members = plain(40)
    members.insert(place, ("nested.bin", tar_bytes([(f"inner{name}", data) for name, data in inner])))
    write_tar(tmp_path / "0.tar", members)
    cuts = [place * 9728 + 5000, place * 9728 + 15_000]
    # Neither the shard's first sample nor the headers near a cut show these, and a walk would cost too much.
    if (len(inner), place) in [(100, 5), (100, 40), (2, 40)] and "walked" not in request.node.name:
        with pytest.raises(ConfigError, match=r"0\.tar.*shuffle: shards"):
            scanned(location, cuts)
    else:
        records, faults = scanned(location, cuts, rng=random.Random(0))
        assert (flat((record.key, record.read()) for record in records), faults) == (members, [])


def test_any_range_reports_members_that_lie_apart(tmp_path, location):
    write_tar(tmp_path / "0.tar", [*plain(30), ("25.txt", "late"), ("30.bin", "last")])
    assert scanned(location, [100_000, 200_000])[1] == ["unsorted"]


def test_threads_and_copies_agree(tmp_path):
    shards = TarSource([write_tar(tmp_path / "0.tar", plain(300))])
    starts = random.Random(0).sample(range(0, shards.size(0, ReadContext()), 100_000), 30)
    for source in (shards, pickle.loads(pickle.dumps(shards))):
        with ThreadPoolExecutor(4) as pool:
            parts = pool.map(lambda at, source=source: list(source.scan(0, at, at + 100_000, ReadContext())), starts)
            assert sorted(int(record.key) for part in parts for record in part) == list(range(300))


@pytest.mark.slow
@pytest.mark.parametrize("suffixes", ["jpg txt", "json txt jpg", "jpg"])
@pytest.mark.parametrize(("samples", "most_requests"), [(4, 5), (12, 3.8)])
def test_little_is_fetched_twice(tmp_path, web, suffixes, samples, most_requests):
    rng, reading = random.Random(0), ReadContext()
    names = [f"{n}.{suffix}" for n in range(120) for suffix in suffixes.split()]
    members = [(name, rng.randbytes(rng.randint(60_000, 140_000) if "jpg" in name else 200)) for name in names]
    write_tar(tmp_path / "0.tar", members)
    size = (tmp_path / "0.tar").stat().st_size
    cuts = range(samples * size // 120, size - 120, samples * size // 120)
    assert len(scanned(f"{web}/0.tar", cuts, reading)[0]) == 120
    assert reading.bytes_fetched <= 1.2 * size
    assert reading.requests <= most_requests * (len(cuts) + 1)


def test_a_new_shard_costs_one_request_and_few_are_remembered(tmp_path, web, monkeypatch):
    monkeypatch.setattr(tar_ranges, "_REMEMBERED_SHARDS", 8)
    write_tar(tmp_path / "0.tar", plain(3, 50_000))
    shards, reading = TarSource([f"{web}/0.tar?{n}" for n in range(1600)]), ReadContext()
    shards.size(0, reading)
    before = reading.requests
    assert {shards.size(n, reading) for n in range(1, 8)} == {(tmp_path / "0.tar").stat().st_size}
    assert reading.requests - before == 7
    remembered = len(pickle.dumps(shards))
    for n in range(8, 40):
        shards.size(n, reading)
    assert len(pickle.dumps(shards)) < remembered + 512


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("{}.jpg", "frame{}.jpg"),
        pytest.param("{:05d}.jpg", "{:09d}.jpg", marks=pytest.mark.slow),
        pytest.param("007{:04d}.jpg", "{:07d}.jpg", marks=pytest.mark.slow),
        pytest.param("{}.jpg {}.txt", "{}.jpg", marks=pytest.mark.slow),
    ],
)
def test_no_rank_delivers_what_lies_inside_a_member(tmp_path, location, outer, inner):
    """Each range has a source of its own, as on a rank that has read nothing else."""
    frames = tar_bytes([(inner.format(n), b"inside" * 1500) for n in range(60)])
    members = [(name, b"own" * 3000) for n in range(60) for name in outer.format(n, n).split()]
    members.insert(len(members) // 2, (members[len(members) // 2][0].replace("jpg", "tar"), frames))
    members.append((members[-1][0].partition(".")[0] + ".tar", frames))
    size, found = write_tar(tmp_path / "0.tar", members) and (tmp_path / "0.tar").stat().st_size, []
    for start in range(0, size, 130_000):
        with suppress(ConfigError):
            for record in TarSource([location]).scan(0, start, start + 130_000, ReadContext()):
                found += record.read().values()
    assert b"own" * 3000 in found
    assert b"inside" * 1500 not in found


@pytest.mark.parametrize(("keys", "most"), [("hashes", 0.35), ("classes", 1.0)])
def test_keys_that_vary_by_nature_cost_at_most_one_walk(tmp_path, web, keys, most):
    rng, reading = random.Random(0), ReadContext()
    names = [rng.randbytes(8).hex() if keys == "hashes" else f"{'abcdefgh'[n // 50]}_{n}" for n in range(400)]
    write_tar(tmp_path / "0.tar", [(f"{name}.jpg", b"x" * 9000) for name in names])
    shards, size = TarSource([f"{web}/0.tar?{n}" for n in range(4)]), (tmp_path / "0.tar").stat().st_size
    for shard in range(4):
        assert len(list(shards.scan(shard, size // 2, size // 2 + 10 * 9728, reading))) == 10
    assert reading.bytes_fetched < most * size


@pytest.mark.parametrize("writer", ["bsdtar", "imitation"])
def test_a_path_that_is_shortened_without_a_trace_is_read_whole(tmp_path, location, writer):
    """Where a path does not fit, bsdtar leaves just the file's name in the header that follows the PAX header."""
    members = [("/".join(["d" * 200] * 14) + f"/{n:03d}.jpg", b"x" * 9000) for n in range(24)]
    if writer == "imitation":
        data = bytearray(tar_bytes(members))
        for member in tarfile.TarFile(fileobj=io.BytesIO(data)).getmembers():
            header = slice(member.offset_data - 512, member.offset_data)
            data[header] = rewritten(bytes(data[header]), 0, member.name[-7:].encode().ljust(100, b"\0"))
        (tmp_path / "0.tar").write_bytes(data)
    elif shutil.which("bsdtar"):
        for name, content in members:
            put(tmp_path / name, content)
        subprocess.run(["bsdtar", "-cf", "0.tar", *dict(members)], cwd=tmp_path, check=True)
    else:
        pytest.skip("needs bsdtar, from libarchive-tools")
    with tarfile.open(tmp_path / "0.tar") as tar:
        cuts = [member.offset_data - 512 * (1 + n % 8) for n, member in enumerate(tar)][1:]
    records, faults = scanned(location, cuts, rng=random.Random(0))
    assert (flat((record.key, record.read()) for record in records), faults) == (members, [])
