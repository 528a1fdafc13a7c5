"""Captions to T5 or umT5 embeddings, as Cosmos, Wan and CogVideoX condition on."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Optional, Union

import torch
from pydantic import Field

from flamingo_data.common import checks
from flamingo_data.common.checks import Flag, Integer, Model, PathText, Text, option
from flamingo_data.common.model_folders import ModelFolder, dtype_name, find_device, float_dtype
from flamingo_data.errors import ConfigError
from flamingo_data.text.cleaning import Level, clean_text
from flamingo_data.text.encoder import TextEncoder

MOST_TOKENS = 16_384
_DEFAULT_MODEL = "google/umt5-xxl"

# transformers changes torch's default dtype while it loads, so only one model may load at a time.
_loading = threading.Lock()


class EncodingOptions(Model):
    """The options that `prepare` gives both of its encoders."""

    dtype: Union[Text, torch.dtype] = option("bfloat16", "What the model's output is converted to.")
    device: Text = option("auto", "Where the model runs; auto is the local rank's GPU, or else the CPU.")


class TextEncoderOptions(Model):
    """A T5, mT5 or umT5, and how captions are given to it."""

    name: PathText = option(_DEFAULT_MODEL, "A hub name or a folder.")
    subfolder: Optional[Text] = option("", "Its folder in a pipeline, such as text_encoder.")
    revision: Optional[Text] = option(None, "A branch, tag or commit on the hub.")
    tokenizer: Optional[PathText] = option(None, "A hub name or a folder; by default the model's.")
    tokenizer_subfolder: Optional[Text] = option(None, "The tokenizer's folder in there.")
    max_length: Annotated[Integer, Field(ge=2, le=MOST_TOKENS)] = option(512, "Tokens at which a caption is cut.")
    cleaning: Level = option("whitespace", "How much captions are cleaned.")
    keep_chinese: Flag = option(False, "With cleaning: web, keep CJK ideographs.")
    mask_padding: Flag = option(True, "With false, the model sees the padding and all rows are kept.")
    compute_dtype: Union[Text, torch.dtype] = option("float32", "What the model runs in.")


class TextEmbedderOptions(EncodingOptions, TextEncoderOptions):
    """The keywords of `TextEmbedder`."""


class Embeddings(NamedTuple):
    #: (B, max_length, D). With `mask_padding`, every row from a caption's length on is exactly zero.
    values: torch.Tensor
    #: (B,) tokens in each caption, with the end token.
    lengths: torch.Tensor


class TextEmbedder:
    """The encoder half of a T5, mT5 or umT5, by hub name or folder. It loads on first use.

    The model runs in `compute_dtype`, and its output is converted once, to `dtype`.
    Without `mask_padding` it sees the padding and all rows are kept, as CogVideoX expects.
    """

    @checks.takes_keys_of(TextEmbedderOptions)
    def __init__(self, name: str | os.PathLike[str] = _DEFAULT_MODEL, **keys: Any) -> None:
        options = checks.validate(TextEmbedderOptions, {"name": name, **keys}, where="TextEmbedder")
        self.checkpoint = ModelFolder.of("text_encoder", name, options.subfolder, options.revision)
        if options.tokenizer is None:
            # A diffusers pipeline keeps `tokenizer_2` beside `text_encoder_2`.
            beside = options.tokenizer_subfolder or self.checkpoint.subfolder.replace("text_encoder", "tokenizer")
            self._tokenizer = ModelFolder.of("the tokenizer", name, beside, options.revision)
        else:
            self._tokenizer = ModelFolder.of("text_encoder.tokenizer", options.tokenizer, options.tokenizer_subfolder)
        self.max_length, self.cleaning, self.mask_padding = options.max_length, options.cleaning, options.mask_padding
        self._keep_chinese, self._device = options.keep_chinese, options.device
        self.dtype = float_dtype("dtype", options.dtype)
        self._compute_dtype = float_dtype("text_encoder.compute_dtype", options.compute_dtype)
        self._loaded: tuple[TextEncoder, Any] | None = None

    def __call__(self, captions: str | Sequence[str]) -> Embeddings:
        """Clean and embed captions. The result is on the model's device."""
        captions = [captions] if isinstance(captions, str) else captions
        return self.embed([self.tokenize(self.clean(caption)) for caption in captions])

    def clean(self, caption: str) -> str:
        """The text that is embedded. It holds no special token, so a caption cannot pass one to the model."""
        encoder, _ = self.load()
        return encoder.clean(clean_text(caption, self.cleaning, keep_chinese=self._keep_chinese))

    def tokenize(self, text: str) -> list[int]:
        encoder, _ = self.load()
        return encoder.encode(text, self.max_length)

    def embed(self, rows: Sequence[list[int]]) -> Embeddings:
        encoder, model = self.load()
        lengths = torch.tensor([len(row) for row in rows], dtype=torch.long, device=model.device)
        values = torch.zeros(len(rows), self.max_length, model.config.d_model, dtype=self.dtype, device=model.device)
        if rows:
            # Masked positions change nothing, so the model need not see padding past the longest caption.
            width = max(map(len, rows)) if self.mask_padding else self.max_length
            ids = [row + [encoder.required_pad_id()] * (width - len(row)) for row in rows]
            mask = torch.arange(width, device=model.device) < lengths[:, None]
            mask |= not self.mask_padding
            with torch.no_grad():
                hidden = model(input_ids=torch.tensor(ids, device=model.device), attention_mask=mask.long())[0]
            values[:, :width] = hidden.masked_fill(~mask[..., None], 0)
        return Embeddings(values, lengths)

    def checkpoints(self) -> list[ModelFolder]:
        return [self.checkpoint, self._tokenizer]

    def settings(self) -> dict[str, Any]:
        """Everything that the embeddings depend on, as plain data."""
        return {
            "model": self.checkpoint.identity(),
            "tokenizer": self._tokenizer.identity(),
            "max_length": self.max_length,
            "cleaning": self.cleaning,
            "keep_chinese": self._keep_chinese,
            "compute_dtype": dtype_name(self._compute_dtype),
            **({} if self.mask_padding else {"mask_padding": False}),
        }

    def load(self) -> tuple[TextEncoder, Any]:
        if self._loaded is None:
            with _loading:
                self._loaded = self._loaded or self._load()
        return self._loaded

    def _load(self) -> tuple[TextEncoder, Any]:
        import transformers

        if self.cleaning != "none":
            checks.import_extra("ftfy", "features", "Cleaning text")
        device = find_device(self._device)
        kind = self.checkpoint.load(transformers.AutoConfig.from_pretrained).model_type
        if kind not in ("t5", "mt5", "umt5"):
            raise ConfigError(f"text_encoder {self.checkpoint.label} is a {kind} model. Name a T5, mT5 or umT5.")
        encoder = TextEncoder(self._load_tokenizer(transformers))
        version = tuple(map(int, transformers.__version__.split(".")[:2]))
        precision = {"dtype" if version >= (4, 56) else "torch_dtype": self._compute_dtype}
        from_pretrained = transformers.AutoModelForTextEncoding.from_pretrained
        return encoder, self.checkpoint.load_model(from_pretrained, device, **precision)

    def _load_tokenizer(self, transformers: Any) -> Any:
        try:
            tokenizer = self._tokenizer.load(transformers.AutoTokenizer.from_pretrained)
        except ConfigError as error:
            if re.search("sentencepiece|protobuf|tiktoken", str(error.__cause__), re.IGNORECASE):
                for module in ("sentencepiece", "google.protobuf"):
                    checks.import_extra(module, "features", "Reading spiece.model")
            raise
        # Given no tokenizer files, transformers 5 builds one that knows no word.
        if tokenizer.vocab_size <= len(tokenizer.added_tokens_decoder) + 1:
            raise ConfigError(f"{self._tokenizer.label} holds no tokenizer. Name one in text_encoder.tokenizer.")
        return tokenizer
