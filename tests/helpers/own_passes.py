"""A policy whose pass changes the answer, so that a test can tell that it ran."""

from types import SimpleNamespace

from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass


class AddToMul(ModulePass):
    name = "add-to-mul"

    def apply(self, ctx, op):
        for inner in op.walk():
            if inner.attributes.get("kind") == StringAttr("add"):
                inner.attributes["kind"] = StringAttr("mul")


ADD_TO_MUL = SimpleNamespace(passes=[AddToMul()])
