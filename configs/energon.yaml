# LLaVA's first stage, on captions that were prepared for Megatron-Energon. docs/reference/energon.md explains the source.
task:
  type: conversation
  template: plain
  max_tokens: 256

tokenizer:
  name: lmsys/vicuna-7b-v1.5
  special_tokens: ["<image>"]

sources:
  - energon: data/energon  # the folder that holds .nv-meta
    split: train

batch_size: 32
batches_per_epoch: 1000
seed: 0
workers: 4
