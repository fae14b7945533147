"""xDSL's canonicalize, as the pipeline runs it."""

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.transforms.canonicalize import CanonicalizePass

from shapewise.dialects import canonicalization  # noqa: F401
from shapewise.dialects.signature import tensor_functions


class CanonicalizeTensorsPass(CanonicalizePass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if tensor_functions(op):
            super().apply(ctx, op)
