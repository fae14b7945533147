"""Lowering the attention ops: gather their operands as views, and call the kernel that the plan names."""

from collections.abc import Callable, Sequence

from xdsl.ir import SSAValue

from shapewise.dialects.attention import (
    AttentionOp,
    CachedAttentionOp,
    HeadMatmulOp,
    MaskedSoftmaxOp,
    ScoringOp,
)
from shapewise.dialects.base import MAX_SIZE, SwOp
from shapewise.dialects.elements import BOOL, F32, I64, element_of
from shapewise.dialects.plan import ATTENTION_KERNELS, PRODUCT_KERNELS, Plan
from shapewise.lowering.formats.weights import DenseWeights
from shapewise.lowering.kernels.attention.by_head import attention_by_head
from shapewise.lowering.kernels.attention.by_queries import attention_by_queries
from shapewise.lowering.kernels.attention.describe import (
    describe_attention,
    describe_cached,
    describe_head_matmul,
)
from shapewise.lowering.kernels.attention.heads import Attention
from shapewise.lowering.kernels.attention.plans import attention_plans
from shapewise.lowering.kernels.attention.scoring import Scoring
from shapewise.lowering.kernels.attention.work import attention_work
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.product.frame import Product, into_rows, multiply_matrices
from shapewise.lowering.kernels.rows.describe import describe_softmax
from shapewise.lowering.kernels.rows.softmax import softmax
from shapewise.lowering.kernels.values import Values, rows_of
from shapewise.lowering.loops.buffers import temporary
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.indices import Size, static
from shapewise.lowering.loops.staging import vectors
from shapewise.lowering.loops.views import View

_KERNELS = {"queries": attention_by_queries, "head": attention_by_head}


def _scoring(op: ScoringOp, causal: str, head_size: int, mask: SSAValue | None) -> Scoring:
    before, after = (side if 0 <= side < MAX_SIZE else None for side in op.window)
    is_boolean = mask is not None and element_of(mask) is BOOL
    return Scoring(
        scale=op.scale_for(head_size),
        softcap=op.softcap,
        before=before,
        after=0 if causal else after,
        lower_right=causal == "lower_right",
        mask_is_boolean=is_boolean,
        in_base_two=(mask is None or is_boolean) and max(abs(op.scale or 0), op.softcap or 0) < 1e30,
    )


def _lengths(values: Values, kv_lengths: SSAValue | None, keys: Size) -> Callable[[Size], Size]:
    if kv_lengths is None:
        return lambda batch: keys
    lengths = values[kv_lengths]
    # The guard has checked the length; the clamp lets range analysis know.
    return lambda batch: values.b.clamp(lengths.load_index(batch), 0, keys)


def lower_attention(values: Values, op: AttentionOp, plan: Plan) -> None:
    q, k, v = values[op.q], values[op.k], values[op.v]
    mask = values.optional(op.mask, (*q.shape[:3], k.shape[2]))
    scoring = _scoring(op, op.causal, static(q.shape[3]), op.mask)
    lengths = _lengths(values, op.kv_lengths, k.shape[2])
    _KERNELS[plan.kernel](
        values.b, Attention(q, k, v, values.define(op.result), mask, scoring, lengths), plan
    )


def lower_cached_attention(values: Values, op: CachedAttentionOp, plan: Plan) -> None:
    b, q = values.b, values[op.q]
    keys, cached_values = (values[cache].permuted(1, 2, 0, 3) for cache in (op.keys, op.values))
    offset = b.clamp(values[op.offset].with_unit_axis(0).load_index(0), 0, keys.shape[2])
    length = offset + q.shape[2]
    with b.parallel("append", values[op.k].shape[:3], 1, 1) as (batch, head, i):
        for new, cache in ((values[op.k], keys), (values[op.v], cached_values)):
            for at, count in vectors(b, new.shape[3]):
                lanes = new[batch, head, i].raw(at, count)
                lanes = lanes if new.element is cache.element else lanes.to(F32)
                cache[batch, head, offset + i].store(at, lanes, count)
    slots = _trace_beams(b, values[op.beams], offset, length) if op.beams else None
    mask = values.optional(op.mask, (*q.shape[:3], length))
    scoring = _scoring(op, "lower_right", static(q.shape[3]), op.mask)
    keys = keys.window((), (*keys.shape[:2], length, keys.shape[3]))
    attention = Attention(
        q, keys, cached_values, values.define(op.result), mask, scoring, lambda batch: length, slots
    )
    _KERNELS[plan.kernel](b, attention, plan)


def _trace_beams(b: Builder, beams: View, offset: Size, length: Size) -> View:
    """For each batch row and position, the slot that holds its key."""
    positions, batch = beams.shape
    slots = temporary(b, (batch, positions + 1), I64)
    with b.parallel("trace beams", (batch,), 1, 1) as (row,):
        with b.loop(offset, length + 1) as position:
            slots[row].store_index(position, row)
        with b.loop(0, offset) as back:
            position = offset - 1 - back
            slots[row].store_index(position, beams[position].load_index(slots[row].load_index(position + 1)))
    return slots


def lower_head_matmul(values: Values, op: HeadMatmulOp, plan: Plan) -> None:
    b, left, right, out = values.b, values[op.a], values[op.b], values.define(op.result)
    _, kv_heads, keys, size = right.shape
    group, lengths = left.shape[1] // kv_heads, _lengths(values, op.kv_lengths, keys)

    def product_at(point: Sequence[Size]) -> Product:
        matrix = right[point].window((0, 0), (lengths(point[0]), size))
        heads = (point[0], point[1] * group, 0, 0)
        (rows, x), (_, results) = (rows_of(t.window(heads, (1, group, *t.shape[2:]))) for t in (left, out))
        return Product(
            rows, x, [DenseWeights(matrix if op.transpose_b else matrix.transposed)], into_rows(results)
        )

    kernel, weights = ("scores", right) if op.transpose_b else ("mix", right.transposed)
    multiply_matrices(b, kernel, plan, weights, group * left.shape[2], product_at)


def lower_masked_softmax(values: Values, op: MaskedSoftmaxOp, plan: Plan) -> None:
    scores = values[op.scores]
    mask, lengths = values.optional(op.mask, scores.shape), _lengths(values, op.kv_lengths, scores.shape[3])
    softmax(
        values.b,
        scores,
        values.define(op.result),
        plan.threads,
        _scoring(op, op.causal, 1, op.mask),
        mask,
        lengths,
    )


def _guard_cache(values: Values, op: CachedAttentionOp) -> None:
    b, offset = values.b, values[op.offset].with_unit_axis(0).load_index(0)
    (positions, slots, *_), queries = values.shapes[op.keys], values.shapes[op.q][2]
    b.check(offset >= 0, f"{op.name}: offset is {{}}, which is negative", offset)
    message = f"{op.name}: the cache is full: offset {{}} and {{}} new keys exceed its {{}} positions"
    b.check(offset <= positions - queries, message, offset, queries, positions)
    if op.mask and (mask := values.shapes[op.mask]):
        fits = b.equal(mask[-1], 1) | b.equal(mask[-1], offset + queries)
        b.check(
            fits, f"{op.name}: mask covers {{}} keys, but offset + Lq is {{}}", mask[-1], offset + queries
        )
    if op.beams:
        with b.loop(0, offset) as position, b.loop(0, slots) as row:
            slot = values[op.beams][position].load_index(row)
            message = f"{op.name}: beams[{{}}, {{}}] is {{}}, outside 0..{{}}"
            b.check((slot >= 0) & (slot < slots), message, position, row, slot, slots - 1)


def _guard_lengths(keys: str, axis: int) -> Callable[[Values, SwOp], None]:
    return lambda values, op: each_within(
        values, op, "kv_lengths", 0, values.shapes[op.named_operands[keys]][axis]
    )


ATTENTION = Family(
    kinds=(Kind.ATTENTION, Kind.CACHED_ATTENTION),
    ops={
        AttentionOp: OpRules(describe_attention, lower_attention, _guard_lengths("k", 2)),
        CachedAttentionOp: OpRules(describe_cached, lower_cached_attention, _guard_cache),
        HeadMatmulOp: OpRules(describe_head_matmul, lower_head_matmul, _guard_lengths("b", 2)),
        MaskedSoftmaxOp: OpRules(describe_softmax, lower_masked_softmax, _guard_lengths("scores", 3)),
    },
    kernels=lambda problem, fused: (
        ATTENTION_KERNELS if fused or problem.op is Kind.CACHED_ATTENTION else PRODUCT_KERNELS
    ),
    plans=attention_plans,
    work=attention_work,
)
