"""Programs that train on mixed chats, and compare each step's gradient with one process's. `jobs.py` runs them."""

import copy
from pathlib import Path

import lightning
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import trl
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from flamingo_data import Loader, gather_rows, step_loss
from flamingo_data.integrations.accelerate import prepare
from flamingo_data.integrations.lightning import DataModule
from flamingo_data.integrations.transformers import LoaderMixin, Trainer
from tests.support.mixed_chats import Reference, chat_loader, gradient_of, real_examples
from tests.support.tokenizers import make_tokenizer
from tests.support.vlms import model_of, processor_of

ACCUMULATED = 3
PACKED = {"packing": {"max_tokens": 160}, "batch_size": 1}
#: The weighting, whether turns have weights, and the rows.
CASES = [
    ("token", False, {"batch_size": 1}),
    ("token", False, PACKED),
    ("token", True, {"batch_size": 2}),
    ("sample", False, {"batch_size": 2}),
    ("sqrt", True, PACKED),
]
model_of("qwen2")
trl.SFTTrainer  # noqa: B018  # It is imported on first use.


def new_model(frozen=False):
    model = copy.deepcopy(model_of("qwen2")).train()
    model.model.visual.requires_grad_(not frozen)
    return model


def sharded(model, mesh):
    for part in (*model.model.visual.blocks, model.model.visual, *model.model.language_model.layers, model):
        fully_shard(part, mesh=mesh)
    return model


class Steps:
    """The examples and the gradient of each optimizer step."""

    def __init__(self):
        self.steps, self._examples = [], []

    def saw(self, batch):
        self._examples += real_examples(batch)

    def stepped(self, model):
        every = [None] * dist.get_world_size()
        dist.all_gather_object(every, self._examples)
        self.steps.append(([example for rank in every for example in rank], gradient_of(model)))
        self._examples = []


def loaders(plain, weighted_sources, **keys):
    """For each case, a function that makes its loader, and the arguments of `Reference.check`."""
    for weighting, weighted, rows in CASES:
        own = {"sources": weighted_sources if weighted else plain, "loss_weighting": weighting, **rows, **keys}
        yield (lambda own=own, **more: chat_loader(**own, **more)), (weighting, weighted)


def in_a_plain_loop(plain, weighted):
    dist.init_process_group("gloo")
    mesh, met = init_device_mesh("cpu", (2,)), torch.zeros(3)
    for frozen in (False, True):
        reference = Reference(new_model(frozen), plain)
        for model in DistributedDataParallel(new_model(frozen)), sharded(new_model(frozen), mesh):
            for make_loader, case in loaders(plain, weighted, batches_per_step=ACCUMULATED):
                steps, loader = Steps(), make_loader()
                for batch in loader:
                    step_loss(model, batch).backward()
                    steps.saw(batch)
                    met[0] += all(batch.info.filler)
                    if batch.info.ends_step:
                        steps.stepped(model)
                reference.check(steps.steps, *case)
                met[1:] += torch.tensor([loader.stats()["stand_ins"].get(kind, 0) for kind in ("image", "video")])
    dist.all_reduce(met)
    assert met.all(), "no whole batch of filler, or no stand-in of some kind, was met"


def under_accelerate(plain, weighted):
    accelerator, reference = (
        Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED),
        Reference(new_model(), plain),
    )
    model = accelerator.prepare(new_model())
    for make_loader, case in loaders(plain, weighted):
        steps = Steps()
        for batch in prepare(accelerator, make_loader()):
            with accelerator.accumulate(model):
                accelerator.backward(step_loss(model, batch))
            steps.saw(batch)
            if accelerator.sync_gradients:
                steps.stepped(model)
        reference.check(steps.steps, *case)


def _arguments(kind, folder, **options):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    still = {"learning_rate": 0, "max_grad_norm": 0, "max_steps": 100, "logging_strategy": "epoch"}
    return kind(folder, gradient_accumulation_steps=ACCUMULATED, **{**quiet, **still, **options})


def _one_epoch(base, model, args, **keywords):
    steps = Steps()

    class Watch(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            steps.stepped(model)

        def on_epoch_end(self, args, state, control, **_):
            control.should_training_stop = True

    class Watched(*base):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                steps.saw(inputs)
            return super().compute_loss(model, inputs, *args, **kwargs)

    trainer = Watched(model=model, args=args, callbacks=[Watch()], **keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return trainer, steps.steps


def under_trainer(plain, weighted, folder, variant):
    def make_model():
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, target_modules=["q_proj", "qkv"], init_lora_weights=False)
        return peft.get_peft_model(new_model(), lora) if variant == "lora" else new_model()

    is_trl = variant == "trl"
    base, keywords = (
        ((LoaderMixin, trl.SFTTrainer), {"processing_class": processor_of("qwen2")}) if is_trl else ((Trainer,), {})
    )
    kind, reference = trl.SFTConfig if is_trl else transformers.TrainingArguments, None
    for make_loader, case in loaders(plain, weighted):
        args = _arguments(kind, folder, gradient_checkpointing=True)
        reference = reference or Reference(make_model(), plain)
        trainer, steps = _one_epoch(base, make_model(), args, train_dataset=make_loader(), **keywords)
        reference.check(steps, *case)

        log, losses = trainer.state.log_history[0], [reference.step(examples, *case)[0] for examples, _ in steps]
        assert log["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)
        for name in ("images", "texts", "videos"):
            own = [example for example in reference.answers if name in example]
            assert log[f"loss/{name}"] == pytest.approx(reference.step(own)[0], rel=1e-4)
        if is_trl:
            assert log["num_tokens"] == sum(log[f"data/tokens_by_source/{each['name']}"] for each in plain)
        evaluated = trainer.evaluate(make_loader(evaluate=True))["eval_loss"]
        assert evaluated == pytest.approx(reference.step(reference.answers, *case)[0], rel=1e-4)


class Module(lightning.LightningModule):
    def __init__(self, learning_rate=0.0):
        super().__init__()
        self.model, self.learning_rate, self.steps, self.seen = new_model(), learning_rate, Steps(), []

    def configure_model(self):
        if self.device_mesh:
            sharded(self.model, self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches  # As schedules do. It makes Lightning ask for the data now.
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)

    def training_step(self, batch):
        self.steps.saw(batch)
        self.seen.append((self.global_step, batch.info.sources, batch.info.keys))
        return step_loss(self.model, batch)

    def validation_step(self, batch):
        self.log("val_loss", step_loss(self.model, batch), batch_size=batch.info.weight, sync_dist=True)

    def on_before_optimizer_step(self, optimizer):
        if not self.learning_rate:
            self.steps.stepped(self.model)


def _lightning(strategy, **options):
    strategy = ModelParallelStrategy(2, 1) if strategy == "model_parallel" else strategy
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, **quiet, **options)


def under_lightning(plain, weighted, strategy):
    reference = None
    for make_loader, case in loaders(plain, weighted):
        trainer = _lightning(strategy, max_epochs=1, accumulate_grad_batches=ACCUMULATED, enable_checkpointing=False)
        module = Module()
        trainer.fit(module, datamodule=DataModule(make_loader, lambda make=make_loader: make(evaluate=True)))
        reference = reference or Reference(new_model(), plain)
        reference.check(module.steps.steps, *case)
        expected, _ = reference.step(reference.answers, *case)
        assert trainer.callback_metrics["val_loss"].item() == pytest.approx(expected, rel=1e-4)


def resuming_lightning(plain, folder, strategy):
    """With a length and without, in mid-epoch and between epochs."""
    for name, rows in {"padded": {"batch_size": 2}, "packed": PACKED}.items():

        def fit(checkpoint=None, name=name, rows=rows):
            saver = ModelCheckpoint(
                Path(folder, name), "{step}", every_n_train_steps=1, save_top_k=0 if checkpoint else -1
            )
            trainer = _lightning(
                strategy, max_epochs=2, accumulate_grad_batches=2, callbacks=[saver], limit_val_batches=0
            )
            module = Module(learning_rate=0.01)
            trainer.fit(module, datamodule=DataModule(lambda: chat_loader(plain, **rows)), ckpt_path=checkpoint)
            return module.seen, [getattr(each, "full_tensor", each.detach)() for each in module.parameters()]

        seen, weights = fit()
        for step in (2, 3):
            later, resumed = fit(Path(folder, name, f"step={step}.ckpt"))
            assert later == [batch for batch in seen if batch[0] >= step]
            torch.testing.assert_close(resumed, weights, rtol=0, atol=0)


class Contrastive(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.look, self.read = torch.nn.Linear(3, 4), torch.nn.EmbeddingBag(len(make_tokenizer()), 4)

    def forward(self, images, input_ids, gather=None, return_loss=True):
        features = self.look(images.mean((-1, -2))), self.read(input_ids)
        seen, read = features if gather is None else map(gather, features)
        return {"loss": cross_entropy(seen @ read.T, torch.arange(len(seen))), "features": features[0]}


def without_labels(shards, folder):
    """Negatives from one rank under Trainer, and from all in a plain loop. The reference never sees a filler row."""
    args = _arguments(transformers.TrainingArguments, folder)
    keys = {"sources": shards, "task": "clip", "tokenizer": make_tokenizer(), "batch_size": 3, "workers": 0}
    rows = {int(batch["keys"][0]): batch for batch in Loader(**{**keys, "batch_size": 1}, evaluate=True, world_size=1)}
    alone = Contrastive()

    def outputs_of(numbers):
        return alone(*(torch.cat([rows[number][name] for number in numbers]) for name in ("images", "input_ids")))

    def batches_of(**mode):
        every = [None, None]
        dist.all_gather_object(every, [[n for _, n in real_examples(batch)] for batch in Loader(**keys, **mode)])
        return list(zip(*every))

    def mean_loss(steps):
        batches = [batch for step in steps for batch in step if batch]
        return sum(outputs_of(batch)["loss"] * len(batch) for batch in batches) / sum(map(len, batches))

    batches = batches_of(epoch_mode="pass")
    assert {len(batch) for step in batches for batch in step} >= {0, 1, 3}
    scored = []
    metrics = {"compute_metrics": lambda result: scored.append(result.predictions) or {}}
    trainer, steps = _one_epoch(
        (Trainer,), Contrastive(), args, train_dataset=Loader(**keys, epoch_mode="pass"), **metrics
    )
    assert len(steps) == -(-len(batches) // ACCUMULATED)
    for number, (_, gradient) in enumerate(steps):
        mean_loss(batches[number * ACCUMULATED :][:ACCUMULATED]).backward()
        torch.testing.assert_close(gradient, gradient_of(alone))

    evaluated = batches_of(evaluate=True, equal_steps=True)
    result = trainer.predict(Loader(**keys, evaluate=True))
    assert result.metrics["test_loss"] == pytest.approx(mean_loss(evaluated).item(), rel=1e-5)
    in_order = [number for step in evaluated for batch in step for number in batch]
    torch.testing.assert_close(torch.tensor(result.predictions), outputs_of(in_order)["features"])

    model = DistributedDataParallel(Contrastive())
    for batch, step in zip(Loader(**keys, epoch_mode="pass"), batches):

        def loss(images, input_ids, batch=batch, **_):
            return model(images, input_ids, gather=lambda features: gather_rows(features, batch))

        step_loss(loss, batch).backward()
        outputs_of([number for numbers in step for number in numbers])["loss"].backward()
        torch.testing.assert_close(gradient_of(model), gradient_of(alone))
