"""Tars and zips as a `media_root`: their members are found by name, and read in place."""
