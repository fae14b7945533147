"""The schedule of a row-wise kernel, and the work that follows from it."""

from dataclasses import dataclass
from typing import Self

from shapewise.dialects.base import SwOp
from shapewise.dialects.panels import ceil_div
from shapewise.dialects.plan import Plan
from shapewise.dialects.pointwise import ElementwiseOp, ReduceOp, SoftmaxOp
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.lowering.kernels.work import Work, softmax_work
from shapewise.machine.target import Target

_ELEMENTS_PER_TASK = 8192
# In the time of one addition of vectors.
_COSTLY = {"div": 8, "sqrt": 10, "exp": 14, "log": 22, "tanh": 26, "erf": 26, "sin": 30, "cos": 30, "pow": 70}
_COSTLY |= {"floordiv": 100, "mod": 100}


def operations(op: SwOp) -> float:
    """What one vector of an op costs."""
    if isinstance(op, ElementwiseOp):
        return _COSTLY.get(op.kind, 1)
    return _COSTLY["exp"] + 3 if isinstance(op, SoftmaxOp) else isinstance(op, ReduceOp)


@dataclass(frozen=True)
class RowSchedule:
    height: int
    span: int
    """The rows and the columns of one task."""
    element_work: int
    """What an element costs, in the multiply-adds that the thread pool counts in."""

    @classmethod
    def of(cls, columns: int, splits_rows: bool, operations: float) -> Self:
        """`columns` is an upper bound."""
        span = max(1, min(columns, _ELEMENTS_PER_TASK) if splits_rows else min(columns, 2**30))
        element_work = 8 + int(operations)
        return cls(max(1, _ELEMENTS_PER_TASK * 8 // element_work // span), span, element_work)


def chain_work(rows: int, columns: int, operations: float, target: Target, splits_rows: bool = True) -> Work:
    """Without its loads and stores."""
    schedule = RowSchedule.of(columns, splits_rows, operations)
    tasks = ceil_div(rows, schedule.height) * ceil_div(columns, schedule.span)
    work = Work(tasks, schedule.height * schedule.span * schedule.element_work, 8 * rows * columns)
    return work.add(multiply=operations * rows * ceil_div(columns, target.lanes))


def rows_work(problem: Problem, target: Target, plan: Plan) -> list[Work]:
    rows, columns = problem.sizes["rows"], problem.sizes["columns"]
    if problem.op is Kind.SOFTMAX:
        return [softmax_work(rows, columns, target)]
    work = chain_work(rows, columns, problem.options.get("operations", 1), target)
    return [work.add(move=2 * rows * ceil_div(columns, target.lanes))]
