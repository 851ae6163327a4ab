"""The scalar field types: each takes what people write for it, and nothing ambiguous."""

import math
import re
from fractions import Fraction
from numbers import Integral, Real
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator

from blockforge.errors import invalid, shown

MAX_WIDTH = 2**24
MAX_EXPERTS = 2**16
MAX_NUMBER = 1e38  # about the largest float32
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint32": 4, "uint8": 1}

NUMBER_PATTERN = r"[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?|\.[0-9][0-9_]*)(?:[eE][-+]?[0-9]+)?"
FRACTION_PATTERN = r"([1-9][0-9]{0,8})\s*/\s*([1-9][0-9]{0,8})"
_NUMBER, _FRACTION = re.compile(NUMBER_PATTERN), re.compile(FRACTION_PATTERN)
_LEADING_ZERO = re.compile(r"[-+]?0[0-9_]+")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def number_in(text: str) -> int | float | None:
    """The number that every reader sees in this text, if there is one."""
    if not _NUMBER.fullmatch(text) or _LEADING_ZERO.fullmatch(text):
        return None
    text = text.replace("_", "")
    # Python's int() is quadratic in the digits, and no field holds that many.
    return int(text) if len(text) < 30 and text.lstrip("+-").isdigit() else float(text)


def _number(value: Any) -> int | float:
    if type(value) is int or (type(value) is float and value == value):
        return value
    if isinstance(value, bool):
        words = "true, yes or on" if value else "false, no or off"
        raise invalid("wrong-type", f"expected a number, not a flag ({words})")
    if isinstance(value, Real) and value == value:
        return int(value) if isinstance(value, Integral) else float(value)
    text = value.strip() if isinstance(value, str) else ""
    if (number := number_in(text)) is not None:
        return number
    if _LEADING_ZERO.fullmatch(text):
        advice = "YAML may read a leading zero as octal, so leave it out"
        raise invalid("wrong-type", f"{shown(value)} is ambiguous: {advice}")
    if is_number(text.replace(",", "").replace(" ", "")):
        advice = "write it with no comma or space, as in 11008 or 0.5"
        raise invalid("wrong-type", f"{shown(value)} is ambiguous: {advice}")
    raise invalid("wrong-type", f"expected a number, not {shown(value)}")


def _within(limit: float, what: str, value: Any) -> int | float:
    number = _number(value)
    if abs(number) > limit:
        size = "this number" if abs(number) == math.inf else shown(number)
        bound = f"{limit:,}" if isinstance(limit, int) else f"{limit:g}"
        raise invalid("limit", f"{size} is past the limit of {bound} on {what}")
    return number


def _up_to(limit: float, what: str) -> BeforeValidator:
    return BeforeValidator(lambda value: _within(limit, what, value))


Numeric = _up_to(MAX_NUMBER, "any number")
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), _up_to(MAX_WIDTH, "a width")]
Count = Annotated[int, Field(ge=1, le=MAX_EXPERTS), _up_to(MAX_EXPERTS, "the number of experts")]
Number = Annotated[float, Numeric]
Positive = Annotated[float, Field(gt=0), Numeric]


def _read_ratio(value: Any) -> float | Fraction:
    text = str(value) if isinstance(value, Fraction) else value
    match = _FRACTION.fullmatch(text.strip()) if isinstance(text, str) else None
    fraction = Fraction(int(match[1]), int(match[2])) if match else None
    if fraction is None and isinstance(text, str) and "/" in text:
        raise invalid("wrong-type", f"expected a fraction such as 8/3, not {shown(text)}")
    number = _within(MAX_WIDTH, "mult", fraction or text)
    if number <= 0:
        raise invalid("out-of-range", f"must be more than 0, not {shown(number)}")
    # A fraction stays exact, since the width that it gives is truncated.
    return fraction if fraction and fraction.denominator > 1 else float(number)


Ratio = Annotated[
    float | Fraction,
    PlainValidator(_read_ratio, json_schema_input_type=Annotated[float, Field(gt=0, le=MAX_WIDTH)]),
    PlainSerializer(lambda ratio: str(ratio) if isinstance(ratio, Fraction) else ratio),
]


def lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _dtype_name(value: Any) -> Any:
    # MLX's, NumPy's and PyTorch's dtype objects all print as a dotted name that ends in ours.
    is_dtype_object = "dtype" in type(value).__name__.lower()
    return str(value).rpartition(".")[2] if is_dtype_object else lower_case(value)


AnyCase = BeforeValidator(lower_case)
Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
WideDtype = Annotated[Literal["float32"], BeforeValidator(_dtype_name)]
