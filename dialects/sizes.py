"""Reasoning about sizes that may not be known yet.

Each op states its shape rule once, against `Sizes`. The verifier runs it with `UNKNOWN` for each
`?`, a call runs it with the real sizes, and lowering runs it to emit the checks as IR.
"""

from collections.abc import Sequence
from typing import Any, Self, TypeAlias

from xdsl.dialects.builtin import DYNAMIC_INDEX, ShapedType
from xdsl.ir import Attribute, Operation

from shapewise.dialects.errors import ShapewiseError

Dim: TypeAlias = Any
"""An int, `UNKNOWN`, or an index of the loop builder."""
Shape: TypeAlias = tuple[Dim, ...]


class _Unknown:
    def _absorb(self, other: object) -> Self:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _absorb
    __floordiv__ = __rfloordiv__ = __le__ = __ge__ = __or__ = __ror__ = _absorb

    def __repr__(self) -> str:
        return "?"


UNKNOWN = _Unknown()


def shape_of(ir_type: Attribute) -> Shape:
    """The declared shape, with `UNKNOWN` for each `?`. A scalar's is empty."""
    sizes = ir_type.get_shape() if isinstance(ir_type, ShapedType) else ()
    return tuple(UNKNOWN if size == DYNAMIC_INDEX else size for size in sizes)


def ir_shape(shape: Shape) -> list[int]:
    """The inverse of `shape_of`: whatever is no int becomes `?`."""
    return [size if isinstance(size, int) else DYNAMIC_INDEX for size in shape]


def is_one(size: Dim) -> bool:
    return isinstance(size, int) and size == 1


class Sizes:
    """Decides what can be decided now, and lets the rest pass."""

    def begin(self, op: Operation) -> None:
        """Told of each op of a function, before its rule runs."""

    def equal(self, a: Dim, b: Dim) -> Any:
        return UNKNOWN if a is UNKNOWN or b is UNKNOWN else a == b

    def select(self, condition: Any, a: Dim, b: Dim) -> Dim:
        return UNKNOWN if condition is UNKNOWN else a if condition else b

    def require(self, condition: Any, message: str, *sizes: Dim) -> None:
        """The message has a `{}` for each of the sizes."""
        if condition is False:
            raise ShapewiseError(message.format(*sizes))

    def same(self, what: str, **named: Dim) -> Dim:
        """The size that all the named operands must agree on."""
        (first, size), *others = named.items()
        for name, other in others:
            self.require(
                self.equal(size, other), f"{what} differ: {first} has {{}}, {name} has {{}}", size, other
            )
            size = other if isinstance(other, int) and not isinstance(size, int) else size
        return size

    def broadcast(self, a: Shape, b: Shape) -> Shape:
        """NumPy's rule for two operands."""
        rank = max(len(a), len(b))
        result = []
        for x, y in zip((1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b):
            fits = self.equal(x, y) | self.equal(x, 1) | self.equal(y, 1)
            self.require(fits, "sizes {} and {} do not broadcast", x, y)
            result.append((x if y == 1 else y) if isinstance(y, int) else self.select(self.equal(x, 1), y, x))
        return tuple(result)

    def broadcasts_to(self, name: str, shape: Shape, full: Sequence[Dim]) -> None:
        self.require(len(shape) <= len(full), f"{name} has rank {len(shape)}, more than {len(full)}")
        for axis, (size, wanted) in enumerate(zip(shape, full[len(full) - len(shape) :])):
            message = f"{name} has size {{}} on axis {axis}, which does not broadcast to {{}}"
            self.require(self.equal(size, wanted) | self.equal(size, 1), message, size, wanted)
