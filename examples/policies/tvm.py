"""TVM's FuseOps: by the kinds of ops alone, a kernel joins the one that all its paths lead to.

It departs from TVM in three ways. Views are free here, so there is no injective kind and the second phase
has nothing to do. A diamond closes one step at a time. Attention and softmax count as TVM's complex ops.
"""


def is_complex(kernel):
    return kernel.kind in ("product", "attention") or "softmax" in kernel.ops


def post_dominator(kernel):
    """The nearest kernel that every path from this one passes, if only pointwise kernels lie between."""
    front, path = set(kernel.users), {kernel}
    while len(front) > 1:
        ready = [k for k in front if not any(other in front for other in k.inputs)]
        if not (ready := [k for k in ready if k.kind == "pointwise" and k.users and not k.is_returned]):
            return None
        path.add(ready[0])
        front = front - {ready[0]} | set(ready[0].users) - path
    return front.pop() if front and not kernel.is_returned else None


def objection(fusion, phase):
    producer, consumer = fusion.producer, fusion.consumer
    if fusion.kind not in ("chain", "epilogue") or (is_complex(consumer) and is_complex(producer)):
        return "a group has one complex op, no siblings and no copies"
    if is_complex(producer):
        if phase > 0 or consumer.kind != "pointwise" or consumer.shape != producer.shape:
            return "a complex op takes only the pointwise ops of its own shape after it"
    elif producer.kind != "pointwise" or is_complex(consumer) or consumer.kind == "other":
        return "a reduction ends a group, and a complex op starts one"
    end = post_dominator(producer)
    is_fit = end and (end.kind == "pointwise" or not is_complex(producer))
    return None if is_fit else "its paths do not meet in a kernel that it could join"


def partition(graph, target):
    for phase in (0, 2):
        while step := next((f for f in graph.fusions() if not objection(f, phase)), None):
            graph = graph.apply(step, f"their kinds may join in phase {phase}")
    for fusion in graph.fusions():
        graph = graph.decline(fusion, objection(fusion, 0) or objection(fusion, 2))
    return graph
