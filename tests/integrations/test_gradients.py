"""Two ranks on chats with images, videos and neither get the gradients of one unsharded process, for each weighting."""

import pytest

from tests.support.jobs import launcher
from tests.support.mixed_chats import mixed_sources
from tests.support.shards import caption_shards

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def run():
    with launcher("tests.support.gradient_programs") as run:
        yield lambda program, **arguments: run(program, 2, **arguments) == [0, 0]


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    return {
        name: mixed_sources(tmp_path_factory.mktemp(name), weighted=name != "plain") for name in ("plain", "weighted")
    }


def test_ddp_and_fsdp_with_the_tower_trained_and_frozen(run, chats):
    assert run("in_a_plain_loop", **chats)


def test_accelerate(run, chats):
    assert run("under_accelerate", **chats)


@pytest.mark.parametrize("variant", ["full", "lora", "trl"])
def test_trainer_with_gradient_checkpointing_and_what_it_logs(run, chats, tmp_path, variant):
    assert run("under_trainer", folder=tmp_path, variant=variant, **chats)


@pytest.mark.parametrize("strategy", ["ddp", "model_parallel"])
def test_lightning(run, chats, strategy):
    assert run("under_lightning", strategy=strategy, **chats)


@pytest.mark.parametrize("strategy", ["ddp", "model_parallel"])
def test_lightning_resumes_exactly_after_it_has_asked_for_the_data_early(run, chats, tmp_path, strategy):
    assert run("resuming_lightning", plain=chats["plain"], folder=tmp_path, strategy=strategy)


def test_no_filler_is_trained_on_or_scored_without_labels(run, tmp_path):
    assert run("without_labels", shards=caption_shards(tmp_path / "pairs", [13]), folder=tmp_path)
