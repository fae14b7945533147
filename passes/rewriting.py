"""Replacing an op by new ones that keep its place in the source, its name and its plan."""

from dataclasses import dataclass
from typing import Any

from xdsl.dialects.builtin import NoneAttr, TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.pattern_rewriter import (
    GreedyRewritePatternApplier,
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
)
from xdsl.rewriter import InsertPoint

from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import Element
from shapewise.dialects.glue import SliceOp
from shapewise.dialects.panels import Panels, PanelsAttr
from shapewise.dialects.sizes import Shape, ir_shape


def tensor(shape: Shape, element: Element, panels: Panels | None = None) -> Attribute:
    return TensorType(element.type, ir_shape(shape), PanelsAttr.of(panels) if panels else NoneAttr())


def apply_once(function: FuncOp, *patterns: RewritePattern) -> None:
    """One sweep from the end, so that no op's operands are replaced before its turn. Dead ops go too."""
    applier = GreedyRewritePatternApplier(list(patterns))
    PatternRewriteWalker(applier, apply_recursively=False, walk_reverse=True).rewrite_region(function.body)


@dataclass(frozen=True)
class Rewrite:
    """Builds ops just before `old`, at the source location of `origin` or else of `old`."""

    old: SwOp
    rewriter: PatternRewriter
    origin: Operation | None = None

    def add(self, kind: type[SwOp], result_type: Attribute, *operands: SSAValue, **named: Any) -> SSAValue:
        op = kind.make(result_type, *operands, **named)
        op.location = (self.origin or self.old).location
        self.rewriter.insert(op, InsertPoint.before(self.old))
        op.output.name_hint = None
        return op.output

    def add_planned(
        self, kind: type[SwOp], result_type: Attribute, *operands: SSAValue, **named: Any
    ) -> SSAValue:
        """Add an op that takes over the old one's plan and reason."""
        decision = {"plan": self.old.pinned, "reason": self.old.reason or None}
        return self.add(kind, result_type, *operands, **(named | decision))

    def finish(self, value: SSAValue) -> None:
        """Let `value` stand for the old op's result, and erase that op."""
        if value.type != self.old.output.type:
            # The old type has a ? where the size is known. A slice of everything forgets it again.
            value = self.add(SliceOp, self.old.output.type, value)
        value.name_hint = self.old.output.name_hint
        self.rewriter.replace(self.old, [], [value])
