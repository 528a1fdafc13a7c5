"""Real tokenizers that need no download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

EOS, BOS = "<|endoftext|>", "<s>"
_TEXT = "a photo of the page and more part first second third cat dog A. B. C. What is in this image? It shows"


def make_tokenizer(bos=False, markers=True):
    """A byte-level BPE like GPT-2's, with OpenFlamingo's markers and pad token. With `bos` it opens texts with one."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=[EOS, BOS], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([_TEXT, f" {_TEXT}"], trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, bos_token=BOS)
    if markers:
        tokenizer.add_special_tokens({"additional_special_tokens": ["<|endofchunk|>", "<image>"], "pad_token": "<PAD>"})
    return tokenizer
