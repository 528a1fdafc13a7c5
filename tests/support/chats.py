"""Tokenizers, samples and readings for the tests of conversations and interleaved documents."""

from __future__ import annotations

import copy
import functools
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import transformers
from PIL import Image

from flamingo_data.media.buffers import BufferPool, Deferred
from flamingo_data.media.recipes import Recipe
from flamingo_data.task import Sample, attempt
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from flamingo_data.text.templates import TEMPLATES
from tests.support.shards import encode

KINDS = ["bpe", "sentencepiece"]
MARKERS = [
    *["<image>", "<|endofchunk|>", "<|im_start|>", "<|im_end|>"],
    *["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"],
    *(f"<extra_id_{number}>" for number in range(6)),
    *(f"<|reserved_special_token_{number}|>" for number in (3, 4, 5)),
]
_CORPUS = [
    *(template.system for template in TEMPLATES.values()),
    *["USER: What is this? ASSISTANT: A cat on a mat.", "[INST] Which one? [/INST](a) the red one", "Two dogs."] * 20,
    *["user\n\n\nassistant\n\nsystem", "Yes. No. It is a dog. 0 1 2 3 4 5"] * 20,
]


@functools.cache
def _trained(kind):
    if kind == "sentencepiece":
        with tempfile.TemporaryDirectory() as folder:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(_CORPUS),
                model_prefix=str(Path(folder, "tokenizer")),
                model_type="bpe",
                vocab_size=520,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                split_by_unicode_script=False,
                minloglevel=2,
            )
            return transformers.LlamaTokenizerFast.from_pretrained(folder, add_bos_token=True, legacy=False)
    backend = tokenizers.ByteLevelBPETokenizer(trim_offsets=True)
    backend.train_from_iterator(_CORPUS, vocab_size=520, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), bos_token="<s>", eos_token="</s>"
    )


def chat_tokenizer(kind="bpe", markers=MARKERS):
    """Both have EOS id 2 and no pad token. As in Llama, only the SentencePiece one puts BOS before a text."""
    tokenizer = copy.deepcopy(_trained(kind))
    tokenizer.add_special_tokens({"additional_special_tokens": list(markers)})
    return tokenizer


def context(kind="bpe", *, side=28, tokenizer=None, **options):
    options.setdefault("image_processor", Recipe(side, (side, side)))
    return TaskContext(tokenizer or chat_tokenizer(kind), **options)


def task_of(name, context, **options):
    return make_task({"type": name, **options}, context)


def picture(shade, width=40, height=30):
    """A PNG of one grey, by which `shades` knows it again."""
    return encode(Image.new("RGB", (width, height), (shade,) * 3), "PNG")


def shades(example):
    return [int(np.median(image)) for image in example.images]


def members(record, *images):
    """Each image is a shade, or a file's bytes."""
    files = (picture(image) if isinstance(image, int) else image for image in images)
    return {"json": json.dumps(record).encode(), **{f"{number}.png": data for number, data in enumerate(files)}}


def turns(*texts):
    return [{"from": role, "value": text} for role, text in zip(itertools.cycle(["human", "gpt"]), texts)]


def chat(*texts, images=(), key="chat"):
    return Sample(key, members({"conversations": turns(*texts)}, *images))


def page(*items):
    """The members of an OBELICS document. An item is a text, or an image as for `members`."""
    numbers = itertools.count()
    record = {
        "texts": [item if isinstance(item, str) else None for item in items],
        "images": [None if isinstance(item, str) else f"{next(numbers)}.png" for item in items],
    }
    return members(record, *(item for item in items if not isinstance(item, str)))


def reason(task, sample):
    """Why the engine would skip the sample."""
    return attempt(task.prepare, sample, sample).reason


def decode(task, ids):
    return task.format.encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def trained(task, example):
    """The text of each run of labelled tokens."""
    assert all(label in (token, -100) for token, label in zip(example.ids, example.labels))
    runs = itertools.groupby(example.labels, lambda label: label != -100)
    return [decode(task, list(run)) for labelled, run in runs if labelled]


def collated(task, examples):
    batch = task.collate(examples)
    return {
        name: value.function(BufferPool(), *value.arguments) if isinstance(value, Deferred) else value
        for name, value in batch.items()
    }
