"""A processor of Qwen3-VL's kind and the config of a tiny model, so that the manual's examples need no download."""

from __future__ import annotations

from typing import Any

END_OF_TURN = "<|im_end|>"
_TOKEN_IDS = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
TOKENS = ["<|im_start|>", *_TOKEN_IDS.values()]

CHAT_TEMPLATE = """\
{% for turn in messages %}<|im_start|>{{ turn.role + "\\n" }}
{%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) %}
{%- if part.type == "text" %}{{ part.text }}
{%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>
{%- endif %}
{%- endfor %}<|im_end|>{{ "\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{{ "\\n" }}{% endif %}"""

_PATCHES = {"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}
_PIXELS = {"processor_class": "Qwen3VLProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3, **_PATCHES}


def settings(vocabulary: dict[str, int], pad_token: str) -> dict[str, Any]:
    """By the name of each JSON file."""
    layers = {"hidden_size": 32, "intermediate_size": 64}
    text = {
        **layers,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "vocab_size": len(vocabulary),
        "eos_token_id": vocabulary[END_OF_TURN],
        "pad_token_id": vocabulary[pad_token],
        "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]},
    }
    tower = {**layers, "depth": 1, "num_heads": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    return {
        "config.json": {
            "model_type": "qwen3_vl",
            "architectures": ["Qwen3VLForConditionalGeneration"],
            "text_config": text,
            "vision_config": {**tower, "num_position_embeddings": 64},
            **{name: vocabulary[token] for name, token in _TOKEN_IDS.items()},
        },
        "preprocessor_config.json": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "size": {"shortest_edge": 64 * 64, "longest_edge": 128 * 128},
            **_PIXELS,
        },
        "video_preprocessor_config.json": {
            "video_processor_type": "Qwen3VLVideoProcessor",
            "size": {"shortest_edge": 64 * 64, "longest_edge": 32 * 128 * 128},
            **_PIXELS,
        },
    }
