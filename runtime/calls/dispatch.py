"""From the arrays of a call to a launch.

A call looks its arrays' shapes, strides and dtypes up among the launches made so far. Only a miss
checks the arrays and finds their variant.
"""

from collections.abc import Mapping, Sequence
from operator import attrgetter, is_
from typing import TYPE_CHECKING, Any

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.machine.host import usable_threads
from shapewise.passes.plan import checked_threads
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.runtime.arguments import Layout, PanelArray, admit, conform, layout_of, unpacked
from shapewise.runtime.calls.aliasing import Aliasing
from shapewise.runtime.calls.constants import Constants
from shapewise.runtime.calls.settings import Settings, ambient, ambient_policy, ambient_threads
from shapewise.runtime.calls.variants import Launch, Variants, remember

if TYPE_CHECKING:
    from shapewise.runtime.native import KernelTime

LAYOUT = attrgetter("shape", "strides", "dtype")


class Dispatcher:
    def __init__(
        self, variants: Variants, policy: PolicySpec, threads: int | None, constants: Mapping[int, Array]
    ) -> None:
        """Without a policy or threads, each call takes the ambient ones."""
        self.variants, self._threads = variants, None if threads is None else checked_threads(threads)
        self._policy = None if policy is None else load_policy(policy, self._threads)
        self._constants = Constants(variants.arguments, constants)
        self.arguments = [variants.arguments[i] for i in self._constants.free]
        self._launches: dict[Any, Launch] = {}

    def __call__(self, values: tuple[Any, ...]) -> list[Array]:
        if (launch := self.known_launch(values)) is None:
            values = tuple(map(admit, self.arguments, values))
            launch = self.known_launch(values) or self._new_launch(values)
        return launch(values)

    def known_launch(self, values: Sequence[Any]) -> Launch | None:
        try:
            return self._launches.get(_key(values))
        except (AttributeError, TypeError):  # not arrays
            return None

    def profile(self, values: Sequence[Any]) -> list["KernelTime"]:
        from shapewise.runtime import native

        if self.variants.backend != "native":
            raise ShapewiseError(f"only the native backend has a profile, not {self.variants.backend}")
        arrays = tuple(map(admit, self.arguments, values))
        launch, free, bound = self._bind(Aliasing(self.arguments, arrays).separated(arrays))
        assert isinstance(launch, native.Launch)
        return launch.profile(self._constants.merged(free, bound))

    def _new_launch(self, arrays: tuple[Array, ...]) -> Launch:
        if self.variants.backend == "reference":
            return self._rechecking(self._run_reference, arrays)
        run, free, bound = self._bind(arrays)
        merged = self._constants.merged

        def on_copies(given: tuple[Array, ...]) -> list[Array]:
            results = run(merged(free, bound))
            for argument, copy, original in zip(self.arguments, free, given):
                if argument.is_updated and copy is not original:
                    original[...] = copy
            return results

        if not all(map(is_, free, arrays)):
            return self._rechecking(on_copies, arrays)
        launch = self._rechecking((lambda given: run(merged(given, bound))) if bound else run, arrays)
        return remember(self._launches, _key(arrays), launch)

    def _bind(self, arrays: Sequence[Array]) -> tuple[Launch, tuple[Array, ...], tuple[Array, ...]]:
        """A variant's own launch, and the free and the bound arrays in the form that it wants."""
        constants, threads = self._constants, self._threads or ambient_threads()
        layouts = self._layouts(arrays)
        variant = self.variants.find(layouts, constants.indices, self._policy or ambient_policy(), threads)
        free = tuple(conform(variant.arguments[i], array) for i, array in zip(constants.free, arrays))
        bound = constants.conformed(variant.arguments)
        launch = variant.code.bind(constants.merged(free, bound), threads or usable_threads())
        self._record(constants.merged(free, bound), layouts)
        return launch, free, bound

    def _layouts(self, arrays: Sequence[Array]) -> tuple[Layout, ...]:
        return self._constants.merged(tuple(map(layout_of, self.arguments, arrays)), self._constants.layouts)

    def _record(self, arrays: Sequence[Array], layouts: Sequence[Layout]) -> None:
        for recorder in Settings.recorders:
            recorder.add(
                self.variants, arrays, layouts, self._constants.indices, self._policy or ambient_policy()
            )

    def _run_reference(self, given: tuple[Array, ...]) -> list[Array]:
        from shapewise.runtime.reference import evaluate

        arguments = self.variants.arguments
        arrays = self._constants.merged(given, self._constants.conformed(arguments))
        plain = [unpacked(a, x).T if a.transposed else unpacked(a, x) for a, x in zip(arguments, arrays)]
        results = evaluate(self.variants.function, plain)
        self._record(arrays, self._layouts(given))
        return results

    def _rechecking(self, launch: Launch, like: Sequence[Array]) -> Launch:
        """Adds the checks that arrays of one layout may pass at one call and fail at the next."""
        arguments = self.arguments
        updated = [i for i, argument in enumerate(arguments) if argument.is_updated]
        nibbles = [
            i for i, a in enumerate(arguments) if a.element.bits == 4 and type(like[i]) is not PanelArray
        ]
        if not updated and not nibbles:
            return launch
        separated = Aliasing(arguments, like).separated

        def checked(arrays: tuple[Array, ...]) -> list[Array]:
            for i in updated:
                if not arrays[i].flags.writeable:
                    admit(arguments[i], arrays[i])
            for i in nibbles:
                admit(arguments[i], arrays[i])
            return launch(arrays) if (apart := separated(arrays)) is arrays else self(apart)

        return checked


def _key(arrays: Sequence[Array]) -> Any:
    return ambient(), *map(type, arrays), *map(LAYOUT, arrays)
