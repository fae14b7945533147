"""A product's cost and its code follow one schedule, and plans change a row's bits only where they may."""

import numpy as np
import pytest
from counting import decision_for, modelled_multiply_adds, multiply_adds
from front_door import one_op
from support import plan, run_checked, values

import shapewise as sw
from shapewise.dialects import simd
from shapewise.lowering.kernels.families import family_for
from shapewise.machine.target import find_target


def product(weights, n, k, attributes="", rows="?"):
    """The text of a product, and its operands besides x. `weights` is a layout of floats, or a type."""
    x, out = f"{rows}x{k}xf32", f"{rows}x{n}xf32"
    if weights == "along_n":
        return one_op("matmul", out, attributes, x=x, w=f"{k}x{n}xf32"), {"w": values((k, n))}
    if weights in ("along_k", "packed"):
        attributes = ", ".join(filter(None, ["transpose_b", attributes]))
        text = one_op("matmul", out, attributes, x=x, w=f"{n}x{k}xf32")
        constant = text.replace(f"%w: tensor<{n}x{k}xf32>", f"%w: tensor<{n}x{k}xf32> {{sw.constant}}")
        return constant if weights == "packed" else text, {"w": values((n, k))}
    element, _, activations = weights.partition("-")
    options = ["group_size = 32", activations and f'activations = "{activations}"', attributes]
    groups = -(-k // 32)
    text = one_op(
        "qmatmul",
        out,
        ", ".join(filter(None, options)),
        x=x,
        w=f"{n}x{k}x{element}",
        scales=f"{n}x{groups}xf32",
    )
    return text, {"w": values((n, k), element), "scales": values((n, groups), seed=1)}


def pinned(candidate):
    fields = candidate.as_dict()
    return plan(fields.pop("kernel"), **fields)


@pytest.mark.parametrize(
    ("weights", "target", "m", "kernel", "tiles"),
    [
        ("packed", "avx2", 21, "blocked", (6, 12, 32)),
        ("packed", "avx512", 17, "blocked", (64, 48, 64)),
        ("packed", "avx2", 1, "direct", (1, 1, 64)),
        ("along_k", "avx2", 5, "direct", (3, 32, 32)),
        ("along_k", "x86-64", 7, "blocked", (6, 48, 64)),
        ("along_n", "neon", 2, "direct", (2, 2, 64)),
        ("i8", "x86-64", 9, "blocked", (6, 48, 64)),
        ("i8", "avx2", 7, "direct", (4, 32, 32)),
        ("i8", "avx2", 15, "direct", (6, 48, 64)),
        ("i8-int8", "avx512", 3, "direct", (3, 3, 64)),
    ],
)
def test_the_model_counts_the_multiply_adds_that_run(weights, target, m, kernel, tiles):
    n, k = 70, 45
    attribute = plan(kernel, **dict(zip(("tile_rows", "block_rows", "block_columns"), tiles)))
    decision = decision_for(product(weights, n, k, attribute, rows=m)[0], target)
    modelled = modelled_multiply_adds(decision.problem, decision.chosen, target)
    text, operands = product(weights, n, k, attribute)
    op = simd.DotOp if weights.endswith("int8") else simd.FmaOp
    executed = multiply_adds(text, target, op, x=values((m, k)), **operands)
    if op is simd.DotOp:
        executed *= 4  # bytes a lane
    # Scales take one more for each sum over 32 inputs or, in the blocked kernel, for each padded weight.
    scalings = 0 if weights != "i8" else modelled / 32 if kernel == "direct" else 72 * 64
    assert executed == modelled + scalings > m * n * k


def test_the_model_counts_the_multiply_adds_of_experts():
    attribute = plan("adaptive", tile_rows=6, block_rows=48, block_columns=32)
    for rows in (1, 3, 9):
        texts = [
            one_op(
                "grouped_matmul",
                f"{m}x40xf32",
                attribute,
                x=f"{m}x8xf32",
                w="2x40x8xf32",
                group_ids=f"{m}xi64",
            )
            for m in (2 * rows, "?")
        ]
        decision, ids = decision_for(texts[0]), np.arange(2 * rows) % 2
        executed = multiply_adds(texts[1], x=values((2 * rows, 8)), w=values((2, 40, 8)), group_ids=ids)
        assert executed == modelled_multiply_adds(decision.problem, decision.chosen)


@pytest.mark.parametrize("target", ["avx2", "avx512", "x86-64", "neon-nodot"])
@pytest.mark.parametrize("policy", ["default", "fused", "invariant"])
def test_int8_activations_are_planned_at_every_size(target, policy):
    for m in (1, 4, 32, 33, 2048):
        for weights, size in (("i8-int8", 64), ("i4-int8", 1024)):
            chosen = decision_for(product(weights, size, size, rows=m)[0], target, policy=policy).chosen
            assert (chosen.fused, chosen.kernel) == (True, "direct")


def test_a_row_with_int8_activations_does_not_move_with_the_batch():
    """microsoft/onnxruntime #10111"""
    text, operands = product("i8-int8", 64, 64)
    program, x = sw.compile(text, constants=operands), values((40, 64))
    exact = sw.compile(text, "numpy", policy="unfused")(x[:1], **operands)
    assert not np.allclose(program(x[:1]), exact, rtol=1e-4)
    for m in (4, 40):
        np.testing.assert_array_equal(program(x[:m])[0], program(x[:1])[0])


def first_rows(weights, n, k, sizes, every_plan):
    """Row 0 under the cheapest invariant plan at each size, or under all of them."""
    x = values((max(sizes), k), seed=2)
    for m in sizes:
        decision = decision_for(product(weights, n, k, rows=m)[0], "host", threads=2)
        problem, threads = decision.problem, 1 + m % 2
        plans = [
            c for c in decision.candidates if family_for(problem).is_invariant(problem, find_target(), c)
        ]
        plans = [c for c in plans if c.threads == threads]
        assert plans
        for candidate in plans if every_plan else plans[:1]:
            text, operands = product(weights, n, k, pinned(candidate))
            yield run_checked(sw.compile(text), {"x": x[:m], **operands})["result0"][0].tobytes()


WEIGHTS = ["packed", "along_k", "along_n", "i8", "i4", "i8-int8", "i4-int8"]


@pytest.mark.parametrize("weights", WEIGHTS)
def test_invariant_plans_give_a_row_the_same_bits(weights):
    assert len(set(first_rows(weights, 70, 600, (1, 50), every_plan=False))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("weights", WEIGHTS)
def test_every_invariant_plan_gives_a_long_row_the_same_bits(weights):
    assert len(set(first_rows(weights, 40, 17000, (1, 2, 7, 151), every_plan=True))) == 1


@pytest.mark.parametrize("weights", ["f32", "i8"])
def test_invariant_plans_give_an_experts_row_the_same_bits(weights):
    scales = {"scales": "2x3x5xf32"} if weights == "i8" else {}
    attributes = "block_shape = array<i64: 16, 64>" * bool(scales)
    text = one_op(
        "grouped_matmul",
        "?x40xf32",
        attributes,
        x="?x300xf32",
        w=f"2x40x300x{weights}",
        **scales,
        group_ids="?xi64",
    )
    constants = {"w": values((2, 40, 300), weights)} | {name: values((2, 3, 5)) for name in scales}
    program, x = sw.compile(text, policy="invariant", constants=constants), values((90, 300))
    assert len({program(x[:m], np.zeros(m, np.int64))[0].tobytes() for m in (1, 90)}) == 1
