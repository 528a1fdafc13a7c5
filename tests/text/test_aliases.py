"""A source's `members`: other suffixes, gzip, and fields of the JSON."""

import gzip
import json
import pickle

import pytest

from flamingo_data.errors import BadSample
from flamingo_data.limits import Limits
from flamingo_data.text.aliases import aliased

RECORD = json.dumps({"Alt": "A wall", "year": 1984, "none": float("nan"), "meta": {"all": ["one", "two"]}}).encode()


@pytest.mark.parametrize("members", [{"json": RECORD}, {"json.gz": gzip.compress(RECORD)}])
@pytest.mark.parametrize(
    ("names", "text"),
    [
        (["json.alt"], b"A wall"),
        (["json[alt]"], b"A wall"),
        (["json.year"], b"1984"),
        (["json.meta.all.1"], b"two"),
        (["json[meta][all][0]"], b"one"),
        (["caption", "json.none", "json.gone", "json.meta.all.2", "json.year.x", "json.alt"], b"A wall"),
        (["json.none"], None),
    ],
)
def test_a_field_stands_for_a_member(members, names, text):
    sample = pickle.loads(pickle.dumps(aliased({**members, "txt": b"replaced"}, {"txt": names}, Limits())))
    assert sample.get("txt") == text
    assert list(sample) == [*members, *(["txt"] if text else [])]


def test_a_list_is_not_taken_for_text():
    with pytest.raises(BadSample, match=r"as in json\.meta\.all\.0"):
        aliased({"json": RECORD}, {"txt": ["json.meta.all"]}, Limits())["txt"]


@pytest.mark.parametrize(("stored", "names"), [("txt.gz", []), ("txt.gz", ["txt.gz"]), ("en.gz", ["en"])])
def test_gzipped_members_are_unpacked(stored, names):
    packed = gzip.compress(b"A wall")
    sample = aliased({stored: packed}, {"txt": names} if names else {}, Limits())
    assert (sample["txt"], sample[stored]) == (b"A wall", packed)


@pytest.mark.parametrize(
    ("packed", "reason"),
    [(gzip.compress(bytes(200_000)), "text_too_large"), (gzip.compress(b"a")[:-5], "corrupt_member")],
)
def test_gzip_that_is_huge_or_cut_is_counted(packed, reason):
    with pytest.raises(BadSample) as raised:
        aliased({"txt.gz": packed}, {}, Limits(text_bytes=1000))["txt"]
    assert raised.value.reason == reason
