"""Our tar reader against `tarfile` and webdataset, on archives from `tarfile` and from GNU tar."""

import gzip
import hashlib
import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from webdataset.tariterators import group_by_keys, tar_file_iterator

from flamingo_data.errors import ShardError
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from tests.support.shards import tar_bytes

DIALECTS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
needs_gnu_tar = pytest.mark.skipif("GNU" not in subprocess.getoutput("tar --version"), reason="needs GNU tar")

words = st.text("abXY01 -=é猫", min_size=1, max_size=12) | st.sampled_from(["k" * 94, "k" * 96, "path=", "9 size=1"])
folders = st.lists(words | st.sampled_from([".", "v1.2", "f" * 60]), max_size=3)
keys = st.builds(lambda parts, name: "/".join([*parts, name]), folders, words)
suffixes = st.lists(st.sampled_from(["jpg", "TXT", "json", "seg.png", "x"]), min_size=1, max_size=4, unique=True)
# Around the block size, and the sizes in which files and streams are read.
sizes = st.integers(0, 600) | st.sampled_from([511, 512, 513, 1024, 7168, 7680, 8192, 8193, 64512, 65536, 70_001])
fillings = st.sampled_from(["random", "zeros", "tar"])


def content(size, filling):
    nested = tar_bytes([("inner.txt", "not a sample")])
    return {"random": hashlib.shake_128(b"%d" % size).digest(size), "zeros": bytes(size), "tar": nested[:size]}[filling]


@st.composite
def samples(draw):
    return [
        (key, {suffix: content(draw(sizes), draw(fillings)) for suffix in draw(suffixes)})
        for key in draw(st.lists(keys, min_size=1, max_size=6, unique=True))
    ]


@st.composite
def archives(draw):
    out, dialect = io.BytesIO(), draw(st.sampled_from(DIALECTS))
    comment = draw(st.sampled_from([{}, {"comment": "a global header"}]))
    with tarfile.open(fileobj=out, mode="w", format=dialect, pax_headers=comment) as archive:
        for number, (key, members) in enumerate(draw(samples())):
            try:
                tarfile.TarInfo(f"{key}.{max(members, key=len)}").tobuf(dialect)
            except ValueError:  # Too long for ustar.
                key = f"short{number}"
            for suffix, data in members.items():
                info = tarfile.TarInfo(f"{key}.{suffix}")
                info.size, info.mtime = len(data), draw(st.sampled_from([0, 1.5]))
                info.pax_headers = draw(
                    st.sampled_from([{}, {"size": str(len(data))}, {"comment": "x\n12 path=a.b\n"}])
                )
                archive.addfile(info, io.BytesIO(data))
            if name := draw(st.sampled_from([None, "folder.d/", "README", "__meta__/a.json"])):
                info = tarfile.TarInfo(name)
                info.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
                archive.addfile(info, io.BytesIO())
    return out.getvalue()


def records(location, offset=0):
    return list(TarSource([str(location)]).read(0, offset, ReadContext()))


def ours(location, offset=0):
    return [(record.key, record.read()) for record in records(location, offset)]


def flat(samples):
    return [(f"{key}.{suffix}".lower(), data) for key, members in samples for suffix, data in members.items()]


def by_tarfile(data):
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as archive:
        members = [m for m in archive if m.isreg() and not m.name.startswith(("README", "__meta__"))]
        return [(member.name.lower(), archive.extractfile(member).read()) for member in members]


def by_webdataset(data):
    files = ({**file, "__url__": ""} for file in tar_file_iterator(io.BytesIO(data)))
    return [
        (sample["__key__"], {name: value for name, value in sample.items() if not name.startswith("__")})
        for sample in group_by_keys(files)
    ]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tar") / "shard.tar"


def check(path, data):
    """Members as `tarfile` sees them, and the same samples from every record's offset."""
    for stored in (gzip.compress(data, 1), data):
        path.write_bytes(stored)
        read = ours(path)
        assert flat(read) == by_tarfile(data)
        for index, record in enumerate(records(path)):
            assert ours(path, record.offset) == read[index:]
    return read


@pytest.mark.slow
@settings(max_examples=80)
@given(archives())
def test_agrees_with_tarfile_and_webdataset_from_any_offset(path, data):
    assert check(path, data) == by_webdataset(data)


@settings(max_examples=15)
@given(archives())
def test_a_pipe_reads_like_a_file(path, data):
    path.write_bytes(data)
    for record in records(path)[::2]:
        assert ours(f"pipe:cat {path}", record.offset) == ours(path, record.offset)


def test_joined_archives_and_joined_gzip_files_are_one_shard(path):
    parts = [tar_bytes([(f"{n}.txt", "a" * 700 * n)], dialect) for n, dialect in enumerate(DIALECTS)]
    read = check(path, b"".join(parts))
    path.write_bytes(b"".join(gzip.compress(part) + bytes(n) for n, part in enumerate(parts)))
    assert ours(path) == read


@needs_gnu_tar
@pytest.mark.parametrize("options", ["-Hgnu", "-Holdgnu", "-Hposix", "-Hustar", "-Hv7", "-b1", "-b2048", "-Vset.1"])
@settings(max_examples=6)
@given(written=samples())
def test_reads_what_gnu_tar_writes(tmp_path_factory, path, options, written):
    folder = tmp_path_factory.mktemp("files")
    short = options in ("-Hustar", "-Hv7")
    written = [(f"{n}/{key[-20:].strip('/') if short else key}", members) for n, (key, members) in enumerate(written)]
    names = [f"{key}.{suffix}" for key, members in written for suffix in members]
    for name, (_, data) in zip(names, flat(written)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    data = subprocess.check_output(["tar", "-cf", "-", options, *names], cwd=folder)
    assert flat(check(path, data)) == flat(written)


@needs_gnu_tar
@pytest.mark.parametrize("options", [["-Hgnu"], ["-Hposix"], ["-Hposix", "--sparse-version=0.1"]])
def test_a_sparse_member_costs_only_its_own_sample(tmp_path, path, options):
    for name in ("0.txt", "1.txt", "2.txt"):
        (tmp_path / name).write_text(name)
    with open(tmp_path / "1.bin", "wb") as file:
        for island in range(40):
            os.pwrite(file.fileno(), b"data", island * 65536)
    if (tmp_path / "1.bin").stat().st_blocks * 512 > 39 * 65536:
        pytest.skip("the file system has no holes")
    subprocess.check_call(["tar", "-cSf", path, *options, "0.txt", "1.bin", "1.txt", "2.txt"], cwd=tmp_path)
    problems = [(record.key, record.problem and record.problem.reason) for record in records(path)]
    assert problems == [("0", None), ("1", "unsupported_member"), ("2", None)]


def rewritten(header, start, field, signed=False):
    header = bytearray(header[:512])
    header[start : start + len(field)], header[148:156] = field, b" " * 8
    header[148:156] = b"%06o\0 " % sum(byte - 256 if signed and byte > 127 else byte for byte in header)
    return bytes(header)


@pytest.mark.parametrize(
    "size", [b"\x80" + (5).to_bytes(11, "big"), b"          5 ", b"000000000005", b"5\0garbage!!!"]
)
@pytest.mark.parametrize("signed", [False, True])
def test_numbers_as_other_programs_write_them(path, size, signed):
    data = tar_bytes([("é.txt", "hello")], tarfile.GNU_FORMAT)
    assert check(path, rewritten(data, 124, size, signed) + data[512:]) == [("é", {"txt": b"hello"})]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_cut_anywhere_is_reported_and_keeps_the_whole_samples(path, dialect):
    members = [(f"{'é' * 40}/{'k' * 60}{n}.bin", content(700, "random")) for n in range(3)]
    data = tar_bytes(members, dialect)
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        ends = [member.offset_data + member.size for member in archive]
    for length in [*range(0, ends[-1], 97), *ends]:
        path.write_bytes(data[:length])
        kept = []
        with pytest.raises(ShardError):
            kept.extend(TarSource([str(path)]).read(0, 0, ReadContext()))
        whole = [(record.key, record.read()) for record in kept if not record.problem]
        assert flat(whole) == members[: sum(end <= length for end in ends)]
