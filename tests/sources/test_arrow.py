import json
import pickle
import random

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError, ShardError
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.stores.streams import ReadContext
from tests.support import servers
from tests.support.commands import put

pa = pytest.importorskip("pyarrow")
feather = pytest.importorskip("pyarrow.feather")


def image(number, size=30_000):
    return b"\x89PNG" + random.Random(number).randbytes(size)


ROWS = [
    {
        "id": n,
        "text": f"猫 {n} " * 2000 if n % 5 else None,
        "images": [{"bytes": image(10 * n + k), "path": None} for k in range(n % 3)] if n % 7 else None,
        "turns": [{"from": "gpt", "value": f"{n}" * 5000, "scores": [n, None]}] * (n % 2),
        "kind": "ab"[n % 2],
    }
    for n in range(60)
]


def write(path, table, rows=25):
    if path.suffix == ".feather":
        feather.write_feather(table, path, compression=path.stem, chunksize=rows)
    else:
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table, rows)
    return path


def row_of(record):
    row = json.loads(record.members["json"])
    return {
        **row,
        "images": row["images"] and [{"bytes": record.members[name], "path": None} for name in row["images"]],
    }


@pytest.mark.parametrize("name", ["stream.arrow", "large.arrow", "uncompressed.feather", "lz4.feather", "zstd.feather"])
def test_ranges_give_each_row_once(tmp_path, name):
    table = pa.Table.from_pylist(ROWS)
    table = table.set_column(4, "kind", table["kind"].dictionary_encode())
    if name == "large.arrow":
        files = pa.large_list(pa.struct({"bytes": pa.large_binary(), "path": pa.null()}))
        table = table.set_column(2, "images", table["images"].cast(files))
    source, reading = open_shards(write(tmp_path / name, table), Limits()), ReadContext()
    assert list(map(row_of, source.read(0, 0, reading))) == ROWS
    assert source.count_samples(reading) == len(ROWS)
    source, cuts = pickle.loads(pickle.dumps(source)), [0, 1, 7, 8, 8, 25, 26, 53, 60]
    assert [row_of(record) for pair in zip(cuts, cuts[1:]) for record in source.scan(0, *pair, reading)] == ROWS


def test_a_range_fetches_only_its_own_rows_of_the_wanted_columns(tmp_path):
    columns = {"image": [{"bytes": image(n)} for n in range(200)], "text": ["cat"] * 200, "mask": [image(0)] * 200}
    path = write(tmp_path / "a.arrow", pa.table(columns), rows=100)
    source, reading = (
        open_shards(path, Limits(), mapping=RowMapping(task_members=frozenset({"jpg", "txt"}))),
        ReadContext(),
    )
    assert [record.members["png"] for record in source.scan(0, 150, 154, reading)] == list(map(image, range(150, 154)))
    assert reading.bytes_fetched < 5 * len(image(0))


def test_a_value_past_the_limit_costs_only_its_row(tmp_path):
    path = write(tmp_path / "a.arrow", pa.table({"image": [image(0, 10), image(0, 2000), image(0, 10)]}))
    records = open_shards(path, Limits()).read(0, 0, ReadContext(Limits(member_bytes=1000)))
    assert [record.problem and record.problem.reason for record in records] == [None, "member_too_large", None]


def test_damage_is_a_fault_of_the_shard(tmp_path):
    table = pa.table({"text": ["cat", "fox"] * 5, "images": [[{"bytes": image(0, 9000)}]] * 10})
    whole, draw = write(tmp_path / "a.arrow", table).read_bytes(), random.Random(0)
    for content, reason in [(whole[:-100], "cut short"), (b"<html>", "no message"), (b"", "zero bytes")]:
        with pytest.raises(ShardError, match=reason):
            list(open_shards(put(tmp_path / "a.arrow", content), Limits()).read(0, 0, ReadContext()))
    for number in range(300):
        data = bytearray(whole)
        data[draw.randrange(900)] = draw.choice([0, 1, 127, 255])
        try:
            list(open_shards(put(tmp_path / f"{number}.arrow", bytes(data)), Limits()).read(0, 0, ReadContext()))
        except ShardError:
            continue


@pytest.mark.slow
def test_the_folders_that_datasets_writes_give_one_split(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {"train": list("abcd"), "test": ["e"], "unsupervised": ["f"]}
    files = {name: str(put(tmp_path / f"{name}.txt", "\n".join(texts))) for name, texts in splits.items()}
    loaded = datasets.load_dataset("text", data_files=files, cache_dir=tmp_path / "cache")
    loaded["train"].map(lambda row: {"text": "mapped"}).shuffle(0)
    loaded.save_to_disk(tmp_path / "saved", num_shards={"train": 2})
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: {"text": "mapped"})
    [cached] = {path.parent for path in tmp_path.glob("cache/**/cache-*.arrow")}

    def texts(spec, split=None):
        source = open_shards(str(spec), Limits(), split=split)
        return [each.members["txt"].decode() for n in range(len(source)) for each in source.read(n, 0, ReadContext())]

    web = servers.Server(servers.files(tmp_path))
    try:
        for spec in (tmp_path / "saved", f"{web.url}/saved/", cached, tmp_path / "cache/**/*.arrow"):
            assert [texts(spec), *(texts(spec, name) for name in splits)] == [splits["train"], *splits.values()]
        assert texts(tmp_path / "saved/train") == texts(f"{web.url}/saved/train/") == splits["train"]
        with pytest.raises(ConfigError, match="split"):
            texts(tmp_path / "saved", "validation")
    finally:
        web.stop()
