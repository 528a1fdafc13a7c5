"""Text past the cut is not tokenised, and that changes no id."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from flamingo_data.text.encoder import END_OF_CHUNK, TextEncoder
from tests.support.passes import tokenizer


class CountingEncoder(TextEncoder):
    characters = 0

    def _encode_bare(self, texts):
        self.characters += sum(map(len, texts))
        return super()._encode_bare(texts)


@pytest.mark.parametrize("pieces", [["photo", "the", "猫", "\n", END_OF_CHUNK], [END_OF_CHUNK], ["a", " ", "image"]])
def test_the_first_ids_are_those_of_the_whole_text(pieces):
    encoder, chance = TextEncoder(tokenizer()), random.Random(0)
    for tokens in range(1, 120, 3):
        text = "".join(chance.choices(pieces, k=chance.choice([20, 100, 1500])))
        expected = encoder.encode_bare(text)
        assert encoder.encode(text, tokens) == expected[:tokens]


def test_a_huge_word_is_hardly_read():
    encoder = CountingEncoder(tokenizer())
    assert len(encoder.encode("photo" * 1_600_000, 32)) == 32
    assert encoder.characters < 5_000


def test_a_huge_word_that_makes_one_token_is_not_read_to_its_end():
    backend = Tokenizer(models.WordPiece({"[UNK]": 0, "a": 1}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    encoder = CountingEncoder(PreTrainedTokenizerFast(tokenizer_object=backend))
    assert encoder.encode("a " + "x" * 8_000_000, 32) == [1, 0]
    assert encoder.characters < 200_000
