"""Arrow files as shards: the streams that `datasets` writes, and Feather."""
