"""Like `vlms`, for the families whose processors run unfused, and for Qwen3.5 and the mixtures of experts."""

import transformers

NEWER = ("gemma4", "internvl", "mistral3", "glm4v", "qwen3.5", "lfm2")
#: These share a processor with the family before the dash.
VARIANTS = ("gemma4-causal", "qwen3-moe", "qwen3.5-moe", "glm4v-moe")
#: Their layers carry a state along the row, which only a GPU's kernels reset between examples.
RECURRENT = ("qwen3.5", "qwen3.5-moe", "lfm2")
_GLM_TOKENS = {
    "image": "<|image|>",
    "video": "<|video|>",
    **{f"{kind}_start": f"<|begin_of_{kind}|>" for kind in ("image", "video")},
    **{f"{kind}_end": f"<|end_of_{kind}|>" for kind in ("image", "video")},
}


def newer_processor(name, tokenizer_with, template):
    """`tokenizer_with` takes tokens, and as keywords those that the tokenizer must know by name."""
    if name == "gemma4":
        names = ("image", "boi", "eoi", "audio", "boa", "eoa")
        tokenizer = tokenizer_with(**{f"{each}_token": f"<|{each}|>" for each in names})
        sizes = {"patch_size": 4, "max_soft_tokens": 70}
        images, videos = transformers.Gemma4ImageProcessor(**sizes), transformers.Gemma4VideoProcessor(**sizes)
        audio, chats = transformers.Gemma4AudioFeatureExtractor(), template("<|image|>", "<|video|>")
        return transformers.Gemma4Processor(audio, images, tokenizer, videos, chat_template=chats)
    if name == "internvl":
        names = {"start_image": "<img>", "end_image": "</img>", "context_image": "<IMG_CONTEXT>", "video": "<video>"}
        tokenizer, size = tokenizer_with(**{f"{k}_token": v for k, v in names.items()}), {"height": 32, "width": 32}
        images = transformers.GotOcr2ImageProcessor(size=size, max_patches=3)
        videos, chats = transformers.InternVLVideoProcessor(size=size), template("<IMG_CONTEXT>\n", "<video>\n")
        return transformers.InternVLProcessor(images, tokenizer, videos, image_seq_length=4, chat_template=chats)
    if name == "mistral3":
        images = transformers.PixtralImageProcessor(size={"longest_edge": 64}, patch_size={"height": 8, "width": 8})
        options = {"patch_size": 8, "spatial_merge_size": 2, "chat_template": template("[IMG]")}
        return transformers.PixtralProcessor(images, tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]"), **options)
    if name == "glm4v":
        sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 4 * 48 * 64}, "patch_size": 8}
        images, videos = transformers.Glm4vImageProcessor(**sizes), transformers.Glm4vVideoProcessor(**sizes)
        chats = template(*(f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video")))
        return transformers.Glm4vProcessor(images, tokenizer_with(*_GLM_TOKENS.values()), videos, chat_template=chats)
    names = {f"image_{part}_token": f"<|image_{part}|>" for part in ("start", "end")}
    tokenizer = tokenizer_with(image_token="<image>", image_thumbnail="<|img_thumbnail|>", **names)
    images = transformers.Lfm2VlImageProcessor(do_image_splitting=False, min_image_tokens=2, max_image_tokens=9)
    return transformers.Lfm2VlProcessor(images, tokenizer, chat_template=template())


def newer_config(name, processor, text, layers):
    """`text` and `layers` are the sizes that all tiny models share, for the language model and for the tower."""
    number, tower = processor.tokenizer.convert_tokens_to_ids, {**layers, "num_hidden_layers": 1}
    if name.startswith("gemma4"):
        text |= {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16, "sliding_window": 99}
        text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": text["vocab_size"]}
        text["use_bidirectional_attention"] = None if name.endswith("causal") else "vision"
        tower |= {"num_key_value_heads": 2, "head_dim": 12, "patch_size": 4, "position_embedding_size": 128}
        ids = {f"{kind}_token_id": number(f"<|{kind}|>") for kind in ("image", "video", "audio")}
        return transformers.Gemma4Config(text_config=text, vision_config=tower, **ids)
    if name == "internvl":
        tower |= {"image_size": [32, 32], "patch_size": [8, 8]}
        ids = {"image_token_id": number("<IMG_CONTEXT>"), "image_seq_length": 4}
        return transformers.InternVLConfig(text_config={**text, "model_type": "qwen2"}, vision_config=tower, **ids)
    if name == "mistral3":
        tower |= {"model_type": "pixtral", "image_size": 64, "patch_size": 8, "head_dim": 12}
        text |= {"model_type": "mistral"}
        return transformers.Mistral3Config(text_config=text, vision_config=tower, image_token_index=number("[IMG]"))
    if name == "lfm2":
        tower |= {"model_type": "siglip2_vision_model", "num_patches": 16}
        text |= {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_multiple_of": 8}
        more = {"image_token_id": number("<image>"), "projector_hidden_size": 24}
        return transformers.Lfm2VlConfig(text_config=text, vision_config=tower, **more)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2], "partial_rotary_factor": 1.0}
    text |= {"rope_parameters": rope}
    tower = {"depth": 1, "num_heads": 2, "patch_size": 8}
    tower |= dict.fromkeys(("hidden_size", "intermediate_size", "out_hidden_size"), 24)
    if is_moe := name.endswith("moe"):
        experts = "n_routed_experts" if name == "glm4v-moe" else "num_experts"
        text |= {experts: 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    if name.startswith("glm4v"):
        kind = transformers.Glm4vMoeConfig if is_moe else transformers.Glm4vConfig
        ids = {f"{part}_token_id": number(token) for part, token in _GLM_TOKENS.items()}
        return kind(text_config=text, vision_config={**tower, "image_size": 32}, **ids)
    kind, tower = transformers.Qwen3VLMoeConfig, {**tower, "num_position_embeddings": 9}
    if name.startswith("qwen3.5"):
        kind = transformers.Qwen3_5MoeConfig if is_moe else transformers.Qwen3_5Config
        text |= {"layer_types": ["linear_attention", "full_attention"]}
        text |= {f"linear_{each}_head_dim": 8 for each in ("key", "value")}
        text |= {f"linear_num_{each}_heads": 2 for each in ("key", "value")}
    else:
        tower["deepstack_visual_indexes"] = [0]
    ids = {f"{part}_token_id": number(f"<|{part}_pad|>") for part in ("image", "video")}
    ids |= {f"vision_{part}_token_id": number(f"<|vision_{part}|>") for part in ("start", "end")}
    return kind(text_config=text, vision_config=tower, **ids)
