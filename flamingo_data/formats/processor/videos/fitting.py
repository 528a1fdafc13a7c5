"""Makes clips smaller until their chat fits, so that no answer is cut off for a video."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Callable, NamedTuple

from flamingo_data.errors import Skip
from flamingo_data.formats.processor.videos.plans import ClipPlan, FrameSize, VideoPath
from flamingo_data.formats.processor.videos.sampling import spread
from flamingo_data.media.families.family import Measure

# Below a quarter of its area a frame loses more than fewer frames would. A large one can go down to this many tokens.
_LEAST_SHARE, _ENOUGH_TOKENS = 1 / 4, 128
# A clip's text may be tokenised otherwise at its two ends, once it stands in its chat.
_SPARE_TOKENS = 4


class WantedClip(NamedTuple):
    plan: ClipPlan
    #: These are given up last.
    least_frames: int
    least_pixels: int


class PlannedClip(NamedTuple):
    plan: ClipPlan
    measure: Measure


class Room(NamedTuple):
    """What a chat's clips must fit."""

    #: For the whole chat.
    tokens: int
    #: What its images have left.
    patches: int
    #: The tokens of the chat, given each clip's text.
    chat_tokens: Callable[[Sequence[str]], int]
    text_tokens: Callable[[str], int]


def fitted(clips: Sequence[WantedClip], room: Room, path: VideoPath) -> list[PlannedClip]:
    """As they are wanted, if they fit. Otherwise they share the room equally, and a small one leaves its rest."""
    fewest = [_fewest_tokens(clip.plan, path) for clip in clips]
    if sum(fewest) <= room.tokens:
        wanted = [PlannedClip(clip.plan, path.measure(clip.plan)) for clip in clips]
        texts, patches = zip(*(clip.measure for clip in wanted))
        if sum(patches) <= room.patches and room.chat_tokens(texts) <= room.tokens:
            return wanted
    tokens, patches_left = room.tokens - room.chat_tokens([""] * len(clips)) - _SPARE_TOKENS * len(clips), room.patches
    planned: dict[int, PlannedClip] = {}
    for number in sorted(range(len(clips)), key=fewest.__getitem__):
        waiting = len(clips) - len(planned)
        share = room._replace(tokens=tokens // waiting, patches=patches_left // waiting)
        planned[number] = clip = _largest_within(clips[number], share, path)
        tokens, patches_left = tokens - room.text_tokens(clip.measure.text), patches_left - clip.measure.patches
    return [planned[number] for number in range(len(clips))]


def _fewest_tokens(plan: ClipPlan, path: VideoPath) -> int:
    """A lower bound, which rules out a plan without writing out the text of all its frames."""
    return math.ceil(len(plan.indices) / path.step) * path.frame_tokens(plan.size)


def _largest_within(clip: WantedClip, room: Room, path: VideoPath) -> PlannedClip:
    choices, best = _choices(clip, path), None
    low, high = 0, len(choices)
    while low < high:
        middle = (low + high) // 2
        count, size = choices[middle]
        plan = clip.plan._replace(size=size)
        if count != len(plan.indices):
            plan = plan._replace(indices=spread(len(plan.video), count))
        measure = path.measure(plan) if _fewest_tokens(plan, path) <= room.tokens else None
        if measure and measure.patches <= room.patches and room.text_tokens(measure.text) <= room.tokens:
            best, high = PlannedClip(plan, measure), middle
        else:
            low = middle + 1
    if best is None:
        raise Skip("no_room_for_video", "its text and images leave no room for its video in max_tokens and max_patches")
    return best


def _choices(clip: WantedClip, path: VideoPath) -> list[tuple[int, FrameSize]]:
    """Numbers of frames with their sizes, from the costliest down: smaller, fewer, and then past the least of each."""
    plan, count, size = clip.plan, len(clip.plan.indices), clip.plan.size
    sizes, least_tokens = path.smaller_sizes(plan), min(path.frame_tokens(size) * _LEAST_SHARE, _ENOUGH_TOKENS)
    counts = [] if path.needs_equal_counts else range((count - 1) // path.step * path.step, 0, -path.step)
    choices = [(count, size)]
    for is_last_resort in (False, True):
        for smaller in sizes:
            is_enough = path.frame_tokens(smaller) >= least_tokens and smaller.area >= clip.least_pixels
            if smaller.area < size.area and (is_enough or is_last_resort):
                choices.append((count, size := smaller))
        for fewer in counts:
            if fewer < count and (fewer >= clip.least_frames or is_last_resort):
                choices.append((count := fewer, size))
    return choices
