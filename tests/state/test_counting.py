"""What counting a pass fetches, and what becomes of faults and wrong sizes on the way."""

import json
import os

import pytest

from flamingo_data.errors import ConfigError, ShardError, StoreError
from tests.support.counting import Meter, epoch_of, one_pass, write_data
from tests.support.shards import write_shards
from tests.support.streams import number_loader, take

SIZES = [20, 35, 1, 44, 30, 17, 25, 28]
EVERY = list(range(sum(SIZES)))


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAMINGO_DATA_COUNTS", str(tmp_path / "counts"))
    server = Meter(tmp_path)
    server.size, server.shards = write_data(tmp_path, SIZES), f"{server.url}/{{000..007}}.tar"
    yield server
    server.stop()


def record(folder, sizes, kind="sizes.json"):
    by_name = {f"{n:03d}.tar": size for n, size in enumerate(sizes)}
    (folder / ".nv-meta").mkdir(exist_ok=True)
    files = {
        "sizes.json": {"sizes.json": by_name},
        "_info.json": {"_info.json": {"splits": {"train": {"filenames": [*by_name], "shard_lengths": sizes}}}},
        "img2dataset": {f"{name[:3]}_stats.json": {"successes": size} for name, size in by_name.items()},
        "energon": {
            ".nv-meta/.info.json": {"shard_counts": by_name},
            ".nv-meta/split.yaml": {"split_parts": {"train": [*by_name]}},
            ".nv-meta/dataset.yaml": {
                "sample_type": {"__module__": "megatron.energon", "__class__": "CaptioningSample"},
                "field_map": {"image": "bin", "caption": "txt"},
            },
        },
    }
    for name, value in files[kind].items():
        (folder / name).write_text(json.dumps(value))


def flat(epochs):
    return sorted(number for batches in epochs for batch in batches for number in batch)


def fetched_by(web, action):
    web.served.clear()
    return action(), sum(web.bytes().values()) / web.size


@pytest.mark.parametrize("kind", ["sizes.json", "_info.json", "img2dataset", "energon"])
@pytest.mark.parametrize("keys", [{}, {"evaluate": True, "equal_steps": True, "epoch_mode": "continue"}])
def test_recorded_sizes_spare_the_download(kind, keys, web, tmp_path):
    web.size = write_data(tmp_path, SIZES * 3)
    record(tmp_path, SIZES * 3, kind)
    source = [{"energon": web.url}] if kind == "energon" else web.shards.replace("007", "023")
    loaders = [one_pass(source, rank=rank, world_size=2, **keys) for rank in (0, 1)]
    length, share = fetched_by(web, lambda: len(loaders[0]))
    assert share < 0.3
    epochs = [epoch_of(loader) for loader in loaders]
    assert (flat(epochs), [*map(len, epochs)]) == ([*range(3 * len(EVERY))], [length] * 2)


@pytest.mark.parametrize("lanes", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_a_pass_by_recorded_sizes_mixes_shards_and_resumes_anywhere(lanes, web, tmp_path):
    record(tmp_path, SIZES)
    keys = {"window_samples": 12, "lanes": lanes}
    loader = one_pass(web.shards, **keys)
    first, second = epoch_of(loader), epoch_of(loader)
    assert first != second
    assert flat([first]) == flat([second]) == EVERY
    assert len({sum(number >= sum(SIZES[:n]) for n in range(8)) for batch in first[:2] for number in batch}) >= 4
    for stop in 1, 13, 41:
        stopped, resumed = one_pass(web.shards, **keys), one_pass(str(tmp_path), **keys)
        take(stopped, stop)
        resumed.load_state_dict(stopped.state_dict())
        assert epoch_of(resumed) == first[stop:]
        changed = one_pass(web.shards, lanes=3, batch_size=3, on_change="continue")
        changed.load_state_dict(stopped.state_dict())
        assert flat([first[:stop], epoch_of(changed)]) == EVERY


@pytest.mark.parametrize(("recorded", "word"), [(0, "more"), (10, "more"), (90, "fewer")])
def test_a_wrong_recorded_size_loses_nothing_and_is_named(recorded, word, web, tmp_path, caplog):
    record(tmp_path, [*SIZES[:3], recorded, *SIZES[4:]])
    loader = one_pass(web.shards, lanes=1)
    length, batches = len(loader), epoch_of(loader)
    assert flat([batches]) == EVERY
    assert f"003.tar holds {word} samples" in caplog.text
    assert (f"more than the {length} batches" in caplog.text) == (word == "more")


def test_a_state_from_before_sizes_were_used_keeps_the_counted_order(web, tmp_path):
    counted = epoch_of(one_pass(web.shards))
    record(tmp_path, SIZES)
    state, resumed = (fresh := one_pass(web.shards)).state_dict(), one_pass(web.shards)
    resumed.load_state_dict(state)
    assert epoch_of(resumed) == epoch_of(fresh) != counted
    resumed.load_state_dict({**state, "plan": state["plan"][:6]})
    fresh.load_state_dict(resumed.state_dict())
    assert epoch_of(resumed) == epoch_of(fresh) == counted


def test_ranks_that_cannot_ask_each_other_stop_at_a_size_that_is_too_small(web, tmp_path):
    record(tmp_path, [size // 2 for size in SIZES])
    with pytest.raises(ConfigError, match="Correct the sizes"):
        epoch_of(one_pass(web.shards, rank=0, world_size=2))


def test_a_shard_without_a_recorded_size_is_counted(web, tmp_path):
    record(tmp_path, SIZES[:6])
    assert len(loader := one_pass(web.shards)) == len(EVERY) // 4
    assert flat([epoch_of(loader)]) == EVERY


def test_parquet_is_counted_from_its_footers(web, tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    table = pyarrow.table({"text": [os.urandom(2_000).hex() for _ in range(1_000)]})
    parquet.write_table(table, tmp_path / "0.parquet", row_group_size=50)
    web.size = (tmp_path / "0.parquet").stat().st_size
    for keys in {}, {"shuffle": "shards"}, {"evaluate": True, "equal_steps": True, "epoch_mode": "continue"}:
        length, share = fetched_by(web, one_pass(f"{web.url}/0.parquet", **keys).__len__)
        assert (length, share < 0.5) == (250, True)


@pytest.mark.slow
def test_the_next_job_counts_only_what_has_changed_and_has_the_same_order(web, tmp_path):
    _, first = fetched_by(web, one_pass(web.shards).__len__)
    _, second = fetched_by(web, (kept := one_pass(web.shards)).__len__)
    assert first - second > 0.9
    [file] = (tmp_path / "counts").iterdir()
    damaged = json.loads(file.read_text())
    next(iter(damaged["counts"].values()))[0] += 5
    for text in json.dumps(damaged), "[", "[]":
        file.write_text(text)
        assert fetched_by(web, (again := one_pass(web.shards)).__len__)[1] > 1
    assert epoch_of(again) == epoch_of(kept)

    whole = {"shuffle": "shards", "batch_size": 1}
    len(one_pass(web.shards, **whole))
    write_shards(tmp_path, [7], lambda n: {"txt": "good"})
    length, third = fetched_by(web, one_pass(web.shards, **whole).__len__)
    assert (length, third < first - 0.5) == (len(EVERY) - 13, True)


def test_counts_that_cannot_be_kept_stop_nothing(web, tmp_path, caplog):
    (tmp_path / "counts").touch()
    assert len(one_pass(web.shards)) == len(EVERY) // 4
    assert "FLAMINGO_DATA_COUNTS" in caplog.text


def without_shard_3(web):
    web.fault = lambda request: 404 if request.path.endswith("003.tar") else None


MODES = [{"epoch_mode": "pass", "batches_per_epoch": None}, {"batches_per_epoch": 25}]


@pytest.mark.parametrize("mode", MODES)
def test_a_fault_while_planning_is_raised_if_faults_are(mode, web):
    loader = number_loader(web.shards, on_shard_error="raise", **mode)
    without_shard_3(web)
    with pytest.raises(ShardError, match=r"003\.tar is missing"):
        next(iter(loader))
    web.fault = lambda request: None
    assert list(loader) == list(number_loader(web.shards, **mode))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("steps", [1, 10])
def test_a_rank_that_planned_by_itself_around_a_fault_stops_once_it_has_passed(mode, steps, web):
    loader = number_loader(web.shards, rank=0, world_size=2, **mode)
    without_shard_3(web)
    take(loader, steps)
    web.fault = lambda request: None
    with pytest.raises(StoreError, match=r"003\.tar is missing.*can be read now"):
        list(loader)


def test_a_fault_that_lasts_is_skipped_by_all_ranks_and_never_kept(web):
    without_shard_3(web)
    loaders = [one_pass(web.shards, rank=rank, world_size=2) for rank in (0, 1)]
    assert flat(map(epoch_of, loaders)) == EVERY[:56] + EVERY[100:]
    assert any(loader.stats()["shard_errors"] for loader in loaders)
    web.fault = lambda request: None
    assert flat(epoch_of(one_pass(web.shards, rank=rank, world_size=2)) for rank in (0, 1)) == EVERY
