# Latents and text embeddings for CogVideoX. docs/reference/features.md explains every key.
# Train with: task: {type: features, scale_latents: true, sample_latents: true, cfg: 0.1}
source:
  shards: data/clips/*.tar  # or: manifest: data/clips.csv
output_dir: data/features

clips:
  sampler: resample
  train_fps: 8
  num_frames: 49
  size: [480, 720]

visual_encoder:
  name: THUDM/CogVideoX-2b
  subfolder: vae
  variance: true
  tiling: true

text_encoder:
  name: THUDM/CogVideoX-2b
  subfolder: text_encoder
  max_length: 226
  cleaning: none
  mask_padding: false
  compute_dtype: bfloat16
