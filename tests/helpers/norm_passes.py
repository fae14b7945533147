"""Passes for `--load`, which change a program's norms."""

from dataclasses import dataclass

from xdsl.passes import ModulePass


def users(value, kind):
    return [use.operation for use in value.uses if getattr(use.operation, "kind", "") == kind]


@dataclass(frozen=True)
class DropNorms(ModulePass):
    """The rows are no longer divided by their root mean square. `only` picks one norm."""

    name = "drop-norms"
    only: int = -1

    def apply(self, ctx, module):
        roots = [op for op in module.walk() if op.name == "sw.elementwise" and op.kind == "sqrt"]
        for root in roots if self.only < 0 else [roots[self.only]]:
            (inverse,) = users(root.results[0], "div")
            for scaled in users(inverse.results[0], "mul"):
                scaled.results[0].replace_all_uses_with(scaled.operands[0])
