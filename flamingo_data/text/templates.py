"""Chat templates as data, and the one way that all of them are written out."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from flamingo_data.common.checks import Flag, Model, Text
from flamingo_data.errors import ConfigError
from flamingo_data.text.encoder import TextEncoder
from flamingo_data.text.prompts import parted
from flamingo_data.text.spans import Encoded, SpanEncoder, Transcript

_VARIABLE = re.compile(r"\{(bos|eos|system|label|label_line)\}")
_MARKER = re.compile(r"<\|[^|\s]+\|>|<extra_id_\d+>")


class Round(NamedTuple):
    question: str
    answer: str
    #: SteerLM's attributes of the answer, if it has any.
    label: str
    weight: float = 1.0


class Template(Model):
    """A chat is `start`, and then rounds joined by `between`. Each round is

    `before_user`, the question, `before_answer`, the answer, `after_answer`. The last two are trained on.
    """

    start: Text = ""
    before_user: Text = ""
    before_answer: Text = ""
    after_answer: Text = "{eos}"
    between: Text = ""
    #: Fills `{system}` in `start`.
    system: Text = ""
    #: Fills `{label_line}` in `before_answer`, if the answer has a `{label}` or there is a default.
    label_line: Text = ""
    default_label: Text = ""
    strips_questions: Flag = False
    drops_leading_answer: Flag = False
    #: There is one round, and of its question only the images are kept.
    images_only: Flag = False


_ASSISTANT = (
    "A person is talking with an AI assistant. The assistant is polite, and answers each question fully and carefully."
)
_SEEING_ASSISTANT = (
    "You are an assistant who can see. You understand the images that the user shows you, "
    "and help with questions and tasks about them in plain language."
)
_NVGPT = Template(
    start="<extra_id_0>System\n{system}<extra_id_1>",
    before_user="User\n",
    before_answer="\n<extra_id_1>Assistant\n{label_line}",
    after_answer="\n<extra_id_1>",
    system=f"{_ASSISTANT}\n\n",
    label_line="<extra_id_2>{label}\n",
    default_label=(
        "quality:4,toxicity:0,humor:0,creativity:0,helpfulness:4,correctness:4,coherence:4,complexity:4,verbosity:4"
    ),
)

TEMPLATES = {
    "plain": Template(after_answer="\n", images_only=True),
    "v1": Template(
        start="{system}",
        before_user=" USER: ",
        before_answer=" ASSISTANT: ",
        system=_ASSISTANT,
        drops_leading_answer=True,
    ),
    "llama_2": Template(
        start="{bos} [INST] <<SYS>>\n{system}\n<</SYS>>\n\n",
        before_answer=" [/INST] ",
        after_answer=" {eos}",
        between="{bos} [INST] ",
        system=_SEEING_ASSISTANT,
        drops_leading_answer=True,
    ),
    "mistral": Template(start="{bos}", before_user=" [INST] ", before_answer=" [/INST]", drops_leading_answer=True),
    "llama_3": Template(
        start="<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n{system}<|eot_id|>",
        before_user="<|start_header_id|>user<|end_header_id|>\n\n",
        before_answer="<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        after_answer="<|eot_id|>",
        system=_SEEING_ASSISTANT,
        drops_leading_answer=True,
    ),
    "yi_34b": Template(
        before_user="<|im_start|>user\n",
        before_answer="<|im_end|>\n<|im_start|>assistant\n",
        after_answer="<|im_end|>",
        between="\n",
        strips_questions=True,
    ),
    "nvgpt": _NVGPT,
    "nv_steerlm": _NVGPT,
    "nv_dpo": _NVGPT.model_copy(update={"system": "\n", "default_label": ""}),
}


class TemplateWriter:
    """Turns rounds of cleaned text into ids and labels, by a `Template`."""

    def __init__(self, template: Template, encoder: TextEncoder, more_markers: Sequence[str]) -> None:
        self.template = template
        self.takes_system = "{system}" in template.start
        self._values = {"bos": encoder.tokenizer.bos_token or "", "eos": encoder.eos}
        frame = " ".join(value for name, value in vars(template).items() if isinstance(value, str) and name != "system")
        for name, token in self._values.items():
            if f"{{{name}}}" in frame and not token:
                raise ConfigError(
                    f"The template needs a {name.upper()} token, and the tokenizer has none. "
                    f"Set tokenizer.{name}_token, or choose a template that suits the model."
                )
        frame = self._fill(frame)
        markers = [*dict.fromkeys(_MARKER.findall(frame) + added_tokens_in(frame, encoder))]
        self._spans = SpanEncoder(encoder, [*markers, *more_markers])
        # A template that opens with a token of its own needs no BOS from the tokenizer.
        opening = self._fill(template.start or template.before_user, system=" ")
        self._prefix = [] if opening.startswith(tuple(markers)) else encoder.prefix

    def encode(self, system: str | None, rounds: Sequence[Round], enough: int) -> Encoded:
        transcript = Transcript.of(self._parts(self.template.system if system is None else system, rounds))
        return self._spans.encode(transcript, enough, prefix=self._prefix)

    def encode_prompt(
        self, system: str | None, rounds: Sequence[Round], chats: Sequence[Sequence[Round]], enough: int
    ) -> tuple[list[int], list[list[int]]]:
        """The ids of `rounds` up to their last answer, and of what follows those in each of `chats`."""
        system = self.template.system if system is None else system
        asking, *answered = ([text for text, _ in self._parts(system, each)] for each in (rounds, *chats))
        # A space before an answer belongs to its first token.
        prompt, answers = parted("".join(asking[:-1]).removesuffix(" "), ["".join(texts) for texts in answered])
        ids = self._spans.encode(Transcript(prompt), enough).ids
        return self._prefix + ids, [self._spans.continuation(answer, enough) for answer in answers]

    def _parts(self, system: str, rounds: Sequence[Round]) -> Iterator[tuple[str, float]]:
        template = self.template
        for number, (question, answer, label, weight) in enumerate(rounds):
            opening = self._fill((template.between if number else template.start) + template.before_user, system=system)
            label = label or template.default_label
            label_line = self._fill(template.label_line, label=label) if label else ""
            yield opening + (question.strip() if template.strips_questions else question), False
            yield self._fill(template.before_answer, label_line=label_line), False
            yield answer + self._fill(template.after_answer), weight

    def _fill(self, text: str, **values: str) -> str:
        return _VARIABLE.sub(lambda match: {**self._values, **values}.get(match[1], ""), text)


def added_tokens_in(text: str, encoder: TextEncoder) -> list[str]:
    """The tokenizer's added tokens that `text` uses, whether or not they are registered as special."""
    added = encoder.tokenizer.added_tokens_decoder
    tokens = (str(added[number]) for number in encoder.encode_bare(text) if number in added)
    return [token for token in dict.fromkeys(tokens) if token.strip() and token in text]
