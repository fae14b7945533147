"""What a subject runs under a policy: its steps in order, with their kernels and their lines.

`explain`, `--profile` and `report` all show this. It is read from the IR that a call lowers.
"""

import linecache
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePath

import numpy as np
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Operation

from shapewise.dialects.attention import CachedAttentionOp
from shapewise.dialects.calls import callee_of
from shapewise.dialects.errors import location_of
from shapewise.dialects.fusion import FusionOp, plan_for
from shapewise.dialects.plan import STREAM
from shapewise.dialects.signature import arguments_of, entry_function, infer_shapes, tensor_functions
from shapewise.lab.compiled import Compiled
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.llvm.shared import Shared
from shapewise.machine.target import target_of
from shapewise.passes.decisions import Decisions, listening
from shapewise.passes.fuse_kernels import FusionDecision, Partition
from shapewise.passes.fusing.dataflow import is_kernel
from shapewise.passes.fusing.graph import op_name
from shapewise.passes.fusing.pricing import Price, Pricing
from shapewise.passes.plan import Decision
from shapewise.passes.widen_indices import Widening
from shapewise.runtime.calls.variants import lowered, tiled, with_callees

_LABEL = "step"
_OPS_SHOWN = 6
_LEAST_REPEATED = 4  # fewer ops, as in x * x * x, are no layers


@dataclass(eq=False)
class Step:
    """An op or a fusion. It runs as one kernel, and sometimes as helpers too, such as one that packs."""

    op: Operation | None
    """None in IR that is already loops."""
    place: str
    runs: int = 1
    """How often its function is called."""
    price: Price | None = None
    """Of one run."""
    kernels: Counter[str] = field(default_factory=Counter)
    """The names of those that it starts, in all its runs."""
    widened: list[Widening] = field(default_factory=list)

    @property
    def members(self) -> Sequence[Operation]:
        return self.op.members if isinstance(self.op, FusionOp) else [self.op] if self.op else []

    @property
    def ops(self) -> str:
        return listed([op for op in self.members if is_kernel(op)]) or "a copy"


class Outline:
    def __init__(self, compiled: Compiled) -> None:
        self.compiled, self.subject = compiled, compiled.subject
        self.module, self.decisions = compiled.specialize()
        self.target = target_of(self.module, compiled.threads)
        latest = {decision.op: decision for decision in self.decisions.of(Decision)}
        # A stream's one plan stands for all its ops.
        self.plans = [d for op, d in latest.items() if plan_for(op.parent_op(), STREAM) in (None, op.plan)]
        # That a call fuses with nothing is not worth saying for each layer.
        fusions = self.decisions.of(FusionDecision)
        self.fusions = [f for f in fusions if not any(isinstance(op, CallOp) for op in f.members)]
        self.names = _lasting_names(self.decisions.of(Partition))
        self.calls = count_calls(entry_function(self.module)) if tensor_functions(self.module) else {}
        self.peak_bytes = peak_bytes(self.module, self.decisions)
        steps = self._priced_steps()

        # Ops may share a line, so in a copy each step gets a location by which its kernels are known.
        self.loops, self._by_label = self.module.clone(), dict[str, Step]()
        copies = dict(zip(self.module.walk(), self.loops.walk()))
        for number, (op, step) in enumerate(steps.items()):
            for inner in copies[op].walk():
                inner.location = FileLineColLoc(StringAttr(_LABEL), IntAttr(number), IntAttr(0))
            self._by_label[location_of(copies[op])] = step
        with listening() as heard:
            launches = Shared(lowered(tiled(self.loops, compiled.policy)), self.target).manifest.kernels
        for name, label in launches:
            self.step_at(label).kernels[name] += 1
        for widening in heard.of(Widening):
            step = self.step_at(widening.location)
            step.widened.append(widening._replace(location=location_of(step.op) if step.op else step.place))
        self.steps = list(dict.fromkeys(self.step_at(label) for _, label in launches))
        """In the order in which they first run."""
        self.step_of = {member: step for step in steps.values() for member in step.members}
        self.ops_named: dict[str, list[Operation]] = {}
        """An op that runs, with its copies."""
        for op in filter(self.names.__contains__, self.step_of):
            self.ops_named.setdefault(self.names[op], []).append(op)

    def _priced_steps(self) -> dict[Operation, Step]:
        steps, entry = {}, entry_function(self.module)
        given = [a.shape if a.panels else x.shape for a, x in zip(arguments_of(entry), self.compiled.layouts)]
        shapes = infer_shapes(entry, given) if self.calls else {}
        for function, runs in self.calls.items():
            pricing = Pricing(function, shapes, self.target, None)
            for op in function.body.block.ops:
                steps[op] = step = Step(op, self.place_of(op), runs)
                if type(op) in RULES or isinstance(op, FusionOp):
                    step.price = pricing.price([op], op.results)
                for member in step.members:
                    if step.price and self.subject.cached_tokens and isinstance(member, CachedAttentionOp):
                        # It was planned for half a cache, but here it is known how much is filled.
                        filled = self.subject.cached_tokens / pricing.problem_of(member).sizes["keys"]
                        moved, flops, seconds = (filled * amount for amount in step.price[:3])
                        step.price = Price(round(moved), round(flops), seconds)
        return steps

    def step_at(self, label: str) -> Step:
        return self._by_label.setdefault(label, Step(None, label))

    @property
    def kernel_count(self) -> int:
        return sum(step.kernels.total() for step in self.steps)

    @property
    def estimate(self) -> float:
        return sum(step.runs * step.price.seconds for step in self.steps if step.price)

    def runs_of(self, op: Operation) -> int:
        return self.step_of[op].runs if op in self.step_of else 1

    def place_of(self, op: Operation) -> str:
        """Its location. In a helper that has several callers, the line that tells them apart follows."""
        caller = self.subject.callers.get(id(op.location))
        return f"{location_of(op)} from {caller}" if caller else location_of(op)

    def source_of(self, place: str) -> str:
        """The line of IR or Python at the end of a place."""
        file, line, _ = (place.rpartition(" from ")[2] or "::").rsplit(":", 2)
        if self.subject.text and file == self.subject.text[1]:
            return "".join(_lines(self.subject.text[0])[int(line) - 1 : int(line)]).strip()
        linecache.checkcache(file)
        return linecache.getline(file, int(line)).strip() if file.endswith(".py") else ""

    def _line_of(self, place: str) -> str:
        """The same in equal layers. In ONNX, their names differ only in a number."""
        return place if self.source_of(place) else re.sub(r"\d+", "", place)

    def alike_steps(self) -> list[list[Step]]:
        """The same step of equal layers counts as one."""
        alike: dict[object, list[Step]] = {}
        for step in self.steps:
            key = *step.kernels, self._line_of(step.place), step.price and step.price[:2]
            alike.setdefault(key, []).append(step)
        return list(alike.values())

    @cached_property
    def _first_equals(self) -> dict[object, str]:
        firsts: dict[object, str] = {}
        for partition in self.decisions.of(Partition):
            ops = partition.graph.grouping.flow.ops
            looks = [(op_name(op), self._line_of(self.place_of(op)), *op.result_types) for op in ops]
            firsts |= {self.names[op]: self.names[ops[at]] for op, at in zip(ops, _first_repeats(looks))}
        return firsts

    def likeness(self, op: Operation) -> str:
        """What an op shares with its equals in other layers, and with no other op."""
        return self._first_equals.get(self.names.get(op)) or f"{op.name} {self._line_of(self.place_of(op))}"

    def is_one_kernel(self, names: Iterable[str]) -> bool:
        holders = ({self.step_of[op] for op in self.ops_named.get(name, ())} for name in names)
        return bool(set.intersection(*holders))

    def ops_for(self, other: "Outline", ops: Sequence[Operation]) -> list[Operation]:
        """What runs here for those ops of an outline: they and their copies, or else what they became."""
        if same := [own for op in ops for own in self.ops_named.get(other.names.get(op, ""), ())]:
            return same
        places = set(map(location_of, ops))
        return [op for copies in self.ops_named.values() for op in copies if location_of(op) in places]


def _first_repeats(looks: Sequence[Hashable]) -> list[int]:
    """For each place, the first that it repeats. In `x a b a c a b a c y`, they are `0 1 2 3 4 1 2 3 4 9`."""
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(look, len(numbers)) for look in looks])
    periods = {int(gap) for kind in set(kinds) for gap in np.diff(np.flatnonzero(kinds == kind))}
    firsts = list(range(len(looks)))
    for period in sorted(periods):
        repeats = period + np.flatnonzero(kinds[period:] == kinds[:-period])
        for stretch in np.split(repeats, 1 + np.flatnonzero(np.diff(repeats) > 1)):
            for at in stretch if len(stretch) >= max(period, _LEAST_REPEATED) else ():
                firsts[at] = min(firsts[at], firsts[at - period])
    return firsts


def listed(ops: Sequence[Operation]) -> str:
    names = [op_name(op, "reduce_") for op in ops]
    if len(names) > _OPS_SHOWN:
        return f"{', '.join(names[: _OPS_SHOWN - 1])} and {len(names) - _OPS_SHOWN + 1} more"
    return ", ".join(names)


def short_place(place: str) -> str:
    """Python files go by their own names, since they may lie deep in a package."""
    return " from ".join(PurePath(part).name if ".py:" in part else part for part in place.split(" from "))


@cache
def _lines(text: str) -> list[str]:
    return text.split("\n")


def count_calls(entry: FuncOp) -> dict[FuncOp, int]:
    counts = Counter([entry])
    for function in reversed(with_callees(entry)):
        for op in function.body.block.ops:
            if isinstance(op, CallOp):
                counts[callee_of(op)] += counts[function]
    return dict(counts)


def peak_bytes(module: ModuleOp, decisions: Decisions) -> int:
    """The most that the temporaries hold at once. A callee's lie on top of all its caller's."""
    if not tensor_functions(module):
        return 0
    peaks = {each.function: each.graph.peak_bytes for each in decisions.of(Partition)}
    for function in with_callees(entry := entry_function(module)):
        callees = [callee_of(op) for op in function.body.block.ops if isinstance(op, CallOp)]
        peaks[function] = peaks.get(function, 0) + max(map(peaks.__getitem__, callees), default=0)
    return peaks[entry]


def _lasting_names(partitions: Sequence[Partition]) -> dict[Operation, str]:
    """A name for each op that is the same under every policy, and for each copy of it."""
    names, seen = {}, Counter[str]()
    for partition in partitions:
        for op in partition.graph.grouping.flow.ops:
            seen[name := f"{op_name(op)} {location_of(op)}"] += 1
            names[op] = f"{name} {seen[name]}"
        for kernel, op in zip(partition.graph.kernels, filter(is_kernel, partition.function.body.block.ops)):
            if len(kernel.members) > 1 and isinstance(op, FusionOp):
                names |= {new: names[old] for old, new in zip(kernel.members, op.members) if old in names}
    return names
