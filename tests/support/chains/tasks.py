"""The tasks of each style, and the words in their batches."""

import functools
from typing import NamedTuple

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from flamingo_data import PackableTask, Skip
from flamingo_data.task import BucketedTask, Pieces  # The bases of built-in tasks, whose real data would be slow.
from tests.support.chains.data import FEWEST_WORDS


class Example(NamedTuple):
    words: list
    #: A random choice, which a resume has to make again. None where the task makes none.
    draw: object


def _example(sample):
    words = [int(word[1:]) for word in sample.text().split()]
    if not words:
        raise Skip("empty")
    return Example(words, sample.random("draw"))


class Words(PackableTask):
    def prepare(self, sample):
        return _example(sample)

    def cost(self, example):
        return len(example.words)

    def collate(self, examples):
        return [[example] for example in examples]

    def collate_packed(self, rows):
        return rows


class WordsInPieces(Words):
    def prepare(self, sample):
        words, draw = _example(sample)
        return Pieces(Example(words[at : at + FEWEST_WORDS], draw) for at in range(0, len(words), FEWEST_WORDS))


class WordsInBuckets(BucketedTask):
    def __init__(self, batch_size):
        self.batch_size = batch_size

    def options(self):
        return {"batch_size": self.batch_size}

    def prepare(self, sample):
        return _example(sample)

    def bucket(self, example):
        return len(example.words) % 3, self.batch_size

    def finish(self, example):
        return example

    def collate(self, examples):
        return [[example] for example in examples]


_FIRST_WORD = 4


@functools.lru_cache(maxsize=1)
def _tokenizer(words):
    names = ["<e>", "<u>", "<image>", "<|endofchunk|>", *(f"w{word}" for word in range(words))]
    core = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<u>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<e>", pad_token="<e>")
    tokenizer.add_special_tokens({"additional_special_tokens": names[2:_FIRST_WORD]})
    return tokenizer


def task_keys(settings, words):
    """The loader's keys for a style, with data of so many words."""
    packing = {"max_tokens": settings.row_length, "block_rows": settings.block_rows}
    of_text = {"text": False, "packed_text": packing, "split": {**packing, "split_documents": True}}
    if settings.style in of_text:
        task = {"type": "text", "max_tokens": settings.row_length}
        return {"task": task, "tokenizer": _tokenizer(words), "packing": of_text[settings.style]}
    return {
        "plain": {"task": Words()},
        "packed": {"task": Words(), "packing": packing},
        "pieces": {"task": WordsInPieces(), "packing": packing},
        "buckets": {"task": WordsInBuckets(settings.keys["batch_size"]), "batch_size": None},
    }[settings.style]


def rows_of(batch):
    """Each row as a list of examples."""
    if isinstance(batch, dict):
        rows = batch["input_ids"].tolist()
        return [[Example([token - _FIRST_WORD for token in row if token >= _FIRST_WORD], None)] for row in rows]
    return [[Example(*example) for example in row] for row in batch]
