# Trains from what configs/prepare.yaml wrote. docs/reference/features.md describes the batches.
task:
  type: features
  buckets: 16  # batches of one shape; or by bucket, as {240p: {1: 64, 17: 16}, 480p: {1: 16, 17: 4}}
  # scale_latents: true  # unless your training step applies the autoencoder's constants
  # cfg: 0.1             # the share of captions that become the empty prompt

sources:
  - shards: data/features/*.tar

batches_per_epoch: 1000
seed: 0
workers: 4
