# Preference pairs for DPO on Qwen3-VL, from Parquet such as RLAIF-V's. docs/guides/preference.md explains them.
task:
  type: preference
  max_tokens: 2048  # the prompt with one answer
processor:
  name: Qwen/Qwen3-VL-2B-Instruct
  options:
    max_pixels: 1048576  # 1,024 tokens for an image, which leaves room for the answers

sources:
  - shards: data/rlaif-v/*.parquet

batch_size: 2  # pairs, so a batch has 4 rows
seed: 0
workers: 4
