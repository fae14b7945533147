"""From the arrays of a call to a launch.

A call looks its arrays' shapes, strides and dtypes up among the launches made so far. Only a miss
checks the arrays and finds their variant.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any

from shapewise.dialects.elements import Array
from shapewise.dialects.plan import MAX_THREADS
from shapewise.dialects.signature import Argument
from shapewise.execution.variants import Launch, Variants
from shapewise.machine.target import available_cores
from shapewise.passes.plan import checked_threads
from shapewise.runtime.arguments import PanelArray, admit, check_no_overlap, conform, overlap

LAYOUT = attrgetter("shape", "strides", "dtype")
_MAX_LAUNCHES = 4096


class Settings:
    threads: int | None = None


def set_num_threads(n: int) -> None:
    """Bound the threads of the functions, and of programs compiled without `threads`."""
    Settings.threads = checked_threads(n)


def remember(launches: dict[Any, Launch], key: Any, launch: Launch) -> None:
    if len(launches) >= _MAX_LAUNCHES:
        launches.clear()
    launches[key] = launch


class Dispatcher:
    def __init__(self, variants: Variants, threads: int | None, constants: Mapping[int, Array]) -> None:
        self._variants, self._threads, self._constants = variants, threads, constants
        self.arguments = [argument for i, argument in enumerate(variants.arguments) if i not in constants]
        self._launches: dict[Any, Launch] = {}
        self._conformed: dict[Argument, Array] = {}

    def known_launch(self, values: Sequence[Any]) -> Launch | None:
        try:
            return self._launches.get(_key(values))
        except (AttributeError, TypeError):  # not arrays
            return None

    def launch_for(self, values: Sequence[Any]) -> tuple[Launch, tuple[Array, ...]]:
        """A launch, and the checked arrays to call it with."""
        arrays = self.admitted(values)
        if launch := self.known_launch(arrays):
            return launch, arrays
        if self._variants.backend == "reference":
            return self._run_reference, arrays
        bound, ready = self.bind(arrays)
        free = [array for i, array in enumerate(ready) if i not in self._constants]
        if any(copy is not array for copy, array in zip(free, arrays)):
            return lambda given: self._copying_back(bound(ready), free, given), arrays
        constants = {i: ready[i] for i in self._constants}
        launch = (lambda given: bound(_merged(given, constants))) if constants else bound
        remember(self._launches, _key(arrays), launch := _rechecking(launch, self.arguments))
        return launch, arrays

    def admitted(self, values: Sequence[Any]) -> tuple[Array, ...]:
        arrays = tuple(map(admit, self.arguments, values))
        check_no_overlap(self.arguments, arrays)
        return arrays

    def bind(self, free: Sequence[Array]) -> tuple[Launch, tuple[Array, ...]]:
        """The variant's own launch, and all its arrays, constants included, in the form that it wants."""
        arrays, most = _merged(free, self._constants), min(Settings.threads or MAX_THREADS, available_cores())
        variant = self._variants.find(arrays, self._constants, self._threads or (Settings.threads and most))
        for index, array in self._constants.items():
            if variant.arguments[index] not in self._conformed:
                self._conformed[variant.arguments[index]] = conform(variant.arguments[index], array)
        ready = tuple(
            self._conformed[argument] if index in self._constants else conform(argument, array)
            for index, (argument, array) in enumerate(zip(variant.arguments, arrays))
        )
        return variant.code.bind(ready, self._threads or most), ready

    def _copying_back(
        self, results: list[Array], copies: Sequence[Array], given: Sequence[Array]
    ) -> list[Array]:
        for argument, copy, original in zip(self.arguments, copies, given):
            if argument.is_updated and copy is not original:
                original[...] = copy
        return results

    def _run_reference(self, given: tuple[Array, ...]) -> list[Array]:
        from shapewise.runtime.reference import evaluate

        pairs = zip(self._variants.arguments, _merged(given, self._constants))
        return evaluate(self._variants.function, [a.T if argument.transposed else a for argument, a in pairs])


def _key(arrays: Sequence[Array]) -> Any:
    return Settings.threads, *map(type, arrays), *map(LAYOUT, arrays)


def _merged(arrays: Sequence[Array], constants: Mapping[int, Array]) -> tuple[Array, ...]:
    merged = list(arrays)
    for index in sorted(constants):
        merged.insert(index, constants[index])
    return tuple(merged)


def _rechecking(launch: Launch, arguments: Sequence[Argument]) -> Launch:
    """Adds the checks that arrays of one layout may pass at one call and fail at the next."""
    updated = [i for i, argument in enumerate(arguments) if argument.is_updated]
    nibbles = [i for i, argument in enumerate(arguments) if argument.element.bits == 4]
    pairs = list(combinations(updated, 2))

    def checked(arrays: tuple[Array, ...]) -> list[Array]:
        for i in updated:
            if not arrays[i].flags.writeable:
                admit(arguments[i], arrays[i])
        for i, j in pairs:
            if overlap(arrays[i], arrays[j]):
                check_no_overlap(arguments, arrays)
        for i in nibbles:
            if type(arrays[i]) is not PanelArray:
                admit(arguments[i], arrays[i])
        return launch(arrays)

    return checked if updated or nibbles else launch
