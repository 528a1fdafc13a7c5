"""A loader's batches as one HTML page: tensors turned back into pictures, and ids back into text."""
