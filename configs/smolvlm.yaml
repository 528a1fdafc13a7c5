# Packed chats for SmolVLM, from Parquet such as the_cauldron's. docs/guides/processors.md explains every option.
task: conversation
processor:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  options:
    size: {longest_edge: 1024}  # at most 5 tiles of 64 tokens for an image; the model's own 2048 gives 17

sources:
  - shards: data/cauldron/*.parquet

packing:
  max_tokens: 4096
  max_patches: 48  # tiles in a row

batch_size: 4
batches_per_epoch: 1000
seed: 0
workers: 4
