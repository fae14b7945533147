"""What the planner and the lowering know of a family of kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from xdsl.ir import SSAValue

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import element_of
from shapewise.dialects.plan import Plan
from shapewise.dialects.sizes import Shape
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.kernels.work import Work
from shapewise.lowering.loops.indices import Size
from shapewise.machine.target import Target

ValueShapes: TypeAlias = Mapping[SSAValue, Shape]


@dataclass(frozen=True)
class OpRules:
    """How a family serves one op."""

    describe: Callable[[Any, ValueShapes], Problem]
    emit: Callable[..., None] | None = None
    """Takes the values, the op, its plan and any epilogue of attention. None if lowering/fusion does."""
    guard: Callable[[Values, Any], None] | None = None
    """Checks the values of its index operands, before its kernel runs."""


@dataclass(frozen=True)
class Family:
    kinds: tuple[Kind, ...]
    """The problems that it plans."""
    ops: Mapping[type[SwOp], OpRules]
    kernels: Callable[[Problem, bool], Sequence[str]]
    """What a plan may name as its kernel, given whether it is fused."""
    plans: Callable[[Problem, Target, int], Iterable[Plan]]
    """The legal plans, each on one thread, given how many threads there are."""
    work: Callable[[Problem, Target, Plan], list[Work]]
    """What each kernel of a plan does, counted from the schedule that its emitter follows."""
    is_as_asked: Callable[[Problem, Plan], bool] = lambda problem, plan: True
    """Whether a plan rounds where the op says to. The default policy takes no other, however fast."""
    is_invariant: Callable[[Problem, Target, Plan], bool] = lambda problem, target, plan: True
    """Whether a row has the same bits under this plan as under any other such, at any batch size."""


def types_of(op: SwOp) -> dict[str, str]:
    values = {**op.named_operands, "result": op.output}
    return {name: element_of(value).name for name, value in values.items()}


def each_within(values: Values, op: SwOp, name: str, low: int, high: Size) -> None:
    if (operand := op.named_operands.get(name)) is None:
        return
    b, view = values.b, values[operand]
    with b.loop(0, view.shape[0]) as i:
        entry = view.load_index(i)
        b.check(
            (entry >= low) & (entry <= high),
            f"{op.name}: {name}[{{}}] is {{}}, outside {low}..{{}}",
            i,
            entry,
            high,
        )
