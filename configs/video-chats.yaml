# Packed chats about videos for Qwen3-VL, in LLaVA-Video's layout. docs/guides/video-chats.md explains them.
task:
  type: conversation
  video:
    max_frames: 128  # at the processor's 2 frames a second; a longer clip's are spread over its length
processor: Qwen/Qwen3-VL-2B-Instruct

sources:
  - shards: data/llava-video/*_processed.json
    media_root: data/llava-video  # the folder of the clips, or of their archives

packing:
  max_tokens: 16384  # a clip that would not fit gets smaller frames, and then fewer

batch_size: 1
seed: 0
workers: 8
