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


def objection(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.duplicates:
        return None if is_inlined(fusion) else "only a light pointwise value is inlined"
    if consumer.kind in TEMPLATES or len(fusion.ops) > 64 or not fusion.saved_bytes:
        return "a template takes no prologue, and a pair must be small and share memory"
    if producer.kind in TEMPLATES:
        is_fit = (
            fusion.kind == "epilogue" and consumer.kind == "pointwise" and consumer.shape == producer.shape
        )
        return None if is_fit else "a template takes only pointwise ops of its own shape"
    return (
        None
        if producer.kind != consumer.kind or producer.reduced == consumer.reduced
        else "their loops differ"
    )


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if not objection(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}

        def score(fusion, place=place):
            producer, consumer = fusion.producer, fusion.consumer
            nearness = place[producer] - place[consumer]
            return producer.kind in TEMPLATES, producer.kind == consumer.kind, fusion.saved_bytes, nearness

        graph = graph.apply(max(allowed, key=score), "it has the best score left")
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion))
    return graph
