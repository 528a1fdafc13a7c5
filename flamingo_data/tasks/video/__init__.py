"""The `video` task: clips and images with captions, for text-to-video training.

`footage.py` opens a sample's clip, `prompts.py` chooses its caption, `sampling.py` and `buckets.py` choose its frames
and size, and `batching.py` collates the results.
"""

from flamingo_data.tasks.video.factory import make_video_task
from flamingo_data.tasks.video.options import VideoTaskOptions

__all__ = ["VideoTaskOptions", "make_video_task"]
