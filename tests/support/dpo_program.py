"""DPO and generation on several ranks, as a user would write them. `jobs.py` runs them."""

import copy
import json
import os
import signal
from pathlib import Path

import torch
import transformers
import trl

from flamingo_data import Loader
from flamingo_data.integrations.transformers import LoaderMixin
from tests.support.pairs import asking_processor
from tests.support.vlms import model_of

FAMILY = "qwen2.5"
asking_processor(FAMILY), model_of(FAMILY)  # Once, before the ranks are forked.


class PairTrainer(LoaderMixin, trl.DPOTrainer):
    pass


def pair_loader(shards, **keys):
    keys = {"task": "preference", "batch_size": 2, "workers": 0, **keys}
    return Loader(sources=shards, processor=asking_processor(FAMILY), **keys)


def pair_trainer(folder, train, arguments=(), **options):
    args = trl.DPOConfig(str(folder), use_cpu=True, bf16=False, report_to=[], disable_tqdm=True, **dict(options))
    model, reference = (copy.deepcopy(model_of(FAMILY)) for _ in range(2))
    return PairTrainer(model=model, ref_model=reference, args=args, train_dataset=train, **dict(arguments))


def train(folder, shards, batch_size, kill_after=None, **options):
    """Each rank leaves its weights, the logs and an evaluation in `folder`."""

    class Kill(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == kill_after:
                os.kill(os.getpid(), signal.SIGKILL)

    loader = pair_loader(shards, batch_size=batch_size)
    trainer = pair_trainer(folder, loader, {"callbacks": [Kill()]}, logging_steps=1, save_steps=2, **options)
    trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
    logs = [each for each in trainer.state.log_history if "loss" in each]
    result = {"logs": logs, "batches": loader.stats()["batches"], "weights": trainer.model.state_dict()}
    result["evaluation"] = trainer.evaluate(pair_loader(shards, evaluate=True))
    torch.save(result, Path(folder, f"result.{trainer.args.process_index}"))


def answer(folder, shards):
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
    task, answers = {"type": "conversation", "prompts_only": True}, []
    for batch in pair_loader(shards, task=task, evaluate=True, equal_steps=True):
        output = model_of(FAMILY).generate(**batch, do_sample=False, min_new_tokens=4, max_new_tokens=4)
        answers += [[record["id"], ids] for record, ids in zip(batch.info.records, output[:, -4:].tolist()) if record]
    Path(folder, f"answers.{os.environ.get('RANK', 'alone')}").write_text(json.dumps(answers))
