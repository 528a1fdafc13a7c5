"""pyarrow's columns as Python's values, and its errors as ours."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from flamingo_data.errors import FlamingoDataError, ShardError


@contextmanager
def arrow_errors(kind: str) -> Iterator[None]:
    """Turns whatever a damaged file of this `kind` makes pyarrow raise into a `ShardError`."""
    import pyarrow

    try:
        yield
    except FlamingoDataError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise ShardError("damaged", f"it is not a whole {kind} file ({cause}); copy it again") from None


def holds_media(kind: Any) -> bool:
    """Bytes, the `{bytes, path}` of `datasets`, or a list of either."""
    kind = getattr(kind, "value_type", kind)
    if str(kind).startswith("struct") and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return str(kind) in ("binary", "large_binary", "binary_view")


def rows_of(batch: Any) -> list[dict[str, Any]]:
    names = batch.schema.names
    return [dict(zip(names, values)) for values in zip(*map(values_of, batch.columns))]


def values_of(column: Any) -> list[Any]:
    """A value that Python has no type for, such as a time past the year 9999, does not cost its neighbours."""
    try:
        values: list[Any] = column.to_pylist()
    except (OverflowError, ValueError):
        values = list(map(_value, column))
    return [_with_json(value, column.type) for value in values] if "arrow.json" in str(column.type) else values


def _value(scalar: Any) -> Any:
    import pyarrow

    with suppress(OverflowError, ValueError):
        return scalar.as_py()
    if isinstance(scalar, pyarrow.StructScalar):
        return {name: _value(item) for name, item in scalar.items()}
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_value, scalar.values))
    if isinstance(scalar, pyarrow.BinaryScalar):  # Text that is no UTF-8, which the task will say.
        return scalar.as_buffer().to_pybytes().decode(errors="surrogateescape")
    return _value(scalar.value) if isinstance(scalar.value, pyarrow.Scalar) else scalar.value  # A time, as a number.


def _with_json(value: Any, kind: Any) -> Any:
    """`datasets` stores values of mixed types, such as a turn's content, as JSON text."""
    if isinstance(value, list):
        return [_with_json(item, getattr(kind, "value_type", None)) for item in value]
    if isinstance(value, dict):
        return {name: _with_json(item, kind.field(name).type) for name, item in value.items()}
    if value and getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
