"""A cell's value, as pandas, NumPy, R and spreadsheets write it."""

from __future__ import annotations

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from flamingo_data.sources.vocabulary import COUNT_FIELDS, STRUCTURE_FIELDS

# Words such as "None" and "null" are missing here, since they can be captions.
_NO_TEXT = {"", "nan", "NaN", "<NA>", "\\N", "#N/A", "#NAME?", "#REF!", "#VALUE!", "#DIV/0!", "#NUM!"}
_NO_VALUE = {"none", "null", "nan", "na", "n/a", "-"}

_TOKEN = re.compile(
    r"""[\s,]*(?:
        (?P<text>b?'[^'\\]*(?:\\.[^'\\]*)*'|b?"[^"\\]*(?:\\.[^"\\]*)*")
      | (?P<wrapper>(?:np\.\w+|array|list)\()
      | (?P<noise>dtype=(?:\w+|'[^']*'))
      | (?P<mark>[][(){}:])
      | (?P<word>[-+.\w]+)
      | (?P<other>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_THOUSANDS = re.compile(r"\d{1,3}([,.' ]\d{3})+")
# A mark between thousands, where another one shows that it is not the decimal mark.
_GROUPED = re.compile(r"-?\d{1,3}([,.' ])\d{3}(?:\1\d{3})*(?!\1)[,.]\d+")
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_WORDS = {"None": None, "null": None, "nan": None, "NaN": None, "True": True, "False": False}
_LONGEST_LITERAL = 1_000_000


def is_blank(cell: Any) -> bool:
    """Where text is expected: null, NaN, spaces, or a spreadsheet's error."""
    return cell.strip() in _NO_TEXT if isinstance(cell, str) else cell is None or bool(cell != cell)


def is_missing(cell: Any) -> bool:
    """Where a number, a list or a path is expected: also words such as `None` and `NA`."""
    return is_blank(cell) or (isinstance(cell, str) and cell.strip().lower() in _NO_VALUE)


def as_text(cell: Any) -> str | None:
    """Text, or a number that stands for it. None for a blank cell, and for any other kind of value."""
    if is_blank(cell) or isinstance(cell, bool) or not isinstance(cell, (str, int, float, Decimal)):
        return None
    return str(cell)


def as_texts(cell: Any) -> list[str] | None:
    """The texts of a cell that lists some, without blank ones. `[2019]` and `[Untitled]` are text, not lists."""
    items = structured(cell)
    if not isinstance(items, list):
        return None
    filled = [item for item in items if not is_blank(item)]
    if isinstance(cell, str) and filled and not any(isinstance(item, str) for item in filled):
        return None
    texts = [text for text in map(as_text, filled) if text is not None]
    return texts if len(texts) == len(filled) else None


def as_number(cell: Any, whole: bool = False) -> Any:
    """The number that a cell spells, as an int if it is `whole` and can be. Any other cell as it is."""
    if whole and isinstance(cell, float) and cell.is_integer():  # One empty cell turns a column to floats in pandas.
        return int(cell)
    try:
        return _number(cell, whole) if isinstance(cell, str) else cell
    except (ValueError, ZeroDivisionError):
        return cell


def typed_measure(name: str, cell: Any) -> Any:
    """A cell of one of the `MEASURE_FIELDS`, as JSON would hold it. What does not convert stays."""
    if name not in STRUCTURE_FIELDS:
        return as_number(cell, whole=name in COUNT_FIELDS)
    cell = structured(cell)
    if isinstance(cell, dict):
        return {side: as_number(pixels, whole=True) for side, pixels in cell.items()}
    return [as_number(position, whole=True) for position in cell] if isinstance(cell, list) else cell


def _number(text: str, whole: bool) -> float:
    """Also `1,080`, `29,97`, `1.234,5` and ffprobe's `30000/1001`."""
    if whole and text.isdecimal():
        return int(text)
    text = unicodedata.normalize("NFKC", text).strip()
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    elif whole and _THOUSANDS.fullmatch(text) and not text.endswith(".000"):
        return int(re.sub(r"\D", "", text))
    numerator, _, denominator = text.replace(",", ".").partition("/")
    value = float(numerator) / float(denominator or 1)
    return int(value) if whole and value.is_integer() else value


def structured(cell: Any) -> Any:
    """The list or mapping that a cell spells in JSON, or as Python or NumPy prints it. Any other cell as it is."""
    if not (isinstance(cell, str) and (text := cell.strip()).startswith(("[", "{", "(", "array("))):
        return cell
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= _LONGEST_LITERAL and (text[0] != "(" or "," in text):
        # `ast.literal_eval` would join the texts of NumPy's ['a' 'b'] into one.
        tokens = ((str(match.lastgroup), match[str(match.lastgroup)]) for match in _TOKEN.finditer(text))
        with suppress(ValueError, TypeError, SyntaxError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About backslashes, as if this were source code.
            [value] = _values(tokens, closer=None)
            return value
    return cell


def _values(tokens: Iterator[tuple[str, str]], closer: str | None) -> list[Any]:
    values: list[Any] = []
    for kind, token in tokens:
        if token == closer:
            return values
        if kind == "text":
            values.append(ast.literal_eval(token))
        elif kind == "wrapper":
            values += _values(tokens, ")")
        elif kind == "word":
            values.append(_WORDS[token] if token in _WORDS else int(token) if token.isdecimal() else float(token))
        elif token in _CLOSERS:
            items = _values(tokens, _CLOSERS[token])
            if token == "{" and len(items) % 2:
                raise ValueError("a key has no value")
            values.append(dict(zip(items[::2], items[1::2])) if token == "{" else items)
        elif kind != "noise" and (token, closer) != (":", "}"):
            raise ValueError(f"{token} is part of no value")
    if closer:
        raise ValueError("a bracket stays open")
    return values
