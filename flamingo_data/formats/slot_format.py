"""What OpenFlamingo's format and LLaVA's share: a placeholder for each image, and a slot for its pixels."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from functools import cache
from typing import Any

from flamingo_data.common.checks import Model, option
from flamingo_data.documents.document import CHAT, Media
from flamingo_data.formats.format import Budget, Cutting, Draft, Format, ModelParts
from flamingo_data.formats.placeholders import NEVA_TOKENS, NoPlaceholders, Placeholders, PlaceholderSetting
from flamingo_data.formats.slots import Example, Shape, SlotBatcher
from flamingo_data.media.aspect import Aspect, AspectSetting
from flamingo_data.media.transform import Processed
from flamingo_data.text.encoder import IMAGE


class ImageOptions(Model):
    placeholder: PlaceholderSetting = option(None, "The tokens of an image; by default one <image>.")
    aspect: AspectSetting = option("square", "What happens to an image that is not square.")


class SlotFormat(Format):
    #: Start, patch and end, for a placeholder with a `patch_size`.
    patch_tokens: Sequence[str] = NEVA_TOKENS

    def __init__(self, model: ModelParts, kind: str, options: Any, max_images: int) -> None:
        self.encoder, self.transform = model.encoder, model.transform
        self.budget = Budget(options.max_tokens, max_images)
        self.aspect = Aspect(options.aspect, model.transform, model.image_processor)
        self.placeholders = (
            NoPlaceholders(self.encoder)
            if kind == CHAT and options.placeholder is None and not self.encoder.has_token(IMAGE)
            else Placeholders(options.placeholder, self.encoder, self.aspect, self.patch_tokens)
        )
        self._decode = self.aspect.load

    def batcher(self, fixed_tokens: bool, fixed_images: bool, frame_axis: bool) -> SlotBatcher:
        has_sizes = self.aspect.mode == "keep"
        shape = Shape(self.budget.tokens, self.budget.images, fixed_tokens, fixed_images, frame_axis, has_sizes)
        return SlotBatcher(self.encoder, self.transform, shape, [self.placeholders])

    def options(self) -> dict[str, Any]:
        return {"placeholder": self.placeholders.options(), "aspect": self.aspect.options(), **super().options()}

    def decoding_once(self) -> SlotFormat:
        shared = copy.copy(self)
        shared._decode = cache(self.aspect.load)
        return shared

    def draft(
        self,
        ids: list[int],
        labels: list[int],
        images: Sequence[Media],
        cutting: Cutting,
        weights: Sequence[float] = (),
        **more: Any,
    ) -> Draft:
        def finish() -> Example:
            return Example(cutting.key, ids, labels, [*map(self._pixels, images)], weights)

        return Draft(labels, images, finish, **more)

    def _pixels(self, image: Media) -> Processed:
        if image.loaded is None:
            with image.blamed():
                image.loaded = self._decode(image.data(), image.limits, image.flip, image.page)
        return image.loaded
