"""The values that an op's integer operands may hold."""

from collections.abc import Mapping

from shapewise.dialects.base import Shapes, SwOp
from shapewise.dialects.elements import Array, element_of
from shapewise.dialects.errors import error_at
from shapewise.dialects.glue import AssertOp


def check_ranges(op: SwOp, shapes: Shapes, integers: Mapping[str, Array]) -> None:
    def require(name: str, values: Array, low: int, high: int) -> None:
        for value in (int(values.min()), int(values.max())) if values.size else ():
            if not low <= value <= high:
                raise error_at(op, f"{name} holds {value}, which is outside {low}..{high}")

    for name, values in integers.items():
        if (element := element_of(op.named_operands[name])).bits == 4:
            require(name, values, *element.limits)
    if isinstance(op, AssertOp) and not integers["condition"]:
        raise error_at(op, op.message)
    if "kv_lengths" in integers:
        keys = shapes["scores"][3] if "scores" in shapes else shapes["k" if "k" in shapes else "b"][2]
        require("kv_lengths", integers["kv_lengths"], 0, keys)
    if "ids" in integers and (table := shapes.get("table", shapes.get("w"))):
        require("ids", integers["ids"], -table[0], table[0] - 1)
    if "group_ids" in integers:
        require("group_ids", integers["group_ids"], -1, shapes["w"][0] - 1)
    if "row_counts" in integers:
        require("row_counts", integers["row_counts"], 0, shapes["x"][1])
    if "offset" in integers:
        offsets, queries, (capacity, slots, *_) = integers["offset"], shapes["q"][2], shapes["keys"]
        for row, offset in enumerate(offsets.ravel().tolist()):
            if offset < 0:
                raise error_at(op, f"offset is {offset}, which is negative")
            if (length := offset + queries) > capacity:
                raise error_at(
                    op, f"the cache is full: offset {offset} + {queries} is past its {capacity} positions"
                )
            columns = (1, *shapes.get("mask", ()))[-1]
            if columns != 1 and (columns < length if offsets.ndim else columns != length):
                raise error_at(op, f"mask has {columns} columns, but offset + queries is {length}")
            if "beams" in integers:
                require("beams", integers["beams"][:offset, row if offsets.ndim else ...], 0, slots - 1)
