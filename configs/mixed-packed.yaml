# Captions and documents in one stream, packed into full rows. docs/guides/mixing.md explains mixing and packing.
tokenizer:
  name: openai-community/gpt2
  special_tokens: ["<|endofchunk|>", "<image>"]

sources:
  - name: laion
    shards: data/laion/*.tar
    task: caption
    weight: 2
  - name: mmc4
    shards: data/mmc4/*.tar
    task: {type: mmc4, sim_threshold: 0.24, max_tokens: 512, max_num_images: 8}
    weight: 1

packing:
  max_images: 12
  split_documents: true

batch_size: 8
batches_per_epoch: 1000
seed: 0
workers: 4
