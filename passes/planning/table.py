"""Tuning tables: the measured winners of `shapewise tune`, as a JSON file that is a policy.

Format 1 holds plans. Format 2 adds the answers about fusions.
"""

import json
import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, NotRequired, get_args

from pydantic import with_config
from typing_extensions import TypedDict
from xdsl.ir import Operation

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.plan import Plan, PlanAttr
from shapewise.dialects.pointwise import FUNCTIONS
from shapewise.lowering.formats.registry import FORMATS
from shapewise.lowering.fusion.nodes import VIEW_OPS
from shapewise.lowering.kernels.families import RULES
from shapewise.lowering.kernels.problem import Kind, Problem
from shapewise.machine.host import host_cpu_name
from shapewise.machine.target import Target
from shapewise.passes.fusing.graph import Fusion, fusion_key
from shapewise.passes.fusing.moves import FusionKind
from shapewise.passes.planning.built_in import DEFAULT
from shapewise.passes.planning.candidates import Candidate
from shapewise.passes.planning.policy import Policy
from shapewise.storage.documents import EXACTLY, one_of, read_document

_SIZES: tuple[str, ...] = ("batch", "heads", "kv_heads", "queries", "keys", "head_size", "value_size")
_SIZES += ("m", "n", "k", "experts", "rows", "columns")
_OP_TYPES: list[type[Operation]] = [*RULES, *VIEW_OPS]
_FUSED_OPS = [*FUNCTIONS, "sum", *(op.name.removeprefix("sw.") for op in _OP_TYPES)]


class _Plan(TypedDict):
    fused: bool
    threads: int
    kernel: str
    tile_rows: NotRequired[int]
    block_rows: NotRequired[int]
    block_columns: NotRequired[int]
    splits: NotRequired[int]
    pad: NotRequired[int]
    align_rows: NotRequired[int]


class _Entry(TypedDict):
    op: Annotated[str, one_of("op", [kind.value for kind in Kind])]
    sizes: dict[Annotated[str, one_of("size", _SIZES)], int]
    types: dict[str, Annotated[str, one_of("type", [*ELEMENTS, *FORMATS])]]
    options: dict[str, Any]
    plan: _Plan


class _Answer(TypedDict):
    kind: Annotated[str, one_of("kind of fusion", get_args(FusionKind))]
    ops: list[Annotated[str, one_of("op", _FUSED_OPS)]]
    rows: int
    columns: int
    saved_bytes: int
    fuse: bool


@with_config(EXACTLY)
class _File(TypedDict):
    format: int
    cpu: str
    target: str
    cores: int
    entries: list[_Entry]
    fusions: NotRequired[list[_Answer]]


@dataclass
class Table:
    cpu: str
    target: str
    cores: int
    plans: dict[str, tuple[Problem, Plan]] = field(default_factory=dict)
    answers: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Both by key."""

    @classmethod
    def for_this_machine(cls, target: Target) -> "Table":
        return cls(host_cpu_name(), target.name, target.cores)

    def add_answer(self, fusion: Fusion, fuse: bool) -> None:
        names = (name for name in _Answer.__annotations__ if name != "fuse")
        self.answers[fusion.key] = fusion.facts(*names) | {"fuse": fuse}

    @property
    def machine(self) -> str:
        return f"{self.cpu} ({self.target})"

    def text(self) -> str:
        """One entry a line, in the oldest format that can hold them."""
        entries = [{**asdict(problem), "plan": plan.as_dict()} for problem, plan in self.plans.values()]
        lists = {"entries": [{name: entry[name] for name in _Entry.__annotations__} for entry in entries]}
        if self.answers:
            lists["fusions"] = list(self.answers.values())
        header = {
            "format": 2 if self.answers else 1,
            "cpu": self.cpu,
            "target": self.target,
            "cores": self.cores,
        }
        parts = [json.dumps(header)[:-1]]
        for name, entries in lists.items():
            parts.append(f'"{name}": [\n' + ",\n".join(f"  {json.dumps(entry)}" for entry in entries) + "\n]")
        return ", ".join(parts) + "}\n"


def _of_whole_op(problem: Problem, plan: Plan) -> tuple[Problem, Plan]:
    """Tables may hold plans for a product with its bias, or for spelled-out attention. They serve the op."""
    options = {k: v for k, v in problem.options.items() if k not in ("separate_bias", "spelled_out")}
    if "separate_bias" in problem.options and problem.op == Kind.MATMUL:
        plan = replace(plan, fused=False)
    return replace(problem, options=options), plan


def read_table(file: str) -> Table:
    saved = read_document(file, "tuning table", _File, formats=(1, 2))
    table = Table(saved["cpu"], saved["target"], saved["cores"])
    migrated = []
    for number, entry in enumerate(saved["entries"], 1):
        try:
            PlanAttr.check(entry["plan"])
            plan, problem = Plan(**entry.pop("plan")), Problem(**entry)
            if (whole := _of_whole_op(problem, plan)) != (problem, plan):
                migrated.append(whole)
            if table.plans.setdefault(problem.key, (problem, plan))[1] != plan:
                raise ShapewiseError("an earlier entry gives the same problem another plan")
        except ShapewiseError as error:
            raise ShapewiseError(f"entry {number}: {error.message}", file) from None
    for problem, plan in migrated:
        table.plans.setdefault(problem.key, (problem, plan))
    for number, entry in enumerate(saved.get("fusions", ()), 1):
        if table.answers.setdefault(fusion_key(entry), entry)["fuse"] != entry["fuse"]:
            raise ShapewiseError(f"fusion {number}: an earlier entry gives it the other answer", file)
    return table


def load_table(file: str) -> Policy:
    """Whatever the table does not settle, the default policy does."""
    table, name, warned = read_table(file), os.path.basename(file), False

    def choose(problem: Problem, target: Target, candidates: Sequence[Candidate]) -> Candidate:
        nonlocal warned
        if table.machine != (here := Table.for_this_machine(target).machine) and not warned:
            warned = True
            warnings.warn(
                f"{file} was tuned on another CPU, {table.machine}, not on {here}; tune again", stacklevel=1
            )
        _, plan = table.plans.get(problem.key, (None, None))
        for candidate in candidates:
            if candidate.plan == plan:
                return candidate.because(f"measured fastest, in {name}")
        chosen = DEFAULT.choose(problem, target, candidates)
        why = f"the plan in {name} is no candidate here" if plan else f"not in {name}"
        return chosen.because(f"{why}, so the default: {chosen.reason}")

    def fuse(fusion: Fusion, target: Target) -> tuple[bool, str]:
        if fusion.key in table.answers:
            return table.answers[fusion.key]["fuse"], f"measured fastest, in {name}"
        verdict, reason = DEFAULT.fuse(fusion, target)
        return verdict, f"not in {name}, so the default: {reason}"

    return Policy(file, choose, fuse)
