"""Tables as people save them read like clean ones, or the error names the cause."""

import csv
import gzip
import io
import json
import pickle
import random

import pytest

from flamingo_data.common.limits import Limits
from flamingo_data.errors import ConfigError
from flamingo_data.sources.rows.tables import read_table

ROWS = [{"file_name": "a.jpg", "caption": "Un café, noir"}, {"file_name": "b.jpg", "caption": 'A 5" nail; rusty'}]
CLEAN = 'file_name,caption\na.jpg,"Un café, noir"\nb.jpg,"A 5"" nail; rusty"\n'
SEMICOLONS = 'file_name;caption\na.jpg;Un café, noir\nb.jpg;"A 5"" nail; rusty"\n'
TABS = 'file_name\tcaption\na.jpg\tUn café, noir\nb.jpg\tA 5" nail; rusty\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", required=("file_name", "caption"), **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_table(tmp_path / name, required, **options))

    return read


SAVED_AS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "CRCRLF": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.rstrip(),
    "semicolons": SEMICOLONS,
    "separator hint": "sep=;\n" + SEMICOLONS,
    "tabs": TABS,
    "Excel's Unicode text": TABS.replace("\n", "\r\n").encode("utf-16"),
    "header case": CLEAN.replace("file_name,caption", " File Name ,CAPTION"),
    "blank rows": "\n,\n" + CLEAN.replace("\nb", "\n,\n\nb") + ",\n \n",
    "title rows": "Photos, 2024\nexported on Monday\n\n" + CLEAN,
    "a title that names a column": "Caption\n" + CLEAN,
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "pandas index": ',file_name,caption\n0,a.jpg,"Un café, noir"\n1,b.jpg,"A 5"" nail; rusty"\n',
    "spaces after commas": CLEAN.replace(',"', ', "'),
    "joined files": CLEAN.replace("\nb", "\n\ufefffile_name,caption\nb"),
    "gzip": gzip.compress(CLEAN.encode()),
    "JSON lines": LINES,
    "JSON lines from Windows": ("\ufeff" + LINES.replace("\n", "\r\n\r\n")),
    "JSON list": json.dumps(ROWS, indent=2),
    "JSON in UTF-16": json.dumps(ROWS).encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_saved_forms_give_the_clean_rows(read, form):
    assert read(SAVED_AS[form]) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CLEAN.encode("cp1252"), "line 2 is not UTF-8.*Windows code page"),
        ("t.csv", CLEAN.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
        ("t.csv", "", "is empty"),
        ("t.csv", "file_name,words\na.jpg,x\n", "no column named 'caption'; it has 'file_name, words'"),
        ("t.csv", "file_name,caption,Caption\n", "two columns named 'caption'"),
        ("t.csv", "file_name,caption\na.jpg,one, two\n", "line 2 has more cells"),
        ("t.csv", 'file_name,caption\na.jpg,"open\nb.jpg,x\n', "line 2 has a stray or unclosed quote"),
        ("t.xlsx", b"PK\x03\x04....", "Save the sheet as 'CSV UTF-8'"),
        ("t.csv.gz", gzip.compress(CLEAN.encode())[:-12], "damaged gzip"),
        ("t.jsonl", LINES + '{"file_name": oops}\n', "line 3 is not valid JSON"),
        ("t.json", json.dumps(ROWS)[:-1], "cut short"),
        ("t.json", "[1, 2]", "must be an object"),
        ("t.json", '{"a":' * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_faults_name_their_cause(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*nothing\.csv"):
        list(read_table(tmp_path / "nothing.csv"))


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
def test_an_endless_row_names_its_limit(read, name):
    start = "file_name,caption\na.jpg," if name == "t.csv" else '{"caption": "'
    with pytest.raises(ConfigError, match=r"limits\.text_bytes"):
        read(start + "x" * 3_000_000, name, limits=Limits(text_bytes=1000))


def test_a_huge_quoted_cell_names_its_limit(read):
    with pytest.raises(ConfigError, match="a cell of over 131,072 characters"):
        read(f'file_name,caption\na.jpg,"{"x, " * 100_000}"\n')


def test_quotes_in_a_plain_tsv_are_characters(read):
    rows = read('file_name\tcaption\na.jpg\t"Open\nb.jpg\t"Hi" she said\nc.jpg\tsize 5"\n')
    assert [row["caption"] for row in rows] == ['"Open', '"Hi" she said', 'size 5"']


@pytest.mark.parametrize("key", ["{}.jpg", "https://example.com/{}", "{}"])
@pytest.mark.parametrize("columns", ["file_name caption", "caption file_name", "file_name caption note"])
def test_bare_quotes_never_join_rows_or_cells(read, key, columns):
    cells = [('"Open', "x"), ("plain", "y"), ('size 5"', "z"), ('"Wide', '7"'), ('"Last', "end")]
    rows = [{"file_name": key.format(n), "caption": caption, "note": note} for n, (caption, note) in enumerate(cells)]
    rows = [{name: row[name] for name in columns.split()} for row in rows]
    assert read("\n".join(map("\t".join, [rows[0], *(row.values() for row in rows)]))) == rows


def test_a_quoted_tsv_cell_may_look_like_two_rows(read):
    rows = read('file_name\tcaption\na.jpg\t"Oak table\n\tseats six\nsize\t2 m"\nb.jpg\tA door\n')
    assert [row["caption"] for row in rows] == ["Oak table\n\tseats six\nsize\t2 m", "A door"]


def test_rows_know_their_place_and_can_be_pickled(read):
    row = pickle.loads(pickle.dumps(read('file_name,caption\n\na.jpg,"two\nlines"\nb.jpg,\n')[1]))
    assert row == {"file_name": "b.jpg", "caption": None}
    assert row.place.endswith("table.csv, line 5")


def test_json_larger_than_one_read_keeps_every_record(read):
    rows = [{"file_name": f"{n}.jpg", "caption": "é\n" * (n % 400), "n": [n / 7, None]} for n in range(3000)]
    assert read(json.dumps(rows), "t.json") == rows


@pytest.mark.parametrize("delimiter", ",;|\t")
@pytest.mark.parametrize("columns", [["file_name", "caption"], ["caption", "file_name"], ["caption", "x", "file_name"]])
def test_whatever_the_csv_module_writes_reads_back(read, delimiter, columns):
    chance = random.Random(0)
    rows = [
        {"file_name": f"{n}.jpg", "caption": "a" + "".join(chance.choices(",;|\t\"\n é\\'", k=6)) + "z"}
        for n in range(300)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert [{name: row[name] for name in rows[0]} for row in read(text.getvalue())] == rows


def test_parquet(tmp_path, read):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist(ROWS), tmp_path / "whole")
    assert read((tmp_path / "whole").read_bytes(), "t.parquet") == ROWS
    with pytest.raises(ConfigError, match="not a whole Parquet file"):
        read((tmp_path / "whole").read_bytes()[:-20], "t.parquet")


def test_a_tsv_of_one_column_may_hold_commas(read):
    assert read("caption\nRed, green\n", "table.tsv", ["caption"]) == [{"caption": "Red, green"}]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_a_whole_data_frame_is_not_taken_for_one_row(read, orient):
    with pytest.raises(ConfigError, match="orient='records'"):
        read(pytest.importorskip("pandas").DataFrame(ROWS).to_json(orient=orient), "table.json")
