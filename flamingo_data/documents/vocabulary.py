"""The names that data sets give the fields of documents, in lower case. Of each tuple, the first with a value counts.

Those of keys, captions, files and turns, which sources and converters need too, are in `sources/vocabulary.py`.
"""

import re

from flamingo_data.common.media_types import AUDIO, IMAGE, VIDEO
from flamingo_data.sources.vocabulary import (
    KEY_FIELDS,
    RECORD_WEIGHT_FIELDS,
    SYSTEM_FIELDS,
    TURN_FIELDS,
    TURN_WEIGHT_FIELDS,
    VERDICT_FIELDS,
)

# A chat.
HISTORY = ("history",)
#: What goes before a question.
CONTEXT = ("context", "passage", "hint", "instruction")
QUESTION = ("question", "query", "problem", "input", "inputs", "prompt")
OPTIONS = ("options", "choices", "candidates", "answer_choices", "option")
#: One option in a field of its own, as in `option_a`, `Choice B`, `opc` and NExT-QA's `a0`.
ONE_OPTION = re.compile(r"(?P<stem>(?:option|choice|candidate)[ _]?|op(?=[a-e])|a(?=[0-9]))(?P<mark>[a-z0-9])")
#: What a chat template would write, and we do not pass on.
TEMPLATE_INPUTS = ("documents", "chat_template_kwargs")
ANSWER = ("answers", "answer", "response", "output", "outputs", "completion", "solution", "correct_choice_idx")
CHOSEN = ("chosen", "chosen_response", "response_chosen", "chosen_messages")
REJECTED = ("rejected", "rejected_response", "response_rejected", "rejected_messages")
#: A source's `members` can give a record these from fields of other names.
RENAMEABLE = frozenset(
    (*TURN_FIELDS, *SYSTEM_FIELDS, *HISTORY, *CONTEXT, *QUESTION, *OPTIONS, *ANSWER, *CHOSEN, *REJECTED)
)
PREFERENCE = ("chosen", *REJECTED)
VERDICTS = VERDICT_FIELDS
#: What verl hands to a reward function.
REWARD_INPUTS = ("reward_model", "extra_info")
#: Seconds into a video.
CLIP_START = ("video_start", "start", "start_time", "clip_start", "start_sec", "start_seconds")
CLIP_END = ("video_end", "end", "end_time", "clip_end", "end_sec", "end_seconds")
CLIP_BOUNDS = (*CLIP_START, *CLIP_END, "start_frame", "end_frame", "frame_start", "frame_end")
#: These bound a video only if they are two numbers.
CLIP_SPANS = ("timestamp", "timestamps", "segment", "span", "time_range")
#: What an image's part asks of Qwen's tools.
IMAGE_SIZES = ("min_pixels", "max_pixels", "resized_height", "resized_width")

# A turn.
ROLE = ("from", "role", "speaker")
CONTENT = ("value", "content", "text")
REASONING = ("reasoning_content", "reasoning", "thinking")
#: The two sides of an object that holds a whole round.
ASKED = ("user", "human", "question", "instruction", "query", "prompt", "input", "q")
ANSWERED = ("assistant", "gpt", "answer", "response", "output", "a")
TURN_SHAPES = ((ROLE, CONTENT), (ASKED, ANSWERED))
RECORD_WEIGHTS, TURN_WEIGHTS = RECORD_WEIGHT_FIELDS, TURN_WEIGHT_FIELDS
#: The keys of an object that stands for one file.
FILE_KEYS = ("bytes", "path", "url")

# For telling metadata from content.
#: Never content, whatever they hold. Most are img2dataset's, which are worth not looking at.
PLAIN = frozenset(
    {*KEY_FIELDS, "__url__", "__paths__", "caption", "status", "error_message", "exif", "md5", "sha256"}
    | {"width", "height", "original_width", "original_height"}
    | {"avatar", "avatarurl", "avatar_url"}
)
#: What a question without an image or a clip is likely to be about.
READING = frozenset(
    word + ending
    for word in ("article", "paragraph", "story", "document", "table", "subtitle", "transcript")
    for ending in ("", "s")
) | {"contexts", "passages"}
MEDIA_WORDS = {
    **dict.fromkeys(("image", "images", "img", "imgs", "picture", "pictures", "photo", "photos"), IMAGE),
    **dict.fromkeys(("video", "videos"), VIDEO),
    **dict.fromkeys(("audio", "audios"), AUDIO),
}
MEDIA_IN_WORDS = {IMAGE: "an image", VIDEO: "a video", AUDIO: "audio"}
LOCATOR_WORDS = frozenset(
    word + ending
    for word in ("url", "uri", "link", "src", "path", "file", "filename", "filepath", "name", "id", "key")
    for ending in ("", "s")
)
ORIGIN_WORDS = frozenset({"source", "origin", "original", "orig", "raw", "local", "download", "coco", "flickr"})
BARE_ORIGINS = frozenset({"source", "origin", *MEDIA_WORDS})
PROSE_WORDS = frozenset({"caption", "captions", "text", "alt", "title", "description", "comment", "tags"})
LOSS_WORDS = frozenset({"loss", "weight", "mask", "masked", "train", "trainable", "learn", "ignore", "skip"})
#: What tables write where a record has no file.
NO_FILE = ("none", "None", "null", "N/A", "-", -1, [None], [""])
