# Latents and text embeddings for Wan 2.1. docs/reference/features.md explains every key.
#   flamingo-data prepare configs/prepare.yaml
source:
  shards: data/clips/*.tar  # or: manifest: data/clips.csv
output_dir: data/features

clips:
  sampler: resample
  train_fps: 16  # Wan's rate, whatever a clip's own
  buckets:       # resolution: {frames: probability}; frames are 4k + 1, and an image has one
    240p: {1: 1.0, 17: 1.0, 49: 1.0, 81: 1.0}
    480p: {1: 1.0, 17: 1.0, 49: 1.0, 81: 1.0}

visual_encoder:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  subfolder: vae

text_encoder:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  subfolder: text_encoder
  max_length: 512
  cleaning: whitespace
  compute_dtype: bfloat16

dtype: bfloat16
batch_size: 1
seed: 0
