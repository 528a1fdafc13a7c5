"""A source's filters, lists, joins and maps, as a user writes them."""

import functools
import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from flamingo_data import Loader, PackableTask, Sample, Skip, Task
from flamingo_data.errors import ConfigError, StateError, TaskError
from flamingo_data.stores.local import LocalFile
from tests.support.clips import clip
from tests.support.commands import put, read_samples, refusal, run, run_json
from tests.support.encoders import save_umt5
from tests.support.preparing import write_config
from tests.support.shards import jpeg, write_shards, write_tar
from tests.support.streams import take

ALL = range(40)


def uid(number):
    return f"{number * 0x0123_4567_89AB_CDEF_0FED_CBA9_8765_432:032x}"


def members_of(n):
    fields = {"uid": uid(n), "score": n / 40, "lang": ["en", "de", "no", "fr"][n % 4], "Alt": f"alt {n}"}
    fields |= {"safe": n % 5 > 0, "size": {"sides": [n, 2 * n]}, "as_text": str(n)} | ({"rare": n} if n > 36 else {})
    return {"jpg": jpeg(), "txt": f"photo {n}", "cls": str(n % 3), "json": fields}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("curated"), [10] * 4, members_of)


class Texts(PackableTask):
    def prepare(self, sample):
        return int(sample.key.removeprefix("./")), sample.text()

    def collate(self, examples):
        return examples

    def cost(self, example):
        return len(example[1])

    def collate_packed(self, rows):
        return rows


def loader_of(shards, keys, **options):
    return Loader(**{"task": Texts(), "sources": {"shards": shards, **keys}, "batch_size": 4, "workers": 0, **options})


def curated(shards, limits=None, **keys):
    """Each text that is left by its sample's number, and the skips."""
    with loader_of(shards, keys, evaluate=True, **({"limits": limits} if limits else {})) as loader:
        return dict(example for batch in loader for example in batch), loader.stats()["skipped"]


def table(path, **columns):
    pq.write_table(pa.table(columns), path)
    return str(path)


def is_even(sample):
    return int(sample.key) % 2 == 0


def shout(sample, unless="none"):
    return Skip("shy") if sample.key == unless else sample.replace(txt=sample.text().upper())


@pytest.mark.parametrize(
    ("field", "condition", "passes"),
    [
        ("json[score]", {"min": 0.25, "max": 0.5}, lambda n: 10 <= n <= 20),
        ("json[score]", {"above": 0.25, "below": 0.5}, lambda n: 10 < n < 20),
        ("json[lang]", {"in": ["en", "de"]}, lambda n: n % 4 < 2),
        ("json[lang]", {"not_in": {"no"}}, lambda n: n % 4 != 2),
        ("json[lang]", "fr", lambda n: n % 4 == 3),
        ("json[safe]", True, lambda n: n % 5),
        ("json[size][sides][1]", {"min": 70}, lambda n: n >= 35),
        ("json[as_text]", {"max": 9}, lambda n: n <= 9),
        ("cls", [0, np.int64(2)], lambda n: n % 3 != 1),
        ("txt", {"max_length": 7}, lambda n: n < 10),
        ("json[rare]", {"max": 37, "missing": "keep"}, lambda n: n <= 37),
    ],
)
def test_a_filter_keeps_what_passes_and_counts_the_rest(shards, field, condition, passes):
    texts, skipped = curated(shards, filter={field: condition})
    assert sorted(texts) == [n for n in ALL if passes(n)]
    assert skipped == {f"filter:{field}": 40 - len(texts)}


def test_each_removal_has_its_own_reason_and_no_image_is_read(shards, tmp_path, monkeypatch):
    fetched, fetch = [], LocalFile.fetch
    monkeypatch.setattr(LocalFile, "fetch", lambda file, address: fetched.append(fetch(file, address)) or fetched[-1])
    np.save(tmp_path / "subset.npy", np.array([divmod(int(uid(n), 16), 2**64) for n in ALL[2:]], "u8,u8"))
    new = table(tmp_path / "new.parquet", id=[uid(n) for n in ALL[:-3]], text=[f"new {n}" for n in ALL[:-3]])
    texts, skipped = curated(
        shards,
        exclude=put(tmp_path / "takedowns.txt", "5\n6\n7\n8\n"),
        include={"file": tmp_path / "subset.npy", "field": "json[uid]"},
        join={"table": new, "column": "id", "field": "json[uid]"},
        members={"txt": "join[text]"},
        filter={"json[score]": {"max": 0.5}, "txt": {"min_length": 6}},
        map=functools.partial(shout, unless="12"),
    )
    assert texts == {n: f"NEW {n}" for n in range(10, 21) if n != 12}
    reasons = {"excluded": 4, "not_included": 2, "not_joined": 3, "filter:json[score]": 16, "filter:txt": 4, "shy": 1}
    assert skipped == reasons
    assert fetched
    assert jpeg() not in fetched


def test_absent_and_mistyped_values_are_counted_apart(shards):
    assert curated(shards, filter={"json[rare]": {"min": 38}})[1] == {"missing:json[rare]": 37, "filter:json[rare]": 1}
    norway = yaml.safe_load("{'json[lang]': {not_in: [no]}}")
    with pytest.raises(Exception, match=r"wrong_type:json\[lang\]: 40.*in quotes"):
        curated(shards, filter=norway)


@pytest.mark.parametrize(
    "keys",
    [
        {"filter": {"json[scor]": {"min": 0}}},
        {"filter": {"json[scor]": {"min": 0, "missing": "keep"}}},
        {"members": {"txt": ["json[scor]", "txt"]}},
        {"members": {"txt": "json.scor"}},
        {"exclude": {"file": __file__, "field": "json[scor]"}},
    ],
)
def test_a_field_that_no_sample_has_is_an_error_that_lists_the_others(shards, keys):
    listing = r"none of 40 samples has. Did you mean 'json\[score\]'.*cls, jpg.*json\[rare\].*json\[size\]\[sides\]"
    with pytest.raises(ConfigError, match=listing):
        loader_of(shards, keys, evaluate=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"filter": "score > 0.3"}, "never evaluated"),
        ({"filter": "nowhere:keep"}, "cannot be imported"),
        ({"map": "json:__name__"}, "must be a function"),
        ({"filter": {"json[score]": {"minimum": 1}}}, "Unknown key 'minimum'.*Did you mean 'min'"),
        ({"filter": {"json[score]": {}}}, "tests nothing"),
        ({"filter": {"json[score]": {"min": 2, "max": 1}}}, "min above max"),
        ({"filter": {"json[score]": {"min": "high"}}}, "min must be a number"),
        ({"filter": {"json[lang]": {"in": ["en", False]}}}, "in quotes"),
        ({"filter": {"json[score": {"min": 1}}}, r"cannot be 'json\[score'"),
        ({"exclude": "absent.txt"}, "Cannot read .*absent.txt"),
        ({"exclude": "pipe:cat keys"}, "not a pipe"),
        ({"include": {"field": "txt"}}, "'file' is missing"),
        ({"join": [{"table": "a.csv"}, {"table": "b.csv"}]}, "name of its own"),
    ],
)
def test_a_wrong_setting_is_explained(shards, keys, message):
    with pytest.raises(ConfigError, match=message):
        loader_of(shards, keys, evaluate=True)


def test_members_reach_into_json(shards):
    assert curated(shards, members={"txt": "json[Alt]"})[0] == {n: f"alt {n}" for n in ALL}
    assert curated(shards, members={"txt": "json.size.sides.1"})[0] == {n: str(2 * n) for n in ALL}
    assert curated(shards, members={"txt": ["json[rare]", "txt"]})[0] == {
        n: str(n) if n > 36 else f"photo {n}" for n in ALL
    }


def test_joins_may_be_partial_chained_and_used_by_code(shards, tmp_path):
    rows = "".join(json.dumps({"key": n, "group": "ab"[n % 2], "n": -n}) + "\n" for n in range(6))
    joins = [
        {"table": put(tmp_path / "rows.jsonl", rows), "missing": "keep"},
        {
            "table": put(tmp_path / "g.csv", "Group;Word\na;even\n"),
            "field": "join[group]",
            "name": "g",
            "missing": "keep",
        },
    ]
    texts, _ = curated(shards, join=joins, members={"txt": ["g[word]", "txt"]})
    assert texts == {n: "even" if n in (0, 2, 4) else f"photo {n}" for n in ALL}
    texts, _ = curated(shards, join=tmp_path / "rows.jsonl", map=lambda it: it.replace(txt=it.json("join")["n"]))
    assert texts == {n: str(-n) for n in range(6)}


def test_columns_of_parquet_shards_are_fields(tmp_path):
    rows = table(tmp_path / "0.parquet", id=list("0123"), text=list("abcd"), Other=list("wxyz"), score=[1, 5, None, 9])
    for score, other in [("score", "other"), ("json[score]", "json[Other]")]:
        texts, skipped = curated(rows, filter={score: {"min": 2}}, members={"txt": other})
        assert (texts, skipped) == ({1: "x", 3: "z"}, {f"filter:{score}": 1, f"missing:{score}": 1})


def test_gzipped_members_are_unpacked_within_the_limit(tmp_path):
    packed = [
        gzip.compress(b"one"),
        gzip.compress(b"t") + gzip.compress(b"wo"),
        gzip.compress(bytes(10**6)),
        b"\x1f\x8b",
    ]
    members = [(f"{n}.txt.gz", data) for n, data in enumerate(packed)]
    shard = write_tar(tmp_path / "0.tar", [*members, ("4.json.gz", gzip.compress(b'{"alt": "four"}'))])
    texts, skipped = curated(shard, {"text_bytes": 1000}, members={"txt": ["txt", "json[alt]"]})
    assert (texts, skipped) == ({0: "one", 1: "two", 4: "four"}, {"text_too_large": 1, "corrupt_member": 1})
    assert curated(shard, {"text_bytes": 1000})[0] == {0: "one", 1: "two"}


def test_replace_leaves_the_sample_as_it_was():
    sample = Sample("k", {"txt": b"old", "jpg": b"x"}, random_key=7)
    new = sample.replace({"0.PNG": b"y"}, txt="é", json={"a": np.float32(1.5)}, jpg=None)
    assert dict(new) == {"txt": "é".encode(), "0.png": b"y", "json": b'{"a":1.5}'}
    assert (new.key, new.random("x"), dict(sample)) == ("k", sample.random("x"), {"txt": b"old", "jpg": b"x"})


def test_a_fault_in_a_function_names_it(shards):
    with pytest.raises(TaskError, match=r"map failed on sample '0'.*returned None"):
        curated(shards, map=lambda sample: None)
    with loader_of(shards, {"filter": lambda it: 1 / int(it.key)}, evaluate=True, on_task_error="skip") as loader:
        assert sum(map(len, loader)) == 39
        assert loader.stats()["skipped"] == {"task_error": 1}


def every_key(folder, excluded="4\n8\n", word="new"):
    new = table(folder / "new.parquet", key=list(ALL), text=[f"{word} {n}" for n in ALL])
    keys = {"exclude": str(put(folder / "out.txt", excluded)), "join": new, "members": {"txt": "join[text]"}}
    return {**keys, "filter": f"{__name__}:is_even", "map": f"{__name__}:shout"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"packing": {"max_tokens": 20}}, marks=pytest.mark.slow),
        pytest.param({"workers": 2, "processes": 2}, marks=pytest.mark.slow),
    ],
)
def test_a_curated_run_resumes_exactly(shards, tmp_path, options):
    keys, options = every_key(tmp_path), {"batches_per_epoch": 7, **options}
    with loader_of(shards, keys, **{**options, "workers": 0, "processes": None}) as loader:
        expected = take(loader, 80)  # A packer may hold an example over to its second block.
    with loader_of(shards, keys, **options) as first, loader_of(shards, keys, **options) as second:
        batches = take(first, 5)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert batches + take(second, 7) == expected[:12]
        assert pickle.loads(pickle.dumps(first._spec)).sources[0].curation.joins[0].index.find(b"3")
    rows = [row for batch in expected for row in batch]
    examples = {example for row in rows for example in row} if "packing" in options else set(rows)
    assert examples == {(n, f"NEW {n}") for n in ALL[::2] if n not in (4, 8)}


def test_a_change_is_noticed_at_a_resume_but_a_move_is_not(shards, tmp_path):
    def resume(keys):
        loader_of(shards, keys, batches_per_epoch=7).load_state_dict(state)

    with loader_of(shards, every_key(tmp_path), batches_per_epoch=7) as loader:
        take(loader, 2)
        state = loader.state_dict()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    resume(every_key(elsewhere, excluded="8\r\n4\r\n4"))
    changes = {
        "exclude": lambda: every_key(tmp_path, excluded="4\n6\n"),
        "join": lambda: every_key(tmp_path, word="old"),
        "filter": lambda: {**every_key(tmp_path), "filter": {"cls": 1}},
        "map": lambda: {**every_key(tmp_path), "map": None},
        "include": lambda: {**every_key(tmp_path), "include": tmp_path / "out.txt"},
    }
    for key, keys in changes.items():
        with pytest.raises(StateError, match=key):
            resume(keys())


class Sizes(Task):
    def prepare(self, sample):
        return {"length": len(sample.text())}


def test_validate_and_preview_show_the_curated_data(shards, tmp_path):
    config = {"task": f"{__name__}:Sizes", "sources": [{"shards": shards, **every_key(tmp_path)}], "batch_size": 4}
    path = put(tmp_path / "run.yaml", yaml.safe_dump({**config, "batches_per_epoch": 3}))
    [found] = run_json("validate", path, "--deep")["deep"][0]["sources"]
    assert (found["accepted"], found["skipped"]) == (18, {"filter": 20, "excluded": 2})
    assert run("preview", path, "--batches", "6", "--output", tmp_path / "page.html").status == 0
    assert "excluded" in (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_buckets_hold_curated_clips(tmp_path):
    clips = write_shards(tmp_path, [12], lambda n: {"mp4": clip(12), "json": {"n": n, "caption": f"clip {n}"}})
    source = {"shards": clips, "filter": {"json[n]": {"min": 6}}, "members": {"txt": "json[caption]"}}
    task = {"type": "video", "buckets": {"small": {4: [1, 2]}}, "bucket_shapes": {"small": [[30, 50]]}}
    with Loader(task=task, sources={**source, "map": shout}, evaluate=True, workers=1) as loader:
        assert sorted(text for batch in loader for text in batch["text"]) == sorted(f"CLIP {n}" for n in range(6, 12))


@pytest.mark.slow
def test_prepare_encodes_what_is_left_and_refuses_to_mix_curations(shards, tmp_path):
    umt5, source = save_umt5(tmp_path / "umt5"), {"shards": shards, **every_key(tmp_path)}
    result = run_json("prepare", write_config(tmp_path, source, umt5))
    assert (result["samples"], result["skipped"]) == (18, {"filter": 20, "excluded": 2})
    texts = {int(key): json.loads(members["json"])["text"] for key, members in read_samples(tmp_path / "out").items()}
    assert texts == {n: f"NEW {n}" for n in ALL[::2] if n not in (4, 8)}
    every_key(tmp_path, excluded="4\n")
    assert "exclude" in refusal("prepare", write_config(tmp_path, source, umt5))
