"""All that a function can reach besides the arrays of a call: closures, globals, attributes and their items.

A trace depends on these as it does on its arguments. They are found by following the names that the code
reads, into the user's functions, classes and modules but not into a library's.
"""

import dataclasses
import dis
import operator
import os
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.graph.captures import StandIn
from shapewise.graph.tensor import Symbolic
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.trees import VALUES, is_array, static_key

_PYTHONS = os.path.dirname(os.__file__)
Setter = Callable[[Any], Any]
_CALLED_BY_PYTHON = {
    "__call__",
    "__getattr__",
    "__getitem__",
    "__iter__",
    "__len__",
    "__bool__",
    "__contains__",
}
_CALLED_BY_PYTHON |= {f"__{side}{op}__" for side in ("", "r") for op in ("add", "sub", "mul", "matmul")}
_READS_ANY_ATTRIBUTE = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_WRAPPED = ("__wrapped__", "__func__", "fget", "func")
_MISSING = object()


class _Names(NamedTuple):
    attributes: frozenset[str]
    variables: tuple[str, ...]
    modules: tuple[str, ...]


@lru_cache(4096)
def _names_read_by(code: CodeType) -> _Names:
    """Those of the functions inside it too. A name that is only counted up or appended to is not read."""
    attributes, variables, modules = set[str](), list[str](), list[str]()
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("EXTENDED_ARG", "SWAP")]
    for at, step in enumerate(steps):
        after = [(later.opname.partition("_")[0], later.argval) for later in steps[at + 1 : at + 4]]
        is_log = after[:1] == [("LOAD", "append")]
        is_counter = [kind for kind, _ in after] == ["LOAD", "BINARY", "STORE"] and after[2][1] == step.argval
        if isinstance(step.argval, CodeType):
            inner = _names_read_by(step.argval)
            attributes.update(inner.attributes)
            variables += inner.variables
            modules += inner.modules
        elif is_log or (is_counter and after[0][1] == 1):
            continue
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(step.argval)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF"):
            variables.append(step.argval)
        elif step.opname == "IMPORT_NAME":
            modules.append(step.argval)
    attributes |= _READS_ANY_ATTRIBUTE.intersection(variables)
    return _Names(frozenset(attributes), tuple(dict.fromkeys(variables)), tuple(modules))


@lru_cache(4096)
def _is_library(module: str | None, homes: frozenset[str]) -> bool:
    """Whether it is Python's, NumPy's or ours, or else is installed and in none of the packages `homes`."""
    package = str(module).partition(".")[0]
    if package in ("shapewise", "numpy", "ml_dtypes"):
        return not str(module).startswith("shapewise.models.")
    file = getattr(sys.modules.get(str(module)), "__file__", None) or _PYTHONS
    if package in sys.stdlib_module_names and file.startswith(_PYTHONS):
        return True
    return "-packages" in file and package not in homes


def _package_of(root: Any) -> str:
    return str(getattr(root.func if isinstance(root, partial) else root, "__module__", "")).partition(".")[0]


def _can_change(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.flags.writeable or _can_change(array.base))


class Reach:
    """What some values reach now. Two with one `key` differ only in their `arrays`."""

    def __init__(self, roots: Sequence[Any], *, has_constants: bool = True) -> None:
        """With `has_constants`, an array that cannot change is part of the key, by its identity."""
        self.key: list[Any] = []
        self.arrays: list[Array] = []
        self.exposed: set[int] = set()
        """The ids of arrays that lie where no stand-in can be put."""
        self.identified: list[Any] = []
        """The objects whose ids are in the key."""
        self._homes, self._has_constants = frozenset(map(_package_of, roots)), has_constants
        self._getters: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._collections: list[tuple[Any, tuple[Any, ...]]] = []
        self._places: list[tuple[Callable[[], Any], Setter]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._attributes = set(_CALLED_BY_PYTHON)
        self._scopes: list[tuple[Any, Any, set[str]]] = []
        self._classes: set[int] = set()
        for root in roots:
            self._visit(root, False)
        self._read_attributes()
        self.can_change = bool(self._getters or self._collections or self.arrays)
        del self._seen, self._scopes, self._classes  # they would keep the roots alive

    def is_current(self) -> bool:
        """Whether everything is still bound to what it was. Every call runs this."""
        for collection, items in self._collections:
            if len(collection) != len(items) or not all(map(operator.is_, collection, items)):
                return False
        try:
            return all(map(operator.is_, map(operator.call, self._getters), self._values))
        except (AttributeError, ValueError):  # a slot or a cell has been emptied
            return False

    @contextmanager
    def standing_in(self, stand_in: Callable[[Array], StandIn]) -> Iterator[None]:
        """Meanwhile, the places that hold arrays hold their stand-ins."""

        def replaced(value: Any) -> Any:
            if not isinstance(value, tuple):
                return stand_in(value) if type(value) in (np.ndarray, np.memmap) else value
            items = list(map(replaced, value))
            return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)

        changes = [
            (get, put, old, new) for get, put in self._places if (new := replaced(old := get())) is not old
        ]
        for _, put, _, new in changes:
            put(new)
        try:
            yield
        finally:
            for get, put, old, new in changes:
                with suppress(LookupError, AttributeError, ValueError):  # the function has removed it
                    if get() is new:
                        put(old)

    def _watch(self, get: Callable[[], Any], put: Setter) -> None:
        self._getters.append(get)
        self._values.append(value := get())
        if isinstance(value, np.ndarray | tuple):
            self._places.append((get, put))
        self._visit(value, True)

    def _visit(self, value: Any, is_replaceable: bool) -> None:
        kind = type(value)
        if issubclass(kind, VALUES) or value is _MISSING:
            self.key += static_key(value)
            return
        if issubclass(kind, tuple):
            self.key += kind, len(value)
            for item in value:
                self._visit(item, is_replaceable)
            if kind is tuple:
                return
        elif is_array(value) and not (is_replaceable and kind in (np.ndarray, np.memmap)):
            self.exposed.add(id(value))
        if id(value) in self._seen:
            self.key.append(self._seen[id(value)][0])
            return
        self._seen[id(value)] = len(self._seen), value
        self.key.append(kind)
        if kind is FunctionType:
            self._visit_function(value)
        elif isinstance(value, Symbolic | StandIn | PackedWeights):
            self._identify(value)
        elif is_array(value):
            self._visit_array(value)
        elif isinstance(value, list | dict | set | frozenset | deque):
            self._visit_collection(value)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._visit(getattr(value, "__func__", value.__name__), False)
            self._visit(value.__self__, False)
        elif issubclass(kind, partial):
            self._visit_partial(weakref.proxy(value))
        else:
            self._visit_object(value)

    def _identify(self, value: Any) -> None:
        self.key.append(id(value))
        self.identified.append(value)

    def _visit_array(self, value: Any) -> None:
        if isinstance(value, np.ndarray) and (_can_change(value) or not self._has_constants):
            self.arrays.append(value)
            return
        self._identify(value)
        if not isinstance(value, np.ndarray):
            with suppress(TypeError, ValueError, RuntimeError):  # another library's, which NumPy cannot view
                self.arrays.append(np.asarray(value))
                self.exposed.add(id(self.arrays[-1]))

    def _visit_collection(self, value: Any) -> None:
        is_dict = isinstance(value, dict)
        items = value.values() if is_dict else value
        self._collections.append((items, tuple(items)))
        self.key.append(len(value))
        if is_dict:
            self._collections.append((value, tuple(value)))
            self._visit(tuple(value), False)
        is_replaceable = not isinstance(value, set | frozenset)
        for place, item in value.items() if is_dict else enumerate(value):
            if is_replaceable and isinstance(item, np.ndarray | tuple):
                self._places.append((partial(value.__getitem__, place), partial(value.__setitem__, place)))
            self._visit(item, is_replaceable)

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if vars(function):
            self._scopes.append((vars(function), None, set()))
        if _is_library(scope.get("__name__"), self._homes):
            self._identify(function)
            self._visit(getattr(function, "__wrapped__", None), False)
            return
        names, cells = _names_read_by(code), dict(zip(code.co_freevars, function.__closure__ or ()))
        self.key.append(code)
        self._attributes |= names.attributes
        for name in names.variables:
            if name in cells:
                with suppress(ValueError):  # not assigned yet
                    self._watch_attribute(cells[name], "cell_contents")
            elif name in scope:
                self._watch(partial(scope.get, name, _MISSING), partial(scope.__setitem__, name))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch_attribute(weakref.proxy(function), name)
        for name in names.modules:
            self._visit(sys.modules.get(name), False)

    def _watch_attribute(self, holder: Any, name: str) -> None:
        self._watch(partial(getattr, holder, name), partial(setattr, holder, name))

    def _visit_partial(self, value: Any) -> None:
        self._visit(value.func, False)
        self._visit(value.keywords, False)
        self._watch(
            lambda: value.args, lambda args: value.__setstate__((value.func, args, value.keywords, None))
        )

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        is_record = (
            dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__ and kind.__hash__ is not None
        )
        if is_record:
            self._attributes.update(field.name for field in dataclasses.fields(value))
        elif kind.__eq__ is object.__eq__ or kind.__hash__ is None:
            self._identify(value)
        elif not isinstance(value, tuple):
            self.key += static_key(value)
        if isinstance(value, ModuleType):
            if not _is_library(value.__name__, self._homes):
                self._scopes.append((vars(value), None, set()))
            return
        for owner in (value if isinstance(value, type) else kind).__mro__:
            if not _is_library(owner.__module__, self._homes):
                if id(owner) not in self._classes:  # once, however many objects it has
                    self._classes.add(id(owner))
                    self._scopes.append((vars(owner), owner, set()))
                slots = [name for name, x in vars(owner).items() if isinstance(x, MemberDescriptorType)]
                for name in slots:
                    if not isinstance(value, type) and hasattr(value, name):
                        self._watch(partial(getattr, value, name), partial(object.__setattr__, value, name))
        if isinstance(value, type):
            self._visit(value.__init__ if isinstance(value.__init__, FunctionType) else None, False)  # type: ignore[misc]
            return
        if type(own := getattr(value, "__dict__", None)) is dict:
            self._collections.append((own, tuple(own)))
            self._scopes.append((own, None, set()))
        if _is_library(kind.__module__, self._homes) and (callable(value) or hasattr(kind, "__get__")):
            for name in _WRAPPED:
                self._visit(getattr(value, name, None), False)

    def _read_attributes(self) -> None:
        """Each name may be that of any object. A method that is found reads more names, of more objects."""
        known = (len(self._attributes), 0)
        while known != (len(self._attributes), len(self._scopes)):
            known = (len(self._attributes), len(self._scopes))
            reads_any = not self._attributes.isdisjoint(_READS_ANY_ATTRIBUTE)
            for number, (scope, owner, done) in enumerate(self._scopes):
                for name in [name for name in scope if name not in done]:
                    if name in self._attributes or (reads_any and not name.startswith("__")):
                        done.add(name)
                        self.key += number, name
                        put = partial(setattr, owner, name) if owner else partial(scope.__setitem__, name)
                        self._watch(partial(scope.get, name, _MISSING), put)
