"""Lists and tables: every way to save one, and one index on a machine whatever happens."""

import gzip
import hashlib
import json
import multiprocessing
import os
import random
import re
import signal
import uuid
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.curation import index_cache
from flamingo_data.curation.index_cache import SideFiles
from flamingo_data.curation.side_files import Wanted
from flamingo_data.errors import ConfigError
from tests.curation.test_curation import curated, table
from tests.support import servers
from tests.support.commands import put
from tests.support.shards import write_tar

FORK = multiprocessing.get_context("fork")


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    """As `tar -C folder .` and img2dataset name their members."""
    members = [(f"./{n:05d}.txt", "text") for n in range(6)]
    return write_tar(tmp_path_factory.mktemp("listed") / "0.tar", members)


def index_of(location, columns=None, storage_options=None):
    return SideFiles([str(location)], Wanted(("key", "__key__"), columns), Limits(), storage_options).index()


def saved(path, array):
    np.save(path, array)
    return path


WAYS = {
    "text": lambda at: put(at / "a.txt", "00000\n00003\n"),
    "windows": lambda at: put(at / "a [1].txt", "\ufeff00000 \r\n\r\n./00003"),
    "comments": lambda at: put(at / "a.txt", "# Takedowns\n00000  # asked for\n# 00001\n00003\t#12\n"),
    "a file's name": lambda at: put(at / "a.txt", "00000.jpg\n00003\n"),
    "files' names": lambda at: put(at / "a.txt", "00000.jpg\n00003.txt\n"),
    "joined files": lambda at: put(at / "a.txt", "\ufeff00000\n\ufeff00003\n"),
    "titled csv": lambda at: put(at / "a.csv", "Takedowns, May\n\nkey\n00000\n00003\n"),
    "utf-16": lambda at: put(at / "a.txt", "00000\r\n00003\r\n".encode("utf-16")),
    "gzip": lambda at: put(at / "a.txt.gz", gzip.compress(b"00003\n00000\n00003\n")),
    "csv": lambda at: put(at / "a.csv", "why,Key\nx,00000\ny,00003\nz,\n"),
    "jsonl": lambda at: put(at / "a.jsonl", '{"key": 0}\n{"key": 3}\n'),
    "parquet": lambda at: table(at / "a.parquet", anything=["00000", None, "00003"]),
    "parquet of pandas": lambda at: {"file": table(at / "a.parquet", id=[0.0, None, 3.0], x=[1, 2, 3]), "column": "id"},
    "numbers": lambda at: saved(at / "a.npy", np.array([3, 0])),
    "texts": lambda at: saved(at / "a.npy", np.array(["00003", "00000"])),
    "several": lambda at: [put(at / "a.txt", "00000"), saved(at / "b.npy", [3]), put(at / "none.txt", "")],
    "glob": lambda at: [put(at / "a.txt", "00000"), put(at / "b.txt", "00003")] and f"{at}/*.txt",
    "braces": lambda at: [put(at / "0.txt", "00000"), put(at / "1.txt", "00003")] and f"{at}/{{0..1}}.txt",
    "folder of several formats": lambda at: (
        [table(at / "a.parquet", key=["00000"]), put(at / "new/b.txt", "00003"), put(at / "README.md", "Takedowns")]
        and at
    ),
    "folder": lambda at: [table(at / f"{n}.parquet", key=[n]) for n in (0, 3)] and at,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_list_reads_however_it_was_saved(shard, tmp_path, way):
    (folder := tmp_path / "lists").mkdir()
    assert sorted(curated(shard, exclude=WAYS[way](folder))[0]) == [1, 2, 4, 5]


def test_a_folder_of_lists_may_be_in_a_store(shard, tmp_path):
    store = pytest.importorskip("fsspec").filesystem("memory")
    store.pipe({f"/{tmp_path.name}/a.txt": b"00000", f"/{tmp_path.name}/new/b.csv": b"key\n00003\n"})
    assert sorted(curated(shard, exclude=f"memory://{tmp_path.name}/")[0]) == [1, 2, 4, 5]


def md5(number):
    return hashlib.md5(b"%d" % number).hexdigest()


def with_ids(folder, ids):
    return put(
        folder / "rows.jsonl", "".join(json.dumps({"key": n, "u": u, "text": "a"}) + "\n" for n, u in enumerate(ids))
    )


@pytest.mark.parametrize(
    ("make_id", "unlike", "absent"),
    [
        ("{:05d}".format, ["3", "0/00003", "00003,takedown", '"00003"', "photo", "00003 00004", md5(3)], "99999"),
        (str, ["00003", "3.0", "3.jpg", "id", md5(3)], "1234567"),
        (md5, ["3", md5(3).upper(), md5(3)[:16], str(uuid.UUID(md5(3))), f"b'{md5(3)}'"], md5(-1)),
        ("train/{}".format, ["3", "en/train/3", "train_3", "train/3.jpg"], "valid/123456"),
        (lambda n: f"https://a.org/{'b/' * n}c.jpg", ["3", md5(3), "a.org/c.jpg"], "http://b.com/x-y.png?z=1"),
    ],
)
def test_a_list_of_another_kind_of_key_stops_the_run(tmp_path, make_id, unlike, absent):
    def left(*keys, **options):
        files = [put(tmp_path / f"list{number}.txt", key) for number, key in enumerate(keys)]
        return len(curated(rows, exclude={"file": files, "field": "json[u]", **options})[0])

    rows = with_ids(tmp_path, map(make_id, range(30)))
    for key in unlike:
        with pytest.raises(ConfigError, match=f"list0.txt can match no sample.*{re.escape(repr(key))}"):
            left(key)
    with pytest.raises(ConfigError, match=r"list1\.txt can match no sample"):
        left(make_id(0), unlike[0])
    assert (left(absent), left(unlike[0], may_match_nothing=True), left(f"{make_id(25)}\n{unlike[0]}")) == (30, 30, 29)


def test_a_list_may_be_for_a_late_part_of_a_mixture(tmp_path):
    rows = with_ids(tmp_path, [*map("{:09d}".format, range(300)), *map("vg_{}".format, range(100))])
    listed = {"file": put(tmp_path / "a.txt", "vg_99"), "field": "json[u]"}
    assert curated(rows, {"skips_at_start": 20}, exclude=listed)[1] == {"excluded": 1}


@pytest.mark.parametrize(
    ("ids", "listed", "message"),
    [
        ([[1], [2]], np.array([1]), "a text or a whole number"),
        ([md5(1), md5(2)], np.array([1, 2]), "can match no sample"),
        ([md5(1), md5(2)], np.array([bytes.fromhex(md5(1))]), "can match no sample"),
    ],
)
def test_a_key_of_the_wrong_type_stops_the_run(tmp_path, ids, listed, message):
    with pytest.raises(ConfigError, match=message):
        curated(with_ids(tmp_path, ids), exclude={"file": saved(tmp_path / "a.npy", listed), "field": "json[u]"})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda at: {"include": put(at / "a.txt", "00001.txt")}, "has no suffix. Write '00001'"),
        (lambda at: {"exclude": put(at / "a.csv", "00001\n00002\n")}, "no column 'key'"),
        (lambda at: {"exclude": put(at / "a.txt", "\n")}, "holds no key"),
        (lambda at: {"exclude": put(at / "a.csv", "key\n")}, "holds no key"),
        (lambda at: {"exclude": put(at / "a.csv", "key,id\n,00001\n")}, "column of keys is empty"),
        (lambda at: {"exclude": table(at / "a.parquet", key=["https://a.org/1"], id=["00001"])}, "can match no sample"),
        (lambda at: {"exclude": f"{at}/*.txt"}, "There is no list"),
        (lambda at: {"join": {"table": table(at / "a.parquet", key=["1"]), "missing": "keep"}}, "can match no sample"),
        (lambda at: {"exclude": put(at / "a.bin", b"\xff\x00\x81")}, "no list of keys"),
        (lambda at: {"exclude": put(at / "a.parquet", b"PAR1 cut short")}, "not a whole Parquet file"),
        (lambda at: {"exclude": saved(at / "a.npy", [0.5])}, "holds float64"),
        (lambda at: {"exclude": saved(at / "a.npy", np.array([{}]))}, "Python objects"),
        (lambda at: {"exclude": table(at / "a.parquet", key=[[1]])}, "texts or whole numbers"),
        (lambda at: {"join": table(at / "a.parquet", key=[1, 2, 1], x=[1, 2, 3])}, "different rows for the key '1'"),
        (
            lambda at: {"join": table(at / "a.parquet", key=[1], text=["a"]), "members": {"txt": "join[txet]"}},
            "no column 'txet'. Did you mean 'text'",
        ),
    ],
)
def test_a_file_that_cannot_be_honoured_is_refused(shard, tmp_path, indexes, make, message):
    with pytest.raises(ConfigError, match=message):
        curated(shard, **make(tmp_path))
    assert not list(indexes.glob("*/partial"))


@pytest.mark.parametrize("count", [0, 1, 2, 65, 20_000])
def test_an_index_agrees_with_a_dict(tmp_path, count):
    rng = random.Random(count)
    rows = {f"é{rng.random()}": f"line\n{number}" for number in range(count)}
    keys = [*rows, *list(rows)[:9]]
    path = table(tmp_path / "a.parquet", key=keys, text=[rows[key] for key in keys])
    listed, joined = index_of(path), index_of(path, ("text",))
    for key, text in rows.items():
        assert listed.find(key.encode()) == b""
        assert joined.find(key.encode()) == b'{"text":"%s"}' % text.replace("\n", "\\n").encode()
    assert not any(index.find(b"%d" % n) is not None for n in range(2000) for index in (listed, joined))


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """How many indexes any process has begun."""
    log, write_index = tmp_path / "builds", index_cache.write_index

    def logged(*arguments, **options):
        with open(log, "a") as file:
            file.write(".")
        write_index(*arguments, **options)

    monkeypatch.setattr(index_cache, "write_index", logged)
    return lambda: len(log.read_text())


def finds_seven(path):
    return index_of(path).find(b"7") is not None


def test_ranks_that_race_make_one_index(tmp_path, builds):
    path = put(tmp_path / "a.txt", "\n".join(map(str, range(200_000))))
    with ProcessPoolExecutor(4, FORK) as ranks:
        assert all(ranks.map(finds_seven, [path] * 4))
    assert builds() == 1


def test_a_kill_in_mid_build_leaves_nothing_behind(tmp_path, indexes, monkeypatch):
    def die_after_one(*arguments):
        yield next(read_batches(*arguments))
        os.kill(os.getpid(), signal.SIGKILL)

    path, read_batches = put(tmp_path / "a.txt", "\n".join(map(str, range(300_000, 0, -1)))), index_cache.read_batches
    with monkeypatch.context() as patch:
        patch.setattr(index_cache, "read_batches", die_after_one)
        (victim := FORK.Process(target=finds_seven, args=[path])).start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    assert list(indexes.glob("*/partial/*"))
    assert finds_seven(path)
    assert sorted(path.name for path in indexes.glob("*/*/*")) == ["entries", "rows", "summary"]


def test_a_changed_file_is_indexed_again_and_a_running_job_keeps_its_own(tmp_path, indexes):
    old = index_of(path := put(tmp_path / "a.txt", "7"))
    assert not finds_seven(put(path, "88"))
    assert old.find(b"7") is not None
    del old
    assert finds_seven(put(path, "7\n9"))
    assert len(list(indexes.glob("*/*/summary"))) == 1


@pytest.mark.parametrize("has_versions", [True, False])
def test_a_file_in_a_store_is_indexed_once_for_each_version(tmp_path, builds, has_versions):
    def respond(request):
        status, headers, body = servers.files(tmp_path)(request)
        return status, {name: value for name, value in headers.items() if has_versions or name != "ETag"}, body

    server = servers.Server(respond)
    try:
        for key, count in [(7, 1), (7, 1), (8, 2)]:
            table(tmp_path / "a.parquet", key=[key])
            assert (finds_seven(f"{server.url}/a.parquet?signature=x"), builds()) == (key == 7, count)
        with pytest.raises(ConfigError, match=r"Cannot read .*absent\.txt: HTTP 404"):
            index_of(f"{server.url}/absent.txt")
    finally:
        server.stop()


@pytest.mark.servers
def test_a_table_in_parts_on_s3(shard, tmp_path, builds):
    (tmp_path / "bucket" / "new").mkdir(parents=True)
    for number in (1, 4):
        table(tmp_path / "bucket" / "new" / f"{number}.parquet", key=[number], text=[f"new {number}"])
    s3 = servers.S3(tmp_path)
    front = servers.Server(s3.forward)
    options = {"endpoint_url": front.url, "key": servers.S3_KEY, "secret": servers.S3_SECRET}
    try:
        for _ in range(2):
            keys = {"join": "s3://bucket/new/*.parquet", "members": {"txt": "join[text]"}, "storage_options": options}
            assert curated(shard, **keys) == ({1: "new 1", 4: "new 4"}, {"not_joined": 4})
        assert builds() == 1
    finally:
        front.stop()
        s3.stop()


def test_a_folder_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(path := put(tmp_path / "a.txt", "7")))
    with pytest.raises(ConfigError, match="Set FLAMINGO_DATA_INDEXES"):
        index_of(path)


def test_other_users_cannot_read_an_index(tmp_path):
    index_of(path := put(tmp_path / "a.txt", "7"))
    (folder,) = (tmp_path / "indexes").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o755)
    index_of(path)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_line_that_is_no_key_draws_a_warning(shard, tmp_path, caplog):
    texts, _ = curated(shard, exclude=put(tmp_path / "a.txt", "00001, asked for\n00003\n"))
    assert 3 not in texts
    assert "lists '00001, asked for'" in caplog.text


def test_a_spreadsheet_s_numbers_are_compared_unless_they_are_ambiguous(shard, tmp_path):
    scores = put(tmp_path / "a.csv", "key;score\n00000;0,25\n00001;0,750\n00002;1.234,5\n00003;1,234\n")
    texts, skipped = curated(shard, join=scores, filter={"join[score]": {"min": 0.5}})
    assert (set(texts), skipped) == ({1, 2}, {"filter:join[score]": 1, "wrong_type:join[score]": 1, "not_joined": 2})
