# Latents and text embeddings for Wan 2.1. docs/features.md explains every key.
#   flamingo-data prepare configs/prepare.yaml
source:
  shards: data/clips/*.tar  # or: manifest: data/clips.csv
output_dir: data/features

clips:
  num_frames: 17     # 4k + 1; an image becomes one frame
  short_side: 512
  size_multiple: 16  # the autoencoder's 8 times the transformer's patch of 2

visual_encoder:
  name: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
  subfolder: vae

text_encoder:
  name: google/umt5-xxl
  max_length: 512
  cleaning: whitespace
  compute_dtype: bfloat16

dtype: bfloat16
batch_size: 1
seed: 0

limits:
  aspect_ratio: 4  # scaled to the short side, a panorama would exhaust the GPU's memory
