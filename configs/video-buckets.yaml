# Clips and images of many sizes, read in place from a manifest. docs/reference/video.md explains every option.
task:
  type: video
  buckets:  # resolution: {frames: [probability, batch size]}
    240p: {1: [1.0, 64], 17: [1.0, 16], 49: [1.0, 4]}
    480p: {1: [0.5, 16], 17: [0.5, 4], 49: [[0.4, 0.5], 1]}
    720p: {1: [0.3, 8], 17: [0.2, 1]}
  bucket_multiple: 16  # the autoencoder's 8 times the transformer's patch of 2
  sampler: resample
  train_fps: 24  # one rate in every batch, whatever a clip's own
  cleaning: whitespace
  max_tokens: 512

tokenizer: google/umt5-xxl

sources:
  - manifest: data/clips.csv  # path, text, num_frames, height, width, fps

batches_per_epoch: 1000
seed: 0
workers: 4
