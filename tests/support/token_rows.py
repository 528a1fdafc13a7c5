"""Rows of tokens that start with their sample's number, for a tiny language model."""

import torch

from flamingo_data import Loader, Skip, Task

VOCABULARY, LENGTH = 64, 8


class TokenRows(Task):
    def prepare(self, sample):
        return Skip("bad") if sample.text().startswith("bad") else int(sample.key)

    def collate(self, examples):
        ids = (torch.tensor(examples)[:, None] + torch.arange(LENGTH)) % VOCABULARY
        # Rows have different numbers of labels, so a mean of means is not the mean.
        unlabelled = torch.arange(LENGTH) < 1 + ids[:, :1] % 5
        labels, keys = ids.masked_fill(unlabelled, -100), list(map(str, examples))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels, "keys": keys}


def token_loader(shards, **keys):
    return Loader(**{"sources": shards, "task": TokenRows(), "batch_size": 4, "workers": 0, **keys})


def language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.5, use_cache=False, **sizes))
