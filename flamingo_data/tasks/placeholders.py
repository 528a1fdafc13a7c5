"""The tokens that stand for an image, and cutting a text without cutting them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from flamingo_data import checks
from flamingo_data.errors import BadSample, ConfigError
from flamingo_data.limits import Limits
from flamingo_data.media.aspect import Aspect
from flamingo_data.text.encoder import IMAGE, TextEncoder
from flamingo_data.text.labels import IGNORED

#: Start, patch and end.
NEVA_TOKENS = ("<extra_id_4>", "<extra_id_3>", "<extra_id_5>")
LLAMA_3_TOKENS = ("<|reserved_special_token_4|>", "<|reserved_special_token_3|>", "<|reserved_special_token_5|>")


class Cut(NamedTuple):
    ids: list[int]
    labels: list[int]
    images: int
    #: How many of the unexpanded tokens it holds.
    used: int

    def trains(self) -> bool:
        """Nothing predicts a first token, so its label does not count."""
        return any(label != IGNORED for label in self.labels[1:])


class Placeholders:
    """A text is tokenised with one `marker` for each image, and `cut` expands those."""

    def __init__(
        self,
        encoder: TextEncoder,
        aspect: Aspect,
        patch_tokens: Sequence[str],
        *,
        tokens: str | Sequence[str] | None = None,
        patch_size: int | None = None,
        mlp_downsample: bool = False,
        use_im_start_end: bool = False,
    ) -> None:
        self._aspect = aspect
        self._patch_size = None if patch_size is None else checks.whole_number("placeholder.patch_size", patch_size)
        self._downsamples = checks.flag("placeholder.mlp_downsample", mlp_downsample)
        self._ends_are_extra = checks.flag("placeholder.use_im_start_end", use_im_start_end)
        if (mlp_downsample or use_im_start_end) and not patch_size:
            raise ConfigError("placeholder.mlp_downsample and placeholder.use_im_start_end need a patch_size.")
        self.tokens = _checked_tokens((patch_tokens if patch_size else IMAGE) if tokens is None else tokens)
        if use_im_start_end and len(self.tokens) == 1:
            raise ConfigError("placeholder.use_im_start_end needs three placeholder.tokens: start, patch and end.")
        self.marker = self.tokens[len(self.tokens) // 2]
        self._marker_id = encoder.token_id(self.marker)
        self.token_ids = [encoder.token_id(token) for token in self.tokens]
        #: Every image's ids, or None if they depend on its size.
        self.fixed_ids = self._fixed_ids() if patch_size else self.token_ids

    @classmethod
    def of(cls, setting: Any, encoder: TextEncoder, aspect: Aspect, patch_tokens: Sequence[str]) -> Placeholders:
        options = {"tokens": setting} if isinstance(setting, (str, list, tuple)) else setting or {}
        return checks.call_with_options("placeholder", cls, options, encoder, aspect, patch_tokens)

    def options(self) -> dict[str, Any]:
        return {
            "tokens": self.tokens,
            "patch_size": self._patch_size,
            "mlp_downsample": self._downsamples,
            "use_im_start_end": self._ends_are_extra,
            "length": len(self.fixed_ids) if self.fixed_ids else None,
        }

    def check_room(self, max_tokens: Any) -> int:
        length = len(self.fixed_ids or self.token_ids)
        if checks.whole_number("max_tokens", max_tokens) <= length:
            raise ConfigError(f"max_tokens is {max_tokens}, and one image takes {length}. Raise it to fit some text.")
        return int(max_tokens)

    def ids_for(self, image: bytes, limits: Limits) -> list[int]:
        if self.fixed_ids:
            return self.fixed_ids
        size = self._aspect.measure(image, limits)
        if ids := self.ids_at(*size):
            return ids
        raise BadSample("extreme_aspect_ratio", f"at {size[1]}x{size[0]} pixels it has too few whole patches")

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
        raise ConfigError(f"placeholder.patch_size {self._patch_size} is too large for {size[1]}x{size[0]} images.")

    def _expanded(self, height: int, width: int) -> list[int]:
        """Nothing, if that leaves no patch token."""
        rows, columns = (side // (self._patch_size or side) for side in (height, width))
        patches = (rows + 1) // 2 * ((columns + 1) // 2) if self._downsamples else rows * columns
        if len(self.token_ids) == 1:
            return self.token_ids * patches
        start, patch, end = self.token_ids
        patches -= 0 if self._ends_are_extra else 2
        return [start, *[patch] * patches, end] if patches > 0 else []


def _checked_tokens(tokens: Any) -> list[str]:
    listed = checks.as_list(tokens)
    if len(listed) not in (1, 3):
        raise ConfigError(f"placeholder.tokens must be one token, or three: start, patch and end. It is {tokens!r}.")
    return [checks.string("placeholder.tokens", token) for token in listed]
