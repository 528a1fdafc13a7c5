"""The stages that turn records into batches. They chain, and none knows which others are there."""
