"""Whatever a record says is used or reported."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flamingo_data import Loader, Skip
from flamingo_data.errors import ConfigError
from flamingo_data.task import Sample
from tests.support.chats import chat_tokenizer, context, decode, members, page, picture, shades, task_of, turns
from tests.support.commands import put, refusal, run, run_json
from tests.support.shards import write_shards

ADDED, SAID = 200, "zebra"
RECORDS = [
    ("conversation", members({"conversations": turns("<image>q", "a")}, 10)),
    ("conversation", members({"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]})),
    ("conversation", members({"instruction": "q", "output": "a"})),
    ("conversation", members({"question": "q", "answers": ["a"]}, 10)),
    ("conversation", members({"texts": [{"user": "q", "assistant": "a"}]}, 10, 20)),
    ("caption", {"png": picture(10), "txt": b"a cat", "json": b"{}"}),
    ("text", {"json": b'{"text": "a cat"}'}),
    ("interleaved", page("a cat", 10, "a dog")),
]
_ENCODED = base64.b64encode(picture(ADDED)).decode()
_CONTENT = st.sampled_from(
    [
        _ENCODED,
        f"data:image/png;base64,{_ENCODED}",
        "pictures/1.jpg",
        "clips/1.MP4",
        {"bytes": None, "path": "1.webp"},
        turns(SAID, SAID),
        [{"role": "user", "content": SAID}],
        [{"user": SAID, "assistant": SAID}],
        json.dumps(turns(SAID, SAID)),
    ]
)
_NAMES = st.from_regex(r"[xyzXYZ][a-z]{2,6}(_[0-9])?", fullmatch=True)
_NESTED = st.recursive(
    _CONTENT,
    lambda inner: st.lists(inner, min_size=1, max_size=2) | st.dictionaries(_NAMES, inner, min_size=1, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def tasks():
    tokenizer = chat_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<PAD>"})
    return {name: task_of(name, context(tokenizer=tokenizer)) for name, _ in RECORDS}


def with_field(held, name, value, in_turn=False):
    record = json.loads(held["json"])
    listed = next((each for each in record.values() if isinstance(each, list) and isinstance(each[0], dict)), None)
    (listed[0] if in_turn and listed else record)[name] = value
    return {**held, "json": json.dumps(record).encode()}


@settings(max_examples=200)
@given(st.sampled_from(RECORDS), _NAMES, _NESTED, st.booleans(), st.booleans())
def test_an_unknown_field_with_media_or_turns_is_used_or_reported(tasks, record, name, value, in_turn, as_member):
    kind, held = record
    tasks[kind].prepare(Sample("key", held))
    changed = {**held, f"{name.lower()}.png": picture(ADDED)} if as_member else with_field(held, name, value, in_turn)
    sample = Sample("key", changed)
    if isinstance(example := tasks[kind].prepare_all([sample])[0], Skip):
        assert name.lower() in example.reason or example.reason == "image_count_mismatch"
    else:
        assert ADDED in shades(example) or SAID in decode(tasks[kind], example.ids)


_METADATA = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("abc 012-", max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
)


@given(st.sampled_from(RECORDS), _NAMES, _METADATA)
def test_metadata_changes_nothing(tasks, record, name, value):
    kind, held = record
    plain, changed = (tasks[kind].prepare(Sample("key", each)) for each in (held, with_field(held, name, value)))
    assert (changed.ids, changed.labels, shades(changed)) == (plain.ids, plain.labels, shades(plain))


def edits(folder, first=0):
    """Captions, which from the `first` on have a second image."""

    def sample(number):
        more = {"edited.png": picture(ADDED)} if number >= first else {}
        return {"png": picture(10), "txt": "a cat", "json": {"score": 1, "url": "https://example.com/1.jpg"}, **more}

    return write_shards(folder, [40], sample)


def loader(tokenizer, **source):
    return Loader(sources=[source], task="caption", tokenizer=tokenizer, batch_size=4, workers=0, evaluate=True)


def test_unused_content_stops_a_loader_until_it_is_used_or_ignored(tokenizer, tmp_path):
    shards = edits(tmp_path)
    with pytest.raises(ConfigError, match=r"'edited.png' holds an image.*'members'.*ignore: \[edited.png\]"):
        loader(tokenizer, shards=shards)
    ignoring = list(loader(tokenizer, shards=shards, ignore=["edited.png"]))
    using = list(loader(tokenizer, shards=shards, members={"jpg": "edited.png"}))
    assert len(ignoring) == len(using) == 10
    assert ignoring[0]["images"].mean() < 0 < using[0]["images"].mean()


def test_later_unused_content_is_counted(tokenizer, tmp_path):
    late = loader(tokenizer, shards=edits(tmp_path, first=36))
    assert (len(list(late)), late.stats()["skipped"]) == (9, {"unused:edited.png": 4})


def test_the_commands_list_the_fields(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    usual = {"task": "caption", "tokenizer": str(tmp_path / "tokenizer"), "batch_size": 2, "batches_per_epoch": 2}
    source, page_file = {"name": "edits", "shards": edits(tmp_path / "data")}, tmp_path / "page.html"
    fields = {"used": ["png", "txt"], "metadata": ["json[score]", "json[url]"], "ignored": [], "unused": {}}

    config = put(tmp_path / "config.yaml", json.dumps({**usual, "sources": [source]}))
    report = run_json("validate", config, "--deep", status=1)
    assert report["deep"][0]["sources"][0]["fields"] == {**fields, "unused": {"edited.png": "an image"}}
    assert [problem["kind"] for problem in report["problems"]] == ["unused_content"]
    assert "unused: edited.png (an image)" in run("validate", config, "--deep").out
    assert "ignore: [edited.png]" in refusal("preview", config, "--output", page_file)

    put(config, json.dumps({**usual, "sources": [{**source, "ignore": "edited.png"}]}))
    shown = run_json("preview", config, "--output", page_file)
    assert shown["record_fields"] == {"edits": {**fields, "ignored": ["edited.png"]}}
    assert "ignored: edited.png" in page_file.read_text("utf-8")
