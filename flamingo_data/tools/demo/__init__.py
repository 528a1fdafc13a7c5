"""Small data to try things on: drawn pictures, true captions, and a tokenizer. It needs no download."""

from flamingo_data.tools.demo.folder import DemoPaths, write_demo_data

__all__ = ["DemoPaths", "write_demo_data"]
