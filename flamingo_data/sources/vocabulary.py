"""The names that data sets give their fields, in lower case. Of each list, the first field that has a value counts.

Shards of rows, manifests and converters all take their columns from here.
"""

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES


def _once(*names: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _origins(*stems: str) -> tuple[str, ...]:
    return tuple(stem + ending for stem in stems for ending in ("_path", "_paths", "_file", "_files"))


KEY_FIELDS = ("__key__", "key", "id", "uid")
#: The text of a row that is text alone.
TEXT_FIELDS = ("text", "caption", "txt")
#: The text that goes with an image or a video. Beside a `caption`, `text` is usually an article or what OCR found.
CAPTION_FIELDS = ("captions", "cap", "caption", "text", "txt")
#: These are taken for captions only in a table that the user has said holds some, and that has none of those above.
CAPTION_LIKE_FIELDS = ("prompt", "description", "title")

IMAGE_FIELDS = _once("image", "images", "img", "imgs", *_origins("image", "img"), "image_bytes", *IMAGE_SUFFIXES)
VIDEO_FIELDS = ("video", "videos", *_origins("video"), *VIDEO_SUFFIXES)
AUDIO_FIELDS = ("audio", "audios", *_origins("audio"), "input_audio")
#: The hub's folder data sets name an image or a video in this column.
FILE_FIELD = "file_name"
#: In a row that holds its image or video itself, these only say where it came from.
ORIGIN_FIELDS = (FILE_FIELD, *_origins("image", "img", "video"))

#: The column of a table that is known to list one image in each row.
IMAGE_FILE_FIELDS = _once(
    *(FILE_FIELD, "filename", "image_path", "file_path", "filepath", "image", "img", "path", "file"), *IMAGE_FIELDS
)
#: The same for a manifest, whose files may also be videos.
MEDIA_FILE_FIELDS = _once("file", "path", FILE_FIELD, "video", "video_path", *VIDEO_FIELDS, *IMAGE_FILE_FIELDS)

#: What a table says of a clip: whole numbers, lists or mappings of those, and with them any other numbers.
COUNT_FIELDS = ("num_frames", "height", "width")
STRUCTURE_FIELDS = ("cut", "crop", "resolution")
MEASURE_FIELDS = (*COUNT_FIELDS, *STRUCTURE_FIELDS, "fps", "duration", "score", "score_rejected")

#: The turns of a chat.
TURN_FIELDS = ("conversations", "messages", "conversation", "texts")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message", "system_instruction", "meta_instruction")
#: False marks the answer as a bad one.
VERDICT_FIELDS = ("kto_tag", "label", "is_good", "is_correct", "desirable", "preferred")
RECORD_WEIGHT_FIELDS = ("loss_scale", "loss_weight", "loss_mask", "sample_weight")
TURN_WEIGHT_FIELDS = ("loss", "weight", "train", "training", "loss_mask", "loss_scale", "loss_weight")


def url_fields(*stems: str) -> tuple[str, ...]:
    """Such as `image_url`. Nothing fetches a URL, but some tables hold paths there."""
    return tuple(stem + ending for stem in stems for ending in ("_url", "_urls"))
