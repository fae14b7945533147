"""What the planner decided for an op, as it is recorded in the IR."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any, Self

from xdsl.irdl import irdl_attr_definition

from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.records import RecordAttr

MAX_THREADS = 1024
WORK_PER_CLAIM = 1 << 16
"""Threads claim tasks in batches of about this many multiply-adds, which outweigh a contended atomic."""
ATTENTION_KERNELS = ("queries", "head")


class ProductKernel:
    BLOCKED, DIRECT, ADAPTIVE, PAIRED = "blocked", "direct", "adaptive", "paired"


PRODUCT_KERNELS = (ProductKernel.BLOCKED, ProductKernel.DIRECT, ProductKernel.ADAPTIVE, ProductKernel.PAIRED)
STREAM, HALO = "stream", "halo"
"""The kernels of a whole fusion. One of its ops has the plan."""
KERNELS = (*ATTENTION_KERNELS, *PRODUCT_KERNELS, STREAM, HALO, "rowwise")


@dataclass(frozen=True)
class Plan:
    """One legal way to run an op. It sets the speed, never the answer."""

    fused: bool
    threads: int
    kernel: str
    """Fused attention has "queries" or the "head" in the vector lanes. A product is "blocked" for
    the caches, reads its weights "direct"ly, or is "adaptive" to each group; "paired" is blocked, on
    bf16 dot products. Glue is "rowwise"."""
    tile_rows: int = 1
    """The rows of one register tile."""
    block_rows: int = 1
    """The rows of one task."""
    block_columns: int = 1
    """The keys of one softmax step, or the output columns of one task."""
    splits: int = 1
    """How many tasks share the keys of one row."""
    pad: int = 1
    """Head sizes are padded to a multiple of this."""
    align_rows: int = 1
    """Each expert's rows are padded to a multiple of this."""

    @property
    def streams(self) -> bool:
        """Whether its long reductions run block by block with carried state, and not on whole rows."""
        return self.kernel in (STREAM, *ATTENTION_KERNELS)

    def __str__(self) -> str:
        parts = (
            [self.kernel]
            if self.kernel in (STREAM, HALO)
            else ["fused" if self.fused else "unfused", self.kernel]
        )
        if self.kernel != "rowwise":
            parts += [f"tile {self.tile_rows}", f"block {self.block_rows}x{self.block_columns}"]
        options = {"splits": self.splits, "pad": self.pad, "align": self.align_rows}
        parts += [f"{name} {value}" for name, value in options.items() if value > 1]
        return ", ".join([*parts, f"{self.threads} thread" + "s" * (self.threads > 1)])

    def as_dict(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(Plan)}


LIMITS = {
    "threads": MAX_THREADS,
    "tile_rows": 64,
    "block_rows": 1024,
    "block_columns": 4096,
    "splits": MAX_THREADS,
    "pad": 1024,
    "align_rows": 1024,
}


@irdl_attr_definition
class PlanAttr(RecordAttr):
    """A whole plan or, written by hand, only the fields that the planner must keep."""

    name = "sw.plan"
    RECORD = Plan

    @classmethod
    def of(cls, plan: Plan) -> Self:
        required = ("fused", "threads", "kernel")
        return cls(tuple(item for item in plan.as_dict().items() if item[0] in required or item[1] != 1))

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> None:
        if fields.get("kernel", KERNELS[0]) not in KERNELS:
            raise ShapewiseError(unknown_name("kernel", fields["kernel"], KERNELS))
        for name, limit in LIMITS.items():
            if not 1 <= fields.get(name, 1) <= limit:
                raise ShapewiseError(f"{name} must be in 1..{limit}, not {fields[name]}")

    @property
    def plan(self) -> Plan | None:
        """The plan, if it is whole."""
        given: dict[str, Any] = dict(self.data)
        return Plan(**given) if given.keys() >= {"fused", "threads", "kernel"} else None


def checked_threads(threads: object) -> int:
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= int(threads) <= MAX_THREADS:
        raise ShapewiseError(f"threads must be an integer in 1..{MAX_THREADS}, not {threads!r}")
    return int(threads)
