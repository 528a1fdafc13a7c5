# Visual instruction tuning in the style of LLaVA 1.5. docs/reference/llava.md explains the format.
#   flamingo-data convert llava --input chats.json --image-dir images --output-dir data/llava --shuffle
task:
  type: conversation
  template: v1  # or 'tokenizer', for the tokenizer's own chat template
  max_tokens: 2048
  aspect: pad
  placeholder:  # 576 <image> tokens for each image, as LlavaForConditionalGeneration expects
    tokens: "<image>"
    patch_size: 14

tokenizer:
  name: lmsys/vicuna-7b-v1.5
  special_tokens: ["<image>"]
image_processor:
  size: 336

sources:
  - shards: data/llava/*.tar

batch_size: 16
batches_per_epoch: 1000
seed: 0
workers: 4
