"""Writes shards: converters and feature extraction."""
