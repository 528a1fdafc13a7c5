"""Images and video, from bytes to batches of pixels."""
