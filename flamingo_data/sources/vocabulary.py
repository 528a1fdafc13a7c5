"""The names that data sets give their fields, in lower case. Of each list, the first field that has a value counts."""

from flamingo_data.common.media_types import IMAGE_SUFFIXES, VIDEO_SUFFIXES

KEY_FIELDS = ("__key__", "key", "id", "uid")
TEXT_FIELDS = ("text", "caption", "txt")
IMAGE_FIELDS = ("image", "images", "img", "image_path", "image_bytes", *IMAGE_SUFFIXES)
VIDEO_FIELDS = ("video", "videos", "video_path", *VIDEO_SUFFIXES)
#: The hub's folder data sets name an image or a video in this column.
FILE_FIELD = "file_name"
