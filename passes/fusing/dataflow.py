"""Which ops of a function need which, with the views between them looked through."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import pairwise

from xdsl.dialects.builtin import MemRefType
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation, SSAValue

from shapewise.dialects.constants import is_constant
from shapewise.dialects.errors import location_of
from shapewise.dialects.fusion import FusionOp
from shapewise.dialects.glue import ReshapeOp
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.reuse import inputs_of


def is_kernel(op: object) -> bool:
    return type(op) in RULES or isinstance(op, FusionOp | CallOp)


def _before_reshapes(value: SSAValue) -> SSAValue:
    return _before_reshapes(value.owner.source) if isinstance(value.owner, ReshapeOp) else value


class Dataflow:
    def __init__(self, function: FuncOp) -> None:
        self.function = function
        *body, end = function.body.block.ops
        self.number = {op: number for number, op in enumerate(body)}
        self.ops = [op for op in body if is_kernel(op)]
        self._behind: dict[SSAValue, list[SSAValue]] = {}
        for op in body:
            if not is_kernel(op):
                self._behind[op.results[0]] = self.origins(op.operands)
        self.reads = {op: self.origins(inputs_of(op)) for op in self.ops}
        """The arguments, and the results of other ops, that each one needs."""
        self.users: dict[SSAValue, list[Operation]] = defaultdict(list)
        for op in self.ops:
            for value in self.reads[op]:
                self.users[value].append(op)
        self.returned = set(self.origins(end.operands))
        self.results = set(map(_before_reshapes, end.operands))
        """What is written straight into the caller's arrays. Any other view is copied there at the end."""
        on_caches = [op for op in self.ops if any(isinstance(v.type, MemRefType) for v in inputs_of(op))]
        self.next_on_a_cache = dict(pairwise(on_caches))
        seen: Counter[str] = Counter()
        self._names = {}
        for op in self.ops:
            name = f"{op.name} {op.attributes.get('kind')} {location_of(op).split(':')[-2:]}"
            seen[name] += 1
            self._names[op] = f"{name} {seen[name]}"

    def origins(self, values: Iterable[SSAValue]) -> list[SSAValue]:
        return list(dict.fromkeys(origin for value in values for origin in self._behind.get(value, [value])))

    def in_order(self, ops: Iterable[Operation]) -> tuple[Operation, ...]:
        return tuple(sorted(ops, key=self.number.__getitem__))

    def members(self, ops: Iterable[Operation]) -> tuple[Operation, ...]:
        """The ops, and the views that stand between them."""
        inside = set(ops)
        found, pending = set(inside), list(inside)
        while pending:
            for value in pending.pop().operands:
                view = value.owner
                is_between = any(origin.owner in inside for origin in self._behind.get(value, ()))
                if is_between and isinstance(view, Operation) and view not in found and not is_constant(view):
                    found.add(view)
                    pending.append(view)
        return self.in_order(found)

    def name_of(self, ops: Iterable[Operation]) -> str:
        """The same in every run, and whatever the plans of other ops."""
        text = " ".join([self.function.sym_name.data, *map(self._names.__getitem__, ops)])
        return hashlib.sha256(text.encode()).hexdigest()[:10]
