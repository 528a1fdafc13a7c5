"""A processor's markers: the tokens that only the loader may write."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from flamingo_data.errors import BadSample
from flamingo_data.text.chat_template import ChatTemplate
from flamingo_data.text.encoder import TextEncoder

_MEDIA = re.compile(r"im(?:age|g)|vision|video|audio|row_\d+_col|endof(?:text|chunk)", re.IGNORECASE)
_TEXT = {"type": "text", "text": "\ue000"}


def find_markers(processor: Any, template: ChatTemplate | None) -> dict[str, str]:
    """What stands for an image in a text, and for a video if the processor takes those."""
    kinds = ["image", "video"] if getattr(processor, "video_processor", None) else ["image"]
    markers = {kind: _written_for(kind, template) if template else _token_for(kind, processor) for kind in kinds}
    return {kind: marker for kind, marker in markers.items() if marker}


def _written_for(kind: str, template: ChatTemplate) -> str:
    """What a second one adds to a message. It may be several tokens."""
    with suppress(BadSample):
        one, two = (template.write([{"role": "user", "content": [*[{"type": kind}] * n, _TEXT]}]) for n in (1, 2))
        start = next((place for place, (a, b) in enumerate(zip(one, two)) if a != b), 0)
        return two[start : start + len(two) - len(one)].strip()
    return ""


def _token_for(kind: str, processor: Any) -> str:
    token = str(getattr(processor, f"{kind}_token", ""))
    return f"<|vision_start|>{token}<|vision_end|>" if token == f"<|{kind}_pad|>" else token


class Cleaner:
    """Removes the tokens that would forge a turn or an image. Others, such as Qwen's boxes, are the model's words."""

    def __init__(self, encoder: TextEncoder, chat_template: object, markers: Iterable[str]) -> None:
        tokenizer, self._encoder = encoder.tokenizer, encoder
        added = {str(token): token.special for token in tokenizer.added_tokens_decoder.values()}
        named = [getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "unk")]
        #: Also those that are not registered as special.
        self.structural = {token for token in added if _MEDIA.search(token)} | {*filter(None, named), *markers}
        encoder.reserve(self.structural)
        kept = [
            token
            for token, special in added.items()
            if special and token not in self.structural and token not in str(chat_template)
        ]
        self._kept = re.compile(f"({'|'.join(map(re.escape, sorted(kept, key=len, reverse=True))) or '(?!)'})")

    def __call__(self, text: str) -> str:
        cleaned = self._encoder.clean(text)
        if cleaned == text:
            return text
        parts = self._kept.split(text)
        parts[::2] = map(self._encoder.clean, parts[::2])
        return "".join(parts)
