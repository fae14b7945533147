"""From the arrays of a call to a launch.

A call looks its arrays' shapes, strides and dtypes up among the launches made so far. Only a miss
checks the arrays and finds their variant.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, ne
from typing import TYPE_CHECKING, Any

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import checked_threads
from shapewise.dialects.signature import Argument
from shapewise.machine.host import usable_threads
from shapewise.passes.planning.policies import Policy, PolicySpec, load_policy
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
        self,
        variants: Variants,
        policy: PolicySpec,
        threads: int | None,
        constants: Mapping[int, Array],
        *,
        shares: bool = False,
    ) -> None:
        """Without a policy or threads, each call takes the ambient ones.

        With `shares`, a constant that another program holds packed is not packed again.
        """
        self.variants, self._threads = variants, None if threads is None else checked_threads(threads)
        self._policy = None if policy is None else load_policy(policy, self._threads)
        self._constants = Constants(variants.arguments, constants, shares)
        self.arguments = [variants.arguments[i] for i in self._constants.free]
        self._updated = [i for i, argument in enumerate(self.arguments) if argument.is_updated]
        self._nibbles = [i for i, argument in enumerate(self.arguments) if argument.element.bits == 4]
        self._fixed = [
            i
            for i, a in enumerate(self.arguments)
            if variants.is_lowered or a.panels or a.constant or a.strides is not None
        ]
        """Those whose layout the IR or packing fixes. For the others, code is made for their strides."""
        self._last: tuple[list[Any], list[Any]] = ([None] * len(self.arguments),) * 2
        """What the arrays of the last launch were like, and their layouts."""
        self._thread_counts: dict[Any, tuple[int | None, int]] = {}
        self._launches: dict[Any, Launch] = {}

    def __call__(self, values: tuple[Any, ...]) -> list[Array]:
        try:
            launch = self._launches.get(key := (ambient(), *map(type, values), *map(LAYOUT, values)))
        except (AttributeError, TypeError):  # not arrays
            return self._converting(values)
        return (launch or remember(self._launches, key, self.launch_for(values)))(values)

    def launch_for(self, arrays: tuple[Array, ...]) -> Launch:
        """It serves any arrays of these types, shapes, strides and dtypes, under the present settings."""
        if (layouts := self._layouts(arrays)) is None:
            return self._converting
        if self.variants.backend == "reference":
            return self._rechecking(partial(self._run_reference, layouts), arrays)
        run, wanted, bound = self._bind(arrays, layouts)
        merged = self._constants.merged

        def on_copies(given: tuple[Array, ...]) -> list[Array]:
            copies = tuple(map(conform, wanted or (), given))
            results = run(merged(copies, bound))
            for i in self._updated:
                if copies[i] is not given[i]:
                    given[i][...] = copies[i]
            return results

        if wanted:
            return self._rechecking(on_copies, arrays)
        return self._rechecking((lambda given: run(merged(given, bound))) if bound else run, arrays)

    def bound(self) -> dict[str, Array]:
        """The constants by name, as the program's own IR takes them."""
        arguments = self.variants.arguments
        held = zip(self._constants.indices, self._constants.as_declared(arguments))
        return {arguments[index].name: array for index, array in held}

    def profile(self, values: Sequence[Any]) -> list["KernelTime"]:
        from shapewise.runtime import native

        if self.variants.backend != "native":
            raise ShapewiseError(f"only the native backend has a profile, not {self.variants.backend}")
        arrays = tuple(map(admit, self.arguments, values))
        arrays = Aliasing(self.arguments, arrays).separated(arrays)
        launch, wanted, bound = self._bind(arrays, self._layouts(arrays) or ())
        assert isinstance(launch, native.Launch)
        free = tuple(map(conform, wanted, arrays)) if wanted else arrays
        return launch.profile(self._constants.merged(free, bound))

    def _converting(self, values: tuple[Any, ...]) -> list[Array]:
        return self(tuple(map(admit, self.arguments, values)))

    def _layouts(self, arrays: Sequence[Array]) -> tuple[Layout, ...] | None:
        """Of all the arguments, or None if an array must be converted. Most are as at the last call."""
        now = list(zip(map(type, arrays), map(LAYOUT, arrays)))
        before, known = self._last
        layouts = list(known)
        for i in compress(range(len(now)), map(ne, now, before)):
            if admit(self.arguments[i], arrays[i]) is not arrays[i]:
                return None
            layouts[i] = layout_of(self.arguments[i], arrays[i])
        self._last = now, layouts
        return self._constants.merged(tuple(layouts), self._constants.layouts)

    def _bind(
        self, arrays: tuple[Array, ...], layouts: Sequence[Layout]
    ) -> tuple[Launch, list[Argument] | None, tuple[Array, ...]]:
        """A variant's own launch; its free arguments, if it needs copies for them; and the bound arrays."""
        constants, (policy, bound_on_threads, threads) = self._constants, self._choices()
        variant = self.variants.find(layouts, constants.indices, policy, bound_on_threads)
        wanted = [variant.arguments[i] for i in constants.free]
        is_copied = any(conform(wanted[i], arrays[i]) is not arrays[i] for i in self._fixed)
        free = tuple(map(conform, wanted, arrays)) if is_copied else arrays
        bound = constants.conformed(variant.arguments)
        everything = constants.merged(free, bound)
        launch = variant.code.bind(everything, threads)
        self._record(everything, layouts)
        return launch, wanted if is_copied else None, bound

    def _choices(self) -> tuple[Policy, int | None, int]:
        """The policy, the bound on threads, and the threads to use. Asking the system for cores is slow."""
        if (threads := self._thread_counts.get(settings := ambient())) is None:
            bound = self._threads or ambient_threads()
            threads = remember(self._thread_counts, settings, (bound, bound or usable_threads()), limit=16)
        return self._policy or ambient_policy(), *threads

    def _record(self, arrays: Sequence[Array], layouts: Sequence[Layout]) -> None:
        for recorder in Settings.recorders:
            recorder.add(self.variants, arrays, layouts, self._constants.indices, self._choices()[0])

    def _run_reference(self, layouts: Sequence[Layout], given: tuple[Array, ...]) -> list[Array]:
        from shapewise.runtime.reference import evaluate

        arguments = self.variants.arguments
        arrays = self._constants.merged(given, self._constants.conformed(arguments))
        plain = [unpacked(a, x).T if a.transposed else unpacked(a, x) for a, x in zip(arguments, arrays)]
        results = evaluate(self.variants.function, plain)
        self._record(arrays, layouts)
        return results

    def _rechecking(self, launch: Launch, like: Sequence[Array]) -> Launch:
        """Adds the checks that arrays of one layout may pass at one call and fail at the next."""
        arguments, updated = self.arguments, self._updated
        nibbles = [i for i in self._nibbles if type(like[i]) is not PanelArray]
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
