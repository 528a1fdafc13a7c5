"""The `video` task: clips and images with captions, for text-to-video training.

`options` makes the task. It takes a sample's `footage` and `prompts`, picks frames by `sampling` or in `buckets`,
and leaves the rest to `batching`.
"""

from flamingo_data.tasks.video.options import make_video_task

__all__ = ["make_video_task"]
