"""tinygrad's scheduler: a value is inlined, unless it reads over 3 buffers or holds a reduction.

It departs from tinygrad in three ways. A product or attention is one op here, and counts as a reduction.
The buffers are those of other kernels; arguments are not counted. A reduction takes the pointwise ops of
its own shape after it, which tinygrad gets from sharing their loops.
"""

MOST_BUFFERS = 3


def objection(fusion):
    producer, consumer = fusion.producer, fusion.consumer
    is_shared = len(producer.users) > 1 or producer.is_returned
    if fusion.kind in ("siblings", "products", "stream") or fusion.duplicates != is_shared:
        return "a kernel has one result, so a value is inlined into each user or stored"
    if producer.kind == "pointwise":
        return f"it reads over {MOST_BUFFERS} buffers" if len(producer.inputs) > MOST_BUFFERS else None
    if is_shared or consumer.kind != "pointwise" or fusion.reuse > 1:
        return "a reduction takes only the pointwise ops of its own shape"
    return None


def partition(graph, target):
    while allowed := [fusion for fusion in graph.fusions() if not objection(fusion)]:
        place = {kernel: number for number, kernel in enumerate(graph.kernels)}
        first = min(allowed, key=lambda fusion: (place[fusion.producer], place[fusion.consumer]))
        graph = graph.apply(first, "nothing makes it a buffer")
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion))
    return graph
