"""All that a function can reach besides the arrays of a call: closures, globals, attributes and their items.

A trace depends on these as it does on its arguments. They are found by following every name in the code,
whatever it does with it. For `self.layers[0].w`, that is the attributes `layers` and `w` of every object that
is found, and all the items of every list.
"""

import builtins
import dataclasses
import operator
import os
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from shapewise.dialects.elements import Array
from shapewise.graph.captures import StandIn
from shapewise.graph.tensor import Symbolic
from shapewise.tracing.names import Line, is_pure, names_in
from shapewise.tracing.packing import PackedWeights
from shapewise.tracing.trees import VALUES, is_array, static_key

_PYTHONS = os.path.dirname(os.__file__)
Getter = Callable[[], Any]
Setter = Callable[[Any], Any]
_ANY_ATTRIBUTE = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "methodcaller", "asdict", "astuple"}
_OPEN_BUILT_INS = {"open", "input", "eval", "exec", "globals", "__import__"}
_OPEN_IN_NUMPY = {"random", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
_HIDING_ITEMS = ("builtins", "collections", "itertools")
"""Their iterators, views and other containers."""
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")
_OF_DATACLASSES = ("__repr__", "__eq__", "__hash__", "__setattr__", "__delattr__")
_WRAPPED = ("__wrapped__", "__func__", "fget", "fset", "func", "registry")
_MISSING = object()
_END = (object(),)
"""It follows the items of a collection, so one that grows or shrinks no longer matches."""


@lru_cache(4096)
def _is_library(module: str | None, homes: frozenset[str]) -> bool:
    """Whether it is Python's own, or else is installed and in none of the packages `homes`."""
    package = str(module).partition(".")[0]
    file = getattr(sys.modules.get(str(module)), "__file__", None) or _PYTHONS
    if package in sys.stdlib_module_names and file.startswith(_PYTHONS):
        return True
    return "-packages" in file and package not in (*homes, "shapewise")


def _package_of(root: Any) -> str:
    return str(getattr(root.func if isinstance(root, partial) else root, "__module__", "")).partition(".")[0]


def _replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, tuple):
        return change(value)
    items = [_replaced(item, change) for item in value]
    return value if all(map(operator.is_, items, value)) else tuple.__new__(type(value), items)


class Reach:
    """What some values reach now. Two with one `key` differ only in their `arrays`."""

    def __init__(self, roots: Sequence[Any], ran: set[Line] | None = None) -> None:
        """With `ran`, only the names in those lines are followed."""
        self.key: list[Any] = []
        self.arrays: list[Array] = []
        self.exposed: set[int] = set()
        """The ids of arrays that lie where no stand-in can be put."""
        self.identified: list[Any] = []
        """The objects whose ids are in the key."""
        self.is_open = False
        """Whether it leads to state that cannot be watched: a generator, the clock, a file, a library."""
        self._homes, self._ran = frozenset(map(_package_of, roots)), ran
        self._getters: list[Getter] = []
        self._values: list[Any] = []
        self._collections: list[Any] = []
        self._namespaces: list[Any] = []
        self._places: list[tuple[Getter, Setter, Any]] = []
        self._seen: dict[int, tuple[int, Any]] = {}
        self._attributes: set[str] = set()
        self._scopes: dict[int, tuple[Any, Any, set[str]]] = {}
        for root in roots:
            self._visit(root, False)
        self._read_attributes()
        if not self._attributes.isdisjoint({"hasattr", *_ANY_ATTRIBUTE}):  # so a new attribute shows too
            self._namespaces += [scope for scope, owner, _ in self._scopes.values() if owner]
            self.key += [tuple(scope) for scope in self._namespaces]
        self.is_open |= id(np) in self._seen and not self._attributes.isdisjoint(_OPEN_IN_NUMPY)
        self._collections += [*self._namespaces, _END] if self._namespaces else []
        self._values += chain(*self._collections)
        self.can_change = bool(self._values or self.arrays)
        del self._seen, self._scopes  # they would keep the roots alive

    def is_current(self) -> bool:
        """Whether everything is still bound to what it was. Every call runs this."""
        now = map(operator.call, self._getters)
        try:
            return all(
                map(operator.is_, chain(now, *self._collections) if self._collections else now, self._values)
            )
        except (AttributeError, ValueError):  # a slot or a cell has been emptied
            return False

    def replace(self, change: Callable[[Any], Any]) -> list[tuple[Getter, Setter, Any, Any]]:
        """Each place gets `change` of what it holds. This lists them, with their old and new values."""
        changes = [(get, put, old, _replaced(old, change)) for get, put, old in self._places]
        for _, put, old, new in changes:
            if new is not old:
                put(new)
        return changes

    @contextmanager
    def standing_in(
        self, stand_in: Callable[[Array], StandIn], roots: Sequence[Any] = ()
    ) -> Iterator[list[Any]]:
        """Meanwhile, the places that hold arrays hold their stand-ins.

        Afterwards `roots` reach no stand-in. The traced values that they reached are moved to the list.
        """
        kept: list[Symbolic] = []

        def settled(value: Any, old: Any = None) -> Any:
            if isinstance(value, Symbolic):
                kept.append(value)
                return old
            return value._array if isinstance(value, StandIn) else value

        changes = self.replace(lambda x: stand_in(x) if type(x) in (np.ndarray, np.memmap) else x)
        try:
            yield kept
        finally:
            for get, put, old, new in changes:
                with suppress(LookupError, AttributeError, ValueError):  # the function has removed it
                    if (now := get()) is not old and (now is new or (roots and settled(now, old) is old)):
                        put(old)
            if roots and not self.is_current():
                Reach(roots).replace(settled)

    def _watch(self, get: Getter, put: Setter) -> None:
        self._values.append(value := get())
        self._getters.append(get)
        self._places.append((get, put, value))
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
            self._visit_class(kind)
        elif isinstance(value, MethodType | BuiltinMethodType):
            self._visit(getattr(value, "__func__", value.__name__), False)
            self._visit(value.__self__, False)
            is_compiled = isinstance(value.__self__, ModuleType | None)
            self.is_open |= is_compiled and (
                not is_pure(value.__module__) or value.__name__ in _OPEN_IN_NUMPY
            )
        elif issubclass(kind, partial):
            self._visit_partial(weakref.proxy(value))
        else:
            self._visit_object(value)

    def _identify(self, value: Any) -> None:
        self.key.append(id(value))
        self.identified.append(value)

    def _visit_array(self, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            self.is_open |= value.dtype.hasobject
            return
        self._identify(value)
        try:
            self.arrays.append(view := np.asarray(value))
            self.exposed.add(id(view))
            self.is_open |= view.flags.owndata and view is not np.asarray(value)
        except (TypeError, ValueError, RuntimeError):  # another library's, which NumPy cannot view
            self.is_open = True

    def _visit_collection(self, value: Any) -> None:
        is_dict = isinstance(value, dict)
        self._collections += (value, value.values(), _END) if is_dict else (value, _END)
        self.key.append(len(value))
        if is_dict:
            self._visit(tuple(value), False)
        is_replaceable = not isinstance(value, set | frozenset)
        for at, item in value.items() if is_dict else enumerate(value):
            if is_replaceable and isinstance(item, np.ndarray | tuple | Symbolic):
                self._places.append((partial(value.__getitem__, at), partial(value.__setitem__, at), item))
            self._visit(item, is_replaceable)

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        if vars(function):
            self._scopes[id(function)] = vars(function), None, set()
        if is_pure(module := scope.get("__name__")) or _is_library(module, self._homes):
            self._identify(function)
            self._visit(tuple(getattr(function, name, None) for name in _WRAPPED), False)
            may_run = self._ran is None or (code.co_filename, code.co_firstlineno) in self._ran
            self.is_open |= function.__name__ in _OPEN_IN_NUMPY if is_pure(module) else may_run
            return
        self.key.append(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        names = [x for x in names_in(code, code.co_filename) if self._ran is None or x.line in self._ran]
        for name, kind, is_appended_to in dict.fromkeys((x.text, x.kind, x.is_appended_to) for x in names):
            if kind == "MODULE":
                self.is_open |= name not in sys.modules
                self._visit(sys.modules.get(name), False)
            elif kind == "DEREF":
                with suppress(KeyError, ValueError):  # the function's own, or not assigned yet
                    # Appending to a list reads nothing of it. Any other use of the name is watched.
                    if not (is_appended_to and type(cells[name].cell_contents) is list):
                        self._watch_attribute(cells[name], "cell_contents")
            elif kind not in ("GLOBAL", "NAME") or (
                name not in scope and name in {"hasattr", *_ANY_ATTRIBUTE}
            ):
                self._attributes.add(name)
            elif name not in scope and hasattr(builtins, name):
                self.is_open |= name in _OPEN_BUILT_INS
            elif not (is_appended_to and type(scope.get(name)) is list):
                self._attributes |= _ANY_ATTRIBUTE & {name}
                self._watch(partial(scope.get, name, _MISSING), partial(scope.__setitem__, name))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._watch_attribute(weakref.proxy(function), name)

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
        elif kind.__eq__ in (object.__eq__, weakref.ref.__eq__) or kind.__hash__ is None:
            self._identify(value)
        elif not isinstance(value, tuple):
            self.key += static_key(value)
        if isinstance(value, ModuleType):
            if not is_pure(value.__name__):
                self._scopes[id(value)] = vars(value), value, set()
            return
        if isinstance(value, type):
            self._visit_class(value)
            self._visit(tuple(getattr(value, name, None) for name in _CONSTRUCTORS), False)
            return
        self._visit_class(kind)
        for owner in kind.__mro__:
            for name, member in vars(owner).items() if "__slots__" in vars(owner) else ():
                if isinstance(member, MemberDescriptorType) and hasattr(value, name):
                    self._watch(partial(getattr, value, name), partial(object.__setattr__, value, name))
            if owner.__module__ in _HIDING_ITEMS and "__iter__" in vars(owner):
                self.is_open |= not isinstance(value, tuple | range)
        if is_pure(kind.__module__) and (callable(value) or hasattr(kind, "__get__")):
            self._visit(tuple(getattr(value, name, None) for name in _WRAPPED), False)
            self._attributes |= _ANY_ATTRIBUTE & {kind.__name__}
        elif type(own := getattr(value, "__dict__", None)) is dict:
            self._namespaces.append(own)
            self._scopes[id(value)] = own, None, set()
        if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):  # of a class in C
            self.is_open |= not is_pure(value.__objclass__.__module__)

    def _visit_class(self, kind: type) -> None:
        """Once, however many objects it has. Python calls its special methods without their names."""
        for owner in kind.__mro__:
            if id(owner) not in self._scopes and not is_pure(owner.__module__):
                self._scopes[id(owner)] = vars(owner), owner, set()
                special = {name for name, x in vars(owner).items() if name.startswith("__") and callable(x)}
                is_generated = dataclasses.is_dataclass(owner)
                self._attributes |= special - {*_CONSTRUCTORS, *(_OF_DATACLASSES if is_generated else ())}

    def _read_attributes(self) -> None:
        """Each name may be that of any object. A method that is found reads more names, of more objects."""
        known = None
        while known != (len(self._attributes), len(self._scopes)):
            known = (len(self._attributes), len(self._scopes))
            reads_any = not self._attributes.isdisjoint(_ANY_ATTRIBUTE)
            for number, (scope, owner, done) in enumerate(list(self._scopes.values())):
                # A class may come to override what it inherits.
                inherited = [base for base in getattr(owner, "__mro__", ())[1:] if id(base) in self._scopes]
                for name in chain(list(scope), *map(vars, inherited)):
                    if name in done:
                        continue
                    if name in self._attributes or (reads_any and not name.startswith("__")):
                        done.add(name)
                        self.key += number, name
                        put = partial(setattr, owner, name) if owner else partial(scope.__setitem__, name)
                        self._watch(partial(scope.get, name, _MISSING), put)
