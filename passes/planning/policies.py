"""Finding the policy that a name, a file, a function or an object stands for."""

import os
import sys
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

_PARTS = ("choose", "fuse", "partition", "passes")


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


def _from_file(name: str) -> ModuleType:
    """Runs the file afresh, with no bytecode cache, so that an edit always counts."""
    try:
        source = Path(name).read_bytes()
    except OSError as error:
        raise ShapewiseError(f"cannot read policy {name}: {error.strerror}") from None
    module = sys.modules["shapewise_policy"] = ModuleType("shapewise_policy")
    module.__file__ = name
    with blaming(f"policy {name}", name):
        exec(compile(source, name, "exec"), vars(module))
    return module


def _from_object(name: str, holder: object) -> Policy:
    """A function that is left out is the default's."""
    choose, fuse, partition, passes = parts = [getattr(holder, part, None) for part in _PARTS]
    if all(part is None for part in parts) or not all(f is None or callable(f) for f in parts[:3]):
        raise ShapewiseError(
            f"policy {name} must define choose(problem, target, candidates), fuse(fusion, target), "
            "partition(graph, target) or passes"
        )
    if fuse and partition:
        raise ShapewiseError(f"policy {name} defines both fuse and partition; only one of them can decide")
    passes = () if passes is None else passes
    if not isinstance(passes, list | tuple) or not all(isinstance(stage, ModulePass) for stage in passes):
        raise ShapewiseError(
            f"passes of policy {name} must list instances of xDSL's ModulePass, not {passes!r}"
        )
    return Policy(name, choose or DEFAULT.function, fuse or DEFAULT.fuse_function, tuple(passes), partition)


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
        return _from_object(
            name, SimpleNamespace(**{name if name in ("fuse", "partition") else "choose": spec})
        )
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


def _built_in(name: str) -> Policy | None:
    return built_in_policy(name, None) if name in BUILT_IN_POLICIES else None
