"""`sw.jit`: a Python function on arrays, traced once for each signature and run as one program."""

import functools
import inspect
import operator
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from numbers import Integral
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from shapewise.dialects.elements import Array, element_for
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.plan import checked_threads
from shapewise.dialects.symbols import Guards
from shapewise.graph import Graph
from shapewise.graph.captures import Loan, StandIn
from shapewise.machine.memory import collecting_seldom
from shapewise.machine.target import find_target
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.runtime.arguments import as_array
from shapewise.runtime.calls.aliasing import share_memory
from shapewise.runtime.calls.dispatch import LAYOUT, Dispatcher
from shapewise.runtime.calls.program import Traced, dispatcher_of
from shapewise.runtime.calls.recording import located_text
from shapewise.runtime.calls.settings import ambient
from shapewise.runtime.calls.variants import BACKENDS, COMPILING, Variants, remember
from shapewise.tracing import tracing
from shapewise.tracing.aliases import AliasingGraph, TracedArray
from shapewise.tracing.names import Line, noting_lines
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.reach import Reach
from shapewise.tracing.tracing import TRACING, Results
from shapewise.tracing.trees import flatten, identities, is_array, mapped, without_layouts

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime

Slot = tuple[tuple[int | None, ...], np.dtype[Any], bool]
"""How an array is declared: its shape, with None for a dynamic size; its dtype; and whether it is dense."""
_MAX_STATES = 64
_OPEN = "uses random numbers, the clock, a file or a library, so each call traces it; pass in their values"


class _Trace(NamedTuple):
    dispatcher: Dispatcher
    guards: Guards
    """On the arrays of a call, followed by those that the function reaches."""
    results: Results
    picks: list[int]
    """Which of the arrays that it reaches, followed by `caches`, are passed after those of the call."""
    caches: list[Array]
    is_reusable: bool
    """It is not if the function changed what it reaches, or used something that cannot be watched."""

    def given(self, arrays: Sequence[Array], reached: list[Array]) -> tuple[Array, ...]:
        return (*arrays, *map((reached + self.caches).__getitem__, self.picks))

    def launch_for(self, like: Sequence[Array], reached: list[Array]) -> Callable[..., Any]:
        """It takes the arrays of a call, and those that the function reaches."""
        launch, results, given = (
            self.dispatcher.launch_for(self.given(like, reached)),
            self.results,
            self.given,
        )
        if results.updated:
            return lambda arrays, reached: self._updating(launch, given(arrays, reached))
        filled = operator.itemgetter(0) if results.is_one_array else results.filled
        if self.picks == list(range(len(reached))):
            return lambda arrays, reached: filled(launch((*arrays, *reached)))
        # A slice, since for one index an itemgetter gives no sequence.
        first = self.picks[0] if self.picks else 0
        picks = self.picks if self.picks[1:] else [slice(first, first + len(self.picks))]
        pick, caches = operator.itemgetter(*picks), self.caches
        return lambda arrays, reached: filled(launch((*arrays, *pick(reached + caches))))

    def _updating(self, launch: Callable[..., list[Array]], arrays: tuple[Array, ...]) -> Any:
        for i in self.results.updated:
            others = (*arrays[:i], *arrays[i + 1 :])
            if not arrays[i].flags.writeable or any(share_memory(arrays[i], other) for other in others):
                name = self.dispatcher.arguments[i].name
                problem = "so it must be writable, and share no memory with another array"
                raise ShapewiseError(
                    f"argument '{name}' is updated in place, {problem}", self.results.location
                )
        outputs = launch(arrays)
        for i, new in zip(self.results.updated, outputs[self.results.count :]):
            arrays[i][...] = new
        return self.results.filled(outputs[: self.results.count])


@dataclass
class _Traces:
    """What is known while all that the function reaches has one `Reach.key`."""

    owners: list[Any]
    """What the key names by its id. When one of them is freed, so is this."""
    traces: dict[Any, list[_Trace]] = field(default_factory=dict)
    launches: dict[Any, dict[Any, Callable[..., Any]]] = field(default_factory=dict)
    """By the layouts of the arrays that it reaches, and then by the call's arguments."""
    checks: dict[Any, tuple[int, Callable[[Array], bool]]] = field(default_factory=dict)
    """What a trace relied on, of an array that it reaches."""

    def holds(self, reached: Sequence[Array]) -> bool:
        for number, check in list(self.checks.values()):  # noqa: SIM110 (a generator would slow each call)
            if not check(reached[number]):
                return False
        return True

    def rely_on(self, number: int, loan: Loan) -> None:
        if loan.contents is not None:
            self.checks[number, "contents"] = (
                number,
                functools.partial(_holds, LAYOUT(loan.array), loan.contents),
            )
        if any(cache is not loan.array for cache in loan.caches):
            self.checks[number, "identity"] = number, functools.partial(operator.is_, loan.array)


def _holds(layout: Any, contents: bytes, array: Array) -> bool:
    return LAYOUT(array) == layout and contents.startswith(array.ravel("A"))  # type: ignore[arg-type]


class _Context:
    """What the function and the objects among a call's arguments reach."""

    def __init__(self, reach: Reach, state: _Traces, owners: list[Any]) -> None:
        self.reach, self.state, self._owners = reach, state, owners
        self.arrays, self.can_change = reach.arrays, reach.can_change
        layouts = tuple(map(LAYOUT, reach.arrays))
        self._layouts = list(layouts)
        self.launches = state.launches.get(layouts) or remember(state.launches, layouts, {})

    def is_current(self) -> bool:
        if not self.reach.is_current() or (self.arrays and [*map(LAYOUT, self.arrays)] != self._layouts):
            return False
        return not self.state.checks or self.state.holds(self.arrays)


def _owning(objects: Sequence[Any], known: dict[Any, Any], key: Any) -> list[Any]:
    """Whoever keeps these sees `known[key]` dropped before the id of one of the objects can be used again."""

    def owner(value: Any) -> Any:
        try:
            return weakref.ref(value, lambda _: known.pop(key, None))
        except TypeError:
            return value

    return list(map(owner, objects))


class Jitted:
    """What `jit` returns. Call it as you would the function."""

    def __init__(
        self, function: Callable[..., Any], dynamic: Any, inline: bool, options: Mapping[str, Any]
    ) -> None:
        if not callable(function):
            raise ShapewiseError(f"jit takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._inline, self._options = function, inline, options
        self._parameters = inspect.signature(function)
        self._dynamic = _checked_axes({} if dynamic is None else dynamic, self._parameters)
        self._names: dict[Any, list[str]] = {}
        self._axes: dict[str, list[int]] = {}
        self._contexts: dict[tuple[int, ...], _Context] = {}
        self._states: dict[Any, _Traces] = {}
        self._variants: dict[Any, Variants] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if graph := TRACING.get():
            return self._nested(graph, args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: Any, kwargs: Any, is_dry: bool = False) -> Any:
        """A dry run gives the trace, and the arrays for its program."""
        key: list[Any] = [ambient(), len(args)]
        arrays: list[Array] = []
        objects: list[Any] = []
        try:
            flatten((*args, self._in_order(kwargs)) if kwargs else args, key, arrays, objects)
        except ShapewiseError:  # again, for the argument's name
            mapped(lambda name, leaf: is_array(leaf) and as_array(leaf, name), self._bound(args, kwargs)[0])
            raise
        context = self._contexts.get(tuple(map(id, objects)) if objects else ())
        if context is None or (context.can_change and not context.is_current()):
            context = self._context(objects)
        if is_dry or (launch := context.launches.get(known := tuple(key))) is None:
            trace = self._trace(args, kwargs, without_layouts(key[1:]), arrays, objects, context)
            if is_dry:
                return trace, trace.given(arrays, context.arrays)
            launch = trace.launch_for(arrays, context.arrays)
            if trace.is_reusable:
                remember(context.launches, known, launch)
        return launch(arrays, context.arrays)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """The program for these arguments, before any pass. Each op has the place of its Python line."""
        return located_text(self._run(args, kwargs, is_dry=True)[0].dispatcher.variants.module)

    def profile(self, /, *args: Any, **kwargs: Any) -> list["KernelTime"]:
        """Run once, and return each kernel's name, source location and seconds."""
        trace, given = self._run(args, kwargs, is_dry=True)
        return trace.dispatcher.profile(given)

    def traced(self, /, *args: Any, **kwargs: Any) -> tuple[Traced, dict[str, Array]]:
        """The program for these arguments with all that it captures, and the arrays of the call by name."""
        trace, given = self._run(args, kwargs, is_dry=True)
        arguments = list(zip(trace.dispatcher.arguments, given))
        captured = arguments[len(given) - len(trace.picks) :]
        constants = trace.dispatcher.bound() | {a.name: x for a, x in captured if not a.is_updated}
        caches = {a.name: x for a, x in captured if a.is_updated}
        program = Traced(trace.dispatcher.variants.module, constants, caches, trace.guards)
        return program, {a.name: x for a, x in arguments if a.name not in constants}

    def _nested(self, graph: Graph, args: Any, kwargs: Any) -> Any:
        arguments, run = self._bound(args, kwargs)
        if self._inline:
            return tracing.inlined(graph, run, arguments)
        return tracing.called(graph, self._function, run, arguments)

    def _context(self, objects: Sequence[Any]) -> _Context:
        with COMPILING:  # another thread's trace may have put stand-ins in place
            reach = Reach([self._function, *objects])
            key = (*reach.key, *[self._slot("", array) for array in reach.arrays])
            if (state := self._states.get(key)) is None or not state.holds(reach.arrays):
                state = _Traces(_owning(reach.identified, self._states, key))
                remember(self._states, key, state, _MAX_STATES)
            reach.identified.clear()
            ids = tuple(map(id, objects))
            context = _Context(reach, state, _owning(objects, self._contexts, ids))
            return remember(self._contexts, ids, context, _MAX_STATES)

    def _in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """As `_bound` lists them."""
        return {name: kwargs[name] for name in self._parameters.parameters if name in kwargs} | kwargs

    def _bound(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], tracing.Run]:
        try:
            bound = self._parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise ShapewiseError(f"{getattr(self, '__name__', 'the function')}: {error}") from None

        def run(arguments: dict[str, Any]) -> Any:
            given = inspect.BoundArguments(self._parameters, arguments)
            before, returned = identities(arguments), self._function(*given.args, **given.kwargs)
            if identities(arguments) != before:
                message = (
                    "the function changes a list or dict that is its argument; change a copy, and return it"
                )
                raise ShapewiseError(message, ":".join(map(str, tracing.place_of(self._function) or ())))
            return returned

        return dict(bound.arguments), run

    def _slot(self, name: str, array: Array) -> Slot:
        """For an argument, or without a name for an array that the function reaches."""
        if (axes := self._axes.get(name)) is None:
            named = (axes for key, axes in self._dynamic.items() if f"{name}.".startswith(f"{key}."))
            axes = self._axes[name] = [axis for axes in named for axis in axes]
        is_dense = array.ndim < 2 or array.flags.c_contiguous
        if not axes:
            return array.shape, array.dtype, is_dense
        shape: list[int | None] = list(array.shape)
        try:
            for axis in axes:
                shape[axis] = None
        except IndexError:
            raise ShapewiseError(
                f"dynamic names axes {axes} of '{name}', which has rank {array.ndim}"
            ) from None
        return tuple(shape), array.dtype, is_dense

    def _trace(
        self, args: Any, kwargs: Any, form: Any, arrays: list[Array], objects: list[Any], context: _Context
    ) -> _Trace:
        if (names := self._names.get(form)) is None:
            names = remember(self._names, form, _array_names(self._bound(args, kwargs)[0]))
        slots = {name: self._slot(name, array) for name, array in zip(names, arrays) if name}
        shapes = [array.shape for array in (*arrays, *context.arrays)]
        traces = context.state.traces.setdefault((form, *slots.values()), [])

        def known() -> _Trace | None:
            return next((trace for trace in traces if trace.guards.hold(shapes)), None)

        if trace := known():
            return trace
        with COMPILING, collecting_seldom():
            if trace := known():
                return trace
            trace = self._new_trace(*self._bound(args, kwargs), slots, arrays, objects, context)
            if trace.is_reusable:
                traces.append(trace)
            return trace

    def _new_graph(self) -> Graph:
        return AliasingGraph(follows_python=True)

    def _new_trace(
        self,
        arguments: dict[str, Any],
        run: tracing.Run,
        slots: Mapping[str, Slot],
        arrays: list[Array],
        objects: list[Any],
        context: _Context,
    ) -> _Trace:
        graph, reach, given = self._new_graph(), context.reach, list[Any]()

        def declared(name: str, leaf: Any) -> Any:
            if isinstance(leaf, PackedWeights):
                given.extend((weights := graph.weights(name, leaf)).operands.values())
                return weights
            if not is_array(leaf):
                return leaf
            shape, dtype, is_dense = slots[name]
            tensor = graph.argument(name, shape, element_for(np.empty(0, dtype), name), np.shape(leaf))
            given.append(tensor if isinstance(leaf, np.generic) else TracedArray(tensor, is_dense))
            return given[-1]

        loans = {id(array): Loan(array, self._slot("", array)[0]) for array in reach.arrays}
        for exposed in reach.exposed & loans.keys():
            loans[exposed].note_reading()
        inner, roots, ran = mapped(declared, arguments), [self._function, *objects], set[Line]()
        with (
            reach.standing_in(lambda array: StandIn(array, loans.get(id(array))), roots) as kept,
            noting_lines(ran) if reach.is_open else nullcontext(),
        ):
            results = tracing.traced(graph, self._function, lambda: run(inner), given)
        if kept:
            raise graph.error("the function keeps a traced value after the call; return it instead")
        changed = [loan for loan in loans.values() if loan.has_changed()]
        for loan in changed:
            others = {*graph.captures.loans.values()} & {*loans.values()} - {loan}
            if any(share_memory(loan.array, x) for x in (*arrays, *(other.array for other in others))):
                raise graph.error("the function writes to a captured array that overlaps another one")
        if is_open := reach.is_open and Reach(roots, ran).is_open:
            warnings.warn(f"{getattr(self, '__name__', 'a function')} {_OPEN}", stacklevel=5)
        is_reusable = not (is_open or changed) and reach.is_current()
        outputs, results.leaves = list(map(graph.constant, results.leaves)), []
        numbers = {loan: number for number, loan in enumerate(loans.values())}
        for loan, number in numbers.items():
            if loan.is_measured and None in loan.shape:
                list(map(graph.sizes.fixed, graph.constant(StandIn(loan.array, loan)).shape))
            if is_reusable:
                context.state.rely_on(number, loan)
        lent, places = dict(graph.captures.loans), list(graph.arguments)
        program = graph.finish(outputs)
        program.guards.axes = [
            (at if at < len(given) else len(given) + numbers[lent[places[at]]], *rest)  # type: ignore[misc]
            for at, *rest in program.guards.axes
        ]
        caches = [lent[name] for name in program.caches if lent[name] not in numbers or lent[name] in changed]
        numbers |= {loan: len(loans) + number for number, loan in enumerate(caches)}
        dispatcher = dispatcher_of(program, known=self._variants, **self._options)
        picks = [numbers[lent[name]] for name in program.caches]
        return _Trace(
            dispatcher, program.guards, results, picks, [loan.as_it_was() for loan in caches], is_reusable
        )


def _array_names(arguments: dict[str, Any]) -> list[str]:
    """One for each array that `flatten` finds. Those of packed weights have none."""
    names: list[str] = []

    def visit(name: str, leaf: Any) -> None:
        if isinstance(leaf, PackedWeights):
            names.extend("" for _ in leaf._arrays)
        elif is_array(leaf):
            names.append(name)

    mapped(visit, arguments)
    return names


class _Method(functools.partial[Any]):
    """A jitted method, with its object."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return MethodType(found, self.args[0]) if name in ("ir", "profile", "traced") else found


def _checked_axes(dynamic: Any, parameters: inspect.Signature) -> dict[str, list[int]]:
    def is_axes(axes: Any) -> bool:
        return isinstance(axes, list | tuple | range) and all(isinstance(axis, Integral) for axis in axes)

    if not isinstance(dynamic, Mapping) or not all(map(is_axes, dynamic.values())):
        raise ShapewiseError(f'dynamic must map names to lists of axes, as in {{"x": [0]}}, not {dynamic!r}')
    for name in dynamic:
        if str(name).partition(".")[0] not in parameters.parameters:
            raise ShapewiseError(f"dynamic: {unknown_name('argument', name, parameters.parameters)}")
    return {name: list(map(int, axes)) for name, axes in dynamic.items()}


def jit(
    function: Callable[..., Any] | None = None,
    /,
    *,
    policy: PolicySpec = None,
    threads: int | None = None,
    backend: str = "native",
    target: str = "host",
    dynamic: Mapping[str, Sequence[int]] | None = None,
    inline: bool = True,
) -> Any:
    """Compile a function of NumPy code and `sw` functions. Without the function, a decorator."""
    if backend not in BACKENDS:
        raise ShapewiseError(unknown_name("backend", backend, BACKENDS))
    find_target(target)
    threads = None if threads is None else checked_threads(threads)
    policy = None if policy is None else load_policy(policy, threads)
    options = {"backend": backend, "policy": policy, "threads": threads, "target": target}
    decorate = functools.partial(Jitted, dynamic=dynamic, inline=inline, options=options)
    return decorate if function is None else decorate(function)
