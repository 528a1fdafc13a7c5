"""`step_loss` in one process. `tests/integrations/test_gradients.py` has ranks and frameworks."""

import copy
import pickle

import pytest
import torch

from flamingo_data import Loader, WeightedLabels, step_loss
from flamingo_data.errors import ConfigError, StateError
from tests.support.mixed_chats import Reference, chat_loader, gradient_of, mixed_sources, real_examples
from tests.support.streams import number_shards
from tests.support.token_rows import language_model, token_loader
from tests.support.tokenizers import make_tokenizer
from tests.support.vlms import members, model_of, pictures, shard_of


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {each: mixed_sources(tmp_path_factory.mktemp("chats"), False, each) for each in (False, True)}


@pytest.fixture(scope="module")
def model():
    return copy.deepcopy(model_of("qwen2"))


@pytest.fixture(scope="module")
def reference(model, sources):
    return Reference(model, sources[False])


@pytest.mark.parametrize(
    ("weighting", "weighted", "packing"),
    [
        ("token", False, False),
        ("token", True, {"max_tokens": 130}),
        ("sample", False, {"max_tokens": 130}),
        ("sqrt", True, False),
    ],
)
def test_accumulated_gradients_are_those_of_the_weighted_mean(model, sources, reference, weighting, weighted, packing):
    loader = chat_loader(sources[weighted], loss_weighting=weighting, packing=packing, batches_per_step=4)
    steps, examples, total = [], [], 0
    for batch in loader:
        (loss := step_loss(model, batch)).backward()
        examples, total = examples + real_examples(batch), total + loss.item()
        if batch.info.ends_step:
            assert total == pytest.approx(reference.step(examples, weighting, weighted)[0], rel=1e-4)
            steps.append((examples, gradient_of(model)))
            examples, total = [], 0
    reference.check(steps, weighting, weighted)


@pytest.mark.parametrize("template", ["v1", "tokenizer"])
def test_each_token_has_its_turns_weight_in_the_llava_format(tmp_path, template):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.role + ': ' + m.content + eos_token }}{% endfor %}"
    answers = {"A cat.": 0.5, "A dog.": 0, "A bird " * 12 + "flies.": 2}
    turns = [
        [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": a, "weight": w}]
        for a, w in answers.items()
    ]
    shard = shard_of(
        tmp_path, members({"conversations": [t for pair in turns for t in pair]}, pictures(*[(32, 32)] * 3))
    )
    task = {
        "type": "conversation",
        "template": template,
        "system": "",
        "placeholder": {"tokens": ["<image>"], "patch_size": 112},
    }
    most = 500
    for is_whole in (True, False):
        keys = {"task": {**task, "max_tokens": most}, "tokenizer": tokenizer, "batch_size": 1, "workers": 0}
        [batch] = Loader(sources=shard, evaluate=True, **keys)
        ids, weights = batch["labels"].ids, batch["labels"].weights
        light, heavy = (tokenizer.decode(ids[weights == each], skip_special_tokens=True).strip() for each in (0.5, 2))
        assert torch.equal(ids != -100, (weights == 0.5) | (weights == 2))
        assert (light, heavy[:6], heavy.endswith("flies.")) == ("A cat.", "A bird", is_whole)
        most = ids.shape[1] - 10


def test_a_run_from_before_turns_had_weights_goes_on_without_those_chats(sources):
    def make(**options):
        return chat_loader(sources[True], task={"type": "conversation", **options})

    old, resumed = make(turn_weights=False), make()
    next(iter(old))
    state = old.state_dict()
    assert "turn_weights" not in str(state)  # As in the states of releases without the option.
    resumed.load_state_dict(state)
    assert [batch.info.keys for batch in resumed] == [batch.info.keys for batch in old]
    assert old.stats()["skipped"] == {"unsupported_content": 5}
    with pytest.raises(StateError, match="turn_weights"):
        make(turn_weights=True).load_state_dict(state)


def test_a_loss_that_knows_nothing_of_weights_fails(model, sources):
    batch = next(iter(chat_loader(sources[False], loss_weighting="sample")))
    with pytest.raises(ConfigError, match="step_loss"):
        model(**batch)
    with pytest.raises(ConfigError, match="step_loss"):
        (batch["labels"] != -100).sum()
    torch.testing.assert_close(batch["labels"].weights.sum(1), torch.ones(2))
    assert batch.to(torch.bfloat16)["labels"].weights.dtype == torch.float32


def test_a_mixture_of_experts_keeps_its_router_loss_under_weights(tmp_path):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    routing = {"num_local_experts": 2, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=64, num_key_value_heads=1, **sizes, **routing))
    batch = next(iter(token_loader(number_shards(tmp_path, [4]), batches_per_epoch=1)))
    own = step_loss(model, batch)
    batch["labels"] = WeightedLabels.of(batch["labels"])
    torch.testing.assert_close(step_loss(model, batch), own)


def test_loss_weighting_is_refused_where_it_would_do_nothing(captions, tokenizer):
    with pytest.raises(ConfigError, match="loss_weighting needs"):
        Loader(sources=captions, task="clip", tokenizer=tokenizer, batch_size=2, evaluate=True, loss_weighting="sqrt")


@pytest.mark.parametrize("returns", ["loss", "logits"])
@pytest.mark.parametrize("mode", [{"epoch_mode": "pass"}, {"evaluate": True, "equal_steps": True}])
def test_a_batch_of_filler_gives_zero(tmp_path, returns, mode):
    shards, model = number_shards(tmp_path, [5]), language_model()
    batches = [each for rank in (0, 1) for each in token_loader(shards, batch_size=1, rank=rank, world_size=2, **mode)]
    batch = next(each for each in batches if all(each.info.filler))
    loss = step_loss(lambda **inputs: getattr(model(**inputs), returns), batch)
    loss.backward()
    assert loss == 0
    assert all(not each.grad.any() for each in model.parameters())


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_reading_ahead_for_a_steps_weight_moves_nothing_and_stops_at_the_epochs_end(tmp_path, workers):
    shards, model = number_shards(tmp_path, [20, 20]), language_model()
    plain = token_loader(shards, batches_per_epoch=5)
    with token_loader(shards, batches_per_epoch=5, batches_per_step=3, workers=workers) as loader:
        for _ in range(2):
            shares, ends = [], []
            for expected, batch in zip(iter(plain), loader):
                mean = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
                shares.append((step_loss(model, pickle.loads(pickle.dumps(batch))) / mean).item())
                ends.append(batch.info.ends_step)
                assert (batch["keys"], loader.state_dict()) == (expected["keys"], plain.state_dict())
                assert loader.stats()["delivered"] == plain.stats()["delivered"]
            assert ends == [False, False, True, False, True]
            assert (sum(shares[:3]), sum(shares[3:])) == pytest.approx((1, 1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_copied_loader_reads_ahead_in_itself(tmp_path, duplicate):
    original = token_loader(number_shards(tmp_path, [20, 20]), batches_per_epoch=6, batches_per_step=3)
    original.skip(3)
    original.close()
    loader = duplicate(original)
    del original
    batches = iter(loader)
    first = next(batches).info
    assert first.optimizer_step.total_weight() == first.weight + sum(batch.info.weight for batch in batches)


def test_a_task_without_labels_has_its_filler_dropped(captions, tokenizer):
    keys = {"task": "clip", "tokenizer": tokenizer, "batch_size": 7, "epoch_mode": "pass", "workers": 0}
    seen = []

    def contrastive(images, input_ids, attention_mask):
        seen.extend(map(tuple, input_ids.tolist()))
        assert len(images) == len(input_ids) == len(attention_mask)
        return torch.ones(())

    assert [len(batch["images"]) for batch in Loader(sources=captions, **keys)] == [7] * 11 + [3]
    *_, last = Loader(sources=captions, rank=0, world_size=2, **keys)
    assert 0 < sum(last.info.filler) < 7
    step_loss(contrastive, last)
    assert seen == [tuple(row) for row, filler in zip(last["input_ids"].tolist(), last.info.filler) if not filler]


def test_a_batch_that_has_lost_its_info_is_refused(tmp_path):
    batch = next(iter(token_loader(number_shards(tmp_path, [4]), batches_per_epoch=1)))
    assert WeightedLabels.of(batch["labels"]).weights.sum() == batch.info.weight
    with pytest.raises(ConfigError, match=r"batch\.to"):
        step_loss(language_model(), {**batch})
