"""Real jobs on two ranks are killed, and go on as if they had not been."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from tests.support.jobs import launcher
from tests.support.shards import caption_shards
from tests.support.streams import number_shards
from tests.support.token_rows import TokenRows, language_model
from tests.support.vlms import IMAGE, members, message, pictures, shard_of

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

SAMPLES, VALIDATION, EPOCHS = 56, 11, 3
# A pass has a length of seven steps, but with these samples skipped it ends after five or six.
USABLE = [number for number in range(SAMPLES) if number % 3]
STREAM, PASS = {"batches_per_epoch": 6}, {"epoch_mode": "pass"}
SCENARIOS = {
    "mid-epoch": {"keys": STREAM, "accumulate": 1, "save_every": 4, "kill_at": 10, "saved": 8},
    "end of an epoch": {"keys": STREAM, "accumulate": 1, "save_every": None, "kill_at": 9, "saved": 6},
    "last step of an epoch": {"keys": STREAM, "accumulate": 1, "save_every": 6, "kill_at": 9, "saved": 6},
    "accumulation": {"keys": STREAM, "accumulate": 4, "save_every": 3, "kill_at": 15, "saved": 10},
    "short passes": {"keys": PASS, "accumulate": 2, "save_every": 4, "kill_at": 11, "saved": None},
}
FRAMEWORKS = ["trainer", "accelerate", "lightning"]


@pytest.fixture(scope="module")
def run():
    with launcher("tests.support.framework_programs") as run:
        yield run


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    train, val = tmp_path_factory.mktemp("train"), tmp_path_factory.mktemp("val")
    (train / "__len__").write_text(str(SAMPLES))
    return number_shards(train, [SAMPLES // 8] * 8, lambda n: n not in USABLE), number_shards(val, [10, 1])


class Job:
    """Runs in `folder`, from its latest checkpoint if it has one."""

    def __init__(self, run, program, folder, ranks, kill_at=None, **arguments):
        diary = f"{folder}-{'killed' if kill_at else 'ended'}"
        codes = run(f"with_{program}", ranks, folder=folder, diary=diary, kill_at=kill_at, **arguments)
        if kill_at:  # The slower rank may first notice that the other is gone.
            assert -signal.SIGKILL in codes
        else:
            assert codes == [0] * ranks
        self.folder = folder
        self._ranks = [[*map(json.loads, Path(f"{diary}.{rank}").read_text().splitlines())] for rank in range(ranks)]

    def noted(self, kind):
        """For each rank."""
        return [[value for name, value in rank if name == kind] for rank in self._ranks]

    @property
    def steps(self):
        return list(zip(*self.noted("batch")))

    @property
    def samples(self):
        return [sorted(sample for rank in step for sample in rank["samples"]) for step in self.steps]

    @property
    def weights(self):
        return torch.load(self.folder / "weights.0", weights_only=True)


def arguments(shards, keys, accumulate, save_every, batch_size=4):
    train = {"shards": shards[0], "batch_size": batch_size, **keys}
    return {"train": train, "val": {"shards": shards[1], "evaluate": True}, "accumulate": accumulate} | {
        "save_every": save_every
    }


def killed_and_resumed(run, framework, folder, kill_at, **given):
    whole = Job(run, framework, folder / "whole", 2, **given)
    Job(run, framework, folder / "resumed", 2, kill_at, **given)
    shutil.copytree(folder / "resumed", folder / "alone")
    resumed = Job(run, framework, folder / "resumed", 2, **given)
    saved = len(whole.steps) - len(resumed.steps)
    assert 0 < saved < kill_at
    assert resumed.steps == whole.steps[saved:]
    return whole, resumed, saved


def true_loss(weights):
    model, batch = language_model(), TokenRows().collate(list(range(VALIDATION)))
    model.load_state_dict(weights)
    return model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.item()


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_killed_job_resumes_exactly_and_on_one_rank(framework, scenario, run, shards, tmp_path):
    keys, accumulate, save_every, kill_at, expected = SCENARIOS[scenario].values()
    given = arguments(shards, {**keys, "workers": int(scenario == "mid-epoch")}, accumulate, save_every)
    whole, resumed, saved = killed_and_resumed(run, framework, tmp_path, kill_at, **given)
    assert saved == (expected or saved)
    torch.testing.assert_close(resumed.weights, whole.weights, rtol=0, atol=0)

    seen = [sample for step in whole.samples for sample in step]
    assert whole.noted("delivered")[0][-1] == len(seen)
    validations = whole.noted("val")[0]
    assert [each["samples"] for each in validations] == [list(range(VALIDATION))] * EPOCHS
    assert validations[-1]["loss"] == pytest.approx(true_loss(whole.weights), rel=1e-5)

    alone = Job(run, framework, tmp_path / "alone", 1, **arguments(shards, keys, accumulate, save_every, 8))
    if keys is PASS:
        before = [sample for step in whole.samples[:saved] for sample in step]
        for samples in seen, before + [sample for step in alone.samples for sample in step]:
            passes = [samples[start : start + len(USABLE)] for start in range(0, len(samples), len(USABLE))]
            assert [sorted(each) for each in passes] == [USABLE] * EPOCHS
    else:
        assert len(whole.steps) == 6 * EPOCHS
        assert alone.samples == whole.samples[saved:]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_half_the_global_batch_finishes_the_same_pass(framework, run, shards, tmp_path):
    given = arguments(shards, PASS, accumulate=1, save_every=7)
    before = Job(run, framework, tmp_path / "run", 2, 9, **given).samples[:7]
    after = Job(run, framework, tmp_path / "run", 1, **given)
    assert sorted(sample for step in before + after.samples for sample in step) == sorted(USABLE * EPOCHS)
    assert len(after.noted("val")[0]) == EPOCHS - 1


@pytest.mark.parametrize("family", ["qwen2.5", "gemma3"])
def test_trainer_resumes_packed_passes_of_chats(family, run, tmp_path):
    def chat(number):
        images = pictures(*[(40 + number, 30), (20, 70)][: number % 3])
        turns = [message("user", *[IMAGE] * len(images), "Which? " * (number % 7)), message("assistant", str(number))]
        return members({"messages": turns}, images)

    given = {"family": family, "shards": shard_of(tmp_path, *map(chat, range(23)))}
    whole, resumed, saved = killed_and_resumed(run, "packed_chats", tmp_path, 6, batch_size=1, **given)
    [(packed, unpacked)] = whole.noted("val")[0]
    assert packed == pytest.approx(unpacked, rel=1e-5)
    assert resumed.noted("val") == whole.noted("val")
    alone = Job(run, "packed_chats", tmp_path / "alone", 1, batch_size=2, **given)
    for steps in whole.samples, whole.samples[:saved] + alone.samples:
        seen = [sample for step in steps for sample in step]
        assert sorted(seen[:23]) == list(range(23))
        assert len(set(seen[23:46])) == len(seen[23:46]) > 0


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_job_goes_on_with_more_shards_only_if_it_is_told_to(framework, run, shards, tmp_path):
    fewer = shards[0].replace("007}", "005}"), shards[1]
    before = Job(run, framework, tmp_path / "run", 2, 4, **arguments(fewer, PASS, 1, 2)).samples[:2]
    given = arguments(shards, PASS, 1, 2)
    assert run(f"with_{framework}", 1, folder=tmp_path / "run", diary=tmp_path / "no", kill_at=None, **given) == [1]
    after = Job(run, framework, tmp_path / "run", 2, **arguments(shards, {**PASS, "on_change": "continue"}, 1, 2))
    assert sorted(sample for step in before + after.samples for sample in step) == sorted(USABLE * EPOCHS)


@pytest.mark.parametrize(
    ("keys", "options"),
    [(STREAM, {"limit_train_batches": 4}), (STREAM, {"save_on_validation": True}), (PASS, {"max_steps": 12})],
    ids=["limit_train_batches", "saved on validation", "max_steps"],
)
def test_lightning_resumes_between_epochs_under_its_other_settings(keys, options, run, shards, tmp_path):
    killed_and_resumed(run, "lightning", tmp_path, 8, **arguments(shards, keys, 1, None), **options)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_script_of_open_clip_trains_and_resumes(accumulate, run, tmp_path):
    shards = caption_shards(tmp_path / "data", [6] * 8)

    def words(batch_size):
        data = ["--train-data", shards, "--val-data", shards, "--train-num-samples", 32, "--workers", 2 - accumulate]
        return [*data, "--batch-size", batch_size, "--accum-freq", accumulate, "--lr", 0.01]

    whole, resumed, saved = killed_and_resumed(run, "open_clip", tmp_path, 7, words=words(4))
    assert (saved, len(whole.steps)) == (4, 4 * EPOCHS)
    images = [sorted(first + second) for first, second in zip(*whole.noted("images"))]
    assert [sorted(first + second) for first, second in zip(*resumed.noted("images"))] == images[len(images) // 3 :]
    log = (tmp_path / "whole/run/out.log").read_text()
    assert "'data/delivered': 96" in log
    assert "num_samples: 48" in log

    alone = Job(run, "open_clip", tmp_path / "alone", 1, words=words(8))
    assert list(map(sorted, alone.noted("images")[0])) == images[len(images) // 3 :]


def test_accelerate_moves_the_loader_to_the_data_parallel_rank(run, shards):
    assert run("with_context_parallelism", 4, shards=shards[0]) == [0] * 4
