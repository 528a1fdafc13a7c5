"""Shards that a `pipe:` command writes."""

import json
import os
import time

import psutil
import pytest

from flamingo_data import Loader
from flamingo_data.errors import NoUsableDataError, ShardError, StoreError
from tests.support.checksums import (
    Checksums,
    checksum_loader,
    noise_shards,
    read_epoch,
    read_keys,
    shorten_back_off,
    state_after,
)

ALL_KEYS = [str(number) for number in range(24)]


@pytest.fixture(autouse=True)
def in_a_folder_of_shards(tmp_path, monkeypatch):
    noise_shards(tmp_path)
    monkeypatch.chdir(tmp_path)
    shorten_back_off(monkeypatch)


def script(folder, text):
    """A command that runs `text` with a shard as $1. $RUN counts the earlier runs for that shard."""
    (folder / "fetch").write_text(f'touch "$1.runs"; RUN=$(wc -l <"$1.runs"); echo >>"$1.runs"\n{text}\n')
    return "pipe:sh fetch"


def local_batches():
    """Pipes cannot be cut into blocks, so they keep the shard order."""
    return read_epoch("{000..003}.tar", shuffle="shards")[0]


def fault_of(stats):
    ((reason, (example,)),) = stats["shard_error_examples"].items()
    return reason, example["detail"]


@pytest.mark.parametrize(
    "command", ["cat {000..003}.tar", "gzip -1 <{000..003}.tar | gzip -d", "gzip -1c {000..003}.tar"]
)
def test_a_pipe_gives_the_batches_of_local_files(command):
    batches, stats = read_epoch(f"pipe:{command}")
    assert batches == local_batches()
    assert (stats["retries"], stats["shard_errors"]) == (0, {})


@pytest.mark.parametrize("ending", ["kill -9 $$", "exit 1", "exec sleep 60"])
@pytest.mark.slow
def test_a_pipe_that_dies_or_stalls_is_run_again_to_the_same_batches(tmp_path, ending):
    command = script(tmp_path, f'[ $RUN -ge 2 ] && exec cat "$1"; head -c $((RUN * 200000 + 99999)) "$1"; {ending}')
    shards, limits = f"{command} {{000..003}}.tar", {"stall_seconds": 0.5, "pipe_retries": 10}
    expected = local_batches()
    batches, stats = read_epoch(shards, limits=limits)
    assert batches == expected
    assert stats["retries"] >= 8
    assert not stats["shard_errors"]

    for runs in tmp_path.glob("*.runs"):
        runs.unlink()
    assert read_epoch(shards, state_after(17, "pipe:cat {000..003}.tar"), limits=limits)[0] == expected[17:]


@pytest.mark.parametrize("retries", [0, 3])
def test_repeated_failure_at_one_offset_is_a_damaged_shard(tmp_path, retries):
    command = script(tmp_path, 'head -c 100000 "$1"; echo the disk is on fire >&2; exit 5')
    keys, stats = read_keys(f"{command} 000.tar", limits={"pipe_retries": retries})
    assert keys == ALL_KEYS[:4]
    detail = f"the command exited with status 5: the disk is on fire ({retries + 1} attempts, at byte 100,000)"
    assert fault_of(stats) == ("damaged", detail)
    assert (stats["retries"], stats["skipped"]) == (retries, {"truncated_sample": 1})


def with_outage(folder, first_run, last_run, failure="exit 1"):
    """Shards whose commands all fail between those runs, which are counted over all of them."""
    is_down = f"N=$(cat ./*.runs | wc -l); [ $N -ge {first_run} ] && [ $N -le {last_run} ]"
    return script(folder, f'{is_down} && {{ {failure}; }}; cat "$1"') + " {000..003}.tar"


@pytest.mark.parametrize("failure", ["exit 1", "exit 0"])
@pytest.mark.parametrize(("first_run", "last_run"), [(1, 12), (3, 6), (3, 7), (3, 25)])
def test_an_outage_drops_no_shard(tmp_path, first_run, last_run, failure):
    keys, stats = read_keys(with_outage(tmp_path, first_run, last_run, failure))
    assert (keys, stats["shard_errors"]) == ([str(number) for number in range(96)], {})


def test_an_outage_in_the_middle_of_a_shard_is_waited_out(tmp_path):
    command = script(tmp_path, '[ $RUN = 0 ] && head -c 100000 "$1"; [ $RUN -ge 9 ] && cat "$1"')
    keys, stats = read_keys(f"{command} 000.tar")
    assert (keys, stats["shard_errors"]) == (ALL_KEYS, {})


def test_an_outage_that_lasts_is_an_error_after_which_nothing_is_lost(tmp_path):
    command, batches = script(tmp_path, '[ -e down ] && echo no route >&2 && exit 1; cat "$1"'), []
    with checksum_loader(f"{command} {{000..003}}.tar", evaluate=True, limits={"outage_seconds": 0.2}) as loader:
        batches.append(next(running := iter(loader)))
        (tmp_path / "down").touch()
        with pytest.raises(StoreError, match=r"no route\. .* has worked .* raise limits\.outage_seconds"):
            batches.extend(running)
        (tmp_path / "down").unlink()
        assert batches + list(loader) == read_epoch("{000..003}.tar", evaluate=True)[0]


@pytest.mark.parametrize("number", [0, 2])
@pytest.mark.parametrize("reason", ["missing", "empty"])
def test_a_hole_in_the_numbering_is_no_outage(tmp_path, number, reason):
    (hole := tmp_path / f"00{number}.tar").unlink()
    if reason == "empty":
        hole.touch()
    keys, stats = read_keys("pipe:cat {000..003}.tar")
    assert (len(keys), stats["shard_errors"]) == (72, {reason: 1})


def test_an_outage_of_one_of_two_stores_drops_no_shard(tmp_path):
    command = script(tmp_path, '[ $1 = 003.tar ] && [ $RUN -lt 9 ] && exit 1; [ $1$RUN = 002.tar0 ] && exec cat "$1"')
    with open("fetch", "a") as file:
        file.write('[ $(wc -l <003.tar.runs) -gt 9 ] && cat "$1"')
    keys, stats = read_keys([f"{command} 002.tar", "pipe:cat 000.tar", f"{command} 003.tar"])
    assert (len(keys), stats["shard_errors"]) == (72, {})


@pytest.mark.parametrize("writer", ["cat 000.tar", "gzip -1c 000.tar"])
def test_a_late_exit_status_is_seen(writer):
    shards, limits = f"pipe:{writer}; exec >&-; sleep 0.2; exit 3", {"pipe_retries": 0}
    keys, stats = read_keys(shards, limits=limits)
    assert keys == ALL_KEYS
    assert fault_of(stats)[1].startswith("the command exited with status 3")
    with pytest.raises(ShardError, match="status 3"):
        read_keys(shards, limits=limits, on_shard_error="raise")


def test_a_failure_early_in_a_pipeline_is_seen():
    _, stats = read_keys(["000.tar", "pipe:cat gone.tar | cat"])
    reason, detail = fault_of(stats)
    assert reason == "missing"
    assert "status 1: cat: gone.tar: No such file" in detail


def test_a_reader_in_the_pipeline_may_stop_early():
    keys, stats = read_keys(f"pipe:cat 000.tar 001.tar | head -c {os.path.getsize('000.tar')}")
    assert (keys, stats["shard_errors"]) == (ALL_KEYS, {})


def test_a_cut_shard_is_seen_even_if_the_command_succeeds():
    keys, stats = read_keys("pipe:head -c 100000 000.tar")
    assert keys == ALL_KEYS[:4]
    assert "cut short" in fault_of(stats)[1]


def test_a_command_that_writes_much_to_standard_error_does_not_block():
    assert read_keys("pipe:cat 001.tar >&2; cat 000.tar")[0] == ALL_KEYS


def test_other_bytes_on_the_second_run_are_an_error(tmp_path):
    command = script(tmp_path, '[ $RUN -ge 1 ] && exec cat 001.tar; head -c 100000 "$1"; exit 1')
    with pytest.raises(StoreError, match="changed while it was being read"):
        read_keys(f"{command} 000.tar")


def test_a_missing_program_is_an_error():
    with pytest.raises(StoreError, match=r"no-such-program.*not found.*Install it"):
        read_epoch("pipe:cat {000..003}.tar | no-such-program")


def test_commands_that_all_fail_are_an_error_that_quotes_them():
    with pytest.raises(NoUsableDataError, match=r"(?s)missing shards: 3.*No such file"):
        read_epoch("pipe:cat {a,b,c}/000.tar")


@pytest.mark.parametrize(
    "command",
    [
        "TOKEN=hunter2 cat gone.tar",
        "cat --header='Authorization: Bearer hunter2' gone.tar",
        "cat gone.tar --password hunter2 )",
        "cat 'scheme://me:hunter2@host/gone.tar?sig=hunter2'",
        "cat hunter2",
    ],
)
def test_a_commands_secrets_are_never_shown(caplog, command):
    with checksum_loader(["000.tar", f"pipe:{command}"], evaluate=True) as loader:
        list(loader)
        assert loader.stats()["shard_errors"] == {"missing": 1}
        assert "hunter2" not in f"{loader.stats()} {loader.state_dict()} {caplog.text}"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('"$LOGIN"', "denied: ..."),
        ("--password abc", "denied: ... ..."),
        ("-u m:abc", "denied: -u m:..."),
        ('"$PIN_KEY" abcd', "denied: ... abcd"),
        ("", "denied: ..."),
    ],
)
def test_short_secrets_and_those_in_variables_are_never_shown(tmp_path, monkeypatch, arguments, shown):
    for name, value in {"LOGIN": "hunter2", "PIN_KEY": "abc", "STORE_TOKEN": "hunter3"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "fetch").write_text('shift; echo denied: "${@:-$STORE_TOKEN}" >&2; exit 1')
    _, stats = read_keys(["000.tar", f"pipe:sh fetch gone.tar {arguments}"], limits={"pipe_retries": 0})
    assert f"{shown} (1 attempts" in fault_of(stats)[1]


def test_a_state_outlives_a_token():
    state = state_after(5, "pipe:TOKEN=old cat {000..003}.tar")
    assert read_epoch("pipe:TOKEN=new cat ./{000..003}.tar", state)[0] == local_batches()[5:]


ODD_NAMES = ["pipe:touch ran #.tar", "$(touch ran).tar", "a::pipe:touch ran #.tar", "{pipe:touch ran #,b}.tar"]


@pytest.mark.parametrize("pattern", [".", "*", "*.tar", "**/*.tar", "paths"])
def test_a_name_from_a_listing_never_reaches_a_shell(tmp_path, pattern):
    for shard, name in zip(sorted(tmp_path.iterdir()), ODD_NAMES):
        shard.rename(name)
    shards = [path.relative_to(tmp_path) for path in tmp_path.iterdir()] if pattern == "paths" else pattern
    assert len(read_keys(shards)[0]) == 96
    assert not os.path.exists("ran")


def test_a_name_from_a_file_never_reaches_a_shell(tmp_path):
    os.mkdir(".nv-meta")
    sample_type = {"__module__": "megatron.energon", "__class__": "CaptioningSample"}
    (tmp_path / ".nv-meta/dataset.yaml").write_text(
        json.dumps({"sample_type": sample_type, "field_map": {"image": "bin", "caption": "txt"}})
    )
    (tmp_path / ".nv-meta/split.yaml").write_text(json.dumps({"split_parts": {"train": ODD_NAMES}}))
    with pytest.raises(NoUsableDataError, match="missing shards"):
        list(Loader(sources={"energon": "."}, task=Checksums(), batch_size=1, evaluate=True, workers=0))
    assert not os.path.exists("ran")


def processes_in(folder):
    """Shells and their commands, wherever in the process tree they have ended up."""
    everything = psutil.process_iter(["cwd", "name"])
    return [p for p in everything if p.info["cwd"] == str(folder) and p.info["name"] in ("sh", "bash", "cat", "sleep")]


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("writer", ["cat {000..003}.tar", "head -c 250000 {000..003}.tar"])
def test_no_process_is_left_after_close(tmp_path, workers, writer):
    """The first command is blocked by a full pipe. The second hangs, well within its time limit."""
    with checksum_loader(f"pipe:({writer}; sleep 600) | cat", workers=workers, limits={"stall_seconds": 600}) as loader:
        next(iter(loader))
        assert processes_in(tmp_path)
    assert eventually(lambda: not processes_in(tmp_path))
