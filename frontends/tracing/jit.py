"""`sw.jit`: a Python function on arrays, traced once for each signature and run as one program."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.symbols import Guards
from shapewise.machine.target import find_target
from shapewise.passes.plan import checked_threads
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.runtime.calls.dispatch import Dispatcher
from shapewise.runtime.calls.program import dispatcher_of
from shapewise.runtime.calls.recording import located_text
from shapewise.runtime.calls.settings import ambient
from shapewise.runtime.calls.variants import BACKENDS, COMPILING, remember
from shapewise.tracing import tracing
from shapewise.tracing.tracing import TRACING, Results, Signature
from shapewise.tracing.trees import flatten

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime


class _Trace(NamedTuple):
    dispatcher: Dispatcher
    caches: tuple[Array, ...]
    """Captured ones, which follow the arrays of a call."""
    results: Results
    guards: Guards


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
        self._traces: dict[Any, list[_Trace]] = {}
        self._launches: dict[Any, tuple[Any, ...]] = {}

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if graph := TRACING.get():
            arguments, run = self._bound(args, kwargs)
            if self._inline:
                return tracing.inlined(graph, run, arguments)
            return tracing.called(graph, self._function, run, arguments)
        parts: list[Any] = [ambient()]
        arrays: list[Array] = []
        key: Any
        try:
            flatten((*args, self._in_order(kwargs)) if kwargs else args, parts, arrays)
            known = self._launches.get(key := (len(args), *parts))
        except (TypeError, ShapewiseError):  # the slow way names the argument
            key = known = None
        if known:
            launch, caches, filled = known
            return filled(launch((*arrays, *caches)))
        trace, given = self._trace(args, kwargs)
        results = trace.dispatcher(given)
        if key:
            launch = trace.dispatcher.launch_for(given)
            remember(self._launches, key, (launch, trace.caches, trace.results.filled))
        return trace.results.filled(results)

    def ir(self, /, *args: Any, **kwargs: Any) -> str:
        """The program for these arguments, before any pass. Each op has the place of its Python line."""
        module = self._trace(args, kwargs)[0].dispatcher.variants.module
        return located_text(module)

    def profile(self, /, *args: Any, **kwargs: Any) -> list["KernelTime"]:
        """Run once, and return each kernel's name, source location and seconds."""
        trace, given = self._trace(args, kwargs)
        return trace.dispatcher.profile(given)

    def _in_order(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """As `_bound` lists them."""
        return {name: kwargs[name] for name in self._parameters.parameters if name in kwargs} | kwargs

    def _bound(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], tracing.Run]:
        try:
            bound = self._parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise ShapewiseError(f"{getattr(self, '__name__', 'the function')}: {error}") from None

        def run(arguments: dict[str, Any]) -> Any:
            traced = inspect.BoundArguments(self._parameters, arguments)
            return self._function(*traced.args, **traced.kwargs)

        return dict(bound.arguments), run

    def _trace(self, args: Any, kwargs: Any) -> tuple[_Trace, tuple[Array, ...]]:
        arguments, run = self._bound(args, kwargs)
        signature = Signature(arguments, self._dynamic)
        traces = self._traces.setdefault(signature.key, [])
        shapes = [array.shape for array in signature.arrays]
        if (trace := next((trace for trace in traces if trace.guards.hold(shapes)), None)) is None:
            with COMPILING:
                if any(trace.guards.hold(shapes) for trace in self._traces.get(signature.key, ())):
                    return self._trace(args, kwargs)
                traces = self._traces[signature.key]
                program, results = signature.trace(self._function, run)
                dispatcher = dispatcher_of(program, **self._options)
                traces.append(
                    trace := _Trace(dispatcher, tuple(program.caches.values()), results, program.guards)
                )
        return trace, (*signature.arrays, *trace.caches)


class _Method(functools.partial[Any]):
    """A jitted method. Its object is compiled in, so the arrays that it holds are captured."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        return MethodType(found, self.args[0]) if name in ("ir", "profile") else found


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
