# Packed chats about images and videos for Qwen2-VL, Qwen2.5-VL or Qwen3-VL. docs/guides/processors.md explains every option.
task:
  type: conversation
  video:
    fps: 2
processor:
  name: Qwen/Qwen2.5-VL-3B-Instruct
  options:
    max_pixels: 802816  # 1,024 tokens for an image; the model's own bound is 16,384

sources:
  - shards: data/llava/*.tar

packing:
  max_tokens: 8192
  max_patches: 24576  # four for each image token

batch_size: 1
batches_per_epoch: 1000
seed: 0
workers: 4
