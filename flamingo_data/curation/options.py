"""How a config writes a field and a condition, in a source's `filter` and a task's `keep_turns` alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Optional

from pydantic import AfterValidator, BeforeValidator, WithJsonSchema, create_model

from flamingo_data.common import checks
from flamingo_data.common.checks import Model, NonNegative, Number, Text, option
from flamingo_data.curation.conditions import Condition
from flamingo_data.curation.fields import Field


def _choices(values: Any) -> list[Any]:
    values = [getattr(value, "item", lambda value=value: value)() for value in _listed(values)]  # NumPy's, too.
    kinds = {float if type(value) is int else type(value) for value in values}
    if len(kinds) != 1 or not kinds <= {str, float, bool}:
        raise ValueError(
            f"must be all texts, all numbers, or true or false, not {values!r:.80}. "
            "In YAML, put words such as no in quotes."
        )
    return sorted(set(values))


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (set, frozenset, range)) else checks.as_list(value)


def _short_condition(value: Any) -> Any:
    return value if isinstance(value, (Mapping, Model)) else {"in": _choices(value)}


def _can_hold(condition: Any) -> Any:
    tests = condition.model_dump(exclude_none=True)
    if not tests.keys() - {"missing"}:
        raise ValueError("tests nothing. Give it a test, such as {min: 0.3}.")
    for low, high in (("min", "max"), ("above", "below"), ("min_length", "max_length")):
        if low in tests and high in tests and tests[low] > tests[high]:
            raise ValueError(f"has {low} above {high}, so no sample can pass.")
    return condition


FieldName = Annotated[Text, AfterValidator(lambda text: str(Field.parse(text)))]
Missing = Literal["skip", "keep"]
_Choices = Annotated[Any, AfterValidator(_choices), WithJsonSchema({"type": ["array", "string", "number", "boolean"]})]

# `in` cannot be an attribute.
_TESTS: dict[str, Any] = {
    "min": (Optional[Number], option(None, "The least number that passes.")),
    "max": (Optional[Number], option(None, "The greatest number that passes.")),
    "above": (Optional[Number], option(None, "A number that the field must exceed.")),
    "below": (Optional[Number], option(None, "A number that the field must stay under.")),
    "in": (_Choices, option(None, "The values that pass.")),
    "not_in": (_Choices, option(None, "The values that fail.")),
    "min_length": (Optional[NonNegative], option(None, "The fewest characters of a text, or items of a list.")),
    "max_length": (Optional[NonNegative], option(None, "The most characters of a text, or items of a list.")),
    "missing": (Optional[Missing], option(None, "Whether a sample without the field is skipped or kept.")),
}
ConditionConfig: Any = create_model("ConditionConfig", __base__=Model, **_TESTS)
ConditionSetting = Annotated[ConditionConfig, AfterValidator(_can_hold), BeforeValidator(_short_condition)]


def conditions_of(settings: Mapping[str, Any], key: str) -> list[Condition]:
    """From the validated value of the config's `key`."""
    return [
        Condition(Field.parse(checks.validate(FieldName, name, f"{key}'s key")), each.model_dump(exclude_none=True))
        for name, each in settings.items()
    ]
