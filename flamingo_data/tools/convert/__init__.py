"""Turns public data formats into shards. Each format is a module that describes its work as a `Conversion`."""
