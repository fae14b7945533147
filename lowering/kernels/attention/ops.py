"""The attention ops: gather their operands as views, and build the tiles that the plan names."""

from collections.abc import Callable, Sequence

from shapewise.dialects.attention import (
    AttentionOp,
    CachedAttentionOp,
    HeadMatmulOp,
    MaskedSoftmaxOp,
)
from shapewise.dialects.base import MAX_SIZE, SwOp
from shapewise.dialects.elements import BOOL, F32, Element
from shapewise.dialects.mods import arguments_behind
from shapewise.dialects.plan import ATTENTION_KERNELS, PRODUCT_KERNELS, Plan
from shapewise.dialects.scoring import ScoringOp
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
from shapewise.lowering.kernels.attention.flash import Flash
from shapewise.lowering.kernels.attention.heads import Attention, Epilogue
from shapewise.lowering.kernels.attention.plans import attention_plans
from shapewise.lowering.kernels.attention.schedule import is_invariant
from shapewise.lowering.kernels.attention.scoring import Mod, Scoring
from shapewise.lowering.kernels.attention.unfused import head_matmul, softmax
from shapewise.lowering.kernels.attention.work import attention_work
from shapewise.lowering.kernels.family import Family, OpRules, each_within
from shapewise.lowering.kernels.problem import Kind
from shapewise.lowering.kernels.rows import describe_softmax
from shapewise.lowering.kernels.values import Values
from shapewise.lowering.loops.indices import Size, static
from shapewise.lowering.tiles.kernels import Kernels, formula


def _scoring(
    t: Kernels, values: Values, op: ScoringOp, causal: str, head_size: int, shape: Sequence[Size]
) -> Scoring:
    def mod(element: Element) -> Mod | None:
        if (result := op.mod(element)) is None:
            return None
        used = [argument for argument in arguments_behind(result) if argument.index]
        return Mod(result, {a: values[op.mod_inputs[a.index - 1]].broadcast(shape) for a in used})

    b, given = values.b, {name: values[value] for name, value in op.clause_values.items()}
    sides: list[Size | None] = [side if 0 <= side < MAX_SIZE else None for side in op.window]
    if window := given.get("dynamic_window"):
        reach = shape[2] + shape[3]
        sides = [
            b.clamp(b.select(side < 0, reach, side), 0, reach) for side in map(window.load_index, (0, 1))
        ]
    before, after = (None if side is None else formula(side) for side in sides)
    return Scoring(
        t,
        scale=given.get("dynamic_scale", op.scale_for(head_size)),
        softcap=given.get("dynamic_softcap", op.softcap),
        before=before,
        after=0 if causal else after,
        lower_right=causal == "lower_right",
        mask=given["mask"].broadcast(shape) if "mask" in given else None,
        score_mod=mod(F32),
        mask_mod=mod(BOOL),
        sinks=given.get("sinks"),
        spelled=op.spelled,
    )


def tile_attention(values: Values, op: AttentionOp, plan: Plan, epilogue: Epilogue | None = None) -> None:
    t, q, k, v = Kernels(values.b), values[op.q], values[op.k], values[op.v]
    scoring = _scoring(t, values, op, op.causal, static(q.shape[3]), (*q.shape[:3], k.shape[2]))
    out, lengths = epilogue or values.define(op.result), values.optional(op.kv_lengths, q.shape[:1])
    Flash(Attention(t, q, k, v, out, scoring, formula(k.shape[2]), lengths), plan).emit()


def tile_cached_attention(
    values: Values, op: CachedAttentionOp, plan: Plan, epilogue: Epilogue | None = None
) -> None:
    b, t, q = values.b, Kernels(values.b), values[op.q]
    k, v = (values[cache].permuted(1, 2, 0, 3) for cache in (op.keys, op.values))
    offsets = offsets_of(values, op)
    longest, lengths = lengths_after(b, values[op.offset], q.shape[2], k.shape[2])
    append(t, offsets, plan.threads, (values[op.k], k), (values[op.v], v))
    slots = trace_beams(b, values[op.beams], offsets, longest) if op.beams else None
    scoring = _scoring(t, values, op, "lower_right", static(q.shape[3]), (*q.shape[:3], k.shape[2]))
    out = epilogue or values.define(op.result)
    Flash(Attention(t, q, k, v, out, scoring, formula(longest), lengths, slots), plan).emit()


def tile_head_matmul(values: Values, op: HeadMatmulOp, plan: Plan) -> None:
    left, right, lengths = values[op.a], values[op.b], values.optional(op.kv_lengths, values.shapes[op.a][:1])
    head_matmul(Kernels(values.b), left, right, values.define(op.result), lengths, plan, op.transpose_b)


def tile_masked_softmax(values: Values, op: MaskedSoftmaxOp, plan: Plan) -> None:
    t, scores = Kernels(values.b), values[op.scores]
    scoring = _scoring(t, values, op, op.causal, 1, scores.shape)
    lengths = values.optional(op.kv_lengths, scores.shape[:1])
    softmax(t, scores, values.define(op.result), plan.threads, scoring, lengths)


def _guard_lengths(keys: str, axis: int) -> Callable[[Values, SwOp], None]:
    return lambda values, op: each_within(
        values, op, "kv_lengths", 0, values.shapes[op.named_operands[keys]][axis]
    )


ATTENTION = Family(
    kinds=(Kind.ATTENTION, Kind.CACHED_ATTENTION),
    ops={
        AttentionOp: OpRules(describe_attention, tile_attention, _guard_lengths("k", 2)),
        CachedAttentionOp: OpRules(describe_cached, tile_cached_attention, guard_cache),
        HeadMatmulOp: OpRules(describe_head_matmul, tile_head_matmul, _guard_lengths("b", 2)),
        MaskedSoftmaxOp: OpRules(describe_softmax, tile_masked_softmax, _guard_lengths("scores", 3)),
    },
    kernels=lambda problem, fused: (
        ATTENTION_KERNELS if fused or problem.op is Kind.CACHED_ATTENTION else PRODUCT_KERNELS
    ),
    plans=attention_plans,
    work=attention_work,
    is_invariant=lambda problem, target, plan: is_invariant(plan),
)
