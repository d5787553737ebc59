"""The base class of the config's sections, and the value types that they share."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _read_exponent(value: Any) -> Any:
    """On the command line `1e3` is text, which Pydantic reads as a float but not as an integer."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d*)?[eE]\+?\d{1,2}", value) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def not_empty(value: Any) -> Any:
    if not value:
        raise ValueError("should not be empty")
    return value


def _has_literal_choices(annotation: Any) -> bool:
    return get_origin(annotation) is Literal or any(map(_has_literal_choices, get_args(annotation)))


def _check_slice(value: str) -> str:
    if not re.fullmatch(r"(-?\d+)?:(-?\d+)?", value):
        raise ValueError("should be a slice in quotes, such as ':-4' for all but the last four")
    return value


NUMBER = BeforeValidator(_refuse_bool)
# A plain union reports a bad value once for each member. The tags are blank so that messages can leave them out.
_ONE_OR_SEVERAL = Discriminator(lambda value: " " if isinstance(value, list | tuple) else "")
Count = Annotated[int, Field(ge=1), NUMBER, BeforeValidator(_read_exponent)]
CountOrZero = Annotated[int, Field(ge=0), NUMBER, BeforeValidator(_read_exponent)]
Positive = Annotated[float, Field(gt=0), NUMBER]
NonNegative = Annotated[float, Field(ge=0), NUMBER]
BelowOne = Annotated[float, Field(ge=0, lt=1), NUMBER]
Fraction = Annotated[float, Field(ge=0, le=1), NUMBER]
Text = Annotated[str, BeforeValidator(lambda v: getattr(v, "__fspath__", lambda: v)()), Field(min_length=1)]
NameOrFolder = Annotated[Text, AfterValidator(lambda name: name.rstrip("/") or name)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Dims = Annotated[tuple[Annotated[int, NUMBER], ...], BeforeValidator(as_list), AfterValidator(not_empty)]
Scale = Annotated[
    Annotated[NonNegative, Tag("")] | Annotated[tuple[NonNegative, ...], AfterValidator(not_empty), Tag(" ")],
    _ONE_OR_SEVERAL,
]
Shares = Annotated[
    Annotated[Count, Tag("")] | Annotated[tuple[Count, ...], AfterValidator(not_empty), Tag(" ")], _ONE_OR_SEVERAL
]
Paths = Annotated[
    Annotated[Text, Tag("")] | Annotated[tuple[Text, ...], AfterValidator(not_empty), Tag(" ")], _ONE_OR_SEVERAL
]
Slice = Annotated[str, AfterValidator(_check_slice)]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _empty_section_is_default(cls, value: Any) -> Any:
        return {} if value is None else value

    @field_validator("*", mode="before")
    @classmethod
    def _lowercase_choices(cls, value: Any, info: ValidationInfo) -> Any:
        if not _has_literal_choices(cls.model_fields[str(info.field_name)].annotation):
            return value
        if isinstance(value, list | tuple):
            return [item.lower() if isinstance(item, str) else item for item in value]
        return value.strip().lower() if isinstance(value, str) else value


def all_keys(annotation: Any) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    """Yields the path and field of every key in a section, including those in optional sections and in lists."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        for name, field in annotation.model_fields.items():
            key = field.alias or name
            yield (key,), field
            yield from (((key, *keys), inner) for keys, inner in all_keys(field.annotation))
    for argument in get_args(annotation):
        yield from all_keys(argument)
