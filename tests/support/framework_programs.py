"""One training program for each framework, as a user would write it. `jobs.py` runs them."""

import copy
import json
import os
import signal
import zlib
from pathlib import Path

import lightning
import open_clip
import open_clip_train.main
import pytest
import torch
import torchmetrics
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.tracking import GeneralTracker
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger

from flamingo_data import Loader
from flamingo_data.errors import ConfigError
from flamingo_data.integrations.accelerate import prepare
from flamingo_data.integrations.lightning import DataModule
from flamingo_data.integrations.open_clip import get_data
from flamingo_data.integrations.transformers import Trainer
from tests.support.token_rows import language_model, token_loader
from tests.support.tokenizers import make_tokenizer
from tests.support.vlms import END, model_of, processor_of

EPOCHS = 3
language_model()  # transformers imports a model's code on first use.


class Diary:
    """What one rank saw, written at once. The process is killed when batch number `kill_at` has been through."""

    def __init__(self, path, kill_at=None):
        self._path, self._kill_at, self._batches = Path(f"{path}.{os.environ.get('RANK', 0)}"), kill_at, 0

    def write(self, kind, value):
        with self._path.open("a") as file:
            print(json.dumps([kind, value]), file=file)

    def batch(self, samples, loss):
        self.write("batch", {"samples": samples, "loss": loss.nan_to_num(-1).item()})
        self._batches += 1
        if self._batches == self._kill_at:
            os.kill(os.getpid(), signal.SIGKILL)

    def watching(self, model):
        def note(module, _, inputs, output):
            if module.training:
                # A batch of filler alone gets labels of 0, which keep its loss finite until that is multiplied by 0.
                is_real = (inputs["labels"] != -100).any(1) & inputs["labels"].any()
                self.batch(inputs["input_ids"][is_real, 0].tolist(), output.loss.detach())

        model.register_forward_hook(note, with_kwargs=True)
        return model.train()


def latest(folder, pattern):
    return max(Path(folder).glob(pattern), key=lambda path: path.stat().st_mtime_ns, default=None)


def with_trainer(folder, diary, kill_at, train, val, accumulate, save_every):
    diary = Diary(diary, kill_at)
    args = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        num_train_epochs=EPOCHS,
        learning_rate=0.01,
        logging_steps=1,
        gradient_accumulation_steps=accumulate,
        eval_strategy="epoch",
        **({"save_steps": save_every} if save_every else {"save_strategy": "epoch"}),
    )

    class Report(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "data/delivered" in logs:
                diary.write("delivered", logs["data/delivered"])

        def on_evaluate(self, *_, metrics, **__):
            diary.write("val", {"loss": metrics["eval_loss"], "samples": metrics["eval_samples"]})

    trainer = Trainer(
        model=diary.watching(language_model()),
        args=args,
        train_dataset=token_loader(**train),
        eval_dataset=token_loader(**val),
        compute_metrics=lambda result: {"samples": sorted((result.label_ids[:, -1] - 7).tolist())},
        callbacks=[Report()],
    )
    trainer.train(resume_from_checkpoint=bool(latest(folder, "checkpoint-*")))
    torch.save(trainer.model.state_dict(), Path(folder, f"weights.{args.process_index}"))


def with_packed_chats(folder, diary, kill_at, family, shards, batch_size):
    """Trainer, a processor, packing, whole passes, accumulation and evaluation, all at once."""
    diary, model = Diary(diary, kill_at), copy.deepcopy(model_of(family))
    keys = {"sources": shards, "task": "conversation", "processor": processor_of(family), "workers": 0}
    keys |= {"packing": {"max_tokens": 200}, "batch_size": batch_size}
    options = {"max_steps": 7, "gradient_accumulation_steps": 2, "save_steps": 2, "eval_strategy": "epoch"}
    args = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], disable_tqdm=True, **options)

    def note(module, _, inputs, output):
        if module.training:
            answers = keys["processor"].decode(inputs["labels"][inputs["labels"] >= 0])
            diary.batch(list(map(int, answers.split(END)[:-1])), output.loss.detach())

    model.register_forward_hook(note, with_kwargs=True)
    trainer = Trainer(model=model, args=args, train_dataset=Loader(**keys), eval_dataset=Loader(**keys, evaluate=True))
    trainer.train(resume_from_checkpoint=bool(latest(folder, "checkpoint-*")))
    unpacked = Loader(**{**keys, "packing": False}, evaluate=True)
    diary.write("val", [trainer.evaluate(each)["eval_loss"] for each in (None, unpacked)])


def with_accelerate(folder, diary, kill_at, train, val, accumulate, save_every):
    diary = Diary(diary, kill_at)

    class Report(GeneralTracker):
        name, requires_logging_directory, tracker = "diary", False, None

        def log(self, values, step):
            diary.write("delivered", values["data/delivered"])

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=accumulate, log_with=Report())
    accelerator.init_trackers("test")
    model = diary.watching(language_model())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    loader, val = prepare(accelerator, token_loader(**train)), prepare(accelerator, token_loader(**val))
    if checkpoint := latest(folder, "step-*"):
        accelerator.load_state(checkpoint)
    updates = 0
    for epoch in range(loader.epoch, EPOCHS):
        loader.set_epoch(epoch)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=batch["input_ids"], labels=batch["labels"]).loss)
                optimizer.step()
                optimizer.zero_grad()
            updates += accelerator.sync_gradients
            if save_every and accelerator.sync_gradients and updates % save_every == 0:
                accelerator.save_state(Path(folder, f"step-{loader.step}"))
        assert accelerator.sync_gradients
        model.eval()
        samples, losses, labels = [], 0, 0
        for batch in val:
            with torch.no_grad():
                loss = model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
            loss, count = accelerator.gather_for_metrics((loss, (batch["labels"] != -100).sum()))
            losses, labels = losses + (loss * count).sum().item(), labels + count.sum().item()
            rows = accelerator.gather_for_metrics(batch["input_ids"])[:, 0].tolist()
            assert rows == list(map(int, accelerator.gather_for_metrics(batch["keys"])))
            samples += rows
        diary.write("val", {"loss": losses / labels, "samples": sorted(samples)})
        model.train()
        if not save_every:
            accelerator.save_state(Path(folder, f"step-{loader.step}"))
    torch.save(accelerator.unwrap_model(model).state_dict(), Path(folder, f"weights.{accelerator.process_index}"))


def with_lightning(folder, diary, kill_at, train, val, accumulate, save_every, **options):
    diary = Diary(diary, kill_at)

    class Report(Logger):
        name, version = "diary", 0

        def log_hyperparams(self, params):
            pass

        def log_metrics(self, metrics, step):
            if "data/delivered" in metrics:
                diary.write("delivered", metrics["data/delivered"])

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.val_loss = diary.watching(language_model()), torchmetrics.MeanMetric()

        def training_step(self, batch):
            assert self.trainer.datamodule.filler == (batch["labels"] == -100).all(1).tolist()
            return self.model(input_ids=batch["input_ids"], labels=batch["labels"]).loss

        def on_validation_start(self):
            self.samples = []

        def validation_step(self, batch):
            loss = self.model(input_ids=batch["input_ids"], labels=batch["labels"]).loss
            self.val_loss.update(loss.nan_to_num(), weight=(batch["labels"] != -100).sum())
            self.log("val_loss", self.val_loss)
            real = ~torch.tensor(self.trainer.datamodule.filler)
            rows = self.all_gather(batch["input_ids"][:, 0].masked_fill(~real, -1)).flatten()
            self.samples += rows[rows >= 0].tolist()

        def on_validation_end(self):
            if not self.trainer.sanity_checking:
                loss = self.trainer.callback_metrics["val_loss"].item()
                diary.write("val", {"loss": loss, "samples": sorted(self.samples)})

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.01)

    on_validation = {"save_on_train_epoch_end": False} if options.pop("save_on_validation", False) else {}
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy="ddp" if ranks > 1 else "auto",
        max_epochs=EPOCHS,
        accumulate_grad_batches=accumulate,
        logger=Report(),
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=save_every, save_top_k=-1, **on_validation)],
        **options,
    )
    model = Model()
    data = DataModule(lambda: token_loader(**train), lambda: token_loader(**val, equal_steps=ranks > 1))
    trainer.fit(model, datamodule=data, ckpt_path=latest(folder, "*.ckpt"))
    torch.save(model.model.state_dict(), Path(folder, f"weights.{trainer.global_rank}"))


def with_open_clip(folder, diary, kill_at, words):
    """open_clip's own script, with the one import changed."""
    diary, script = Diary(diary, kill_at), open_clip_train.main
    script.get_data = get_data
    distribute = open_clip.task.TrainingTask.prepare_distributed  # It passes device_ids, which a CPU must not have.
    open_clip.task.TrainingTask.prepare_distributed = lambda task, device_ids, **options: distribute(task, **options)
    config = Path(f"{folder}-{os.getpid()}", "tiny.json")
    config.parent.mkdir()
    vision = {"image_size": 16, "layers": 1, "width": 8, "head_width": 8, "patch_size": 8}
    text = {"context_length": 8, "vocab_size": 49408, "width": 4, "heads": 1, "layers": 1}
    config.write_text(json.dumps({"embed_dim": 8, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(config)

    def note(module, inputs, output):
        if isinstance(module, open_clip.transformer.VisionTransformer) and module.training:
            diary.write("images", [zlib.crc32(image.numpy().tobytes()) for image in inputs[0]])
        if isinstance(module, open_clip.ClipLoss) and torch.is_grad_enabled():
            diary.batch([], sum(output.values()).detach() if isinstance(output, dict) else output.detach())

    torch.nn.modules.module.register_module_forward_hook(note)
    fixed = "--model tiny --device cpu --precision fp32 --dist-backend gloo --name run --resume latest --warmup 1"
    script.main([*fixed.split(), "--logs", folder, "--epochs", str(EPOCHS), *map(str, words)])


def with_context_parallelism(shards):
    """Four processes, of which each two share a replica. On a CPU, Accelerate makes no mesh, so this gives it one."""
    accelerator, parallelism = Accelerator(cpu=True), ParallelismConfig(dp_shard_size=2, cp_size=2)
    accelerator.state.parallelism_config = parallelism
    accelerator.state.device_mesh = parallelism.get_device_mesh("cpu")
    loader = prepare(accelerator, token_loader(shards, batches_per_epoch=2))
    expected = token_loader(shards, batches_per_epoch=2, rank=accelerator.process_index // 2, world_size=2)
    assert [batch["keys"] for batch in loader] == [batch["keys"] for batch in expected]
    assert len(loader.state_dict()["ranks"]) == 2
    packed = Loader(sources=shards, task="text", tokenizer=make_tokenizer(), packing=True, batch_size=1, evaluate=True)
    with pytest.raises(ConfigError, match="packed examples would see each other"):
        prepare(accelerator, packed)
