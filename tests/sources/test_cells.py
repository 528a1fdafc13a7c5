"""Values as pandas, NumPy and spreadsheets write them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flamingo_data.common.limits import Limits
from flamingo_data.sources.manifest_rows import manifest_rows
from flamingo_data.sources.rows.cells import as_texts, structured
from flamingo_data.sources.vocabulary import MEDIA_FILE_FIELDS


@given(st.lists(st.text(max_size=30), max_size=6))
def test_a_list_of_texts_however_it_is_printed(texts):
    array = np.array(texts, object)
    for cell in (json.dumps(texts), repr(texts), str(array), *([repr(array)] if texts else [])):
        assert structured(cell) == texts


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("[  0 120]", [0, 120]),
        ("[ 0. 12.]", [0, 12]),
        ("(0, 120)", [0, 120]),
        ("[np.int64(3), np.str_('a'), nan, None]", [3, "a", None, None]),
        (
            "[{'from': 'a', 'v': array(['x'], dtype=object)}\n {'from': 'b'}]",
            [{"from": "a", "v": ["x"]}, {"from": "b"}],
        ),
        ("{'bytes': b'\\xff', 'path': None}", {"bytes": b"\xff", "path": None}),
    ],
)
def test_structures_in_a_cell(cell, value):
    assert structured(cell) == value


@pytest.mark.parametrize(
    "cell", ["[2019]", "[Untitled]", "['a'] and more", "('Hi')", "['a' ... 'z']", "['open'", "[" * 5000, "[1, 2] [3]"]
)
def test_text_in_brackets_stays_text(cell):
    assert as_texts(cell) is None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.csv", "file,captions,text,height,fps,cut\n7,['A' 'B' nan],1984,720.0,NA,[ 0 12]\n"),
        ("m.jsonl", '{"file":7,"captions":["A","B",NaN],"text":1984,"height":720.0,"fps":NaN,"cut":"(0, 12)"}'),
    ],
)
def test_a_manifest_from_pandas(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    [(_, row)] = manifest_rows(str(tmp_path / name), None, MEDIA_FILE_FIELDS, Limits())
    expected = {"captions": ["A", "B"], "text": "1984", "height": 720, "fps": None, "cut": [0, 12], "file": "7"}
    assert repr(row) == repr(expected)


@pytest.mark.parametrize("cell", ["1,234.5", "1.234,5", "1\xa0234,5", "1'234.50", "1234,5"])
def test_a_number_with_marks_between_its_thousands(tmp_path, cell):
    (tmp_path / "m.tsv").write_text(f"file\tscore\theight\na\t{cell}\t1,080.00\n", encoding="utf-8")
    [(_, row)] = manifest_rows(str(tmp_path / "m.tsv"), None, MEDIA_FILE_FIELDS, Limits())
    assert (row["score"], row["height"]) == (1234.5, 1080)
