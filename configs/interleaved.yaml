# Pretraining on OBELICS, with long pages split and packed. docs/reference/tasks.md explains every option.
#   flamingo-data convert obelics --input obelics/*.parquet --image-dir images --output-dir data/obelics
task:
  type: interleaved
  format: openflamingo  # or 'neva'
  max_tokens: 1024
  max_images: 6

tokenizer:
  name: openai-community/gpt2
  special_tokens: ["<|endofchunk|>", "<image>"]
  pad_token: "<PAD>"

sources:
  - shards: data/obelics/*.tar

packing:
  split_documents: true

batch_size: 8
batches_per_epoch: 1000
seed: 0
workers: 4
