"""XLA's priority fusion on GPUs: the producer that saves the most time goes into all its users or none.

It departs from XLA in two ways. The times come from shapewise's cost model, and a producer's saving is the
sum of its steps, each priced alone, with the last user taking the producer itself.
"""

from collections import defaultdict

UNLIKE_XLA = ("siblings", "stream")


def into_every_user(graph, producer, offered):
    """The graph with a copy in each user but the last, which takes the producer. None if one cannot."""
    for user in producer.users:
        steps = [f for f in offered if f.consumer == user and f.kind not in UNLIKE_XLA]
        is_last = len(steps and steps[0].producer.users) == 1 and not producer.is_returned
        if not (steps := [f for f in steps if f.duplicates != is_last]):
            return None
        graph = graph.apply(steps[-1], "the producer saves most when it goes into all its users")
        if not is_last:
            offered = [
                f
                for f in graph.fusions()
                if f.producer.location == producer.location and f.producer.ops == producer.ops
            ]
    return graph


def partition(graph, target):
    known = {}
    while True:
        by_producer = defaultdict(list)
        for fusion in graph.fusions():
            by_producer[fusion.producer].append(fusion)
        for producer, offered in by_producer.items():
            if (key := (producer, *producer.users)) not in known:
                after = into_every_user(graph, producer, offered)
                known[key] = graph.estimate - after.estimate if after else 0
        best = max(by_producer, key=lambda producer: known[producer, *producer.users], default=None)
        if best is None or known[best, *best.users] <= 0:
            break
        after = into_every_user(graph, best, by_producer[best])
        known[best, *best.users] = 0
        graph = after or graph
    for fusion in graph.fusions():
        reason = "the producer saves no time by going into all its users"
        graph = graph.decline(
            fusion, "only a producer and its users fuse" if fusion.kind in UNLIKE_XLA else reason
        )
    return graph
