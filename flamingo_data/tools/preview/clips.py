"""Rows of video and of stored features, each as a strip of frames."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from flamingo_data.checks import as_list
from flamingo_data.media.pixels import Normalization
from flamingo_data.tasks.video.sampling import evenly_spaced
from flamingo_data.tools.preview.markup import Html, Room, card, clipped, joined, tag
from flamingo_data.tools.preview.pictures import Levels, picture
from flamingo_data.tools.preview.words import Words

_FRAMES_IN_A_STRIP = 8
_LONGEST_CAPTION = 4000
# A tensor of frames, its score, and its name in a preference pair.
_HALVES = (("video", "score", "chosen"), ("video_rejected", "score_rejected", "rejected"))


class Videos:
    def __init__(self, normalization: Normalization, extra_images: int, tokenizers: Any, room: Room) -> None:
        self._levels, self._extra_images = Levels.of_normalization(normalization), extra_images
        self._words = [Words(tokenizer, room) for tokenizer in as_list(tokenizers)]

    def rows(self, batch: Mapping[str, Any]) -> Iterator[Html]:
        length = batch["video"].shape[2] - self._extra_images
        for row, key in enumerate(batch["keys"]):
            frames, height, width = (int(batch[name][row]) for name in ("num_frames", "height", "width"))
            facts = [f"{frames:,} frames at {batch['fps'][row]:.3g} fps" if frames > 1 else "1 frame"]
            facts += [f"{length - frames:,} padding"] * (length > frames) + [f"{width} × {height}"]
            body = [*self._strips(batch, row, length), _caption(batch["text"][row]), *self._prompts(batch, row)]
            yield card(key, facts, *body, wide=length > 1 or "video_rejected" in batch)

    def _strips(self, batch: Mapping[str, Any], row: int, length: int) -> Iterator[Html]:
        for name, score, title in _HALVES:
            if name in batch:
                if score in batch:
                    yield tag("h3", f"{title}, score {batch[score][row]:g}")
                video, mask = batch[name][row], batch[f"{name}_mask"][row]
                yield _strip(video[:, :length], mask.tolist(), self._levels)
                if self._extra_images:
                    yield tag("h3", "extra images")
                    yield _strip(video[:, length:], mask[length:].tolist(), self._levels)

    def _prompts(self, batch: Mapping[str, Any], row: int) -> Iterator[Html]:
        ids_and_masks = (as_list(batch.get(name)) for name in ("prompt_ids", "prompt_mask"))
        for words, *tensors in zip(self._words, *ids_and_masks):
            ids, mask = (torch.atleast_2d(tensor[row])[0] for tensor in tensors)  # Extra images repeat the prompt.
            kept = ids[mask.bool()].tolist()
            facts = tag("span.facts", f"{len(kept):,} tokens · {len(ids) - len(kept):,} padding")
            yield tag("div.prompt", tag("span.facts", "as tokens"), words.text(kept), facts)


def feature_rows(batch: Mapping[str, Any]) -> Iterator[Html]:
    for row, key in enumerate(batch["keys"]):
        mask, text_mask = batch["latent_mask"][row], batch["text_mask"][row]
        frames, height, width = int(mask[:, 0, 0].sum()), int(mask[0, :, 0].sum()), int(mask[0, 0].sum())
        latent, text_length = batch["latent"][row, :, :frames, :height, :width].float(), int(text_mask.sum())
        shown = latent[: 3 if len(latent) >= 3 else 1]
        numbers = {name: float(batch[name][row]) for name in ("width", "height", "num_frames", "fps")}
        details = [
            f"channels shown: {len(shown)} of {len(latent)}",
            f"mean {latent.mean():.3g}, std {latent.std(correction=0):.3g}",
            *(f"{name} {value:g}" for name, value in numbers.items() if not math.isnan(value)),
        ]
        yield card(
            key,
            [
                f"latent {tuple(latent.shape)}",
                f"{text_length:,} text rows",
                f"{len(text_mask) - text_length:,} padding",
            ],
            tag("div.latent", _strip(shown, [True] * frames, Levels.spanning(shown))),
            _caption(batch["text"][row]),
            tag("p.facts", " · ".join(details)),
            wide=len(mask) > 1,
        )


def _strip(video: torch.Tensor, real: Sequence[bool], levels: Levels) -> Html:
    """Evenly spaced frames of (C, T, H, W), with the first and the last."""
    length = video.shape[1]
    figures = (
        tag(
            "figure" if real[frame] else "figure.padding",
            picture(video[:, frame], levels),
            tag("figcaption", frame if real[frame] else f"{frame}, padding") if length > 1 else None,
        )
        for frame in evenly_spaced(length, min(length, _FRAMES_IN_A_STRIP))
    )
    return tag("div.strip", joined(figures))


def _caption(text: str) -> Html:
    if not text:
        return tag("p.note", "No caption: it was dropped, or there is none.")
    return tag("p.text", clipped(text, _LONGEST_CAPTION), dir="auto")
