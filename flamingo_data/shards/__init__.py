"""Shard lists, stores and the tar reader. Imports no torch."""
