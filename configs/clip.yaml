# CLIP as open_clip trains it on LAION: random crops of 90% of the area or more, and 77 tokens.
task:
  type: clip
  max_tokens: 77
  crop_scale: [0.9, 1.0]

tokenizer: openai/clip-vit-base-patch32
image_processor:
  size: 224  # CLIP's mean and deviation are the default

sources:
  - shards: data/laion
resampled: true

batch_size: 256
batches_per_epoch: 1000
workers: 4
