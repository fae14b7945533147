"""Tuning tables: the measured winners of `shapewise tune`, as a JSON file that is a policy."""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, get_type_hints

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.plan import Plan, PlanAttr
from shapewise.lowering.kernels.problem import Problem
from shapewise.machine.target import Target, host_cpu_name
from shapewise.passes.planning.built_in import DEFAULT
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.policy import Choose

FORMAT = 1
MAX_BYTES = 32 << 20

_TABLE_FIELDS = {"format": int, "cpu": str, "target": str, "cores": int, "entries": list}
_ENTRY_FIELDS = {"op": str, "sizes": dict, "types": dict, "options": dict, "plan": dict}
_OPS = ("attention", "cached_attention", "matmul", "qmatmul", "grouped_matmul", "softmax", "elementwise")
_SIZES: tuple[str, ...] = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "value_size")
_SIZES += ("m", "n", "k", "experts", "rows", "columns")
_KINDS = {int: "an integer", str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def table_text(winners: Iterable[tuple[Problem, Plan]], target: Target) -> str:
    """The file for plans that were measured on this machine, one entry a line."""
    entries = {problem.key: {**asdict(problem), "plan": plan.as_dict()} for problem, plan in winners}
    header = json.dumps(
        {"format": FORMAT, "cpu": host_cpu_name(), "target": target.name, "cores": target.cores}
    )
    lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries.values())
    return f'{header[:-1]}, "entries": [\n{lines}\n]}}\n'


def load_table(path: str | os.PathLike[str]) -> Choose:
    """The `choose` function of a table. Whatever the table does not settle, the default policy does."""
    file, default = os.fspath(path), DEFAULT
    try:
        table = _read_json(file)
        plans = _read_plans(table)
    except json.JSONDecodeError as error:
        raise ShapewiseError(f"not valid JSON: {error.msg}", f"{file}:{error.lineno}:{error.colno}") from None
    except ShapewiseError as error:
        raise ShapewiseError(error.message, file) from None
    name, warned = os.path.basename(file), False

    def choose(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        nonlocal warned
        there, here = f"{table['cpu']} ({table['target']})", f"{host_cpu_name()} ({target.name})"
        if there != here and not warned:
            warned = True
            warnings.warn(
                f"{file} was tuned on another CPU, {there}, not on {here}; tune again", stacklevel=1
            )
        plan = plans.get(problem.key)
        for candidate in candidates:
            if candidate.plan == plan:
                return candidate.because(f"measured fastest, in {name}")
        chosen = default.choose(problem, target, candidates)
        why = f"the plan in {name} is no candidate here" if plan else f"not in {name}"
        return chosen.because(f"{why}, so the default: {chosen.reason}")

    return choose


def _read_json(file: str) -> Any:
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ShapewiseError(f"cannot read the tuning table: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ShapewiseError(f"a tuning table is limited to {MAX_BYTES >> 20} MiB")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    try:
        return json.loads(text, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError:
        raise
    except (RecursionError, ValueError):
        raise ShapewiseError("not a tuning table: it nests too deeply, or holds an enormous number") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ShapewiseError(f"field {name!r} is given twice")
        fields[name] = value
    return fields


def _check_fields(value: Any, kinds: Mapping[str, type], required: Iterable[str]) -> None:
    if not isinstance(value, dict):
        raise ShapewiseError("expected a JSON object, as `shapewise tune` writes")
    for name, field in value.items():
        if name not in kinds:
            raise ShapewiseError(unknown_name("field", name, kinds))
        if type(field) is not kinds[name]:
            raise ShapewiseError(f"{name} must be {_KINDS[kinds[name]]}, not {json.dumps(field):.40}")
    if missing := [name for name in required if name not in value]:
        raise ShapewiseError(f"field {missing[0]!r} is missing")


def _read_plans(table: Any) -> dict[str, Plan]:
    # The version comes first: another format may have other fields.
    if isinstance(table, dict) and type(version := table.get("format")) is int and version != FORMAT:
        raise ShapewiseError(
            f"the table has format {version}, but this shapewise reads format {FORMAT}; tune again"
        )
    _check_fields(table, _TABLE_FIELDS, _TABLE_FIELDS)
    plans: dict[str, Plan] = {}
    plan_fields = get_type_hints(Plan)
    for number, entry in enumerate(table["entries"], 1):
        try:
            _check_fields(entry, _ENTRY_FIELDS, _ENTRY_FIELDS)
            if entry["op"] not in _OPS:
                raise ShapewiseError(unknown_name("op", entry["op"], _OPS))
            _check_fields(entry["sizes"], dict.fromkeys(_SIZES, int), ())
            _check_fields(entry["types"], dict.fromkeys(entry["types"], str), ())
            if unknown := set(entry["types"].values()) - ELEMENTS.keys():
                raise ShapewiseError(unknown_name("type", min(unknown), ELEMENTS))
            _check_fields(entry["plan"], plan_fields, ("fused", "threads", "kernel"))
            PlanAttr.check(entry["plan"])
            plan = Plan(**entry["plan"])
            problem = Problem(entry["op"], entry["sizes"], entry["types"], entry["options"])
            if plans.setdefault(problem.key, plan) != plan:
                raise ShapewiseError("an earlier entry gives the same problem another plan")
        except ShapewiseError as error:
            raise ShapewiseError(f"entry {number}: {error.message}") from None
    return plans
