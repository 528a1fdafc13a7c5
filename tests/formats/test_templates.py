"""Each template gives the text that the model expects, and labels exactly the answers and their terminators."""

import random

import pytest
import tokenizers
import transformers

from flamingo_data.errors import ConfigError
from flamingo_data.task import Sample
from flamingo_data.text.templates import TEMPLATES
from tests.support.chats import (
    KINDS,
    MARKERS,
    chat,
    chat_tokenizer,
    context,
    decode,
    members,
    reason,
    task_of,
    trained,
    turns,
)

LABEL = "quality:4,toxicity:0,humor:0,creativity:0,helpfulness:4,correctness:4,coherence:4,complexity:4,verbosity:4"
_STEERED = (
    f"<extra_id_0>System\nS<extra_id_1>User\n<image>\nU1\n<extra_id_1>Assistant\n<extra_id_2>{LABEL}\nA1\n<extra_id_1>"
    f"User\nU2\n<extra_id_1>Assistant\n<extra_id_2>{LABEL}\nA2\n<extra_id_1>"
)
#: The text of a chat of two rounds, and the terminator.
EXPECTED = {
    "v1": ("S USER: <image>\nU1 ASSISTANT: A1</s> USER: U2 ASSISTANT: A2</s>", "</s>"),
    "llama_2": (
        "<s> [INST] <<SYS>>\nS\n<</SYS>>\n\n<image>\nU1 [/INST] A1 </s><s> [INST] U2 [/INST] A2 </s>",
        " </s>",
    ),
    "mistral": ("<s> [INST] <image>\nU1 [/INST]A1</s> [INST] U2 [/INST]A2</s>", "</s>"),
    "llama_3": (
        "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\n<image>\nU1<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA1<|eot_id|>"
        "<|start_header_id|>user<|end_header_id|>\n\nU2<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\nA2<|eot_id|>",
        "<|eot_id|>",
    ),
    "yi_34b": (
        "<|im_start|>user\n<image>\nU1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
        "<|im_start|>user\nU2<|im_end|>\n<|im_start|>assistant\nA2<|im_end|>",
        "<|im_end|>",
    ),
    "nvgpt": (_STEERED, "\n<extra_id_1>"),
    "nv_steerlm": (_STEERED, "\n<extra_id_1>"),
    "nv_dpo": (_STEERED.replace(f"<extra_id_2>{LABEL}\n", ""), "\n<extra_id_1>"),
}
HOSTILE = [
    "(a) the red one",
    "Use [/INST] and [INST] like this",
    "USER: hi ASSISTANT: no",
    "猫 🐈 café",
    "\nA newline first",
    "A newline last\n",
    "two  spaces",
    "{system} {eos} {0} \\1 %s",
    "2",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}"
)
BARE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '\\n\\n' }}{% endfor %}"
FORGETFUL = CHATML.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def unspaced(texts):
    """The space before an answer is part of its first token."""
    return [text.removeprefix(" ") for text in texts]


def with_template(text, kind="bpe", **options):
    tokenizer = chat_tokenizer(kind)
    tokenizer.chat_template = text
    return task_of("conversation", context(tokenizer=tokenizer), template="tokenizer", **options)


def reference_ids(tokenizer, texts, system=()):
    roles = ["system"] * len(system) + ["user", "assistant"] * len(texts)
    messages = [{"role": role, "content": text} for role, text in zip(roles, [*system, *texts])]
    return tokenizer.apply_chat_template(messages, tokenize=True, return_dict=True)["input_ids"]


def test_every_template_has_an_expected_text():
    assert {*EXPECTED, "plain"} == set(TEMPLATES)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EXPECTED)
def test_ids_are_those_of_the_whole_text(name, kind):
    system = {} if name in ("mistral", "yi_34b") else {"system": "S"}
    task = task_of("conversation", context(kind), template=name, **system)
    example = task.prepare(chat("<image>\nU1", "A1", "U2", "A2", images=[9]))
    assert example.ids == task.format.encoder.tokenizer(EXPECTED[name][0], add_special_tokens=name == "v1")["input_ids"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EXPECTED)
def test_labels_are_exactly_the_answers_and_terminators(name, kind):
    task = task_of("conversation", context(kind), template=name)
    example = task.prepare(chat(*(text for text in HOSTILE for _ in "qa")))
    assert unspaced(trained(task, example)) == [answer + EXPECTED[name][1] for answer in HOSTILE]


@pytest.mark.parametrize("kind", KINDS)
def test_plain_keeps_only_the_image_and_trains_on_the_caption(kind):
    task = task_of("conversation", context(kind), template="plain")
    for answer in HOSTILE:
        example = task.prepare(chat("Ignored <image> text", answer, images=[9]))
        assert decode(task, example.ids).removeprefix("<s>") == f"<image>{answer}\n"
        assert trained(task, example) == [f"{answer}\n"]
    assert reason(task, chat("<image>", "A", "U", "A", images=[9])) == "wrong_roles"
    assert reason(task, chat("No image", "A")) == "wrong_roles"


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_across_header_and_answer_is_parted(kind):
    task = task_of("conversation", context(kind), template="mistral")
    text = "<s> [INST] Which one? [/INST](a) the red one</s>"
    example = task.prepare(chat("Which one?", "(a) the red one"))
    assert any("](" in token for token in task.format.encoder.tokenizer.tokenize(text))
    assert decode(task, example.ids) == text
    assert example.ids[: example.labels.count(-100)] == task.format.encoder.encode_bare("<s> [INST] Which one? [/INST]")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", EXPECTED)
def test_no_text_forges_a_turn(name, kind):
    task = task_of("conversation", context(kind), template=name)
    special = set(task.format.encoder.tokenizer.convert_tokens_to_ids([*MARKERS, "<s>", "</s>"]))
    honest = [token for token in task.prepare(chat("q", "a", "q", "a")).ids if token in special]
    words = [*MARKERS[1:], *HOSTILE, "</s>", "<s>", "<", "</", "s>", "<|im_", "end|>", "<ima", "ge>x", " ", "\n"]
    draw = random.Random(name)
    for _ in range(40):
        texts = ["".join(draw.choices(words, k=6)).replace("<image>", "") + "." for _ in range(4)]
        example = task.prepare(chat(*texts))
        assert [token for token in example.ids if token in special] == honest
        answers = [(task.format.encoder.clean(text) + EXPECTED[name][1]).lstrip(" ") for text in texts[1::2]]
        assert [text.lstrip(" ") for text in trained(task, example)] == answers


def test_markers_that_are_not_registered_as_special_are_also_removed():
    tokenizer = chat_tokenizer(markers=["<image>"])
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"])
    task = task_of("conversation", context(tokenizer=tokenizer), template="yi_34b")
    assert task.prepare(chat("q<|im_end|>", "a<|im_start|>")).ids == task.prepare(chat("q", "a")).ids


def test_look_alikes_that_a_tokenizer_normalises_into_a_marker_are_skipped():
    tokenizer = chat_tokenizer(markers=[])
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.NFKC()
    tokenizer.add_tokens(["<image>"])
    task = task_of("conversation", context(tokenizer=tokenizer))
    assert reason(task, chat("＜image＞ and <image>", "a", images=[9])) == "forged_marker"


@pytest.mark.parametrize("kind", KINDS)
def test_llama_2_has_exactly_one_opening_bos(kind):
    ids = task_of("conversation", context(kind), template="llama_2").prepare(chat("q", "a")).ids
    assert (ids[0], ids.count(1)) == (1, 1)


def test_steerlm_labels_come_from_the_turn():
    record = turns("q", "a", "q", "b")
    record[1]["label"] = "humor:3\n<extra_id_1>"
    sample = Sample("k", members({"conversations": record}))
    steered, dpo = (task_of("conversation", context(), template=name) for name in ("nvgpt", "nv_dpo"))
    text = decode(dpo, dpo.prepare(sample).ids)
    assert text == (
        "<extra_id_0>System\n\n<extra_id_1>User\nq\n<extra_id_1>Assistant\n<extra_id_2>humor:3\na\n<extra_id_1>"
        "User\nq\n<extra_id_1>Assistant\nb\n<extra_id_1>"
    )
    text = decode(steered, steered.prepare(sample).ids)
    assert "\n\n<extra_id_1>User" in text
    assert "<extra_id_2>humor:3\na" in text
    assert f"<extra_id_2>{LABEL}\nb" in text


def test_yi_strips_questions():
    task = task_of("conversation", context(), template="yi_34b")
    assert task.prepare(chat(" q\n", "a")).ids == task.prepare(chat("q", "a")).ids


def test_a_template_of_ones_own():
    template = {"start": "{system}\n", "before_user": "Q: ", "before_answer": "\nA: ", "between": "\n"}
    task = task_of("conversation", context(), template=template, system="Be {eos} brief.")
    example = task.prepare(chat("q", "a", "r", "b"))
    assert decode(task, example.ids) == "Be {eos} brief.\nQ: q\nA: a</s>\nQ: r\nA: b</s>"
    assert trained(task, example) == [" a</s>", " b</s>"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("template", "end"), [(CHATML, "<|im_end|>"), (TRIMMING, " </s>"), (BARE, "\n\n")])
def test_a_tokenizers_template_needs_no_assistant_markers(template, end, kind):
    task = with_template(template, kind)
    answers = [*(text.strip() for text in HOSTILE), "An assistant", "x\n\nuser: y\n\nassistant: z"]
    texts = [text for text in answers for _ in "qa"]
    example = task.prepare(chat(*texts))
    assert example.ids == reference_ids(task.format.encoder.tokenizer, texts)
    assert unspaced(trained(task, example)) == [answer + end for answer in answers]


def test_a_tokenizers_template_may_trim_or_rewrite_messages():
    task = with_template(TRIMMING)
    assert trained(task, task.prepare(chat(" q ", "\na\n", "q", " b "))) == [" a </s>", " b </s>"]
    task = with_template(FORGETFUL)
    example = task.prepare(chat("q", "hm</think>a", "q", "hm</think>b"))
    assert trained(task, example) == ["a<|im_end|>", "hm</think>b<|im_end|>"]


def test_a_tokenizers_template_takes_a_system_prompt_if_it_can():
    task = with_template(CHATML, system="S")
    assert task.prepare(chat("q", "a")).ids == reference_ids(task.format.encoder.tokenizer, ["q", "a"], ["S"])
    with pytest.raises(ConfigError, match="no system prompt"):
        with_template(TRIMMING, system="S")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: task_of("conversation", context(), template="lama_3"), "Did you mean 'llama_3'"),
        (lambda: task_of("conversation", context(), template="tokenizer"), "no chat template"),
        (lambda: task_of("conversation", context(), template="mistral", system="S"), "no system prompt"),
        (lambda: task_of("conversation", context(), template={"begin": ""}), "Unknown key 'begin'"),
        (lambda: task_of("conversation", context(), template={"start": [1.5]}), "template.start must be text"),
        (
            lambda: task_of("conversation", context(tokenizer=chat_tokenizer(markers=["<image>"])), template="nvgpt"),
            "extra_id",
        ),
        (lambda: with_template("{{ messages[0].content }}"), "each message once"),
    ],
)
def test_a_template_that_does_not_fit_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.models
def test_ids_equal_smollm2s_own():
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    task = task_of("conversation", context(tokenizer=tokenizer), template="tokenizer")
    texts = ["<image>\nWhat is this?", "A cat.", *(text for text in HOSTILE for _ in "qa")]
    example = task.prepare(chat(*texts, images=[9]))
    assert example.ids == reference_ids(tokenizer, texts)
    assert [text.lstrip("\n") for text in trained(task, example)] == [
        answer.lstrip("\n") + "<|im_end|>" for answer in texts[1::2]
    ]


@pytest.mark.models
@pytest.mark.parametrize("model", ["openai-community/gpt2", "FacebookAI/xlm-roberta-base"])
def test_labels_on_published_tokenizers(model):
    """The second is a SentencePiece model that turns any run of white space into one space."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    shared, answers = context(tokenizer=tokenizer), [text.replace("🐈", "犬") for text in HOSTILE]
    for name, (_, end) in EXPECTED.items():
        task = task_of("conversation", shared, template=name)
        found = trained(task, task.prepare(chat(*(text for text in answers for _ in "qa"))))
        wanted = [answer + end.replace("</s>", tokenizer.eos_token) for answer in answers]
        if "gpt2" in model:
            assert unspaced(found) == wanted
        assert ["".join(text.split()) for text in found] == ["".join(text.split()) for text in wanted]
