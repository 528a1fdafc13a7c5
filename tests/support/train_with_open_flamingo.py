"""Runs OpenFlamingo's own `train_one_epoch`, unmodified, on a tiny Flamingo: `SCRIPT DEMO_FOLDER`"""

import json
import sys
from types import SimpleNamespace

import open_clip
import torch
from open_flamingo import create_model_and_transforms
from train_utils import train_one_epoch
from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

from flamingo_data import get_data

folder = sys.argv[1]
torch.manual_seed(0)
vision = {"image_size": 64, "layers": 1, "width": 64, "patch_size": 16}
text = {"context_length": 8, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}
with open(f"{folder}/tiny-clip.json", "w") as file:
    json.dump({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}, file)
open_clip.add_model_config(f"{folder}/tiny-clip.json")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
vocabulary = len(AutoTokenizer.from_pretrained(f"{folder}/tokenizer"))
GPTNeoXForCausalLM(GPTNeoXConfig(vocab_size=vocabulary, **sizes)).save_pretrained(f"{folder}/language")
model, processor, tokenizer = create_model_and_transforms(
    "tiny-clip", None, f"{folder}/language", f"{folder}/tokenizer"
)
model.requires_grad_(True)

args = SimpleNamespace(
    laion_shards=f"{folder}/laion/{{00000..00003}}.tar",
    mmc4_shards=f"{folder}/mmc4/{{00000..00003}}.tar",
    batch_size_laion=4,
    batch_size_mmc4=2,
    train_num_samples_laion=32,
    train_num_samples_mmc4=16,
    mmc4_textsim_threshold=0.24,
    mmc4_min_num_images=1,
    mmc4_max_num_images=3,
    workers=2,
    seed=0,
    rank=0,
    world_size=1,
    num_epochs=2,
    precision="fp32",
    fsdp=False,
    fsdp_use_orig_params=False,
    freeze_lm_embeddings=True,
    gradient_accumulation_steps=1,
    loss_multiplier_laion=0.2,
    loss_multiplier_mmc4=1.0,
    report_to_wandb=False,
    logging_steps=1,
)
laion, mmc4 = (get_data(args, processor, tokenizer, kind) for kind in ("image_text", "mmc4"))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
for epoch in range(args.num_epochs):
    laion.set_epoch(epoch)
    mmc4.set_epoch(epoch)
    train_one_epoch(args, model, epoch, laion.dataloader, mmc4.dataloader, tokenizer, optimizer, schedule, "cpu", None)
