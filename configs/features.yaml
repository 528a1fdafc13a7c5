# Trains from what configs/prepare.yaml wrote. docs/features.md describes the batches.
task:
  type: features
  max_magnitude: 1000  # a latent with a larger value is skipped

sources:
  - shards: data/features/*.tar

batch_size: 8
batches_per_epoch: 1000
seed: 0
workers: 4
