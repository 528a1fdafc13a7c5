# Trains from what configs/prepare.yaml wrote. docs/reference/features.md describes the batches.
task:
  type: features
  buckets:  # resolution: {frames: batch size}, for each bucket of prepare.yaml; lower them if memory runs out
    240p: {1: 64, 17: 16, 49: 4, 81: 4}
    480p: {1: 16, 17: 4, 49: 1, 81: 1}
  scale_latents: true  # as Wan's transformer takes them, so don't apply latents_mean and latents_std again
  cfg: 0.1             # the share of captions that become the empty prompt

sources:
  - shards: data/features/*.tar

batches_per_epoch: 1000
seed: 0
workers: 4
