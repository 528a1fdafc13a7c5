"""Writes folders of shards that survive an interruption. The converters, `prepare` and the demo share it."""
