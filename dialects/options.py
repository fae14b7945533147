"""Attributes of ops, read and written as Python values."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar, cast

from xdsl.dialects import builtin
from xdsl.ir import Attribute
from xdsl.irdl import IRDLOperation

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.plan import Plan, PlanAttr

T = TypeVar("T")
D = TypeVar("D")
_F32_MAX = 3.4028234e38


class Option(property):
    """Marks a property as one of the op's attributes."""

    name = ""


def option(name: str, read: Callable[[Attribute], T], default: D) -> T | D:
    """An attribute, read as a Python value. `read` raises ValueError to say what it wants."""

    def get(op: IRDLOperation) -> T | D:
        if (attribute := op.attributes.get(name)) is None:
            return default
        try:
            return read(attribute)
        except ValueError as wanted:
            raise ShapewiseError(f"{name} must be {wanted}, not {attribute}") from None

    declared = Option(get)
    declared.name = name
    return cast("T | D", declared)


@cache
def _option_names(op_type: type) -> set[str]:
    return {
        member.name
        for base in op_type.__mro__
        for member in vars(base).values()
        if isinstance(member, Option)
    }


def check_options(op: IRDLOperation) -> None:
    """That each of its attributes is one that its class declares, and can be read."""
    for name in op.attributes:
        if name not in (known := _option_names(type(op))):
            raise ShapewiseError(unknown_name("attribute", name, known))
        getattr(op, name)


def finite_number(attribute: Attribute) -> float:
    if (
        isinstance(attribute, builtin.FloatAttr | builtin.IntegerAttr)
        and abs(attribute.value.data) <= _F32_MAX
    ):
        return float(attribute.value.data)
    raise ValueError("a finite number")


def integer_from(least: int) -> Callable[[Attribute], int]:
    def read(attribute: Attribute) -> int:
        if isinstance(attribute, builtin.IntegerAttr) and attribute.value.data >= least:
            return attribute.value.data
        raise ValueError(f"an integer of at least {least}")

    return read


def integers_from(least: int, count: int | None = None) -> Callable[[Attribute], tuple[int, ...]]:
    def read(attribute: Attribute) -> tuple[int, ...]:
        if isinstance(attribute, builtin.DenseArrayBase) and attribute.elt_type in (builtin.i32, builtin.i64):
            values = tuple(map(int, attribute.iter_values()))
            if count in (None, len(values)) and all(value >= least for value in values):
                return values
        raise ValueError(f"array<i64: ...> with {count or 'only'} integers of at least {least}")

    return read


def one_of(*choices: str) -> Callable[[Attribute], str]:
    def read(attribute: Attribute) -> str:
        if not isinstance(attribute, builtin.StringAttr):
            raise ValueError("a string")
        if choices and attribute.data not in choices:
            raise ValueError(" or ".join(f'"{choice}"' for choice in choices))
        return attribute.data

    return read


def flag(attribute: Attribute) -> bool:
    if isinstance(attribute, builtin.UnitAttr):
        return True
    raise ValueError("given without a value")


def plan_attribute(attribute: Attribute) -> PlanAttr:
    if isinstance(attribute, PlanAttr):
        return attribute
    raise ValueError("#sw.plan<...>")


def to_attribute(value: Any) -> Attribute:
    match value:
        case Attribute():
            return value
        case Plan():
            return PlanAttr.of(value)
        case True:
            return builtin.UnitAttr()
        case int():
            return builtin.IntegerAttr(value, 64)
        case float():
            return builtin.FloatAttr(value, 64)
        case str():
            return builtin.StringAttr(value)
    return builtin.DenseArrayBase.from_list(builtin.i64, list(value))
