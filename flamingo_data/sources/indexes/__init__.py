"""Indexes that one process of a machine makes, and that all of its ranks map."""
