"""The tokens that stand for an image, and cutting a text without cutting them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Optional, Union

from flamingo_data.common.checks import Count, Flag, Model, Text, as_list
from flamingo_data.documents.document import Media
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.media.aspect import Aspect
from flamingo_data.text.encoder import IMAGE, TextEncoder
from flamingo_data.text.labels import IGNORED

#: Start, patch and end.
NEVA_TOKENS = ("<extra_id_4>", "<extra_id_3>", "<extra_id_5>")
LLAMA_3_TOKENS = ("<|reserved_special_token_4|>", "<|reserved_special_token_3|>", "<|reserved_special_token_5|>")


class PlaceholderOptions(Model):
    tokens: Union[Text, list[Text], None] = None
    patch_size: Optional[Count] = None
    mlp_downsample: Flag = False
    use_im_start_end: Flag = False


PlaceholderSetting = Union[Text, list[Text], PlaceholderOptions, None]


class Cut(NamedTuple):
    ids: list[int]
    labels: list[int]
    images: int
    #: How many of the unexpanded tokens it holds.
    used: int


class Placeholders:
    """A text is tokenised with one `marker` for each image, and `cut` expands those."""

    def __init__(
        self, setting: PlaceholderSetting, encoder: TextEncoder, aspect: Aspect, patch_tokens: Sequence[str]
    ) -> None:
        given = setting if isinstance(setting, PlaceholderOptions) else PlaceholderOptions(tokens=setting)
        self._given, self._aspect = given, aspect
        if (given.mlp_downsample or given.use_im_start_end) and not given.patch_size:
            raise ConfigError("placeholder.mlp_downsample and placeholder.use_im_start_end need a patch_size.")
        self.tokens = as_list((patch_tokens if given.patch_size else IMAGE) if given.tokens is None else given.tokens)
        if len(self.tokens) not in (1, 3):
            raise ConfigError(
                f"placeholder.tokens must be one token, or three: start, patch and end, not {self.tokens}."
            )
        if given.use_im_start_end and len(self.tokens) == 1:
            raise ConfigError("placeholder.use_im_start_end needs three placeholder.tokens: start, patch and end.")
        self.marker = self.tokens[len(self.tokens) // 2]
        self._marker_id = encoder.token_id(self.marker)
        self.token_ids = [encoder.token_id(token) for token in self.tokens]
        #: Every image's ids, or None if they depend on its size.
        self.fixed_ids = self._fixed_ids() if given.patch_size else self.token_ids

    def options(self) -> dict[str, Any]:
        return {**dict(self._given), "tokens": self.tokens, "length": len(self.fixed_ids) if self.fixed_ids else None}

    def check_room(self, max_tokens: int) -> None:
        if max_tokens <= (length := len(self.fixed_ids or self.token_ids)):
            raise ConfigError(f"max_tokens is {max_tokens}, and one image takes {length}. Raise it to fit some text.")

    def ids_for(self, image: Media) -> list[int]:
        if self.fixed_ids:
            return self.fixed_ids
        height, width = self._aspect.kept_size(*image.size())
        if ids := self.ids_at(height, width):
            return ids
        image.error = BadSample("extreme_aspect_ratio", f"at {width}x{height} pixels it has too few whole patches")
        raise image.error

    def ids_at(self, height: int, width: int) -> list[int]:
        """The ids of an image that has this size once it is processed."""
        return self.fixed_ids or self._expanded(height, width)

    def cut(
        self, ids: list[int], labels: list[int], expansions: Sequence[list[int]], max_tokens: int, start: int = 0
    ) -> Cut:
        """Expand markers from `start` on, and stop at `max_tokens`, or before an image without room or expansion."""
        kept_ids: list[int] = []
        kept_labels: list[int] = []
        images, place = 0, start
        while True:
            text = ids[place : place + max_tokens - len(kept_ids)]
            marker_follows = self._marker_id in text
            length = text.index(self._marker_id) if marker_follows else len(text)
            kept_ids += text[:length]
            kept_labels += labels[place : place + length]
            place += length
            if not marker_follows or images == len(expansions) or len(kept_ids) + len(expansions[images]) > max_tokens:
                return Cut(kept_ids, kept_labels, images, place - start)
            kept_ids += expansions[images]
            kept_labels += [IGNORED] * len(expansions[images])
            images, place = images + 1, place + 1

    def spread(self, ids: list[int], weights: list[float], expansions: Sequence[list[int]]) -> list[float]:
        """The weights of `ids`, as they lie once the markers are expanded."""
        lengths = map(len, expansions)
        repeats = (next(lengths) if token == self._marker_id else 1 for token in ids)
        return [weight for weight, count in zip(weights, repeats) for _ in range(count)]

    def _fixed_ids(self) -> list[int] | None:
        if self._aspect.mode == "keep":
            return None
        size = self._aspect.fixed_size()
        if size is None:
            raise ConfigError(
                "The image processor returns images of many sizes, so their patches cannot be counted. "
                "Give it a crop, or set aspect to 'pad' or 'keep'."
            )
        if ids := self._expanded(*size):
            return ids
        raise ConfigError(
            f"placeholder.patch_size {self._given.patch_size} is too large for {size[1]}x{size[0]} images."
        )

    def _expanded(self, height: int, width: int) -> list[int]:
        """Nothing, if that leaves no patch token."""
        rows, columns = (side // (self._given.patch_size or side) for side in (height, width))
        patches = (rows + 1) // 2 * ((columns + 1) // 2) if self._given.mlp_downsample else rows * columns
        if len(self.token_ids) == 1:
            return self.token_ids * patches
        start, patch, end = self.token_ids
        patches -= 0 if self._given.use_im_start_end else 2
        return [start, *[patch] * patches, end] if patches > 0 else []


class NoPlaceholders(Placeholders):
    """For a language model, whose tokenizer has no token for an image. The first image is then an error."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._given, self._encoder = PlaceholderOptions(), encoder
        self.tokens, self.token_ids, self.fixed_ids = [], [], []
        self.marker, self._marker_id = IMAGE, -1

    def ids_for(self, image: Media) -> list[int]:
        return [self._encoder.token_id(IMAGE)]

    def ids_at(self, height: int, width: int) -> list[int]:
        return []
