import bz2
import csv
import gzip
import io
import json
import random
import sys

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ShardError
from flamingo_data.sources.finding import open_shards
from flamingo_data.sources.tar.source import TarSource
from flamingo_data.stores.streams import ReadContext
from tests.support.commands import put

ROWS = [{"id": f"r{n}", "text": f'猫, "{n}"\tr9,;\n' * random.Random(n).choice([1, 3, 900]) + "."} for n in range(30)]


def written(**dialect):
    writer = csv.DictWriter(out := io.StringIO(), ["id", "text"], **dialect)
    writer.writeheader()
    writer.writerows(ROWS)
    return out.getvalue()


def opened(path, content):
    return open_shards(put(path, content), Limits())


def outcomes(path, content):
    records = opened(path, content).read(0, 0, ReadContext())
    return [record.problem.reason if record.problem else json.loads(record.members["json"]) for record in records]


def texts(records):
    return [{"id": record.key, "text": record.members["txt"].decode()} for record in records]


PLAIN = {
    "usual.csv": written(),
    "excel.csv": "\ufeffsep=;\r\n" + written(delimiter=";").replace("id;text", "ID; Text"),
    "titled.csv": "My cats,\n,\n" + written(),
    "mac.csv": "\r\r" + written(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "tabs.tsv": written(delimiter="\t", lineterminator="\n") + "\n\nid\ttext\n",
}


@pytest.mark.parametrize("name", PLAIN)
def test_ranges_give_each_row_once(tmp_path, name):
    source, reading = opened(tmp_path / name, PLAIN[name].encode()), ReadContext()
    records, size = list(source.read(0, 0, reading)), source.size(0, reading)
    assert texts(records) == ROWS
    assert texts(source.read(0, records[27].offset, reading)) == ROWS[27:]
    near_starts = (record.offset + step for record in records[::4] for step in (-1, 0, 1))
    cuts = sorted({0, size, *near_starts, *random.Random(0).sample(range(size), 20)})
    assert texts(record for pair in zip(cuts, cuts[1:]) for record in source.scan(0, *pair, reading)) == ROWS


@pytest.mark.parametrize(
    ("name", "pack"), [("a.csv.gz", gzip.compress), ("a.csv", lambda data: data.decode().encode("utf-16"))]
)
def test_a_packed_file_is_read_from_its_start_and_resumed(tmp_path, name, pack):
    source, reading = opened(tmp_path / name, pack(written().encode())), ReadContext()
    records = list(source.read(0, 0, reading))
    assert (source.size(0, reading), texts(records)) == (None, ROWS)
    for index in 1, 29:
        assert texts(source.read(0, records[index].offset, reading)) == ROWS[index:]


def test_a_pipe_unpacks_what_we_cannot(tmp_path):
    path = put(tmp_path / "a.csv.bz2", bz2.compress(written().encode()))
    program = "import bz2, sys; sys.stdout.buffer.write(bz2.open(sys.argv[1]).read())"
    assert (
        texts(open_shards(f"pipe:{sys.executable} -c '{program}' {path}", Limits()).read(0, 0, ReadContext())) == ROWS
    )


@pytest.mark.parametrize("command", ["cat {}", "cat '{}' | head -n 100000", "LANG=C /bin/cat < {} || true"])
def test_a_pipe_that_copies_a_table_gives_its_rows(tmp_path, command):
    path = put(tmp_path / "a.tsv", written(delimiter="\t"))
    assert texts(open_shards(f"pipe:{command.format(path)}", Limits()).read(0, 0, ReadContext())) == ROWS


@pytest.mark.parametrize("command", ["python pack.py a.csv", "cat a.csv | python pack.py - < b.csv", "tar c -T a.csv"])
def test_any_other_pipe_makes_a_tar_of_a_table(command):
    assert isinstance(open_shards(f"pipe:{command}", Limits()), TarSource)


def test_a_bad_row_costs_only_itself(tmp_path):
    lines = [b"a,b", b"1,2,3", b'"Hi" she said,2', b"caf\xe9,2", b"nul\0,2", b"1"]
    assert outcomes(tmp_path / "a.csv", b"\n".join(lines)) == ["malformed_csv"] * 4 + [{"a": "1", "b": None}]


def test_a_row_that_looks_like_a_header_is_a_row_and_a_spreadsheets_error_is_no_caption(tmp_path):
    assert outcomes(tmp_path / "a.csv", "a,b\nimage,text") == [{"a": "image", "b": "text"}]
    assert outcomes(tmp_path / "b.csv", "a,caption\n1,#N/A") == [{"a": "1", "caption": None}]


def test_a_bare_quote_in_a_tsv_is_a_character(tmp_path):
    found = outcomes(tmp_path / "a.tsv", 'a\tb\nx.jpg\t"So, he said\ny.jpg\t5" wide\n')
    assert found == [{"a": "x.jpg", "b": '"So, he said'}, {"a": "y.jpg", "b": '5" wide'}]


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("a,b\n", "empty"),
        ("\n", "empty"),
        ("a,A\n1,2", "two columns"),
        (b"PK\x03\x04", "workbook"),
        ("a,b\n1,2".encode("utf-16-le"), "UTF-8"),
        ('a,b\n1,"open\n2,3\n', "byte 4 has a stray or unclosed quote"),
    ],
)
def test_a_file_that_is_no_table_is_a_fault(tmp_path, content, fault):
    with pytest.raises(ShardError, match=fault):
        outcomes(tmp_path / "a.csv", content)


def test_only_known_columns_get_a_type(tmp_path):
    pandas = pytest.importorskip("pandas")
    turns = [{"from": "human", "value": 'It\'s "so"?'}]
    typed = {"conversations": turns, "num_frames": 30, "fps": 29.97, "cut": [1, 9], "kto_tag": False, "video": None}
    plain = {"id": "007", "output": "[1, 2]", "answer": "4", "label": "007"}
    table = pandas.DataFrame([{**typed, **plain, "images": ["a.jpg", "b.png"]}]).to_csv()
    assert outcomes(tmp_path / "a.csv", table) == [{**typed, **plain, "images": ["0.jpg", "1.png"]}]
