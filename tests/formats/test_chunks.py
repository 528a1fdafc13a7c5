"""OpenFlamingo's labels for one row, against those for a batch."""

import random

import torch

from flamingo_data.formats.chunks import Chunker
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.labels import make_labels


def test_a_row_gets_the_labels_that_make_labels_gives(tokenizer):
    chunker, rng = Chunker(TextEncoder(tokenizer)), random.Random(0)
    for _ in range(500):
        ids = rng.choices([chunker.image_id, chunker.end_id, 40, 41, 42], k=rng.randint(1, 12))
        assert chunker.labels(ids) == make_labels(torch.tensor(ids), tokenizer).tolist(), ids
