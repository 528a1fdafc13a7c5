"""The kinds of image and video that are read."""

#: A sample with several of these members gives the first. What a member holds is told by its bytes.
IMAGE_SUFFIXES = ("jpg", "png", "jpeg", "webp", "gif", "bmp", "tif", "tiff", "avif", "jfif")
VIDEO_SUFFIXES = ("mp4", "mov", "mkv", "webm", "avi", "m4v")
#: Pillow knows dozens more, and some of them run other programs.
PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
