"""TRL's `DPOTrainer` on a loader of pairs, and generation from their prompts, on two ranks."""

import copy
import json
import signal

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from tests.support.chats import chat_tokenizer
from tests.support.jobs import launcher
from tests.support.pairs import numbered_pair
from tests.support.shards import write_shards

pytestmark = [pytest.mark.frameworks, pytest.mark.timeout(400)]

PAIRS = 9


@pytest.fixture(scope="module")
def run():
    with launcher("tests.support.dpo_program") as run:
        yield run


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("pairs"), [PAIRS], numbered_pair)


def trained(run, folder, ranks, **arguments):
    assert run("train", ranks, folder=folder, **arguments) == [0] * ranks
    return torch.load(folder / "result.0", weights_only=True)


def test_the_loss_falls_on_two_ranks_through_a_kill_and_a_resume(run, shards, tmp_path):
    given = {"shards": shards, "batch_size": 2, "num_train_epochs": 2, "learning_rate": 0.003}
    whole = trained(run, tmp_path / "whole", 2, **given)
    assert -signal.SIGKILL in run("train", 2, folder=tmp_path / "resumed", kill_after=3, **given)
    resumed = trained(run, tmp_path / "resumed", 2, **given)
    assert (whole["batches"], resumed["batches"]) == (6, 4)
    torch.testing.assert_close(resumed["weights"], whole["weights"], rtol=0, atol=0)
    losses = [each["loss"] for each in resumed["logs"]]
    assert losses == [each["loss"] for each in whole["logs"]]
    assert losses[0] == pytest.approx(0.693, abs=0.001)
    assert losses[-1] < losses[0] / 4


def test_short_batches_and_filler_leave_the_mean_over_the_pairs(run, shards, tmp_path):
    """One step takes a whole pass: as one batch, or as three on each rank, with a short one and one of filler."""
    given = {"shards": shards, "max_steps": 2, "optim": "sgd", "learning_rate": 0.01}
    one = trained(run, tmp_path / "one", 1, batch_size=PAIRS, **given)
    two = trained(run, tmp_path / "two", 2, batch_size=2, gradient_accumulation_steps=3, **given)
    assert two["logs"][0]["data/filler_rows"] == 2
    for name in ("loss", "grad_norm", "num_tokens"):
        assert [each[name] for each in two["logs"]] == pytest.approx([each[name] for each in one["logs"]], rel=2e-3)
    assert two["evaluation"]["eval_loss"] == pytest.approx(one["evaluation"]["eval_loss"], rel=2e-3)
    assert two["evaluation"]["eval_rewards/accuracies"] == one["evaluation"]["eval_rewards/accuracies"] == 1


def test_a_batch_of_filler_leaves_a_loss_over_tokens_finite(run, shards, tmp_path):
    result = trained(run, tmp_path, 2, shards=shards, batch_size=2, num_train_epochs=1, loss_type=["sigmoid", "sft"])
    assert result["logs"][-1]["data/filler_rows"] == 2
    assert all(0 < each[name] < 1e4 for each in result["logs"] for name in ("loss", "grad_norm"))
    assert 0 < result["evaluation"]["eval_loss"] < 1e4


def test_a_language_model_trains_on_pairs_with_a_tokenizer_alone(tmp_path):
    import transformers
    import trl

    from tests.support.dpo_program import PairTrainer

    shards = write_shards(tmp_path, [4], lambda n: {"json": {"prompt": f"{n}?", "chosen": "Yes.", "rejected": "No."}})
    loader = Loader(sources=shards, task="preference", tokenizer=chat_tokenizer(), batch_size=4, epoch_mode="pass")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(loader.tokenizer), **sizes))
    args = trl.DPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], learning_rate=0.01, max_steps=4)
    with loader:
        trainer = PairTrainer(model=model, ref_model=copy.deepcopy(model), args=args, train_dataset=loader)
        assert trainer.train().training_loss < 0.69


def test_two_ranks_answer_each_question_once_as_one_does(run, shards, tmp_path):
    assert (
        run("answer", 2, folder=tmp_path, shards=shards) + run("answer", 1, folder=tmp_path, shards=shards) == [0] * 3
    )
    first, second, alone = (json.loads((tmp_path / f"answers.{rank}").read_text()) for rank in (0, 1, "alone"))
    assert sorted(first + second) == alone
    assert [number for number, _ in alone] == list(range(PAIRS))


@pytest.mark.parametrize(
    "option",
    [
        {"precompute_ref_log_probs": True},
        {"precompute_ref_batch_size": 4},
        {"padding_free": True},
        {"pad_to_multiple_of": 8},
        {"truncation_mode": "keep_end"},
        {"max_length": 512},
        {"arguments": {"data_collator": list}},
        {"arguments": {"compute_metrics": dict}},
        {"arguments": {"eval_dataset": [{"prompt": "a"}]}},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*truncation mode")
def test_what_a_stream_cannot_honour_is_refused_by_name(shards, tmp_path, option):
    from tests.support.dpo_program import pair_loader, pair_trainer

    [name] = option.get("arguments", option)
    with pytest.raises(ConfigError, match=name):
        pair_trainer(tmp_path, pair_loader(shards), **option)


def test_a_trainer_refuses_a_loader_of_another_kind(shards, tmp_path):
    from flamingo_data.integrations.transformers import Trainer
    from tests.support.dpo_program import pair_loader, pair_trainer

    with pytest.raises(ConfigError, match="task: preference"):
        pair_trainer(tmp_path, pair_loader(shards, task="conversation"))
    dpo = pair_trainer(tmp_path, pair_loader(shards), max_length=2048)
    with pytest.raises(ConfigError, match="task: preference"):
        dpo.evaluate(pair_loader(shards, task="conversation", evaluate=True))
    with pytest.raises(ConfigError, match="predict"):
        dpo.predict(pair_loader(shards, evaluate=True))
    with pytest.raises(ConfigError, match="DPOTrainer"):
        Trainer(model=dpo.model, args=dpo.args, train_dataset=pair_loader(shards)).train()
