"""What a filter asks of one field."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

from flamingo_data.curation.fields import Field, SampleFields
from flamingo_data.errors import BadSample, Skip
from flamingo_data.sources.rows.cells import as_number, is_missing

_BOUNDS = {"min": operator.ge, "max": operator.le, "above": operator.gt, "below": operator.lt}
_LENGTHS = {"min_length": operator.ge, "max_length": operator.le}
# A thousand or so, or about one with a decimal comma.
_AMBIGUOUS = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")
_TRUTHS = {"true": True, "false": False}


class Condition:
    """`tests` is as in a config, such as `{"min": 0.3}`. All must hold."""

    def __init__(self, field: Field, tests: Mapping[str, Any]) -> None:
        self.field, self.tests = field, tests
        self._reason = f"filter:{field}"
        self._is_numeric = not _BOUNDS.keys().isdisjoint(tests)
        self._choices = {name: frozenset(tests[name]) for name in ("in", "not_in") if name in tests}

    def check(self, sample: SampleFields) -> None:
        """Raises the `Skip` of a sample that fails."""
        value = sample.get(self.field)
        if (test := self.failed_test(value)) == "missing":
            raise sample.missing(self.field)
        if test:
            raise Skip(self._reason, f"{value!r:.60} fails {test}")

    def failed_test(self, value: Any) -> str | None:
        """The name of the first test that the value fails, if any."""
        if value is None or (self._is_numeric and is_missing(value)):
            return None if self.tests.get("missing") == "keep" else "missing"
        for name, bound in self.tests.items():
            if name != "missing" and not self._holds(name, bound, value):
                return name
        return None

    def _holds(self, name: str, bound: Any, value: Any) -> bool:
        if name in _BOUNDS:
            return _BOUNDS[name](self._number(value), bound)
        if name in _LENGTHS:
            if not isinstance(value, (str, list, dict)):
                raise self._wrong_type(value, "text or a list")
            return _LENGTHS[name](len(value), bound)
        return (self._like(bound[0], value) in self._choices[name]) == (name == "in")

    def _like(self, example: Any, value: Any) -> Any:
        """A value that could never equal the choices would pass `not_in` unnoticed, so it is refused."""
        if isinstance(example, str):
            if type(value) not in (str, int):
                raise self._wrong_type(value, "text")
            return str(value)
        if not isinstance(example, bool):
            return self._number(value)
        if (truth := _TRUTHS.get(value.lower()) if isinstance(value, str) else value) not in (True, False):
            raise self._wrong_type(value, "true or false (in YAML, put words such as no in quotes)")
        return truth

    def _number(self, value: Any) -> float:
        """Whole members, and a CSV file's cells, hold their numbers as text."""
        if isinstance(value, (int, float)):
            return value
        try:
            return int(value) if isinstance(value, str) and value.isdecimal() else float(value)
        except (TypeError, ValueError):
            is_spelled = isinstance(value, str) and "/" not in value and not _AMBIGUOUS.fullmatch(value)
            if is_spelled and isinstance(number := as_number(value), float):
                return number
            raise self._wrong_type(value, "a number") from None

    def _wrong_type(self, value: Any, wanted: str) -> BadSample:
        return BadSample(f"wrong_type:{self.field}", f"it is {value!r:.60}, and the filter compares it with {wanted}")
