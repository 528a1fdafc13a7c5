# Text-to-video at one size, from shards of KEY.mp4 and KEY.txt. docs/reference/video.md explains every option.
task:
  type: video
  num_frames: 16
  frame_interval: 1
  size: [256, 256]
  cleaning: whitespace
  cfg: 0.1  # the share of captions dropped, for classifier-free guidance
  max_tokens: 512

tokenizer: google/umt5-xxl

sources:
  - shards: data/clips/*.tar

batch_size: 8
batches_per_epoch: 1000
seed: 0
workers: 4
