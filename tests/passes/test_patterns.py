"""The tensor passes keep a program's meaning, and leave alone what only looks fusable."""

import itertools
import re

import numpy as np
import pytest

from shapewise.dialects.base import SwOp
from shapewise.dialects.errors import location_of
from shapewise.dialects.plan import Plan, PlanAttr
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import entry_function, infer_shapes
from shapewise.mlir import new_context, read_module
from shapewise.passes.decompose import DecomposePass
from shapewise.passes.groups import AttentionGroup
from shapewise.passes.pad_heads import PadHeadsPass
from shapewise.passes.raising.attention import FusePass
from shapewise.passes.raising.patterns import find_groups
from shapewise.runtime.reference import evaluate


def tensor(shape):
    return f"tensor<{''.join(f'{size}x' for size in shape)}f32>"


def spelled_out(q, k, v, mask, scores, masked, out):
    """k is [..., D, Lk]."""
    q, k, v, mask, scores, masked, out = map(tensor, (q, k, v, mask, scores, masked, out))
    return f"""func.func @main(%q: {q}, %k: {k}, %v: {v}, %mask: {mask}, %s: f32) -> {out} {{
      %dots = sw.matmul %q, %k : ({q}, {k}) -> {scores}
      %c = arith.constant 3.0 : f32
      %scaled = sw.elementwise %dots, %c {{kind = "div"}} : ({scores}, f32) -> {scores}
      %masked = sw.elementwise %scaled, %mask {{kind = "add"}} : ({scores}, {mask}) -> {masked}
      %weights = sw.softmax %masked : ({masked}) -> {masked}
      %out = sw.matmul %weights, %v : ({masked}, {v}) -> {out}
      func.return %out : {out}
    }}"""


def plan_all(module, fused):
    for op in module.walk():
        if isinstance(op, SwOp):
            op.attributes["plan"] = PlanAttr.of(Plan(fused, 1, "queries" if fused else "direct"))


def applied(module, rewrite):
    rewrite.apply(new_context(), module)
    return read_module(print_module(module))


def test_every_broadcast_is_fused_rightly_or_left_alone():
    rng, fused = np.random.default_rng(0), set()
    leading = [(), (1,), (2,), (2, 1), (1, 2), (2, 2)]
    everything = list(itertools.product(leading, repeat=4))
    chosen = [(a, b, b, c) for a in leading for b in {a, ()} for c in [(), (2,), (2, 1)]]
    for q, k, v, mask in chosen + [everything[i] for i in rng.choice(len(everything), 40)]:
        batches = [np.broadcast_shapes(*(q, k, mask, v)[:count]) for count in (2, 3, 4)]
        shapes = [(*q, 3, 5), (*k, 5, 4), (*v, 4, 6), (*mask, 1, 4)]
        module = read_module(
            spelled_out(*shapes, (*batches[0], 3, 4), (*batches[1], 3, 4), (*batches[2], 3, 6))
        )
        arrays = [rng.standard_normal(shape).astype(np.float32) for shape in [*shapes, ()]]
        (expected,) = evaluate(entry_function(module), arrays)
        plan_all(module, fused=True)
        for rewrite in (FusePass(), PadHeadsPass(4), DecomposePass()):
            module = applied(module, rewrite)
            np.testing.assert_allclose(evaluate(entry_function(module), arrays)[0], expected, atol=1e-5)
            if any(op.name == "sw.attention" for op in module.walk()):
                fused.add((q, k, v, mask))
                plan_all(module, fused=False)
    assert {(batch, batch, batch, ()) for batch in leading} <= fused
    assert {((2,), (), (), (2,)), ((2, 2), (2, 2), (2, 2), (2,)), ((2,), (2,), (2,), (2,))} <= fused


PLAIN = spelled_out((3, 5), (5, 4), (4, 6), (4,), (3, 4), (3, 4), (3, 6))
SECOND_USER = "%also = sw.softmax {} : (tensor<3x4xf32>) -> tensor<3x4xf32>\n func.return"


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ("func.return", SECOND_USER.format("%weights"), "the softmax has a second user"),
        ("func.return", SECOND_USER.format("%scaled"), "the scores have a second user"),
        ("%dots, %c", "%dots, %s", "the scale is not a constant"),
        ("3.0", "0.0", "not divided by a nonzero number"),
        ('"div"', '"add"', "a scalar is added"),
        ('"add"', '"sub"', "subtraction"),
        ('"add"', '"mul"', "the scale is not a constant"),
    ],
)
def test_a_near_miss_says_why(old, new, why):
    groups, misses = find_groups(entry_function(read_module(PLAIN.replace(old, new))))
    assert not groups
    ((op, reason),) = misses.items()
    assert location_of(op).startswith("<text>:2:")
    assert why in reason


@pytest.mark.parametrize(
    ("batch", "keys", "broadcasting", "why"),
    [
        ("?", 4, [(2, 3, 5), (1, 5, 4), (2, 4, 6), (4,)], "batch"),
        (2, "?", [(2, 3, 5), (2, 5, 1), (2, 4, 6), (4,)], "mask"),
    ],
)
def test_a_dynamic_size_fuses_only_when_the_call_shows_that_it_does_not_broadcast(
    batch, keys, broadcasting, why
):
    scores = (batch, 3, keys)
    text = spelled_out(
        (batch, 3, 5), (batch, 5, keys), (batch, keys, 6), (keys,), scores, scores, (batch, 3, 6)
    )
    function = entry_function(read_module(text))
    for shapes in (None, infer_shapes(function, [*broadcasting, ()])):
        groups, misses = find_groups(function, shapes)
        assert not groups
        assert re.search(f"{why}.*broadcast|broadcast.*{why}", *misses.values())
    groups, misses = find_groups(
        function, infer_shapes(function, [(2, 3, 5), (2, 5, 4), (2, 4, 6), (4,), ()])
    )
    assert [type(group) for group in groups] == [AttentionGroup]
    assert not misses


def test_new_ops_keep_their_source_line():
    module = read_module(PLAIN)
    for fused, rewrite in ((True, FusePass()), (False, PadHeadsPass(4)), (False, DecomposePass())):
        plan_all(module, fused)
        rewrite.apply(new_context(), module)
    ops = [op for op in module.walk() if isinstance(op, SwOp)]
    assert "sw.masked_softmax" in [op.name for op in ops]
    assert {location_of(op).split(":")[1] for op in ops} == {"2"}
