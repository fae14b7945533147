"""XLA's instruction fusion on CPUs: from the last kernel back, each takes in the producers that it can.

It departs from XLA in three ways. Attention is one op here, and takes no fusion. Views are free, so no
rule is needed for them. A product counts as matrix by vector if its result has one row or one column.
"""

import math

EXPENSIVE = {"exp", "log", "tanh", "erf", "pow", "div", "sqrt", "sin", "cos", "gather", "softmax"}
MOST_REDUCTIONS = 5


def is_allowed(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.kind in ("siblings", "products"):
        return False
    for kernel in (producer, consumer):
        is_by_vector = 1 in (math.prod(kernel.shape[:-1]), *kernel.shape[-1:])
        if kernel.kind == "attention" or (kernel.kind == "product" and not is_by_vector):
            return False
    is_shared = len(producer.users) > 1 or producer.is_returned
    if is_shared != fusion.duplicates:  # a fusion has one result, so a shared producer is copied
        return False
    is_expensive = producer.kind != "pointwise" or not EXPENSIVE.isdisjoint(producer.ops)
    if is_expensive and (fusion.duplicates or fusion.reuse > 1):
        return False
    return sum(op.startswith("reduce") for op in producer.ops + consumer.ops) <= MOST_REDUCTIONS


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if is_allowed(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}
        last = max(allowed, key=lambda fusion: (place[fusion.consumer], place[fusion.producer]))
        graph = graph.apply(last, "the producer is cheap, or is computed once")
    return graph
