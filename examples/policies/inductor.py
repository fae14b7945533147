"""Inductor's scheduler on CPUs: cheap values are inlined, then pairs of kernels join in order of a score.

It departs from Inductor in three ways. Every product counts as one of its templates, as under
`max-autotune`. Saved bytes stand for the bytes that a pair shares. The limit of 64 counts ops, not nodes.
"""

HEAVY = {"exp", "log", "tanh"}
TEMPLATES = ("product", "attention")


def is_inlined(fusion):
    """A pointwise value with several users is stored only if it is heavy, long or reads much."""
    producer = fusion.producer
    is_light = HEAVY.isdisjoint(producer.ops) and len(producer.ops) <= 50 and len(producer.inputs) <= 4
    return producer.kind == "pointwise" and fusion.consumer.kind not in TEMPLATES and is_light


def is_allowed(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.duplicates:
        return is_inlined(fusion)
    if consumer.kind in TEMPLATES or len(fusion.ops) > 64 or not fusion.saved_bytes:
        return False  # no prologues
    if producer.kind in TEMPLATES:
        return fusion.kind == "epilogue" and consumer.kind == "pointwise" and consumer.shape == producer.shape
    return producer.kind != consumer.kind or producer.reduced == consumer.reduced


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if is_allowed(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}

        def score(fusion, place=place):
            producer, consumer = fusion.producer, fusion.consumer
            nearness = place[producer] - place[consumer]
            return producer.kind in TEMPLATES, producer.kind == consumer.kind, fusion.saved_bytes, nearness

        graph = graph.apply(max(allowed, key=score), "it has the best score left")
    return graph
