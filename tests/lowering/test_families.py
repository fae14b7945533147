"""Whatever part of an op is left out, a test here names it."""

import numpy as np
import pytest
from counting import multiply_adds
from front_door import one_op
from support import values

from shapewise.dialects import simd
from shapewise.dialects.base import SwOp
from shapewise.dialects.glue import AssertOp, ConcatOp, GatherOp, IotaOp, LayoutOp
from shapewise.dialects.pointwise import FUNCTIONS, CumsumOp
from shapewise.dialects.products import PackOp, QuantizeOp
from shapewise.dialects.scan import ScanOp
from shapewise.dialects.signature import entry_function, symbolic_shapes
from shapewise.dialects.sw import SW
from shapewise.lowering.fusion.anatomy import Anatomy
from shapewise.lowering.fusion.nodes import Nodes
from shapewise.lowering.fusion.work import WorkCounter
from shapewise.lowering.kernels.families import FAMILIES, RULES
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.loops.pointwise import KINDS
from shapewise.machine.target import find_target
from shapewise.mlir import read_module
from shapewise.runtime.reference import glue
from shapewise.runtime.reference.evaluator import MEANINGS

NO_KERNELS = LayoutOp | PackOp | CumsumOp  # the last becomes a scan
COMPUTING = [op for op in SW.operations if issubclass(op, SwOp) and not issubclass(op, NO_KERNELS)]


@pytest.mark.parametrize("op", COMPUTING, ids=lambda op: op.name)
def test_an_op_has_all_its_parts(op):
    for rule in ("check_types", "leaving" if op is ScanOp else "infer_shape"):
        assert getattr(op, rule) is not getattr(SwOp, rule, None), f"{op.name} has no {rule}"
    assert op in RULES, f"{op.name} is in no family's `ops`: give it OpRules in lowering/kernels/"
    only_moves = op in (AssertOp, ConcatOp, GatherOp, IotaOp, QuantizeOp)
    assert only_moves or op in (*MEANINGS, ScanOp), (
        f"{op.name} has no meaning in runtime/reference/evaluator.py"
    )


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_pointwise_function_has_all_its_parts(kind):
    assert kind in KINDS, f"{kind} has no vector code in lowering/loops/pointwise.py"
    assert kind in glue._FUNCTIONS, f"{kind} has no meaning in runtime/reference/glue.py"


def test_each_kind_of_problem_has_one_family():
    assert sorted(kind for family in FAMILIES for kind in family.kinds) == sorted({*Kind} - {Kind.CUMSUM})


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("shape", [(3, 21), (1, 9000), (700, 5)])
def test_the_model_counts_what_a_row_kernel_multiplies(target, shape):
    whole = f"{shape[0]}x{shape[1]}xf32"
    text = one_op("elementwise", whole, 'kind = "mul"', a=whole, b=f"{shape[0]}x1xf32")
    function, machine = entry_function(read_module(text)), find_target(target)
    nodes = Nodes(function).of([function.body.block.first_op])
    (work,) = WorkCounter(
        Anatomy(nodes, nodes, machine.lanes), symbolic_shapes(function), {}, machine
    ).launches()
    executed = multiply_adds(text, target, simd.MulOp, a=values(shape), b=np.ones((shape[0], 1), np.float32))
    # The last task of a long row is short, and the count takes all to be alike.
    assert executed == pytest.approx(work.counts["pointwise"] * machine.lanes, rel=0.01)
