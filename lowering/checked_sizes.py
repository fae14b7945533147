"""Running the shape rules on indices: what they cannot decide becomes a check in the IR."""

from typing import Any

from xdsl.ir import Operation

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim, Sizes
from shapewise.lowering.loops.builder import Builder


class CheckedSizes(Sizes):
    def __init__(self, b: Builder) -> None:
        self.b, self._subject = b, ""

    def begin(self, op: Operation) -> None:
        self.b.scopes.location, self._subject = op.location, f"{op.name}: "

    def equal(self, a: Dim, b: Dim) -> Any:
        return self.b.equal(a, b)

    def select(self, condition: Any, a: Dim, b: Dim) -> Dim:
        return self.b.select(condition, a, b)

    def require(self, condition: Any, message: str, *sizes: Dim) -> None:
        if condition is False and all(isinstance(size, int) for size in sizes):
            raise ShapewiseError(message.format(*sizes))
        self.b.check(condition, self._subject + message, *sizes)
