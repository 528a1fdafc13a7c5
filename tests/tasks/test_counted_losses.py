"""What a task cuts off is counted, and what it writes does not depend on the day."""

import pytest

from flamingo_data import Loader
from tests.support.chats import chat_tokenizer, members, picture, turns
from tests.support.shards import write_shards


def one_pass(shards, task, tokenizer, **keys):
    keys = {"image_processor": {"size": 8}, "batch_size": 4, "evaluate": True, "workers": 0, **keys}
    loader = Loader(sources=shards, task=task, tokenizer=tokenizer, **keys)
    return list(loader), loader.stats()


@pytest.mark.parametrize("task", ["caption"])
def test_cut_captions(tmp_path, tokenizer, task):
    texts = ["a cat", "a cat " * 500, "a dog", "a dog " * 40]
    shards = write_shards(tmp_path, [4], lambda number: {"txt": texts[number], "png": picture(9)})
    assert one_pass(shards, {"type": task, "max_tokens": 24}, tokenizer)[1]["notes"] == {"truncated": 2}


def test_cut_mmc4_documents(documents, tokenizer):
    whole, _ = one_pass(documents, {"type": "mmc4", "max_tokens": 2000}, tokenizer, batch_size=1)
    lengths = {batch["keys"][0]: int(batch["attention_mask"].sum()) for batch in whole}
    most = sorted(lengths.values())[len(lengths) // 2]
    batches, stats = one_pass(documents, {"type": "mmc4", "max_tokens": most}, tokenizer)
    assert stats["notes"]["truncated"] == sum(lengths[key] > most for batch in batches for key in batch["keys"]) > 0


def test_a_template_that_asks_for_the_date(tmp_path):
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{{ strftime_now('%Y-%m-%d %S') }}{% for m in messages %} {{ m.content }}</s>{% endfor %}"
    shards = write_shards(tmp_path, [1], lambda _: members({"conversations": turns("Hi", "Hello")}))
    [batch], _ = one_pass(shards, {"type": "conversation", "template": "tokenizer"}, tokenizer)
    assert tokenizer.decode(batch["input_ids"][0]) == "2024-07-26 00 Hi</s> Hello</s>"
