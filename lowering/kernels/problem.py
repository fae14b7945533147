"""What a policy is told about an op, or about a group of ops that could be fused."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.panels import ceil_div
from shapewise.lowering.formats.registry import FORMATS


class Kind(StrEnum):
    """What a problem asks for. To a policy, it is a string."""

    ATTENTION = "attention"
    CACHED_ATTENTION = "cached_attention"
    MATMUL = "matmul"
    QMATMUL = "qmatmul"
    GROUPED_MATMUL = "grouped_matmul"
    SOFTMAX = "softmax"
    ELEMENTWISE = "elementwise"
    SCAN = "scan"
    CUMSUM = "cumsum"  # only stored tables have it
    ARGSORT = "argsort"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Problem:
    op: Kind
    sizes: Mapping[str, int]
    """A size that the IR leaves open is rounded up to its bucket."""
    types: Mapping[str, str]
    options: Mapping[str, Any] = field(default_factory=dict)
    ops: tuple[str, ...] = field(default=(), compare=False)
    """All the ops of the kernel that a policy is asked about."""

    @property
    def key(self) -> str:
        return json.dumps([self.op, self.sizes, self.types, self.options], sort_keys=True)

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def is_attention(self) -> bool:
        return self.op in (Kind.ATTENTION, Kind.CACHED_ATTENTION)

    @property
    def is_product(self) -> bool:
        return self.op in (Kind.MATMUL, Kind.QMATMUL, Kind.GROUPED_MATMUL)

    @property
    def visible_keys(self) -> float:
        """How many keys the average query sees."""
        queries, keys = self.sizes["queries"], self.sizes["keys"]
        causal, (before, after) = self.options.get("causal"), self.options.get("window", (-1, -1))
        first = keys - queries if causal == "lower_right" else 0
        after = 0 if causal else after
        samples = [first + (i + 0.5) / 16 * queries - 0.5 for i in range(16)]
        ends = [keys if after < 0 else min(keys, position + after + 1) for position in samples]
        starts = [0 if before < 0 else max(0, position - before) for position in samples]
        return sum(max(0, end - start) for start, end in zip(starts, ends)) / len(samples)

    @property
    def flops(self) -> int:
        s = self.sizes
        if self.is_attention:
            return round(
                2
                * s["batch"]
                * s["heads"]
                * s["queries"]
                * self.visible_keys
                * (s["head_size"] + s["value_size"])
            )
        if self.op is Kind.SCAN:
            return int(s["columns"] * self.options["operations"])
        return 2 * s["batch"] * s["m"] * s["n"] * s["k"] if self.is_product else s["rows"] * s["columns"]

    @property
    def bytes(self) -> int:
        """The least that must be read and written."""
        s, size = self.sizes, ELEMENTS[self.types["result"]].size
        if self.is_attention:
            vectors = s["batch"] * (s["heads"] * s["queries"] + s["kv_heads"] * s["keys"])
            return vectors * (s["head_size"] + s["value_size"]) * size
        if self.is_product:
            matrices = min(s["experts"], s["m"]) if "experts" in s else s["batch"]
            return (
                round(matrices * s["n"] * s["k"] * self.weight_bytes)
                + s["batch"] * s["m"] * (s["k"] + s["n"]) * size
            )
        return int(self.options.get("bytes", 2 * math.prod(s.values()) * size))

    @property
    def weight_bytes(self) -> float:
        """The bytes of one weight of a product, with its share of the scales."""
        factors = sum(
            ELEMENTS[self.types[name]].size for name in ("scales", "zero_points") if name in self.types
        )
        return float(FORMATS[self.types["w"]].bytes_per_weight) + factors / min(
            self.options.get("group_size", 1), 256
        )


def bucket(size: int) -> int:
    """The size that is planned for in place of a dynamic one: itself up to 8, then 12, 16, 24, 32, 48, ..."""
    step = 1 << max(0, (size - 1).bit_length() - 2)
    return size if size <= 8 else int(ceil_div(size, step) * step)
