"""A large JSON list or CSV file is read through once on a machine, and gives the blocks that it always gave."""

import json
import random

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.blocks import count_block, read_block
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.indexes import progress
from flamingo_data.sources.rows import row_starts
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import put

# Each looks like the start of a row.
DECOYS = ['},{"id": 1}, {', "}, {", "\n7,8\n", '"', "\\", "]", "猫", "x" * 300]
PARTS = 7


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_INDEXES", str(tmp_path / "indexes"))
    monkeypatch.setattr(row_starts, "_LEAST_KEPT_BYTES", 0)
    monkeypatch.setattr(row_starts, "_CHUNK_BYTES", 500)


def content(name, seed, count=40):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(DECOYS, k=draw.choice([1, 2, 12]))) for _ in range(count)]
    if name.endswith(".csv"):
        return "id,text\n" + "".join('{},"{}"\n'.format(n, text.replace('"', '""')) for n, text in enumerate(texts))
    rows = [{"id": n, "text": text, "inner": [{"id": -1}] * draw.choice([0, 3, 60])} for n, text in enumerate(texts)]
    return json.dumps(rows, indent=draw.choice([None, 1]), ensure_ascii=False)


def gathered(records, found):
    try:
        found.extend((record.key, record.offset) for record in records)
    except ShardError as fault:
        found.append(fault.detail)
    return found


def blocks(path, reading=None):
    source = open_shards(path, Limits())
    return [gathered(read_block(source, 0, part, PARTS, reading or ReadContext()), []) for part in range(PARTS)]


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
@pytest.mark.parametrize("seed", range(12))
def test_blocks_hold_the_rows_that_start_in_them_also_before_a_fault(tmp_path, name, seed):
    data = content(name, seed).encode()
    if seed % 2:
        place = random.Random(seed).randrange(len(data) // 2, len(data))
        data = data[:place] + (b"" if seed % 3 else b'":}' + data[place:])
    path = put(tmp_path / name, data)
    source = open_shards(path, Limits())
    in_order, found = gathered(source.read(0, 0, ReadContext()), []), blocks(path)
    assert seed % 2 or [key for key, _ in in_order] == list(map(str, range(40)))
    assert [row for block in found for row in block] == in_order
    for part, block in enumerate(found):
        offsets = [row[1] for row in block if isinstance(row, tuple)]
        assert all(len(data) * part // PARTS <= offset < len(data) * (part + 1) // PARTS for offset in offsets)
        count, fault = count_block(source, 0, part, PARTS, ReadContext())
        assert (count, bool(fault)) == (len(offsets), len(offsets) < len(block))


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_later_process_reads_only_its_block_until_the_file_changes(tmp_path, monkeypatch, name):
    monkeypatch.setattr(row_starts, "_CHUNK_BYTES", 400_000)
    for count in (2000, 2100):
        path = put(tmp_path / name, content(name, 0, count))
        assert sum(map(len, blocks(path))) == count
        assert next(read_block(open_shards(path, Limits()), 0, 90, 100, reading := ReadContext()))
        assert reading.bytes_fetched < path.stat().st_size / 3
    assert len(list(tmp_path.glob("indexes/*/*/starts"))) == 1


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, caplog):
    put(tmp_path / "indexes", "a file")
    assert sum(map(len, blocks(put(tmp_path / "a.json", content("a.json", 0))))) == 40
    assert "Set FLAMINGO_DATA_INDEXES" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_several_processes_share_the_reading(tmp_path, monkeypatch, name):
    monkeypatch.setattr(progress, "_BYTES_WORTH_A_PROCESS", 1)
    monkeypatch.setattr(progress, "usable_cores", lambda: 2)
    found = blocks(put(tmp_path / name, content(name, 0)))
    assert [key for block in found for key, _ in block] == list(map(str, range(40)))
