"""XLA's instruction fusion on CPUs: from the last kernel back, each takes in the producers that it can.

It departs from XLA in three ways. Attention is one op here, and takes no fusion. Views are free, so no
rule is needed for them. A product counts as matrix by vector if its result has one row or one column.
"""

import math

EXPENSIVE = {"exp", "log", "tanh", "erf", "pow", "div", "sqrt", "sin", "cos", "gather", "softmax"}
MOST_REDUCTIONS = 5


def objection(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.kind in ("siblings", "products"):
        return "a fusion has one result and one product"
    for kernel in (producer, consumer):
        is_by_vector = 1 in (math.prod(kernel.shape[:-1]), *kernel.shape[-1:])
        if kernel.kind == "attention" or (kernel.kind == "product" and not is_by_vector):
            return "a product fuses only if one side is a vector"
    is_shared = len(producer.users) > 1 or producer.is_returned
    if is_shared != fusion.duplicates:
        return "a fusion has one result, so a shared producer is copied"
    is_expensive = producer.kind != "pointwise" or not EXPENSIVE.isdisjoint(producer.ops)
    if is_expensive and (fusion.duplicates or fusion.reuse > 1):
        return "an expensive producer is computed once"
    reductions = sum(op.startswith("reduce") for op in producer.ops + consumer.ops)
    return f"it would hold over {MOST_REDUCTIONS} reductions" if reductions > MOST_REDUCTIONS else None


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if not objection(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}
        last = max(allowed, key=lambda fusion: (place[fusion.consumer], place[fusion.producer]))
        graph = graph.apply(last, "the producer is cheap, or is computed once")
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion))
    return graph
