"""Reasoning, tool calls and stopping, under the models' published templates, of which TRL ships copies."""

import importlib.util
import json
from functools import cache
from pathlib import Path

import pytest

from flamingo_data import Loader, Sample
from flamingo_data.errors import StateError
from flamingo_data.tasks import make_task
from flamingo_data.tasks.context import TaskContext
from tests.support.tokenizers import EOS
from tests.support.vlms import END, make_processor, message, shard_of, trained_texts

pytest.importorskip("transformers", minversion="5")

QWEN_END, GEMMA_END = "<|im_end|>", "<turn|>"
GEMMA_PAIRS = [
    each for name in ("turn", "channel", "tool", "tool_call", "tool_response") for each in (f"<|{name}>", f"<{name}|>")
]
GEMMAS = pytest.mark.parametrize("name", ["gemma4", "gemma4_v5", "gemma4_v10"])
PARAMETERS = {"type": "object", "properties": {"by": {"type": "integer", "description": "Times."}}}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A tool.", "parameters": PARAMETERS}}
    for n in ("zoom", "turn")
]
ASK, ANSWER = message("user", "What is it?"), message("assistant", "A cat.")


def call(*names, text="", **more):
    calls = [{"id": f"id-{n}", "type": "function", "function": {"name": n, "arguments": {"by": 2}}} for n in names]
    return {"role": "assistant", "content": text, "tool_calls": calls, **more}


def result(name):
    return {"role": "tool", "tool_call_id": f"id-{name}", "content": f"Did {name}."}


@cache
def under(name):
    trl = importlib.util.find_spec("trl") or pytest.skip("needs TRL")
    processor = make_processor("gemma3" if "gemma" in name else "qwen3")
    source = next(Path(trl.origin).parent.rglob(f"{name}.jinja")).read_text("utf-8")
    processor.chat_template = source.replace("<|image|>", "<start_of_image>")
    processor.tokenizer.add_tokens([*GEMMA_PAIRS, '<|"|>'] if "gemma" in name else ["<|im_start|>", QWEN_END], True)
    processor.tokenizer.add_tokens([] if "gemma" in name else ["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return processor, make_task("conversation", TaskContext(processor=processor))


def trained(name, turns, tools=None, notes=()):
    """The runs of trained text, once the ids have proved to be the template's own."""
    processor, task = under(name)
    sample = Sample("a", {"json": json.dumps({"messages": turns, "tools": tools}).encode()})
    example = task.prepare(sample)
    text = processor.apply_chat_template(turns, tools=tools)
    assert processor.decode(example.ids) == text
    assert example.ids.tolist() == processor.tokenizer.encode(text, add_special_tokens=False)
    assert sample.notes == list(notes)
    return trained_texts(processor, example.labels)


@pytest.mark.parametrize("name", ["qwen3_5_think", "qwen3_5_nothink", "qwen3_6"])
def test_qwen_trains_on_reasoning_and_not_on_an_empty_block(name):
    thought, expected = {**ANSWER, "reasoning_content": "Whiskers."}, f"Whiskers.\n</think>\n\nA cat.{QWEN_END}"
    assert trained(name, [ASK, ANSWER]) == [f"A cat.{QWEN_END}"]
    assert trained(name, [ASK, thought]) == [expected]
    assert trained(name, [ASK, message("assistant", "<think>\nWhiskers.\n</think>\n\nA cat.")]) == [expected]
    assert trained(name, [ASK, ANSWER, ASK, thought]) == [f"A cat.{QWEN_END}", expected]
    assert trained(name, [ASK, thought, ASK, ANSWER], notes=["reasoning_left_out"]) == [f"A cat.{QWEN_END}"] * 2
    first, second = trained(name, [ASK, call("zoom", reasoning_content="Too small."), result("zoom"), ANSWER], TOOLS)
    assert first.startswith("Too small.\n</think>\n\n<tool_call>")
    assert first.endswith(f"</tool_call>{QWEN_END}")
    assert second == f"A cat.{QWEN_END}"


@pytest.mark.parametrize("text", ["", "Closer."])
def test_qwen3_vl_trains_on_calls_and_not_on_results(text):
    written = '<tool_call>\n{"name": "zoom", "arguments": {"by": 2}}\n</tool_call>'
    expected = ["\n".join(filter(None, [text, written])) + QWEN_END, f"A cat.{QWEN_END}"]
    assert trained("qwen3_vl", [ASK, call("zoom", text=text), result("zoom"), ANSWER], TOOLS) == expected


@GEMMAS
def test_gemma_4_trains_on_calls_and_not_on_the_results_inside_its_turn(name):
    zoom, turn = (f"<|tool_call>call:{each}{{by:2}}<tool_call|>" for each in ("zoom", "turn"))
    wait, answer = "<|tool_response>", f"A cat.{GEMMA_END}"
    steps = [call("zoom"), result("zoom"), call("turn"), result("turn"), ANSWER]
    assert trained(name, [ASK, *steps, ASK, ANSWER], TOOLS) == [zoom + wait, turn + wait, answer, answer]
    both = [call("zoom", "turn"), result("zoom"), result("turn"), ANSWER]
    assert trained(name, [ASK, *both], TOOLS) == [zoom + turn + wait, answer]
    assert trained(name, [ASK, call("zoom")], TOOLS) == [zoom + wait]
    assert trained(name, [ASK, call("zoom", weight=0), result("zoom"), ANSWER], TOOLS) == [answer]
    thought = [ASK, call("zoom", reasoning_content="Too small."), result("zoom"), ANSWER]
    assert trained(name, thought, TOOLS) == [f"<|channel>thought\nToo small.\n<channel|>{zoom}{wait}", answer]


@pytest.fixture(params=["processor", "tokenizer"])
def never_stops(request, tmp_path):
    """The keys of a loader whose template, like LLaVA 1.5's, writes only a space after each turn."""
    processor = make_processor("llava")
    processor.chat_template = processor.chat_template.replace(f"{END}\\n", " ").replace("<|turn|>", "")
    processor.tokenizer.chat_template = "{% for turn in messages %}{{ turn.role + '\n' + turn.content }} {% endfor %}"
    task = {"type": "conversation", **({"template": "tokenizer"} if request.param == "tokenizer" else {})}
    shard = shard_of(tmp_path, *({"json": {"messages": [ASK, ANSWER] * (2 + n % 3)}} for n in range(12)))
    model = {request.param: processor if request.param == "processor" else processor.tokenizer}
    return {"sources": shard, "task": task, "workers": 0, "batch_size": 1, **model}


def test_eos_ends_an_answer_that_the_template_ends_with_no_token(never_stops):
    loader = Loader(evaluate=True, **never_stops)
    batch = next(iter(loader))
    assert loader.tokenizer.decode(batch["input_ids"][0]).endswith(f"user\nWhat is it? assistant\nA cat.{EOS} " * 2)
    assert trained_texts(loader, batch["labels"][0]) == [f"A cat.{EOS}"] * 2


def test_a_run_that_began_without_eos_goes_on_to_the_same_rows(never_stops):
    keys = {**never_stops, "packing": {"max_tokens": 2048, "block_rows": 2}, "batches_per_epoch": 3}
    old = Loader(**{**keys, "task": {**keys["task"], "add_eos": False}})
    next(iter(old))
    state = old.state_dict()
    assert "add_eos" not in json.dumps(state)  # As in the states of releases without the option.
    resumed = Loader(**keys)
    resumed.load_state_dict(state)
    assert [batch["input_ids"].tolist() for batch in resumed] == [batch["input_ids"].tolist() for batch in old]
    with pytest.raises(StateError, match="add_eos"):
        Loader(**{**keys, "task": {**keys["task"], "add_eos": True}}).load_state_dict(state)
