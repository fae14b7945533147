"""Lowering the attention ops: gather their operands as views, and call the kernel that the plan names."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from shapewise.dialects.attention import (
    AttentionOp,
    CachedAttentionOp,
    HeadMatmulOp,
    MaskedSoftmaxOp,
)
from shapewise.dialects.base import MAX_SIZE, SwOp
from shapewise.dialects.elements import BOOL, F32
from shapewise.dialects.plan import ATTENTION_KERNELS, PRODUCT_KERNELS, Plan
from shapewise.dialects.scoring import ScoringOp
from shapewise.lowering.formats.weights import DenseWeights
from shapewise.lowering.kernels.attention.by_head import attention_by_head
from shapewise.lowering.kernels.attention.by_queries import attention_by_queries
from shapewise.lowering.kernels.attention.cache import (
    append,
    guard_cache,
    lengths_after,
    offsets_of,
    trace_beams,
)
from shapewise.lowering.kernels.attention.describe import (
    describe_attention,
    describe_cached,
    describe_head_matmul,
)
from shapewise.lowering.kernels.attention.heads import Attention, length_of
from shapewise.lowering.kernels.attention.mods import mod_of
from shapewise.lowering.kernels.attention.plans import attention_plans
from shapewise.lowering.kernels.attention.schedule import is_invariant
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.kernels.attention.unfused import Product, multiply_matrices, softmax
from shapewise.lowering.kernels.attention.work import attention_work
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.rows import describe_softmax
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.indices import Size, static

_KERNELS = {"queries": attention_by_queries, "head": attention_by_head}


def _scoring(values: Values, op: ScoringOp, causal: str, head_size: int, shape: Sequence[Size]) -> Scoring:
    b, given = values.b, {name: values[value] for name, value in op.clause_values.items()}
    if "sinks" in given:
        raise op.failure("only the reference back end takes sinks")
    numbers = {name: view.with_unit_axis(0) for name, view in given.items()}
    sides: list[Size | None] = [side if 0 <= side < MAX_SIZE else None for side in op.window]
    if window := given.get("dynamic_window"):
        reach = shape[2] + shape[3]
        sides = [
            b.clamp(b.select(side < 0, reach, side), 0, reach) for side in map(window.load_index, (0, 1))
        ]
    adds = op.mod(F32) or ("mask" in given and given["mask"].element.is_float)
    return Scoring(
        scale=numbers.get("dynamic_scale", op.scale_for(head_size)),
        softcap=numbers.get("dynamic_softcap", op.softcap),
        before=sides[0],
        after=0 if causal else sides[1],
        lower_right=causal == "lower_right",
        mask=given["mask"].broadcast(shape) if "mask" in given else None,
        score_mod=mod_of(values, op, F32, shape),
        mask_mod=mod_of(values, op, BOOL, shape),
        spelled=op.spelled,
        in_base_two=not adds and max(abs(op.scale or 0), op.softcap or 0) < 1e30,
    )


def _lengths(values: Values, kv_lengths: SSAValue | None, keys: Size) -> Callable[[Size], Size]:
    return lambda batch: length_of(values.b, values[kv_lengths] if kv_lengths else None, batch, keys)


def lower_attention(values: Values, op: AttentionOp, plan: Plan) -> None:
    q, k, v = values[op.q], values[op.k], values[op.v]
    scoring = _scoring(values, op, op.causal, static(q.shape[3]), (*q.shape[:3], k.shape[2]))
    attention = Attention(
        q, k, v, values.sink(op.result), scoring, k.shape[2], values.optional(op.kv_lengths, q.shape[:1])
    )
    _KERNELS[plan.kernel](values.b, attention, plan)


def lower_cached_attention(values: Values, op: CachedAttentionOp, plan: Plan) -> None:
    b, q = values.b, values[op.q]
    k, v = (values[cache].permuted(1, 2, 0, 3) for cache in (op.keys, op.values))
    offsets = offsets_of(values, op)
    longest, lengths = lengths_after(b, values[op.offset], q.shape[2], k.shape[2])
    append(b, offsets, plan.threads, (values[op.k], k), (values[op.v], v))
    slots = trace_beams(b, values[op.beams], offsets, longest) if op.beams else None
    scoring = _scoring(values, op, "lower_right", static(q.shape[3]), (*q.shape[:3], k.shape[2]))
    _KERNELS[plan.kernel](
        b, Attention(q, k, v, values.sink(op.result), scoring, longest, lengths, slots), plan
    )


def lower_head_matmul(values: Values, op: HeadMatmulOp, plan: Plan) -> None:
    b, left, right, out = values.b, values[op.a], values[op.b], values.define(op.result)
    _, kv_heads, keys, size = right.shape
    group, lengths = left.shape[1] // kv_heads, _lengths(values, op.kv_lengths, keys)

    def product_at(point: Sequence[Size]) -> Product:
        matrix = right[point].window((0, 0), (lengths(point[0]), size))
        heads = (point[0], point[1] * group, 0, 0)
        (rows, x), (_, results) = (rows_of(t.window(heads, (1, group, *t.shape[2:]))) for t in (left, out))
        return Product(rows, x, DenseWeights(matrix if op.transpose_b else matrix.transposed), results)

    kernel, weights = ("scores", right) if op.transpose_b else ("mix", right.transposed)
    multiply_matrices(b, kernel, plan, weights, group * left.shape[2], product_at)


def lower_masked_softmax(values: Values, op: MaskedSoftmaxOp, plan: Plan) -> None:
    scores = values[op.scores]
    scoring, lengths = (
        _scoring(values, op, op.causal, 1, scores.shape),
        _lengths(values, op.kv_lengths, scores.shape[3]),
    )
    softmax(values.b, scores, values.define(op.result), plan.threads, scoring, lengths)


def _guard_lengths(keys: str, axis: int) -> Callable[[Values, SwOp], None]:
    return lambda values, op: each_within(
        values, op, "kv_lengths", 0, values.shapes[op.named_operands[keys]][axis]
    )


ATTENTION = Family(
    kinds=(Kind.ATTENTION, Kind.CACHED_ATTENTION),
    ops={
        AttentionOp: OpRules(describe_attention, lower_attention, _guard_lengths("k", 2)),
        CachedAttentionOp: OpRules(describe_cached, lower_cached_attention, guard_cache),
        HeadMatmulOp: OpRules(describe_head_matmul, lower_head_matmul, _guard_lengths("b", 2)),
        MaskedSoftmaxOp: OpRules(describe_softmax, lower_masked_softmax, _guard_lengths("scores", 3)),
    },
    kernels=lambda problem, fused: (
        ATTENTION_KERNELS if fused or problem.op is Kind.CACHED_ATTENTION else PRODUCT_KERNELS
    ),
    plans=attention_plans,
    work=attention_work,
    is_invariant=lambda problem, target, plan: is_invariant(target, plan),
)
