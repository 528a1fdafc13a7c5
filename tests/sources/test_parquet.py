import io
import json
import pickle
import random
import tracemalloc

import pytest

from flamingo_data.common.limits import MB, Limits
from flamingo_data.config.sources import TarSourceConfig, TaskConfig
from flamingo_data.errors import ConfigError, ShardError, StoreError
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.rows.parquet import unpacking
from flamingo_data.stores.streams import ReadContext
from tests.support.servers import Server, files

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

JPEG = b"\xff\xd8\xff"


def image(number, size=9000):
    """Mostly noise, as a real one is, with a header that compresses."""
    return JPEG + b"header " * 40 + random.Random(number).randbytes(size + number % 700)


def rows_with_gaps(count):
    """Nulls, empty lists and repeats, which a dictionary turns into steps back."""
    draw = random.Random(0)
    return [
        {
            "id": number,
            "image": None if number % 11 == 3 else {"bytes": image(draw.choice([number, number, 0])), "path": "a.jpg"},
            "masks": draw.choice([None, [], [image(number, 50)], [image(1, 60), None, image(number, 70)]]),
            "caption": None if number % 7 == 2 else f"é {number}",
        }
        for number in range(count)
    ]


def write(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return open_shards(path, Limits())


def contents(records):
    return [(record.key, record.offset, dict(record.read())) for record in records]


def check(records, rows):
    assert [(key, offset) for key, offset, _ in records] == [(str(row["id"]), row["id"]) for row in rows]
    for (_, _, members), row in zip(records, rows):
        assert members.get("jpg") == (row["image"] and row["image"]["bytes"])
        assert members.get("txt") == (row["caption"] and row["caption"].encode())
        names = json.loads(members["json"])["masks"] or []
        assert [name and members[name] for name in names] == (row["masks"] or [])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compression": "none"},
        {"compression": "zstd"},
        {"compression": "gzip", "compression_level": 1, "use_dictionary": False},
        {"compression": "lz4"},
        {"use_dictionary": False, "data_page_version": "2.0"},
        {"data_page_version": "2.0", "write_batch_size": 8, "data_page_size": 500, "dictionary_pagesize_limit": 99_000},
        {"write_batch_size": 8, "data_page_size": 500, "dictionary_pagesize_limit": 200, "row_group_size": 70},
        {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
        {"row_group_size": 3},
    ],
    ids=str,
)
def test_ranges_give_each_row_once_however_the_file_was_written(tmp_path, options):
    rows = rows_with_gaps(220)
    source, reading = write(tmp_path / "a.parquet", rows, **options), ReadContext()
    check(contents(source.read(0, 0, reading)), rows)
    check(contents(source.read(0, 201, reading)), rows[201:])
    assert source.size(0, reading) == source.count_samples(reading) == 220
    cuts = [0, 1, 2, 69, 70, 71, 140, 199, 220]
    assert source.count(0, 1, 71, reading) == len(list(source.scan(0, 1, 71, reading)))
    for reader in pickle.loads(pickle.dumps(source)), source:
        backwards = [contents(reader.scan(0, *pair, reading)) for pair in reversed(list(zip(cuts, cuts[1:])))]
        check([record for part in reversed(backwards) for record in part], rows)


def test_a_snappy_page_whose_blocks_lean_on_each_other_is_unpacked_whole():
    first = random.Random(0).randbytes(65536)
    copies = (bytes([63 << 2 | 3]) + len(first).to_bytes(4, "little")) * (80 * 1024)
    packed = b"\x80\x80\xc4\x02" + bytes([61 << 2, 255, 255]) + first + copies
    page = unpacking.PackedPage("SNAPPY", lambda at, size: packed[at : at + size], len(packed), 81 * 65536, [])
    assert page.read(3 * 65536 + 5, 70_000) == (first * 2)[5:70_005]


@pytest.mark.parametrize("compression", ["snappy", "zstd", "none"])
def test_a_large_page_is_never_held_whole(tmp_path, compression):
    rows = [{"image": image(number, 50_000)} for number in range(300)]
    source = write(tmp_path / "a.parquet", rows, compression=compression)
    source.size(0, ReadContext())
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        for record in source.scan(0, 100, 300, ReadContext()):
            assert record.members["jpg"] == rows[record.offset]["image"]
            assert pa.total_allocated_bytes() - before < 3 * MB
        assert tracemalloc.get_traced_memory()[1] < 2 * MB
    finally:
        tracemalloc.stop()


def test_one_row_group_is_divided_cheaply_when_it_is_all_there_is(tmp_path):
    path, reading = tmp_path / "a.parquet", ReadContext()
    source = write(path, [{"image": image(number, 50_000), "text": "a"} for number in range(200)])
    assert source.grain(0, reading) == 1
    starts = random.Random(0).sample(range(0, 200, 10), 20)
    assert sum(len(list(source.scan(0, start, start + 10, reading))) for start in starts) == 200
    assert reading.bytes_fetched < 4 * path.stat().st_size
    assert open_shards([path] * 300, Limits()).grain(0, reading) == 200


def test_only_the_columns_in_use_are_fetched(tmp_path):
    rows = [{"image": image(n), "TEXT": "a", "notes": image(n).hex(), "score": n, "alt": "b"} for n in range(200)]
    write(tmp_path / "a.parquet", rows)

    def read(task, **keys):
        source = TarSourceConfig(shards=tmp_path, **keys).open(Limits(), None, TaskConfig(type=task))
        records = list(source.read(0, 0, reading := ReadContext()))
        return records[5].members, reading.bytes_fetched / sum(len(row["image"]) for row in rows)

    members, share = read("text")
    assert members == {"txt": b"a"}
    assert share < 0.2
    members, share = read("caption", filter={"json[score]": {"min": 3}}, members={"txt": "alt"})
    assert (members["jpg"], members["alt"], json.loads(members["json"])["score"]) == (image(5), b"b", 5)
    assert share < 1.3
    for members, share in read("conversation"), read("text", filter={"json[scroe]": {"min": 3}}):
        assert json.loads(members["json"]).keys() == rows[0].keys()
        assert share > 2.5


def test_a_text_column_is_entered_anywhere(tmp_path):
    texts = [f"Text {number}. " * 60 for number in range(3000)]
    source = write(tmp_path / "a.parquet", [{"text": text} for text in texts], write_batch_size=100)
    records = list(source.scan(0, 2500, 2503, ReadContext()))
    assert [(each.key, each.members["txt"].decode()) for each in records] == [
        (f"a/{number}", texts[number]) for number in range(2500, 2503)
    ]


def test_a_value_past_the_limit_costs_only_its_row(tmp_path):
    source = write(tmp_path / "a.parquet", [{"image": image(0, size)} for size in (10, 5000, 20)])
    records = source.read(0, 0, ReadContext(Limits(member_bytes=1000)))
    assert [record.problem and record.problem.reason for record in records] == [None, "member_too_large", None]


@pytest.mark.parametrize(
    ("change", "reason"),
    [(lambda data: b"", "empty"), (lambda data: data[:-99], "damaged"), (lambda _: b"<html>", "damaged")],
)
def test_a_broken_file_is_a_fault_of_its_shard(tmp_path, change, reason):
    source = write(path := tmp_path / "a.parquet", rows_with_gaps(5))
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(ShardError, match=rf"a\.parquet is {reason}"):
        list(source.read(0, 0, ReadContext()))
    assert source.count_samples(ReadContext()) == 0


def test_flipped_bytes_raise_nothing_but_a_fault_of_the_shard(tmp_path):
    rows = [{"images": [{"bytes": image(n, 9), "path": None}] * (n % 3), "text": f"{n}"} for n in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), compression="none", write_statistics=False)
    draw, faults = random.Random(0), 0
    for number in range(200):
        data = bytearray(file.getvalue())
        data[draw.choice([draw.randrange(30), draw.randrange(len(data))])] = draw.randrange(256)
        (path := tmp_path / f"{number}.parquet").write_bytes(data)
        try:
            list(open_shards(path, Limits()).read(0, 0, ReadContext()))
        except ShardError:
            faults += 1
    assert 50 < faults < 200


def test_a_file_that_changes_between_two_ranges_ends_the_run(tmp_path):
    source = write(tmp_path / "a.parquet", rows_with_gaps(5))
    list(source.scan(0, 0, 2, ReadContext()))
    write(tmp_path / "a.parquet", rows_with_gaps(6))
    with pytest.raises(StoreError, match="changed"):
        list(source.scan(0, 2, 5, ReadContext()))


def test_a_server_without_ranges_is_refused(tmp_path):
    write(tmp_path / "a.parquet", rows_with_gaps(5))
    server = Server(files(tmp_path, ranges=False))
    try:
        with pytest.raises(ConfigError, match="read in ranges"):
            open_shards(f"{server.url}/a.parquet", Limits()).size(0, ReadContext())
    finally:
        server.stop()


@pytest.mark.parametrize("order", ["thumb bytes path", "bytes thumb path", "path more thumb bytes", "bytes more"])
@pytest.mark.parametrize("column", ["image", "images"])
def test_of_a_structs_binary_fields_bytes_is_the_image(tmp_path, order, column):
    def cell(number):
        fields = {"bytes": image(number), "thumb": image(99, 50), "path": "a.jpg"}
        fields["more"] = {"bytes": b"inner", "sizes": [{"width": 1, "height": 2}]}
        return {name: fields[name] for name in order.split()}

    source = write(tmp_path / "a.parquet", [{column: cell(n) if column == "image" else [cell(n)]} for n in range(5)])
    found = [record.read()["jpg" if column == "image" else "0.jpg"] for record in source.read(0, 0, ReadContext())]
    assert found == [image(number) for number in range(5)]


def test_a_dictionary_may_have_more_entries_than_its_row_group_has_values(tmp_path):
    """pyarrow writes the whole dictionary of a categorical column into every row group."""
    images = [image(number, 50) for number in range(20)]
    pq.write_table(pa.table({"image": pa.array(images).dictionary_encode()}), tmp_path / "a.parquet", row_group_size=3)
    records = open_shards(tmp_path / "a.parquet", Limits()).read(0, 0, ReadContext())
    assert [record.read()["jpg"] for record in records] == images
