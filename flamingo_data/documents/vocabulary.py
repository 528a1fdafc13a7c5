"""The names that data sets give the fields of documents, in lower case. Of each tuple, the first with a value counts.

Those of keys, captions, files and turns, which sources and converters need too, are in `sources/vocabulary.py`.
"""

from flamingo_data.common.media_types import AUDIO, IMAGE, VIDEO
from flamingo_data.sources.vocabulary import KEY_FIELDS

# A chat.
HISTORY = ("history",)
#: What goes before a question.
CONTEXT = ("context", "passage", "hint", "instruction")
QUESTION = ("question", "query", "problem", "input", "inputs", "prompt")
OPTIONS = ("options", "choices", "candidates", "answer_choices")
ANSWER = ("answers", "answer", "response", "output", "outputs", "completion", "solution")
CHOSEN = ("chosen", "chosen_response", "chosen_messages")
REJECTED = ("rejected", "rejected_response", "rejected_messages")
PREFERENCE = ("chosen", *REJECTED)
#: False marks the answer as a bad one.
VERDICTS = ("kto_tag", "label", "is_good", "is_correct", "desirable", "preferred")
#: Seconds into a video.
CLIP_START, CLIP_END = ("video_start", "start", "start_time"), ("video_end", "end", "end_time")
CLIP_BOUNDS = CLIP_START + CLIP_END

# A turn.
ROLE = ("from", "role", "speaker")
CONTENT = ("value", "content", "text")
REASONING = ("reasoning_content", "reasoning", "thinking")
#: The two sides of an object that holds a whole round.
ASKED = ("user", "human", "question", "instruction", "query", "prompt", "input", "q")
ANSWERED = ("assistant", "gpt", "answer", "response", "output", "a")
TURN_SHAPES = ((ROLE, CONTENT), (ASKED, ANSWERED))
RECORD_WEIGHTS = ("loss_scale", "loss_weight", "loss_mask", "sample_weight")
TURN_WEIGHTS = ("loss", "weight", "train", "training", "loss_mask", "loss_scale", "loss_weight")
#: The keys of an object that stands for one file.
FILE_KEYS = ("bytes", "path", "url")

# For telling metadata from content.
#: Never content, whatever they hold. These are img2dataset's, which are worth not looking at.
PLAIN = frozenset(
    {*KEY_FIELDS, "__url__", "__paths__", "caption", "status", "error_message", "exif", "md5", "sha256"}
    | {"width", "height", "original_width", "original_height"}
)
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
