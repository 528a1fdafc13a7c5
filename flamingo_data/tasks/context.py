"""What all tasks of one loader share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from flamingo_data.errors import ConfigError, MissingTokenizerError
from flamingo_data.media.recipes import Recipe
from flamingo_data.media.transform import ImageTransform
from flamingo_data.text.encoder import TextEncoder

if TYPE_CHECKING:
    from flamingo_data.formats.processor.adapter import Adapter


@dataclass
class TaskContext:
    """A task keeps the parts that it needs, not the context: tasks are pickled, and a user's objects may not be."""

    tokenizer: Any = None
    image_processor: Any = None
    uint8_images: bool = False
    fast_decode: bool = False
    #: Whether a long document should become `Pieces` instead of being cut off. Only set with packing.
    split_documents: bool = False
    #: A Hugging Face processor, which brings the tokenizer and the image processor.
    processor: Any = None
    #: The tokens and the image patches in a packed row, if the config gives them.
    row_tokens: int | None = None
    row_patches: int | None = None

    def __post_init__(self) -> None:
        if self.processor is None:
            if self.row_patches:
                raise ConfigError("packing.max_patches needs a processor. Without one, set packing.max_images.")
            return
        if not all(hasattr(self.processor, part) for part in ("tokenizer", "image_processor", "apply_chat_template")):
            raise ConfigError(
                f"processor must be that of a vision-language model, not a {type(self.processor).__name__}. "
                "Load it with AutoProcessor, or pass it as tokenizer or image_processor."
            )
        for key in ("tokenizer", "image_processor", "uint8_images", "fast_decode"):
            if getattr(self, key) not in (None, False):
                raise ConfigError(f"With a processor, batches are as that processor makes them. Leave {key} out.")
        self.tokenizer, self.image_processor = self.processor.tokenizer, self.processor.image_processor

    @cached_property
    def encoder(self) -> TextEncoder:
        if self.tokenizer is None:
            raise MissingTokenizerError(
                "This task needs a tokenizer. Pass one, or name it in the config: 'tokenizer: NAME'."
            )
        return TextEncoder(self.tokenizer)

    @cached_property
    def adapter(self) -> Adapter:
        from flamingo_data.formats.processor.adapter import Adapter  # Only a loader with a processor needs all that.

        return Adapter(self.processor, self.encoder)

    @cached_property
    def transform(self) -> ImageTransform:
        """The image processor; without one, CLIP's at 224 pixels."""
        processor = Recipe() if self.image_processor is None else self.image_processor
        return ImageTransform(processor, uint8=self.uint8_images, fast_decode=self.fast_decode)
