"""What users write for their shards, and the sizes recorded beside them."""

import json
import os
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from flamingo_data import get_dataset_size
from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.patterns import expand_shards
from tests.support.checksums import read_keys
from tests.support.shards import write_tar

FILES = ["a/00.tar", "a/01.tar", "a/02.tar.gz", "a/deep/03.tar", "b/00.tar", "odd [1] {x,y}/00.tar"]
LITTER = ["a/00.parquet", "a/._00.tar", "a/.04.tar.partial"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    for name in FILES + LITTER:
        write_tar(tmp_path / name, [(f"{FILES.index(name) if name in FILES else 'litter'}.txt", "text")])
    monkeypatch.chdir(tmp_path)
    for name, value in {"HOME": tmp_path, "DATA": tmp_path / "a", "WDS_PART": "b", "PART": "a"}.items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize(
    ("shards", "files"),
    [
        ("a/00.tar", [0]),
        ("./a/{00..01}.tar", [0, 1]),
        ("b/../a/{01..00}.tar", [1, 0]),
        ("{a,b}/00.tar", [0, 4]),
        ("a/{{00..01}.tar,02.tar.gz}", [0, 1, 2]),
        ("b/00.tar::a/{00..01}.tar", [4, 0, 1]),
        (" b/00.tar :: a/00.tar ::\r\n", [4, 0]),
        ("a/00.tar::a/00.tar", [0, 0]),
        (["b/00.tar", Path("a/01.tar"), "a/deep::a/00.tar"], [4, 1, 3, 0]),
        (("b", "pipe:cat a/{00..01}.tar"), [4, 0, 1]),
        ("a", [0, 1, 2]),
        ("a/", [0, 1, 2]),
        (Path("a"), [0, 1, 2]),
        ("a/*", [0, 1, 2]),
        ("a/*.tar", [0, 1]),
        ("a/0[1-9].tar", [1]),
        ("{b,a}/0?.tar", [4, 0, 1]),
        ("a/**/*.tar", [0, 1, 3]),
        ("odd [1] {x,y}", [5]),
        ("odd [1] {x,y}/00.tar", [5]),
        ("odd*/*.tar", [5]),
        ("~/a/{00..01}.tar", [0, 1]),
        ("${DATA}/{00..01}.tar", [0, 1]),
        ("${PART}/00.tar", [4]),
        ("pipe:cat ${DATA}/{00..01}.tar", [0, 1]),
        ("file:a/{00..01}.tar", [0, 1]),
        ("file://${DATA}/{00..01}.tar", [0, 1]),
    ],
    ids=str,
)
def test_patterns(shards, files):
    keys, stats = read_keys(shards)
    assert (keys, stats["shard_errors"]) == ([str(number) for number in files], {})


def test_a_relative_pattern_outlives_a_change_of_folder(tmp_path):
    assert expand_shards("a/{00..01}.tar::b", Limits()) == [str(tmp_path / FILES[number]) for number in (0, 1, 4)]


@pytest.mark.parametrize(
    ("pattern", "locations"),
    [
        ("/d/{08..12..2}.tar", ["/d/08.tar", "/d/10.tar", "/d/12.tar"]),
        ("https://h/{0..1}.tar?a=*&b=[c]", ["https://h/0.tar?a=*&b=[c]", "https://h/1.tar?a=*&b=[c]"]),
        ("http://[::1]:80/0.tar::/d/1.tar", ["http://[::1]:80/0.tar", "/d/1.tar"]),
        ("s3://b/{0..1}.tar", ["s3://b/0.tar", "s3://b/1.tar"]),
        ("pipe:aws s3 cp s3://b/{0..1}.tar -", ["pipe:aws s3 cp s3://b/0.tar -", "pipe:aws s3 cp s3://b/1.tar -"]),
    ],
)
def test_ranges_are_expanded_without_asking_a_store(pattern, locations):
    assert expand_shards(pattern, Limits()) == locations


@pytest.mark.parametrize(
    ("shards", "message"),
    [
        ("", "No shards were given"),
        ([], "No shards were given"),
        (None, "not a NoneType"),
        ([["a"]], "not a list"),
        (b"a", "not a bytes"),
        ("a/{00..01.tar", "do not pair up"),
        ("a/{00-01}.tar", r"Write it as \{00\.\.01\}"),
        ("a/{00...01}.tar", r"Write it as \{00\.\.01\}"),
        ("pipe:cat a/{00 .. 01}.tar", r"Write it as \{00\.\.01\}"),
        ("a/*.zip", "holds no .tar"),
        (".", r"for shards in subfolders write 'folder/\*\*/\*\.tar'"),
        ("${NOWHERE}/00.tar", "neither NOWHERE nor WDS_NOWHERE is set"),
        ("http://127.0.0.1/*.tar", "cannot be listed"),
        ("http://127.0.0.1/shards/*", "cannot be listed"),
    ],
    ids=str,
)
def test_mistakes(shards, message):
    with pytest.raises(ConfigError, match=message):
        get_dataset_size(shards)


@given(st.text("019", min_size=1, max_size=3), st.text("019", min_size=1, max_size=3))
def test_a_range_means_what_it_means_to_webdataset(first, last):
    pattern = f"/d/{{{first}..{last}}}.tar"
    assert expand_shards(pattern, Limits()) == list(braceexpand(pattern))


@pytest.mark.parametrize("name", ["{}.wds", "{}/0.tar"])
def test_a_long_range_of_files_without_a_tar_suffix_or_of_folders(tmp_path, name):
    paths = [tmp_path / "many" / name.format(number) for number in range(1001)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    pattern = "many/" + name.format("{0..1000}").removesuffix("/0.tar")
    assert expand_shards(pattern, Limits()) == list(map(str, paths))


def test_what_is_no_file_is_counted_and_does_not_block():
    os.mkfifo("fifo.tar")
    os.mkdir("folder.tar")
    os.symlink("nowhere", "link.tar")
    keys, stats = read_keys("{fifo,folder,link,gone,nul\0,a/00}.tar")
    assert (keys, stats["shard_errors"]) == (["0"], {"damaged": 2, "missing": 3})


def record(files):
    for name, value in files.items():
        Path(name).write_bytes(value if isinstance(value, bytes) else json.dumps(value).encode())


SIZES = {"00.tar": 10, "01.tar": 20, "02.tar.gz": 40}
SPLIT = {"splits": {"train": {"filenames": ["00.tar", "01.tar"], "num_samples": 30}}}
STATS = {f"a/0{n}_stats.json": {"count": 100, "successes": 2**n} for n in range(3)}


@pytest.mark.parametrize(
    ("files", "shards", "size"),
    [
        ({}, "a", (None, 3)),
        ({"a/sizes.json": SIZES}, "a", (70, 3)),
        ({"a/sizes.json": SIZES}, "a/{01..05}.tar", (20, 5)),
        ({"a/sizes.json": SIZES}, "a/deep", (None, 1)),
        ({"a/sizes.json": SIZES}, "a::b", (None, 4)),
        ({"a/sizes.json": SIZES, "b/sizes.json": {"00.tar": 5}}, "{a,b}/00.tar", (15, 2)),
        ({"a/sizes.json": SIZES}, "pipe:cat a/{00..01}.tar", (None, 2)),
        ({"a/sizes.json": {"00.tar": "10", "01.tar": 20.0}}, "a/{00..01}.tar", (30, 2)),
        ({"a/sizes.json": {"00.tar": 10, "01.tar": 20}}, "a", (None, 3)),
        ({"a/sizes.json": {"00.tar": 10}, "a/__len__": 9}, "a", (9, 3)),
        ({"a/__len__": 9}, "a/{00..01}.tar", (None, 2)),
        ({"a/__len__": 9}, "a::a/00.tar", (None, 4)),
        ({"b/__len__": 9}, "b/{00..05}.tar", (9, 6)),
        ({"odd [1] {x,y}/__len__": 9}, "odd [1] {x,y}", (9, 1)),
        ({"a/00_stats.json": {"successes": 5}}, "a", (None, 3)),
        ({"a/_info.json": SPLIT}, "a/{00..01}.tar", (30, 2)),
        ({"a/_info.json": SPLIT}, "a/00.tar", (None, 1)),
        ({"a/_info.json": SPLIT}, "a/{00.tar,01.tar,02.tar.gz}", (None, 3)),
        ({"a/sizes.json": json.dumps(SIZES, indent=1).replace("\n", "\r\n").encode("utf-16")}, "a", (70, 3)),
        ({"a/sizes.json": SIZES, "a/__len__": 9, **STATS}, "a", (70, 3)),
        ({"a/sizes.json": {"other.tar": 1}, "a/__len__": 9, **STATS}, "a", (9, 3)),
        ({"a/__len__": "12\r\n".encode("utf-8-sig")}, "a", (12, 3)),
        (STATS, "a", (7, 3)),
        (STATS, "a/{01..05}.tar", (6, 5)),
    ],
)
def test_sizes(files, shards, size):
    record(files)
    assert get_dataset_size(shards) == size


@pytest.mark.parametrize(
    "files",
    [
        {"a/sizes.json": b""},
        {"a/sizes.json": b"[" * 100_000},
        {"a/sizes.json": [10, 20]},
        {"a/sizes.json": {"00.tar": -1}},
        {"a/sizes.json": {"00.tar": 1.5}},
        {"a/__len__": b"__import__('os').mkdir('ran')"},
        {"a/00_stats.json": {"successes": None}},
    ],
)
def test_a_broken_record_of_sizes_is_an_error_that_names_it(files):
    record(files)
    with pytest.raises(ConfigError, match=f"{next(iter(files))} .*--write-sizes"):
        get_dataset_size("a")
    assert not os.path.exists("ran")
