"""XLA on CPUs, in two phases. Each large reduction grows into a YNNPACK kernel. Then instruction fusion goes
from the last kernel back, and each of the rest takes in the producers that it can.

It departs from XLA in three ways. Attention and softmax are whole ops here. Views are free, so no rule is
needed for them. A value's copies in one kernel are counted by their arithmetic.
"""

import math

LEAST_ELEMENTS, MOST_COPIES, MOST_REDUCTIONS = 4096, 15, 5
IN_LIBRARY = {"matmul", "softmax", "reduce_sum", "reduce_max", "add", "sub", "mul", "div", "max", "min"}
IN_LIBRARY |= {"neg", "abs", "exp", "log", "sqrt", "tanh", "erf", "round", "cast"}
EXPENSIVE = {"exp", "log", "tanh", "erf", "pow", "div", "sqrt", "gather"}


def reductions(kernel):
    return sum(op in ("reduce_sum", "reduce_max", "softmax") for op in kernel.ops)


def suits_library(kernel):
    return IN_LIBRARY.issuperset(kernel.ops) and math.prod(kernel.shape) * kernel.reduced >= LEAST_ELEMENTS


def is_library(kernel):
    return reductions(kernel) and suits_library(kernel)


def objection(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    is_shared = len(producer.users) > 1 or producer.is_returned
    if fusion.kind == "stream":
        return "no reduction is rewritten to run block by block"
    if fusion.kind == "siblings" or is_shared != fusion.duplicates:
        return "a kernel has one result, so a shared producer is copied or stored"
    if is_library(producer) or is_library(consumer):
        by_reciprocal = "div" in consumer.ops and fusion.reuse > 1  # XLA inverts the small side first
        is_fit = suits_library(producer) and suits_library(consumer) and not (is_shared or by_reciprocal)
        return None if is_fit else "a library kernel takes only large ops that it has, and no copies"
    if producer.kind == "product":
        return None if len(producer.shape) < 2 and consumer.ops == ("add",) else "a product takes no epilogue"
    is_matrix_product = consumer.kind == "product" and len(consumer.shape) > 1
    if is_matrix_product or {producer.kind, consumer.kind} & {"attention", "other"}:
        return "only loops fuse, and products with a vector"
    is_expensive = producer.kind != "pointwise" or not EXPENSIVE.isdisjoint(producer.ops)
    if is_expensive and (fusion.duplicates or fusion.reuse > 1):
        return "an expensive producer is computed once"
    is_large = fusion.extra_flops >= MOST_COPIES * max(1, producer.flops)
    return "the code would grow too much" if is_large or reductions(consumer) > MOST_REDUCTIONS else None


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if not objection(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}
        library = [fusion for fusion in allowed if is_library(fusion.producer) or is_library(fusion.consumer)]
        last = max(library or allowed, key=lambda fusion: (place[fusion.consumer], place[fusion.producer]))
        graph = graph.apply(
            last, "the library runs both" if library else "the producer is cheap, or runs once"
        )
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion))
    return graph
