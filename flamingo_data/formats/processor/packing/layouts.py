"""Which models are known to keep packed examples apart, and how their rows must be laid out for that."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from flamingo_data.errors import ConfigError

#: `one_row` joins a batch's rows, since the kernels of recurrent layers find their sequences in only one.
RowLayout = Literal["rows", "one_row"]

# Each of these is compared token by token in the tests. By processor, the `model_type`s that use it.
_VERIFIED = {
    "LlavaProcessor": {"llava"},
    "LlavaNextProcessor": {"llava_next"},
    "LlavaOnevisionProcessor": {"llava_onevision"},
    "Idefics3Processor": {"idefics3"},
    "SmolVLMProcessor": {"smolvlm"},
    "Qwen2VLProcessor": {"qwen2_vl"},
    "Qwen2_5_VLProcessor": {"qwen2_5_vl"},
    "Qwen3VLProcessor": {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"},
    "Gemma3Processor": {"gemma3"},
    "Gemma4Processor": {"gemma4"},
    "InternVLProcessor": {"internvl"},
    "PixtralProcessor": {"mistral3"},
    "Glm4vProcessor": {"glm4v", "glm4v_moe"},
    "Lfm2VlProcessor": {"lfm2_vl"},
}
_RECURRENT_TYPES = {"qwen3_5", "qwen3_5_moe", "lfm2_vl"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# From here on, a recurrent layer raises if its kernel cannot honour `seq_idx`. Before, it may pass over it.
_REFUSES_BY_ITSELF = (5, 27)


def row_layout(processor: Any, chosen: RowLayout | None, model_config: Mapping[str, Any] | None = None) -> RowLayout:
    """The layout that the user has `chosen` after a check, or else that of a verified model. Any other is refused.

    A processor's class does not tell its model, so without `model_config` the one saved beside it is asked.
    """
    import transformers

    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if version < (5,):
        raise ConfigError("Packing with a processor needs transformers 5, or attention would cross examples.")
    if chosen:
        return chosen
    known = next((_VERIFIED[kind.__name__] for kind in type(processor).__mro__ if kind.__name__ in _VERIFIED), set())
    config = model_config or _saved_config(processor)
    possible = {config.get("model_type")} if config else known
    if not (known and known.issuperset(possible)):
        raise _unverified(
            f"the model {config.get('model_type')!r}" if config else f"{type(processor).__name__}'s model"
        )
    layers = (config.get("text_config") or {}).get("layer_types") or ()
    is_recurrent = possible <= _RECURRENT_TYPES or not _ATTENTION_LAYERS.issuperset(layers)
    if (is_recurrent or possible & _RECURRENT_TYPES) and version < _REFUSES_BY_ITSELF:
        raise _unverified(f"a model that may have recurrent layers, under transformers {transformers.__version__}")
    return "one_row" if is_recurrent else "rows"


def _saved_config(processor: Any) -> Mapping[str, Any]:
    """From the processor's folder or the hub's cache. A tokenizer that came from a text model tells nothing."""
    from transformers import PreTrainedConfig

    if name := processor.tokenizer.name_or_path:
        with suppress(OSError, ValueError):
            config, _ = PreTrainedConfig.get_config_dict(name, local_files_only=True)
            return config if "vision_config" in config else {}
    return {}


def _unverified(what: str) -> ConfigError:
    return ConfigError(
        f"Packing is not verified for {what}, and examples might see each other. Turn it off, or run "
        "flamingo_data.check_packing(model, processor), which compares each token's loss packed and alone, and set "
        "packing.layout to what that returns."
    )
