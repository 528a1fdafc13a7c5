"""Encodes clips and captions once, and writes the results as shards for the `features` task."""
