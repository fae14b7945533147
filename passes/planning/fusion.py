"""What a policy is told about a legal fusion."""

import json
from dataclasses import dataclass
from typing import Literal, TypeAlias

FusionKind: TypeAlias = Literal["chain", "epilogue", "prologue", "siblings"]


@dataclass(frozen=True)
class Fusion:
    kind: FusionKind
    ops: tuple[str, ...]
    """What the one kernel would compute, in order, such as ("matmul", "add", "tanh")."""
    rows: int
    columns: int
    """The size of its largest result, with all the leading axes as rows."""
    saved_bytes: int
    """What is no longer written to memory, or read from it."""
    extra_flops: int
    """The arithmetic that is repeated instead."""
    gain: float
    """Seconds, by the cost model. It is negative for a loss."""

    @property
    def key(self) -> str:
        """The same for fusions that would take the same time, on whichever CPU."""
        return json.dumps([self.kind, self.ops, self.rows, self.columns, self.saved_bytes])
