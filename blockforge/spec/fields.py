"""The scalar field types: each takes what people write for it, and nothing ambiguous."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    model_validator,
)

from blockforge.errors import Problem, SpecError, shown

MAX_WIDTH = 2**24
MAX_EXPERTS = 2**16
DTYPE_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint32": 4, "uint8": 1}


def invalid(rule: str, message: str, *path: str) -> SpecError:
    return SpecError(Problem(path, rule, message))


class Model(BaseModel):
    """Frozen, with unknown keys refused and `null` meaning unset."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        known = cls.field_names()
        return {key: value for key, value in data.items() if value is not None or key not in known}

    @classmethod
    def field_names(cls) -> list[str]:
        """The keys as users write them."""
        return [field.alias or name for name, field in cls.model_fields.items()]


def _refuse_flags(value: Any) -> Any:
    if isinstance(value, bool):
        raise invalid("wrong-type", f"expected a number, not {str(value).lower()}")
    return value


NotAFlag = BeforeValidator(_refuse_flags)
Width = Annotated[int, Field(ge=1, le=MAX_WIDTH), NotAFlag]
Count = Annotated[int, Field(ge=1, le=MAX_EXPERTS), NotAFlag]
Number = Annotated[float, NotAFlag]
Positive = Annotated[float, Field(gt=0), NotAFlag]

_FRACTION = re.compile(r"\s*([1-9][0-9]{0,8})\s*/\s*([1-9][0-9]{0,8})\s*")
_DECIMAL = TypeAdapter[float](Annotated[Positive, Field(le=MAX_WIDTH, allow_inf_nan=False)])


def _read_ratio(value: Any) -> float | Fraction:
    # A fraction stays exact, since the width that it gives is truncated.
    if isinstance(value, Fraction):
        value = str(value)
    if not (isinstance(value, str) and "/" in value):
        return _DECIMAL.validate_python(value)
    if match := _FRACTION.fullmatch(value):
        ratio = Fraction(int(match[1]), int(match[2]))
        return float(ratio) if ratio.denominator == 1 else ratio
    raise invalid("wrong-type", f"expected a number or a fraction such as 8/3, not {shown(value)}")


Ratio = Annotated[
    float | Fraction,
    PlainValidator(_read_ratio),
    PlainSerializer(lambda ratio: str(ratio) if isinstance(ratio, Fraction) else ratio),
]


def _dtype_name(value: Any) -> Any:
    # MLX's, NumPy's and PyTorch's dtype objects all print as a dotted name that ends in ours.
    is_dtype_object = "dtype" in type(value).__name__.lower()
    return str(value).rpartition(".")[2] if is_dtype_object else value


Dtype = Annotated[Literal["float32", "bfloat16", "float16"], BeforeValidator(_dtype_name)]
WideDtype = Annotated[Literal["float32"], BeforeValidator(_dtype_name)]
