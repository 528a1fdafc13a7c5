import gzip
import json
import random

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import BadSample, ShardError
from flamingo_data.sources.blocks import probe
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.rows.mapping import RowMapping
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import put
from tests.support.shards import tar_bytes

ROWS = [{"id": f"r{n}", "text": f'猫 "[{n}]",\n{{' * random.Random(n).choice([1, 3, 2000])} for n in range(30)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def zstd(data):
    """In two frames, as `cat` joins them."""
    compress = pytest.importorskip("zstandard").compress
    return compress(data[:1000]) + compress(data[1000:])


def opened(path, content, **options):
    return open_shards(put(path, content), Limits(), **options)


def texts(records):
    return [{"id": record.key, "text": record.members["txt"].decode()} for record in records]


PLAIN = {
    "lines.jsonl": "\n".join(LINES) + "\n",
    "windows.jsonl": "\ufeff" + "\r\n\r\n".join(LINES),
    "mac.jsonl": "\r".join(LINES) + "\r",
    "lines.json": "\n".join(LINES),
    "list.json": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False) + "\n",
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
}


@pytest.mark.parametrize("name", PLAIN)
def test_ranges_give_each_record_once(tmp_path, name):
    source, reading = opened(tmp_path / name, PLAIN[name].encode()), ReadContext()
    records, size = list(source.read(0, 0, reading)), source.size(0, reading)
    assert texts(records) == ROWS
    assert texts(source.read(0, records[7].offset, reading)) == ROWS[7:]
    near_starts = (max(0, record.offset + step) for record in records[::4] for step in (-1, 0, 1))
    cuts = sorted({0, size, size - 1, *near_starts, *random.Random(0).sample(range(size), 20)})
    found = [record for pair in zip(cuts, cuts[1:]) for record in source.scan(0, *pair, reading)]
    assert texts(found) == ROWS
    assert [record.offset for record in found] == [record.offset for record in records]


@pytest.mark.parametrize("layout", ["lines.jsonl", "indented.json"])
@pytest.mark.parametrize(
    ("suffix", "pack"), [(".gz", gzip.compress), (".zst", zstd), ("", lambda data: data.decode().encode("utf-16"))]
)
def test_a_packed_file_is_read_from_its_start_and_resumed(tmp_path, layout, suffix, pack):
    source, reading = opened(tmp_path / (layout + suffix), pack(PLAIN[layout].encode())), ReadContext()
    records = list(source.read(0, 0, reading))
    assert source.size(0, reading) is None
    assert texts(records) == ROWS
    for index in 1, 20:
        assert texts(source.read(0, records[index].offset, reading)) == ROWS[index:]


def test_a_tar_in_zstandard_is_read_from_its_start_and_resumed(tmp_path):
    data = tar_bytes([(f"{row['id']}.txt", row["text"].encode()) for row in ROWS])
    source, reading = opened(tmp_path / "a.tar.zst", zstd(data)), ReadContext()
    records = list(source.read(0, 0, reading))
    assert source.size(0, reading) is None
    assert texts(records) == ROWS
    assert texts(source.read(0, records[20].offset, reading)) == ROWS[20:]
    with pytest.raises(ShardError, match="cut short"):
        list(opened(tmp_path / "b.tar.zst", zstd(data)[:-20]).read(0, 0, reading))


def test_a_row_without_a_key_is_named_by_its_file_and_offset(tmp_path):
    records = opened(tmp_path / "c4.00007.json.gz", gzip.compress(b"{}\n{}")).read(0, 0, ReadContext())
    assert [record.key for record in records] == ["c4_00007/0", "c4_00007/3"]


def test_a_bad_line_costs_only_itself(tmp_path):
    lines = ['{"text": "a"}', '{"text": ', "[1]", json.dumps({"text": "x" * 50_000}), '{"text": "b", "n": NaN}']
    records = opened(tmp_path / "a.jsonl", "\n".join(lines)).read(0, 0, ReadContext(Limits(text_bytes=1000)))
    outcomes = [record.problem.reason if record.problem else record.members["txt"] for record in records]
    assert outcomes == [b"a", "malformed_json", "malformed_json", "text_too_large", b"b"]


@pytest.mark.parametrize("end", ['{"text": "cut', ""])
def test_the_fault_of_a_list_comes_once_and_after_its_whole_records(tmp_path, end):
    source = opened(tmp_path / "a.json", f"[{','.join(LINES[:5])},{end}")
    size, found, faults = source.size(0, ReadContext()), [], []
    cuts = sorted({*range(0, size, 997), *range(size - 20, size + 1)})
    for pair in zip(cuts, cuts[1:]):
        try:
            found.extend(source.scan(0, *pair, ReadContext()))
        except ShardError as fault:
            faults.append(fault.reason)
    assert (texts(found), faults) == (ROWS[:5], ["damaged"])


@pytest.mark.parametrize(("content", "reason"), [("", "empty"), ("[]", "empty"), ("<html>", "damaged")])
def test_a_file_without_records_is_a_fault(tmp_path, content, reason):
    with pytest.raises(ShardError, match=reason):
        list(opened(tmp_path / "a.json", content).read(0, 0, ReadContext()))


def test_paths_start_at_media_root_and_are_fetched_only_when_wanted(tmp_path):
    put(tmp_path / "media/x/a.PNG", b"first")
    put(tmp_path / "media/b.mp4", b"clip")
    row = {"images": ["x\\a.PNG", None, "lost.jpg", "http://127.0.0.1:9/c.jpg"], "videos": ["b.mp4"]}
    source = opened(tmp_path / "a.jsonl", json.dumps(row), mapping=RowMapping(str(tmp_path / "media")))
    [members] = (record.read() for record in source.read(0, 0, ReadContext()))
    assert json.loads(members["json"]) == {
        "images": ["0.png", None, "1.jpg", "http://127.0.0.1:9/c.jpg"],
        "videos": ["0.mp4"],
    }
    assert (members["0.png"], members["0.mp4"]) == (b"first", b"clip")
    with pytest.raises(BadSample, match=r"missing_file.*lost\.jpg"):
        members["1.jpg"]


def test_files_of_one_name_give_keys_of_their_own_and_others_keep_theirs(tmp_path):
    stems = {
        "en/train.jsonl": "en/train",
        "v1.0/de/train.jsonl": "v1_0/de/train",
        "v2/de/train.jsonl": "v2/de/train",
        "en/extra.jsonl": "extra",
        "en/a.b.jsonl": "#0/a_b",
        "en/a_b.json": "#1/a_b",
    }
    for folder in (tmp_path / "here", tmp_path / "moved/away"):
        paths = [put(folder / name, '{"text": "one"}\n') for name in stems]
        source = open_shards([*paths, paths[3]], Limits())
        keys = [record.key for shard in range(len(source)) for record in source.read(shard, 0, ReadContext())]
        assert keys == [f"{stem}/0" for stem in (*stems.values(), "extra")]


def test_a_shard_is_known_again_at_a_resume_once_it_has_a_namesake(tmp_path):
    paths = [put(tmp_path / name / "train.jsonl", json.dumps({"text": name})) for name in ("en", "de")]
    alone, together = (probe(open_shards(each, Limits()), 0, True, ReadContext()) for each in (paths[:1], paths))
    assert alone.digest == together.digest != ""
