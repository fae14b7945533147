"""Finding the policy that a name, a file, a function or an object stands for."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, TypeAlias

from xdsl.passes import ModulePass

from shapewise.dialects.base import BUILT_IN_POLICIES
from shapewise.dialects.errors import ShapewiseError, blaming, unknown_name
from shapewise.passes.planning.built_in import DEFAULT, built_in_policy
from shapewise.passes.planning.policy import Policy

PolicySpec: TypeAlias = Any
"""A name, a path, a `choose` function, an object with `choose` or `fuse`, or None for the ambient one."""

_FUNCTIONS = ("choose", "fuse", "partition", "estimate")
_PARTS = (*_FUNCTIONS, "passes", "tile_passes")


class Ambient:
    """What `set_policy` chose."""

    policy: Policy | None = None
    file: str | None = None
    version: object = None
    """The file that it came from, and the state that this was in."""


def set_policy(policy: PolicySpec) -> None:
    """Use this policy for everything that names none. None goes back to SHAPEWISE_POLICY, or the default."""
    Ambient.policy = None if policy is None else load_policy(policy)
    Ambient.version = _version_of(policy) if isinstance(policy, str | os.PathLike) else None
    Ambient.file = os.path.abspath(policy) if Ambient.version else None


def current_policy() -> Policy:
    """A file is read again once it has been edited."""
    if Ambient.policy:
        version = Ambient.file and _version_of(Ambient.file)
        return _named(Ambient.file, version) if version and version != Ambient.version else Ambient.policy
    name = os.environ.get("SHAPEWISE_POLICY") or "default"
    try:
        return _named(name, _version_of(name))
    except ShapewiseError as error:
        raise ShapewiseError(f"SHAPEWISE_POLICY: {error.message}", error.location) from error.__cause__


def _version_of(name: Any) -> tuple[int, ...] | None:
    try:
        status = None if name in BUILT_IN_POLICIES else os.stat(name)
    except OSError:
        return None
    return status and (status.st_mtime_ns, status.st_size, status.st_ino)


@lru_cache(1)
def _named(name: str, version: object) -> Policy:
    return load_policy(name)


@contextmanager
def importing_beside(file: str) -> Iterator[None]:
    """The file's neighbours can be imported. They are read afresh, and stand in for no other folder's."""
    folder, known, writes_none = Path(file).resolve().parent, set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    sys.path_importer_cache.pop(str(folder), None)
    sys.dont_write_bytecode = True  # bytecode is kept by the second, so it can miss an edit
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        sys.dont_write_bytecode = writes_none
        for name in set(sys.modules) - known:
            top, path = name.partition(".")[0], Path(getattr(sys.modules[name], "__file__", None) or "")
            if top not in known and (path.parent == folder or path.is_relative_to(folder / top)):
                del sys.modules[name]


def _from_file(name: str) -> ModuleType:
    """Runs the file afresh, with no bytecode cache, so that an edit always counts."""
    try:
        source = Path(name).read_bytes()
    except OSError as error:
        raise ShapewiseError(f"cannot read policy {name}: {error.strerror}") from None
    module = sys.modules["shapewise_policy"] = ModuleType("shapewise_policy")
    module.__file__ = name
    with blaming(f"policy {name}", name), importing_beside(name):
        exec(compile(source, name, "exec"), vars(module))
    return module


def _from_object(name: str, holder: object) -> Policy:
    """A function that is left out is the default's."""
    choose, fuse, partition, estimate = functions = [getattr(holder, part, None) for part in _FUNCTIONS]
    for part, function in zip(_FUNCTIONS, functions):
        if function is not None and not callable(function):
            raise ShapewiseError(
                f"policy {name} must define {part} as a function, or name that value otherwise"
            )
    if all(getattr(holder, part, None) is None for part in _PARTS):
        raise ShapewiseError(
            f"policy {name} must define choose(problem, target, candidates), fuse(fusion, target), "
            "partition(graph, target), estimate(kernel, target), passes or tile_passes"
        )
    if fuse and partition:
        raise ShapewiseError(f"policy {name} defines both fuse and partition; only one of them can decide")
    return Policy(
        name,
        choose or DEFAULT.function,
        fuse or DEFAULT.fuse_function,
        _passes(name, holder, "passes"),
        partition,
        estimate,
        _passes(name, holder, "tile_passes"),
    )


def _passes(name: str, holder: object, part: str) -> tuple[ModulePass, ...]:
    if (passes := getattr(holder, part, None)) is None:
        return ()
    if not isinstance(passes, list | tuple) or not all(isinstance(stage, ModulePass) for stage in passes):
        raise ShapewiseError(
            f"{part} of policy {name} must list instances of xDSL's ModulePass, not {passes!r}"
        )
    return tuple(passes)


def load_policy(spec: PolicySpec, threads: int | None = None) -> Policy:
    """`fused` and `unfused` use exactly `threads`, if it is given."""
    spec = current_policy() if spec is None else spec
    if isinstance(spec, Policy):
        return built_in_policy(spec.name, threads) if threads and spec is _built_in(spec.name) else spec
    if not isinstance(spec, str | os.PathLike):
        name = getattr(spec, "__name__", type(spec).__name__)
        if any(hasattr(spec, part) for part in _PARTS):
            return _from_object(name, spec)
        if not callable(spec):
            raise ShapewiseError(f"policy must be a name, a path or a function, not {spec!r}")
        return _from_object(name, SimpleNamespace(**{name if name in _FUNCTIONS else "choose": spec}))
    name = os.fspath(spec)
    if name in BUILT_IN_POLICIES:
        return built_in_policy(name, threads)
    if name.lower().endswith(".py"):
        return _from_object(name, _from_file(name))
    if name.lower().endswith(".json"):
        from shapewise.passes.planning.table import load_table

        return load_table(name)
    raise ShapewiseError(
        f"{unknown_name('policy', name, BUILT_IN_POLICIES)} (a file must end in .py or .json)"
    )


def is_built_in(policy: Policy, threads: int | None) -> bool:
    """Whether its name and `threads` say all that it does."""
    return policy.name in BUILT_IN_POLICIES and load_policy(policy, threads) is built_in_policy(
        policy.name, threads
    )


def _built_in(name: str) -> Policy | None:
    return built_in_policy(name, None) if name in BUILT_IN_POLICIES else None
