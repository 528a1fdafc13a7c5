"""The adapters in one process: what they refuse, and the options that a resumed job does not reach."""

import copy
import importlib
import json
import runpy
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch

from flamingo_data import Loader
from flamingo_data.errors import ConfigError, StateError
from tests.support.shards import caption_shards, jpeg, write_shards
from tests.support.streams import number_shards
from tests.support.token_rows import language_model, token_loader
from tests.support.vlms import FAMILIES, IMAGE, members, message, model_of, pictures, processor_of, shard_of

pytestmark = pytest.mark.frameworks


def adapter(name):
    """Imported late, so that collecting the tests stays quick and needs no framework."""
    return importlib.import_module(f"flamingo_data.integrations.{name}")


@pytest.fixture
def shards(tmp_path):
    return number_shards(tmp_path / "numbers", [8] * 4)


@pytest.fixture
def make_trainer(tmp_path, shards):
    from transformers import TrainingArguments

    def make(loader=None, model=None, kind=None, keys=(), **options):
        options = {"max_steps": 3, "use_cpu": True, "report_to": [], "disable_tqdm": True, **options}
        model, seen = model or language_model(), []
        model.register_forward_pre_hook(lambda _, __, inputs: seen.append(inputs), with_kwargs=True)
        trainer = (kind or adapter("transformers").Trainer)(
            model=model,
            args=TrainingArguments(tmp_path / "run", **options),
            train_dataset=loader or token_loader(shards, batches_per_epoch=4),
            **dict(keys),
        )
        trainer.seen = seen
        return trainer

    return make


def rows(trainer):
    return [inputs["input_ids"][:, 0].tolist() for inputs in trainer.seen]


def test_no_framework_is_imported_until_it_is_used():
    code = "import sys, flamingo_data.integrations.torch_checkpoint; from flamingo_data import *; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert not {"accelerate", "lightning", "open_clip", "transformers.trainer"} & set(modules)


def test_each_call_of_train_starts_from_the_beginning(make_trainer):
    trainer = make_trainer()
    trainer.train()
    trainer.train()
    assert rows(trainer)[:3] == rows(trainer)[3:]
    assert trainer.args.per_device_train_batch_size == 4


def test_a_checkpoint_without_the_position_is_refused(make_trainer, tmp_path):
    first = make_trainer()
    first.train()
    (tmp_path / "run/checkpoint-3/loader_state.json").unlink()
    with pytest.raises(StateError, match="ignore_data_skip"):
        make_trainer(max_steps=4).train(resume_from_checkpoint=True)
    anew = make_trainer(max_steps=4, ignore_data_skip=True)
    anew.train(resume_from_checkpoint=True)
    assert rows(anew) == rows(first)[:1]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_weights_of_a_checkpoint_reach_a_resumed_trainer_and_from_pretrained(family, make_trainer, tmp_path):
    chat = [message("user", IMAGE, "What?"), message("assistant", "Noise.")]
    shard = shard_of(tmp_path, members({"messages": chat}, pictures((40, 30))))

    def trained(resume):
        loader = Loader(sources=shard, task="conversation", processor=processor_of(family), batch_size=1, workers=0)
        trainer = make_trainer(loader, copy.deepcopy(model_of(family)), max_steps=2, save_steps=1, learning_rate=0.1)
        trainer.train(resume)
        return trainer.model.state_dict()

    whole = trained(None)
    torch.testing.assert_close(trained(str(tmp_path / "run/checkpoint-1")), whole, rtol=0, atol=0)
    loaded = type(model_of(family)).from_pretrained(tmp_path / "run/checkpoint-2")
    torch.testing.assert_close(loaded.state_dict(), whole, rtol=0, atol=0)


def test_default_passes_that_skip_samples_follow_one_another_until_max_steps(make_trainer, tmp_path):
    chat = {"messages": [message("user", "What?"), message("assistant", "Noise.")]}
    shard = shard_of(tmp_path, members(chat), members({"messages": [message("user", "Well?")]}))
    loader = Loader(sources=shard, task="conversation", processor=processor_of("llava"), batch_size=1, workers=0)
    trainer = make_trainer(loader, copy.deepcopy(model_of("llava")), max_steps=4, save_strategy="no")
    assert trainer.train().global_step == 4


@pytest.mark.parametrize("saved", [{"save_steps": 1}, {"save_strategy": "epoch"}], ids=["each step", "each epoch"])
def test_a_resume_takes_the_same_optimizer_steps(make_trainer, tmp_path, saved):
    """A pass has a length of eight batches and ends after five, in the middle of an accumulation."""
    shards = number_shards(tmp_path / "holes", [8] * 4, lambda number: number % 8 > 4)

    def trained(resume):
        options = {"max_steps": 7, "gradient_accumulation_steps": 2, "learning_rate": 0.1, **saved}
        trainer = make_trainer(token_loader(shards, epoch_mode="pass"), **options)
        trainer.train(resume)
        return trainer.model.state_dict()

    whole = trained(None)
    checkpoints = sorted(map(str, tmp_path.glob("run/checkpoint-[1-6]")))
    assert len(checkpoints) >= 2
    for checkpoint in checkpoints:
        torch.testing.assert_close(trained(checkpoint), whole, rtol=0, atol=0)


def test_a_transformers_that_resumes_inexactly_is_refused(tmp_path, monkeypatch):
    file = adapter("transformers.trainer").__file__
    (tmp_path / "transformers-5.27.0.dist-info").mkdir()
    (tmp_path / "transformers-5.27.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 5.27.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match="pip install -U transformers"):
        runpy.run_path(file)


@pytest.mark.parametrize(("batch_size", "steps_left"), [(8, 7), (2, 28)])
def test_another_global_batch_trains_all_epochs_and_ends_the_schedule(
    make_trainer, shards, tmp_path, batch_size, steps_left
):
    def trained(batch_size, resume=None):
        loader = token_loader(shards, epoch_mode="pass", batch_size=batch_size)
        trainer = make_trainer(loader, max_steps=-1, num_train_epochs=3, save_steps=2)
        trainer.train(resume and str(tmp_path / f"run/checkpoint-{resume}"))
        return trainer

    before, after = rows(trained(4))[:10], trained(batch_size, resume=10)
    assert sorted(sample for step in before + rows(after) for sample in step) == sorted([*range(32)] * 3)
    assert (after.state.global_step, after.state.max_steps) == (10 + steps_left,) * 2
    assert after.lr_scheduler.get_last_lr()[0] == 0
    assert json.loads((tmp_path / "run/checkpoint-12/loader_plan.json").read_text()) == {
        "fresh_steps": 96 // batch_size
    }
    torch.testing.assert_close(trained(batch_size, 12).model.state_dict(), after.model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_between_fetching_and_training_loses_no_batch(make_trainer):
    from transformers import TrainerCallback

    class SavesAsOnSigterm(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                first._save_checkpoint(first.model, trial=None)

    options = {"save_strategy": "no", "gradient_accumulation_steps": 2}
    first, second = make_trainer(keys={"callbacks": [SavesAsOnSigterm()]}, **options), make_trainer(**options)
    first.train()
    second.train(resume_from_checkpoint=True)
    assert rows(second) == rows(first)[2:]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"per_device_train_batch_size": 2}, "batches of 4"), ({"auto_find_batch_size": True}, "auto_find")],
)
def test_a_batch_size_that_would_be_ignored_is_refused(make_trainer, options, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(**options).train()


def test_a_model_gets_normalised_pixels_or_is_refused(make_trainer, captions, tokenizer):
    class Looks(torch.nn.Linear):
        def forward(self, images, labels):
            return {"loss": super().forward(images.mean((-1, -2))).mean()}

    def loader(**keys):
        return Loader(sources=captions, task="caption", tokenizer=tokenizer, batch_size=2, batches_per_epoch=3, **keys)

    trainer = make_trainer(loader(uint8_images=True, workers=0), Looks(3, 1))
    trainer.train()
    torch.testing.assert_close([each["images"] for each in trainer.seen], [b["images"] for b in loader(workers=0)])
    with pytest.raises(ConfigError, match="no argument 'images'"):
        make_trainer(loader(workers=0)).train()


def test_evaluation_takes_a_dict_of_passes_and_no_training_loader(make_trainer, shards):
    trainer = make_trainer()
    passes = {"small": token_loader(shards, evaluate=True, batch_size=5), "large": token_loader(shards, evaluate=True)}
    metrics = trainer.evaluate(passes)
    assert metrics["eval_small_loss"] == pytest.approx(metrics["eval_large_loss"], rel=1e-5)
    assert (trainer.predict(passes["small"]).label_ids[:, -1] - 7).tolist() == list(range(32))
    with pytest.raises(ConfigError, match="evaluate=True"):
        trainer.evaluate(token_loader(shards, batches_per_epoch=2))


def test_the_mixin_serves_the_trainers_of_trl(shards, tmp_path, tokenizer):
    trl = pytest.importorskip("trl")

    class Mine(adapter("transformers").LoaderMixin, trl.SFTTrainer):
        pass

    def train(steps, resume):
        options = {"use_cpu": True, "bf16": False, "report_to": [], "max_steps": steps, "disable_tqdm": True}
        loader, val = token_loader(shards, batches_per_epoch=4), token_loader(shards, evaluate=True)
        args = trl.SFTConfig(str(tmp_path / "run"), **options)
        trainer = Mine(language_model(), args, train_dataset=loader, eval_dataset=val, processing_class=tokenizer)
        trainer.train(resume)
        assert trainer.evaluate(val)["eval_loss"] == trainer.evaluate()["eval_loss"] > 0
        return loader

    train(2, resume=False)
    resumed = train(3, resume=True)
    assert (resumed.batches_done, resumed.stats()["batches"]) == (3, 1)


def test_a_loader_on_another_rank_than_the_framework_is_refused(shards):
    from accelerate import Accelerator

    with pytest.raises(ConfigError, match="rank 1 of 2"):
        adapter("accelerate").prepare(Accelerator(cpu=True), token_loader(shards, evaluate=True, rank=1, world_size=2))


def test_lightning_takes_no_loader_that_was_made_before_its_ranks(shards):
    with pytest.raises(ConfigError, match="function that makes"):
        adapter("lightning").DataModule(token_loader(shards, batches_per_epoch=4))


def test_lightning_refuses_a_checkpoint_without_the_position(shards, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.seen.append(batch["keys"])
            return self.layer.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def fit(kind, steps, checkpoint=None, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        model, trainer = Model(), lightning.Trainer(accelerator="cpu", max_steps=steps, **quiet)
        data = kind(lambda: token_loader(shards, batches_per_epoch=6), **options)
        trainer.fit(model, datamodule=data, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / f"{steps}.ckpt")
        return model.seen

    class Renamed(adapter("lightning").DataModule):
        pass

    first = fit(adapter("lightning").DataModule, 2)
    with pytest.raises(StateError, match="restart_data"):
        fit(Renamed, 4, tmp_path / "2.ckpt")
    assert fit(Renamed, 4, tmp_path / "2.ckpt", restart_data=True) == first


def clip_data(*words, epoch=0):
    import open_clip
    from open_clip_train.params import parse_args

    args = parse_args([*map(str, words), "--workers", "0", "--batch-size", "8"])
    args.rank, args.world_size = 0, 1
    transforms, tokenizer = [open_clip.image_transform(16, is_train=False)] * 2, open_clip.get_tokenizer("ViT-B-32")
    data = adapter("open_clip").get_data(args, transforms, epoch=epoch, tokenizer=tokenizer)
    return data, lambda ids: tokenizer.decode(ids[1:2].tolist()).strip()


def test_upsampling_factors_multiply_shares_as_in_open_clip(tmp_path):
    def animals(name, sizes):
        return write_shards(tmp_path / name, sizes, lambda _: {"jpg": jpeg(), "alt": name})

    shards = f"{animals('cat', [8] * 6)}::{animals('dog', [8] * 2)}"
    words = ["--train-data", shards, "--train-num-samples", 72, "--text-key", "alt", "--dataset-resampled"]
    data, first_word = clip_data(*words, "--train-data-upsampling-factors", "1::6")
    counts = Counter(first_word(ids) for batch in data["train"].dataloader for ids in batch["text"])
    assert counts == pytest.approx({"cat": 24, "dog": 48}, abs=4)


def test_open_clips_json_captions_come_by_priority_or_by_weight(tmp_path):
    def members_of(n):
        return {"jpg": jpeg(), "txt": "bird", "json": {"a": "cat" * (n > 0), "b": "dog" * (n > 0), "c": "fish"}}

    words = ["--train-data", write_shards(tmp_path, [10], members_of), "--train-num-samples", 200]

    def counts(*more):
        data, first_word = clip_data(*words, "--json-text-key", "a;b;c", *more)
        return Counter(first_word(ids) for batch in data["train"].dataloader for ids in batch["text"])

    assert counts() == pytest.approx({"cat": 180, "fish": 20}, abs=4)
    assert counts("--json-text-key-probs", 1, 3) == pytest.approx({"cat": 45, "dog": 135, "fish": 20}, abs=16)


def test_what_open_clip_asks_for_and_cannot_get_is_said(tmp_path):
    words = ["--train-data", caption_shards(tmp_path, [4, 4]), "--train-num-samples", 8]
    with pytest.raises(ConfigError, match="length_bucketing"):
        clip_data(*words, "--length-bucketing")
    with pytest.raises(ConfigError, match="--train-num-samples"):
        clip_data(*words[:2])
    with pytest.warns(UserWarning, match=r"epoch_2\.data\.json is missing"):
        clip_data(*words, "--resume", tmp_path / "epoch_2.pt", epoch=2)


def test_a_loader_that_is_moved_to_a_rank_keeps_the_tokenizer_that_its_config_named(tmp_path):
    from flamingo_data.tools.demo import write_demo_data

    paths = write_demo_data(tmp_path)
    keys = {"sources": paths.laion, "task": "caption", "tokenizer": paths.tokenizer, "batch_size": 4, "workers": 0}
    moved, made_there = Loader(**keys), Loader(**keys, rank=1, world_size=2)
    tokenizer = moved.tokenizer
    shutil.rmtree(paths.tokenizer)
    adapter("_shared").place(moved, 1, 2)
    assert moved.tokenizer is tokenizer
    assert torch.equal(next(iter(moved))["input_ids"], next(iter(made_there))["input_ids"])
    assert moved.state_dict() == made_there.state_dict()
