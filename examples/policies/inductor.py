"""Inductor on CPUs, without `max-autotune`: cheap values are inlined, then loop nests join by a score.

It departs from Inductor in three ways. Attention and softmax are whole ops here. Saved bytes stand for the
bytes that a pair shares. Loops are told by shapes, where Inductor compares indices.
"""

import math

from shapewise.ir import ReduceOp, TransposeOp, shape_of

LOOPS, HEAVY = ("pointwise", "reduction"), {"exp", "log", "tanh"}
MOST_OPS, MOST_READS, LEAST_LOOP = 50, 4, 8


def is_inlined(fusion, shared_ops):
    """A pointwise value is stored only if it is used again, and is heavy, long or reads many slices."""
    producer, ops = fusion.producer, fusion.producer.members
    if fusion.kind != ("recompute" if len(producer.users) > 1 else "chain") or producer.is_returned:
        return False
    if producer.reduced >= LEAST_LOOP or any(k.kind not in LOOPS for k in (producer, *producer.users)):
        return False
    is_costly = not HEAVY.isdisjoint(producer.ops) or len(producer.ops) > MOST_OPS
    if ops[-1] not in shared_ops:
        return not (is_costly and fusion.reuse > 1)
    reads = {x for op in ops for x in op.operands if x.owner not in ops and shape_of(x.type)}
    return not is_costly and len(reads) <= MOST_READS


def share_outer_loops(producer, consumer):
    """A reduction down columns runs its loops in another order than the rest."""
    rank, loops = max(len(producer.shape), len(consumer.shape)), []
    for kernel in (producer, consumer):
        reduced = [op.source.owner for op in kernel.members if isinstance(op, ReduceOp)]
        is_across = any(isinstance(view, TransposeOp) for view in reduced)
        loops.append(["across"] * is_across + [1] * (rank - len(kernel.shape)) + list(kernel.shape))
        while loops[-1][-1:] == [1]:
            loops[-1].pop()
    is_flat = math.prod(producer.shape) == math.prod(consumer.shape) and consumer.kind == "pointwise"
    return is_flat or all(a == b for a, b in zip(*loops))


def objection(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.kind == "stream":
        return "no reduction is rewritten to run block by block"
    if fusion.duplicates:
        return "the value is heavy, long, reads much or is needed in memory"
    if producer.kind not in LOOPS or consumer.kind not in LOOPS:
        is_addmm = (producer.ops, consumer.ops) == (("matmul",), ("add",)) and len(producer.shape) == 2
        return None if is_addmm and len(producer.users) == 1 else "a library call takes only an addition"
    if not fusion.saved_bytes or fusion.extra_flops or not share_outer_loops(producer, consumer):
        return "they share no memory, or no outer loop"
    return None


def partition(graph, target):
    shared_ops = {kernel.members[-1] for kernel in graph.kernels if len(kernel.users) > 1}
    while allowed := [fusion for fusion in graph.fusions() if is_inlined(fusion, shared_ops)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}
        graph = graph.apply(min(allowed, key=lambda fusion: place[fusion.producer]), "it is inlined")
    while allowed := [fusion for fusion in graph.fusions() if not objection(fusion)]:
        best = max(allowed, key=lambda f: (f.producer.kind == f.consumer.kind, f.saved_bytes))
        graph = graph.apply(best, "it has the best score left")
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion))
    return graph
