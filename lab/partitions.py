"""Which partitions of a program into kernels are worth timing, when there are too many to time them all."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import NamedTuple, get_args

from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import Subject
from shapewise.machine.target import Target
from shapewise.passes.fusing.graph import Fusion, KernelGraph, in_order
from shapewise.passes.fusing.moves import FusionKind
from shapewise.passes.fusing.orders import Questions
from shapewise.passes.planning.built_in import DEFAULT
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.planning.policy import Policy

_SEEN_FOR_EACH_TIMED = 20
_FAMILY_WIDTH = 1.1


class Route(NamedTuple):
    """A policy that reaches one partition of one function: by a rule's answers, and then by these steps."""

    function: str
    rule: Policy
    steps: tuple[str, ...] = ()

    def partition(self, graph: KernelGraph, target: Target) -> KernelGraph:
        if _function_of(graph) != self.function:
            return _answered(DEFAULT, graph, target).graph
        graph = _answered(self.rule, graph, target).graph
        for step in self.steps:
            graph = graph.apply(next(fusion for fusion in graph.fusions() if fusion.id == step))
        return graph


def _function_of(graph: KernelGraph) -> str:
    return graph.grouping.flow.function.sym_name.data


def _answered(rule: Policy, graph: KernelGraph, target: Target) -> Questions:
    questions = Questions(graph, lambda f: (rule.answers.get(f.id, rule.fuse(f, target)[0]), ""))
    questions.run()
    return questions


def rival_rules(answers: Sequence[tuple[Fusion, bool]]) -> Iterator[Policy]:
    """None, all, all but one kind, and the default with each of these answers changed in turn."""
    yield load_policy("never")
    for kind in (None, *get_args(FusionKind)):
        yield load_policy(SimpleNamespace(fuse=lambda fusion, target, kind=kind: fusion.kind != kind))
    for fusion, fused in answers:
        yield DEFAULT.overriding({fusion.id: not fused})


def _family(graph: KernelGraph) -> tuple[int, ...]:
    """Partitions that move about as many bytes and do about as much arithmetic."""
    counts = (sum(getattr(kernel, count) for kernel in graph.kernels) for count in ("bytes", "flops"))
    return tuple(round(math.log(1 + count, _FAMILY_WIDTH)) for count in counts)


def _explored(start: KernelGraph, target: Target, limit: int) -> list[tuple[int, float, Route]]:
    """Each partition that was seen, with its place in its family and its estimate less the default's.

    The cost model is on trial too, so it only ranks the partitions within a family. Each family's best is
    extended, by its most gainful steps, before any family's second.
    """
    default = _answered(DEFAULT, start, target)
    answers = [(fusion, True) for fusion, _ in in_order(default.graph.taken)]
    answers += [(fusion, False) for fusion, _ in default.declined.values()]
    answers.sort(key=lambda answer: -answer[0].producer.estimate - answer[0].consumer.estimate)
    routes, sizes = dict[KernelGraph, Route](), Counter[object]()
    queue = list[tuple[int, float, int, KernelGraph]]()

    def see(graph: KernelGraph, route: Route) -> None:
        if routes.setdefault(graph, route) is route:
            sizes[family := _family(graph)] += 1
            heapq.heappush(queue, (sizes[family], graph.estimate, len(routes), graph))

    for rule in (DEFAULT, *rival_rules(answers[:limit])):
        see(_answered(rule, start, target).graph, Route(_function_of(start), rule))
    while queue and len(routes) < _SEEN_FOR_EACH_TIMED * limit:
        route = routes[graph := heapq.heappop(queue)[-1]]
        for fusion in sorted(graph.fusions(), key=lambda fusion: -fusion.gain)[:limit]:
            see(graph.apply(fusion), route._replace(steps=(*route.steps, fusion.id)))

    sizes.clear()
    ranked = []
    for graph in sorted(routes, key=lambda graph: graph.estimate):
        sizes[family := _family(graph)] += 1
        ranked.append((sizes[family], graph.estimate - default.graph.estimate, routes[graph]))
    return ranked


def promising(subject: Subject, threads: int | None, limit: int) -> list[Policy]:
    """A policy for each partition that was seen, the most promising first. One function varies at a time."""
    found = []

    def partition(graph: KernelGraph, target: Target) -> KernelGraph:
        found.extend(_explored(graph, target, limit))
        return graph

    Compiled(subject, partition, threads).specialize()
    return [load_policy(route) for *_, route in sorted(found, key=lambda entry: entry[:2])]
