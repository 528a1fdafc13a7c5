"""Members are read on demand, and records can be used in another process."""

import os
import pickle

import psutil
import pytest

from flamingo_data.errors import StoreError
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.local import close_files
from flamingo_data.stores.streams import ReadContext
from tests.support.shards import write_tar

MEMBERS = {"jpg": b"pixels" * 9000, "json": b"[1, 2]" + b" " * 300, "txt": b"a long caption" * 30}


def record_in(path, reading=None):
    shard = write_tar(path, [(f"0.{suffix}", data) for suffix, data in MEMBERS.items()])
    (record,) = TarSource([shard]).read(0, 0, reading or ReadContext())
    return record


def test_only_a_lookup_reads_a_member_and_only_once(tmp_path):
    reading = ReadContext()
    record = record_in(tmp_path / "0.tar", reading)
    before, members = reading.bytes_fetched, record.read().changed({"meta": record.members["json"], "txt": None})
    assert ("jpg" in members, "png" in members, list(members)) == (True, False, ["jpg", "json", "meta"])
    assert members["meta"] == members["meta"] == MEMBERS["json"]
    assert reading.bytes_fetched - before == len(MEMBERS["json"])


def test_a_short_caption_comes_with_the_headers(tmp_path):
    reading = ReadContext()
    shard = write_tar(tmp_path / "0.tar", [("0.jpg", MEMBERS["jpg"]), ("0.txt", b"a caption")])
    (record,) = TarSource([shard]).read(0, 0, reading)
    before = reading.bytes_fetched
    assert record.read()["txt"] == b"a caption"
    assert reading.bytes_fetched == before


def test_records_and_their_members_are_pickled_without_bytes(tmp_path):
    record = record_in(tmp_path / "0.tar")
    members = record.read()
    assert members == MEMBERS
    pickled = pickle.dumps([record, members])
    assert not any(data in pickled for data in MEMBERS.values())
    close_files()
    copy, copied_members = pickle.loads(pickled)
    assert (copy.key, copy.offset, copy.size) == (record.key, record.offset, record.size)
    assert copy.read() == copied_members == MEMBERS


def test_records_of_many_shards_hold_few_descriptors(tmp_path):
    before = psutil.Process().num_fds()
    records = [record_in(tmp_path / f"{number}.tar") for number in range(150)]
    assert all(record.read()["txt"] == MEMBERS["txt"] for record in records)
    assert psutil.Process().num_fds() <= before + 64


def test_a_shard_that_was_replaced_is_not_opened_again(tmp_path):
    path = tmp_path / "0.tar"
    record = record_in(path)
    close_files()
    path.write_bytes(path.read_bytes()[::-1])
    os.utime(path, (0, 0))
    with pytest.raises(StoreError, match="changed while it was being read"):
        record.read()["txt"]
