# A benchmark's questions for model.generate, each once across the ranks. docs/guides/preference.md explains them.
task:
  type: conversation
  prompts_only: true
  system: Answer with a single word or phrase.
processor: Qwen/Qwen3-VL-2B-Instruct

sources:
  - shards: data/textvqa/validation-*.parquet

evaluate: true
batch_size: 16
workers: 4
