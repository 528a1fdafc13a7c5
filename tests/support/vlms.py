"""Real processors and tiny random models of the vision-language families, built without a download."""

from functools import cache

import pytest
import torch
import transformers

from tests.support.newer_vlms import NEWER, VARIANTS, newer_config, newer_processor
from tests.support.shards import encode, picture, write_shards
from tests.support.tokenizers import make_tokenizer

FAMILIES = ("llava", "onevision", "idefics3", "qwen2", "qwen2.5", "qwen3", "gemma3")
#: `next` is LLaVA-NeXT, which is not fused. `smolvlm` is Idefics3 with videos.
OTHERS = ("next", "smolvlm")
END = "<|done|>"
needs_transformers_5 = pytest.mark.skipif(
    transformers.__version__.startswith("4."), reason="the test's processor is one of transformers 5"
)
_TILE = 32
_GRIDS = [[_TILE * rows, _TILE * columns] for rows in (1, 2, 3) for columns in (1, 2, 3)]
_QWEN_TOKENS = [
    f"<|{name}|>" for name in ("vision_start", "vision_end", "image_pad", "video_pad", "box_start", "box_end")
]
_SPLIT_TOKENS = [
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{n // 4 + 1}_col_{n % 4 + 1}>" for n in range(16)),
]


def template(image="<image>", video="", opening="", tools=False):
    """Each turn is `<|turn|>role\\n...<|done|>\\n`."""
    listing = "{% if tools %}Tools: {{ tools | tojson }}{% endif %}"
    calls = "{% for call in turn.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}"
    parts = (
        "{% for part in turn.content %}"
        f"{{{{ {{'image': {image!r}, 'video': {video!r}}}.get(part.type, part.text) }}}}"
        "{% endfor %}"
    )
    turn = "{{ '<|turn|>' + turn.role + '\\n' }}" + parts + calls * tools + "{{ '" + END + "\\n' }}"
    return opening + listing * tools + "{% for turn in messages %}" + turn + "{% endfor %}"


def _tokenizer(*tokens, bos=False, **named):
    tokenizer = make_tokenizer(bos=bos, markers=False)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.add_tokens(["<|turn|>", END, *tokens], special_tokens=True)
    if not named:
        return tokenizer
    backend = tokenizer.backend_tokenizer
    return type(tokenizer)(tokenizer_object=backend, **tokenizer.special_tokens_map, extra_special_tokens=named)


def make_processor(name):
    name = name.partition("-")[0].replace("qwen3.5", "qwen3")
    if name in NEWER:
        return newer_processor(name, _tokenizer, template)
    square = {"height": _TILE, "width": _TILE}
    if name in ("llava", "next"):
        sizes = {"size": {"shortest_edge": _TILE}, "crop_size": square}
        kind, images = transformers.LlavaProcessor, transformers.CLIPImageProcessor(**sizes)
        if name == "next":
            kind = transformers.LlavaNextProcessor
            images = transformers.LlavaNextImageProcessor(**sizes, image_grid_pinpoints=_GRIDS)
        options = {"patch_size": 16, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return kind(images, _tokenizer("<image>", bos=True), chat_template=template("<image>\n"), **options)
    if name == "onevision":
        return transformers.LlavaOnevisionProcessor(
            transformers.LlavaOnevisionImageProcessor(size=square, image_grid_pinpoints=_GRIDS),
            _tokenizer("<image>", "<video>"),
            transformers.LlavaOnevisionVideoProcessor(size=square),
            num_image_tokens=4,
            vision_feature_select_strategy="full",
            chat_template=template(video="<video>"),
        )
    if name in ("idefics3", "smolvlm"):
        sizes = {"size": {"longest_edge": 3 * _TILE}, "max_image_size": {"longest_edge": _TILE}}
        tokenizer = _tokenizer("<image>", "<video>", *_SPLIT_TOKENS)
        options = {"image_seq_len": 4, "chat_template": template()}
        if name == "idefics3":
            return transformers.Idefics3Processor(transformers.Idefics3ImageProcessor(**sizes), tokenizer, **options)
        images, videos = transformers.SmolVLMImageProcessor(**sizes), transformers.SmolVLMVideoProcessor(**sizes)
        return transformers.SmolVLMProcessor(images, tokenizer, videos, **options)
    if name == "gemma3":
        tokens = {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"}
        tokenizer = _tokenizer(bos=True, **tokens)
        chats = template("<start_of_image>", opening="{{ bos_token }}")
        images = transformers.Gemma3ImageProcessor(size=square)
        return transformers.Gemma3Processor(images, tokenizer, chat_template=chats, image_seq_length=4)
    sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 80}, "patch_size": 8}
    kind, videos = {
        "qwen2": (transformers.Qwen2VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen2.5": (transformers.Qwen2_5_VLProcessor, transformers.Qwen2VLVideoProcessor),
        "qwen3": (transformers.Qwen3VLProcessor, transformers.Qwen3VLVideoProcessor),
    }[name]
    chats = template(*(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")), tools=True)
    images = transformers.Qwen2VLImageProcessor(**sizes)
    return kind(images, _tokenizer(*_QWEN_TOKENS), videos(**sizes), chat_template=chats)


#: Shared between tests, which must not change it.
processor_of = cache(make_processor)


@cache
def model_of(name):
    """Its weights are large enough that attention across examples shows in the loss."""
    tokenizer = processor_of(name).tokenizer
    number = tokenizer.convert_tokens_to_ids
    layers = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {**layers, "vocab_size": len(tokenizer), "num_key_value_heads": 1, "head_dim": 12, "initializer_range": 0.4}
    text |= {"pad_token_id": tokenizer.pad_token_id, "bos_token_id": 1, "eos_token_id": 0}
    if name in (*NEWER, *VARIANTS):
        return _random_model(newer_config(name, processor_of(name), text, layers))
    tower = {**layers, "image_size": _TILE, "patch_size": 16}
    if name in ("llava", "next"):
        kind = transformers.LlavaConfig if name == "llava" else transformers.LlavaNextConfig
        more = {"image_token_index": number("<image>"), "image_grid_pinpoints": _GRIDS}
    elif name == "onevision":
        kind, tower = transformers.LlavaOnevisionConfig, {**tower, "model_type": "siglip_vision_model"}
        more = {"image_token_index": number("<image>"), "video_token_index": number("<video>")}
        more["image_grid_pinpoints"] = _GRIDS
    elif name in ("idefics3", "smolvlm"):
        kind = transformers.Idefics3Config if name == "idefics3" else transformers.SmolVLMConfig
        tower["patch_size"] = 8
        more = {"image_token_id": number("<image>"), "scale_factor": 2, "pad_token_id": tokenizer.pad_token_id}
    elif name == "gemma3":
        text |= {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
        kind, more = transformers.Gemma3Config, {"mm_tokens_per_image": 4}
        more |= {f"{part}_token_index": getattr(tokenizer, f"{part}_token_id") for part in ("boi", "eoi", "image")}
    else:
        kind = getattr(transformers, {"qwen2": "Qwen2", "qwen2.5": "Qwen2_5_", "qwen3": "Qwen3"}[name] + "VLConfig")
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
        tower = {"depth": 1, "hidden_size": 24, "num_heads": 2, "patch_size": 8}
        tower |= {"embed_dim": 24} if name == "qwen2" else {"intermediate_size": 24, "out_hidden_size": 24}
        tower |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 9} if name == "qwen3" else {}
        tower |= {"tokens_per_second": 25} if name == "qwen2.5" else {}
        more = {f"{part}_token_id": number(f"<|{part}_pad|>") for part in ("image", "video")}
        more |= {f"vision_{part}_token_id": number(f"<|vision_{part}|>") for part in ("start", "end")}
    return _random_model(kind(text_config=text, vision_config=tower, **more))


def _random_model(config):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        if config.model_type == "gemma3":  # It starts at zero, which would hide the images.
            torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.4)
    return model.eval()


def message(role, *parts, **fields):
    """A part is a text, `IMAGE` or `VIDEO`."""
    content = [part if isinstance(part, dict) else {"type": "text", "text": part} for part in parts]
    return {"role": role, "content": content, **fields}


IMAGE, VIDEO = {"type": "image"}, {"type": "video"}


def pictures(*sizes):
    return [picture(60 + 30 * number, size, seed=number, noise=60) for number, size in enumerate(sizes)]


def members(record, images=()):
    return {"json": record, **{f"{number}.png": encode(image, "PNG") for number, image in enumerate(images)}}


def shard_of(folder, *samples):
    return write_shards(folder, [len(samples)], samples.__getitem__)


def trained_texts(processor, labels):
    """Each run of labels in one row."""
    runs = "".join(" |" if label < 0 else f" {label}" for label in labels.tolist()).split("|")
    return [processor.tokenizer.decode(list(map(int, run.split()))) for run in runs if run.strip()]
