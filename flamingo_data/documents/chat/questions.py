"""A question and its answer that lie in fields of their own, as in VQA, Alpaca and multiple choice."""

from __future__ import annotations

import bisect
import itertools
import math
import re
import reprlib
from string import ascii_lowercase, ascii_uppercase, digits
from typing import Any

from flamingo_data.documents import vocabulary as names
from flamingo_data.documents.chat.messages import as_text
from flamingo_data.documents.record import JsonFields, TrackedRecord, unpacked
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.rows.cells import is_blank


def read_question(fields: JsonFields) -> str:
    """Its context and its instruction, and then the question itself, each on a line."""
    texts: list[str] = []
    context = (text for name in names.CONTEXT if not is_blank(text := fields.take(name)))
    for text in filter(None, (*context, fields.take(*names.QUESTION))):
        if not isinstance(text, str):
            raise BadSample("malformed_conversation", f"the question is not text: {reprlib.repr(text)}")
        if text.strip() and not any(text in earlier for earlier in texts):
            texts = [*(earlier for earlier in texts if earlier not in text), text]
    return "\n".join(texts)


def read_options(fields: JsonFields) -> dict[str, str]:
    """By their letters. They are a list, a mapping, ARC's `{label, text}`, or a field each."""
    given = unpacked(fields.take(*names.OPTIONS))
    if given in (None, "", []):
        cells = zip(ascii_uppercase, map(fields.take, _option_fields(fields)))
        given = {letter: cell for letter, cell in cells if not is_blank(cell)}
    if isinstance(given, dict) and given.keys() == {"label", "text"} and isinstance(given["label"], list):
        given = dict(zip(given["label"], given["text"]))
    if isinstance(given, list) and len(given) <= len(ascii_uppercase):
        given = dict(zip(ascii_uppercase, given))
    if not (isinstance(given, dict) and all(each is None or as_text(each) is not None for each in given.values())):
        raise BadSample("malformed_conversation", f"options must be a list of up to 26 texts: {reprlib.repr(given)}")
    return {str(letter): str(text) for letter, text in given.items() if text is not None}


def _option_fields(fields: JsonFields) -> list[str]:
    """`A`, `B`, ..., or a run such as `option_1`, `option_2`, ..."""
    stems = [match["stem"] for name in fields.values if (match := names.ONE_OPTION.fullmatch(name))]
    runs = [("", ascii_lowercase), *itertools.product(stems[:1], (ascii_lowercase, digits, digits[1:]))]
    found = (list(itertools.takewhile(fields.name_of, (stem + mark for mark in marks))) for stem, marks in runs)
    return next((run for run in found if len(run) > 1), [])


def with_options(question: str, options: dict[str, str]) -> str:
    """Unless the question lists them already."""
    lines = [text if _is_lettered(letter, text) else f"{letter}. {text}" for letter, text in options.items()]
    is_listed = all(_lists(question, letter, text) for letter, text in options.items())
    return question if is_listed else "\n".join([question, *lines])


def _is_lettered(letter: str, text: str) -> bool:
    return text.startswith((f"{letter}. ", f"{letter}) ", f"{letter}: ", f"({letter})"))


def _lists(question: str, letter: str, text: str) -> bool:
    forms = [text] if _is_lettered(letter, text) else [f"{letter}{mark}{text}" for mark in (". ", ") ", ": ", ".", ":")]
    return any(form in question for form in forms)


def read_answer(record: TrackedRecord, options: dict[str, str]) -> str:
    """Of several, one is drawn. With options, a whole number is the index of one, and gives its letter."""
    name = record.fields.name_of(*names.ANSWER)
    given = record.fields.take(*names.ANSWER)
    given = unpacked(given) if name == "answers" else given
    if isinstance(given, dict) and isinstance(given.get("text"), list):  # As in SQuAD.
        given = given["text"]
    if given is None or given == []:
        raise Skip("no_answer", "the question has no answers")
    answers = given if isinstance(given, list) else [given]
    totals = list(itertools.accumulate(_weights(record.fields.take("answer_weights"), len(answers))))
    answer = answers[bisect.bisect(totals, record.sample.random("answer") * totals[-1], hi=len(answers) - 1)]
    if isinstance(answer, dict):  # As in VQAv2's annotations.
        answer = answer.get("answer")
    if options and is_blank(answer) and answer not in options.values():
        raise Skip("no_answer", f"its answer is {answer!r:.40}")
    if options and (index := _as_index(answer, options)) is not None:
        counts_from_1 = any(name.endswith("1") for name in _option_fields(record.fields)[:1])
        answer = _option_meant(index, options, first=int(counts_from_1))
    if (text := as_text(answer)) is None:
        raise BadSample("malformed_conversation", f"an answer is not text: {reprlib.repr(answer)}")
    return text


def _as_index(answer: Any, options: dict[str, str]) -> int | None:
    """It is text in AI2D and in CSV, and a float after pandas. But digits that an option opens with are its own."""
    if type(answer) is not int:
        whole = re.fullmatch(r"([0-9]{1,2})(?:\.0)?", str(answer))
        if not whole or any(re.match(rf"\W*{whole[1]}\b", text) for text in options.values()):
            return None
        answer = int(whole[1])
    return None if str(answer) in options else answer


def _option_meant(number: int, options: dict[str, str], first: int) -> str:
    indexed = enumerate(options.items(), first)
    meant = {letter for index, (letter, text) in indexed if index == number or text == str(number)}
    if len(meant) != 1:
        raise BadSample("malformed_conversation", f"the answer {number} could mean {len(meant)} of the options")
    return meant.pop()


def _weights(weights: Any, count: int) -> list[float]:
    if weights is None:
        return [1.0] * count
    weights = weights if isinstance(weights, list) else [weights]
    usable = all(type(weight) in (int, float) and 0 <= weight < 1e100 for weight in weights)
    if not (usable and len(weights) == count and math.fsum(weights) > 0):
        raise BadSample("malformed_conversation", "answer_weights needs a number from 0 up for each answer, not all 0")
    return weights
