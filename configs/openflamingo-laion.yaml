# The caption half of OpenFlamingo's published recipe, for 32 GPUs. Train on it together with openflamingo-mmc4.yaml.
task:
  type: caption
  max_tokens: 32

tokenizer:
  name: anas-awadalla/mpt-1b-redpajama-200b
  special_tokens: ["<|endofchunk|>", "<image>"]
  pad_token: "<PAD>"
image_processor:
  size: 224  # CLIP's mean and deviation are the default

sources:
  - shards: "data/laion/{00000..41455}.tar"
resampled: true

batch_size: 64
batches_per_epoch: 124  # 250,000 samples over 32 ranks, rounded up to a multiple of the workers
seed: 42
workers: 4
