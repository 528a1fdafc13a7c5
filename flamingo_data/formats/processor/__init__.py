"""The format of a Hugging Face `processor`. Its batches go into `model(**batch)` as they are."""
