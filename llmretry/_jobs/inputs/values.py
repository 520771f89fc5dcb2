"""Python values, as a data frame or a database gives them, turned into JSON's."""

import math
from collections.abc import Mapping
from datetime import date, time
from enum import Enum
from typing import Any

from pydantic_core import to_jsonable_python

_AS_THEY_ARE = frozenset({str, int, bool, type(None)})


def plain(value: Any) -> Any:
    """`value` in JSON's types. Raises a ValueError whose message completes "row 3 ..."."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=repr)  # so that every run renders the same prompt
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Enum):
        return plain(value.value)
    if isinstance(value, str):
        return str(value)
    if str(value) in ("NaT", "<NA>", "NaN"):  # missing, in pandas, NumPy or Decimal
        return None
    if isinstance(value, date | time):
        return value.isoformat()
    if hasattr(value, "dtype") and hasattr(value, "tolist"):  # a NumPy number, time or array
        return plain((value.astype(str) if value.dtype.kind in "mM" else value).tolist())
    try:
        return plain(to_jsonable_python(value))
    except ValueError:
        if isinstance(value, bytes | bytearray) or " at 0x" in str(value):
            raise ValueError(
                f"has a value of type {type(value).__name__}, which has no form as text. "
                "Convert it, or leave it out"
            ) from None
        return str(value)


def portable(value: Any) -> Any:
    """A JSON value without what readers refuse: NaN, integers past 64 bits, and lone surrogates."""
    if isinstance(value, dict):
        return {portable(key): portable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [portable(item) for item in value]
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return str(value)
    return value
