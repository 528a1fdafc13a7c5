"""The loss and `batch.info` under the frameworks' other settings, in one process."""

import copy

import pytest
import torch

from flamingo_data import step_loss
from flamingo_data.errors import ConfigError
from tests.integrations.test_adapters import adapter
from tests.support.mixed_chats import chat_loader, mixed_sources
from tests.support.streams import number_shards
from tests.support.token_rows import language_model, token_loader
from tests.support.vlms import model_of

pytestmark = pytest.mark.frameworks


def train(folder, loader, model, kind=None, keywords=(), **options):
    from transformers import TrainingArguments

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    args = TrainingArguments(folder, max_steps=1, gradient_accumulation_steps=3, **quiet, **options)
    kind = kind or adapter("transformers").Trainer
    return kind(model=model, args=args, train_dataset=loader, **dict(keywords)).train().training_loss


def test_a_loss_of_your_own_is_scaled_to_the_mean_over_the_step_unless_it_does_that_itself(tmp_path):
    shards, base = number_shards(tmp_path, [12]), adapter("transformers").Trainer

    class OfTheModel(base):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    class OfStepLoss(base):
        def compute_loss(self, model, inputs, **_):
            return step_loss(model, inputs)

    def summed(outputs, labels, num_items_in_batch):
        logits = outputs.logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch

    [whole] = token_loader(shards, evaluate=True, batch_size=12)
    expected = language_model()(input_ids=whole["input_ids"], labels=whole["labels"]).loss.item()
    for options in {"kind": OfTheModel}, {"kind": OfStepLoss}, {"keywords": {"compute_loss_func": summed}}:
        loss = train(tmp_path, token_loader(shards, epoch_mode="pass"), language_model(), **options)
        assert loss == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_would_drop_the_weights_is_refused(tmp_path):
    sources = mixed_sources(tmp_path, videos=False)

    def unweighted(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels)

    for options in {"label_smoothing_factor": 0.1}, {"keywords": {"compute_loss_func": unweighted}}:
        with pytest.raises(ConfigError, match="weights"):
            train(tmp_path, chat_loader(sources, loss_weighting="sqrt"), copy.deepcopy(model_of("qwen2")), **options)


def test_steps_that_accelerate_carries_across_epochs_are_refused(tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import GradientAccumulationPlugin

    plugin = GradientAccumulationPlugin(num_steps=2, sync_with_dataloader=False)
    loader = token_loader(number_shards(tmp_path, [12]), batches_per_epoch=3)
    try:
        batch, *_ = adapter("accelerate").prepare(Accelerator(cpu=True, gradient_accumulation_plugin=plugin), loader)
        with pytest.raises(ConfigError, match="sync_with_dataloader"):
            step_loss(language_model(), batch)
    finally:
        Accelerator(cpu=True)  # Its settings are the process's.


def test_info_reaches_lightnings_step_through_casts_and_a_wrapper_that_rebuilds_the_batch(tmp_path):
    import lightning

    class Rebuilds(torch.nn.Module):
        """As FSDP does to cast its inputs."""

        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, batch):
            return self.module(dict(batch))

    class Wraps(lightning.pytorch.strategies.SingleDeviceStrategy):
        def setup(self, trainer):
            super().setup(trainer)
            self.model = Rebuilds(self.model)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.matches = language_model(), []

        def training_step(self, batch):
            self.matches.append(batch.info.keys == batch["keys"])
            return step_loss(self.model, batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    shards, quiet = number_shards(tmp_path, [12]), {"logger": False, "enable_checkpointing": False}
    for strategy in "auto", Wraps():
        model, data = Model(), adapter("lightning").DataModule(lambda: token_loader(shards, epoch_mode="pass"))
        trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, precision="64-true", max_epochs=1, **quiet)
        trainer.fit(model, datamodule=data)
        assert model.matches == [True] * 3
