"""Parquet and JSON lines keep the promises that tars do."""

import datetime
import json

import pytest
from PIL import Image

from flamingo_data import Loader, Task
from flamingo_data.errors import StateError
from tests.support.commands import picture, put, run_json
from tests.support.shards import encode

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

ROWS = 24


def write(folder, suffix, word="cat"):
    for shard, numbers in enumerate((range(10), range(10, ROWS))):
        rows = [{"id": n, "text": f"{word} {n}.", "alt": "fox", "score": n, "image": "a.jpg"} for n in numbers]
        path = put(folder / f"{shard}.{suffix}", "\n".join(map(json.dumps, rows)))
        put(folder / "a.jpg", picture(0))
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist([{**row, "image": picture(0)} for row in rows]), path, row_group_size=4)
    return f"{folder}/{{0..1}}.{suffix}"


def loader(tokenizer, source, **keys):
    keys = {"task": "text", "batch_size": 4, "lanes": 1, "workers": 0, "image_processor": {"size": 16}, **keys}
    if keys["task"] == "text":
        source = {**(source if isinstance(source, dict) else {"shards": source}), "ignore": "image"}
    return Loader(sources=[source], tokenizer=tokenizer, **keys)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_other_columns_at_a_resume_are_not_taken_for_other_data(tmp_path, tokenizer, suffix):
    shards, keys = write(tmp_path, suffix), {"batches_per_epoch": 4, "on_change": "continue"}
    with loader(tokenizer, {"shards": shards}, **keys) as first:
        next(iter(first))
        state = first.state_dict()
    changed = {"shards": shards, "members": {"txt": "alt"}, "filter": {"score": {"min": 1}}}
    with loader(tokenizer, changed, **keys) as resumed:
        resumed.load_state_dict(state)
        assert ["fox" in tokenizer.decode(batch["input_ids"][0]) for batch in resumed] == [True] * 3
    write(tmp_path, suffix, "dog")
    with loader(tokenizer, changed, **keys) as other, pytest.raises(StateError, match="holds other data"):
        other.load_state_dict(state)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    "change", [{"filter": {"score": {"min": 0}}}, {"members": {"txt": "alt"}}, {"map": lambda sample: sample}]
)
def test_curation_that_reads_other_columns_repeats_and_loses_nothing(tmp_path, tokenizer, suffix, change):
    keys = {"window_bytes": 4000 if suffix == "parquet" else 700, "shuffle": "shards", "on_change": "continue"}
    source = {"shards": write(tmp_path, suffix)}
    first = loader(tokenizer, source, batches_per_epoch=1, **keys)
    seen = [key for batch in first for key in batch["keys"]]
    changed = loader(tokenizer, {**source, **change}, batches_per_epoch=5, **keys)
    changed.load_state_dict(first.state_dict())
    seen += [key for batch in changed for key in batch["keys"]]
    assert sorted(map(int, seen)) == list(range(ROWS))


def test_the_order_does_not_depend_on_the_folder_of_the_images(tmp_path, tokenizer):
    def order(folder):
        with loader(tokenizer, write(folder, "jsonl"), window_bytes=600, batches_per_epoch=6) as moved:
            return [batch["keys"] for batch in moved]

    assert order(tmp_path / "a") == order(tmp_path / ("long" * 50))


@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_a_pass_gives_each_row_once(tmp_path, tokenizer, suffix):
    with loader(tokenizer, {"shards": write(tmp_path, suffix)}, epoch_mode="pass") as passing:
        assert sorted(int(key) for batch in passing for key in batch["keys"]) == list(range(ROWS))


def shades(tokenizer, source):
    """The grey of each sample's image, by its key."""
    with loader(tokenizer, source, task="caption", evaluate=True, uint8_images=True) as passing:
        return {key: int(image.median()) for batch in passing for key, image in zip(batch["keys"], batch["images"])}


def grey(shade):
    return encode(Image.new("RGB", (16, 16), (shade,) * 3), "PNG")


def table_of_paths(folder):
    for shade in range(4):
        put(folder / f"{shade}.png", grey(shade))
    rows = [{"id": n, "text": "cat", "image": f"{n}.png", "edited": "3.png" if n else None} for n in range(3)]
    return put(folder / "0.jsonl", "\n".join(map(json.dumps, rows)))


@pytest.mark.parametrize("field", ["edited", "json[edited]"])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_members_takes_the_image_from_another_column_and_from_no_other(tmp_path, tokenizer, suffix, field):
    shards = table_of_paths(tmp_path)
    if suffix == "parquet":
        columns = {"id": [0, 1, 2], "text": ["cat"] * 3, "image": [*map(grey, range(3))]}
        pq.write_table(pa.table({**columns, "edited": [None, grey(3), grey(3)]}), shards := tmp_path / "0.parquet")
    assert shades(tokenizer, {"shards": shards, "members": {"jpg": field}}) == {"1": 3, "2": 3}
    assert shades(tokenizer, {"shards": shards, "members": {"jpg": [field, "jpg"]}}) == {"0": 0, "1": 3, "2": 3}


def test_curation_sees_the_path_of_an_image(tmp_path, tokenizer):
    listed = {"file": put(tmp_path / "gone.txt", "1.png"), "field": "json[image]"}
    source = {"shards": table_of_paths(tmp_path), "exclude": listed, "filter": {"json[image]": {"not_in": ["2.png"]}}}
    source["ignore"] = "edited"
    assert shades(tokenizer, source) == {"0": 0}


def test_a_date_is_compared_as_its_text(tmp_path, tokenizer):
    columns = {"id": [1, 2], "text": ["cat"] * 2, "image": [grey(1), grey(2)]}
    pq.write_table(pa.table({**columns, "day": [datetime.date(2020, 1, n) for n in (1, 2)]}), tmp_path / "0.parquet")
    assert shades(tokenizer, {"shards": tmp_path, "filter": {"day": {"not_in": ["2020-01-01"]}}}) == {"2": 2}


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["parquet", "jsonl"])
def test_validate_writes_the_sizes(tmp_path, suffix):
    run_json("validate", write(tmp_path, suffix), "--write-sizes", "--jobs", "1")
    assert json.loads((tmp_path / "sizes.json").read_text()) == {f"0.{suffix}": 10, f"1.{suffix}": 14}


@pytest.mark.parametrize("form", ["parquet", "arrow", "jsonl", "manifest"])
def test_a_shard_whose_first_row_is_large_is_still_shuffled_from_end_to_end(tmp_path, form):
    """That row is all that the planner reads, and its bytes are not the rows that it takes up."""
    rows = [{"file": "a.jpg", "text": str(n), "notes": "." * 140_000} for n in range(200)]
    put(tmp_path / "a.jpg", picture(0))
    path, table = tmp_path / f"rows.{form.replace('manifest', 'jsonl')}", pa.Table.from_pylist(rows)
    if form == "parquet":
        pq.write_table(table, path, row_group_size=10, use_dictionary=False)
    elif form == "arrow":
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=10)
    else:
        put(path, "\n".join(map(json.dumps, rows)))
    source = {"manifest" if form == "manifest" else "shards": str(path)}
    keys = {"batch_size": 16, "lanes": 1, "batches_per_epoch": 1, "window_samples": 100, "workers": 0}
    with Loader(sources=[source], task=Numbers(), **keys) as shuffled:
        [batch] = shuffled
    assert {number // 50 for number in batch.tolist()} == {0, 1, 2, 3}


class Numbers(Task):
    def prepare(self, sample):
        return int(sample.text())
