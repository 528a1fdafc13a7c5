# The document half of OpenFlamingo's published recipe, for 32 GPUs. Train on it together with openflamingo-laion.yaml.
task:
  type: mmc4
  sim_threshold: 0.24
  min_num_images: 1
  max_num_images: 6
  max_tokens: 256

tokenizer:
  name: anas-awadalla/mpt-1b-redpajama-200b
  special_tokens: ["<|endofchunk|>", "<image>"]
  pad_token: "<PAD>"
image_processor:
  size: 224  # CLIP's mean and deviation are the default

sources:
  - shards: data/mmc4/*.tar
resampled: true

batch_size: 32
batches_per_epoch: 124  # 125,000 samples over 32 ranks, rounded up to a multiple of the workers
seed: 42
workers: 4
