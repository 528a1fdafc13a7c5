"""Long runs of an image's token get the tokenizer's own ids and offsets."""

from functools import cache

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.runs import RunEncoder
from tests.support.tokenizers import make_tokenizer

TOKENS = [
    AddedToken("<|pad|>", special=True),
    AddedToken("<stripping>", lstrip=True, rstrip=True, special=True),
    AddedToken("word", single_word=True),
]
_RUNS = st.builds(lambda token, count: str(token) * count, st.sampled_from(TOKENS), st.integers(1, 20))


@cache
def encoders():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(TOKENS)
    encoder = TextEncoder(tokenizer)
    return encoder, RunEncoder(encoder, tokenizer.convert_tokens_to_ids(list(map(str, TOKENS))))


@settings(max_examples=200)
@given(st.lists(_RUNS | st.sampled_from([" ", "a cat", "\n", "猫🙂", "<|pad", "<0.5 seconds> "])).map("".join))
def test_runs_are_tokenised_as_the_tokenizer_would(text):
    encoder, runs = encoders()
    ids, offsets = runs(text)
    assert (ids, list(map(tuple, offsets.tolist()))) == encoder.encode_with_offsets(text)
