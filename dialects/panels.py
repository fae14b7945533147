"""The layout of packed weights, as a tensor encoding. The formats in lowering/formats fill it.

Weights `[..., N, K]` are cut into panels of `width` outputs. A panel is one sequential stream along
K with the outputs in the vector lanes, so the same layout serves one row or a thousand. Integers
share a 32-bit word with their neighbours along K, which is what byte dot products want.

Scaled weights are cut along K into equal blocks, each within one group and with its own copy of
the scale. A group is padded with zeros to whole blocks, and a block to whole words.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, NamedTuple, Self

from xdsl.ir import Attribute
from xdsl.irdl import irdl_attr_definition

from shapewise.dialects.elements import F32, I32, Array, Element, stored_as
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.records import RecordAttr

MAX_BLOCK = 256


class OwnFormat(NamedTuple):
    """What the reference and the compile cache know of a block format that a user has defined."""

    inputs: int
    file_bytes: int
    dequantize: Callable[[Array], Array]
    """From records [count, file_bytes] to their weights [count, inputs]."""
    digest: str
    """Of all that steers its kernels. The IR has only its name."""


OWN_FORMATS: dict[str, OwnFormat] = {}


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + (divisor - 1)) // divisor


def round_up(size: Any, multiple: int) -> Any:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Panels:
    holds: str
    """Either "weights", or "factors": scales or zero points, one for each output and block."""
    width: int
    columns: int
    depth: int
    per_word: int = 1
    group: int = 0
    """The inputs that share a scale; 0 if there are no scales."""
    shared_columns: int = 1
    """The outputs that share a scale."""
    narrow: bool = False
    """Whether factors keep their own type. If not, they are stored as f32."""
    format: str = ""
    """The name of a block format. The tensor then holds the bytes of a file, factors included."""
    row_bytes: int = 0
    """What such a format stores for each output."""

    @property
    def count(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def blocks_per_group(self) -> int:
        return ceil_div(self.group, MAX_BLOCK)

    @property
    def block(self) -> int:
        return round_up(ceil_div(self.group, self.blocks_per_group), self.per_word)

    @property
    def blocks(self) -> int:
        whole_groups, rest = divmod(self.depth, self.group)
        return whole_groups * self.blocks_per_group + ceil_div(rest, self.block)

    @property
    def padded_depth(self) -> int:
        return self.blocks * self.block if self.group else self.depth

    def stored_element(self, element: Element) -> Element:
        if self.holds == "factors":
            return stored_as(element) if self.narrow else F32
        return I32 if self.per_word > 1 else element

    def stored_shape(self, leading: tuple[int, ...]) -> tuple[int, ...]:
        steps = self.blocks if self.holds == "factors" else self.padded_depth // self.per_word
        return (*leading, self.count, self.row_bytes if self.format else steps, self.width)

    def for_factors(self, element: Element) -> "Panels":
        return replace(self, holds="factors", narrow=element is not F32)


def weight_panels(
    width: int, element: Element, columns: int, depth: int, group: int | None, shared_columns: int = 1
) -> Panels:
    """The layout for weights of an element; `group` is None if they have no scales."""
    if element.is_float and group is None:
        return Panels("weights", width, columns, depth)
    per_word = 1 if element.is_float else 32 // element.bits
    group = max(1, min(group or depth, depth))
    return Panels("weights", width, columns, depth, per_word, group, min(shared_columns, max(1, columns)))


@irdl_attr_definition
class PanelsAttr(RecordAttr):
    """A tensor with this encoding keeps its logical shape, and is stored as `Panels` says."""

    name = "sw.panels"
    RECORD = Panels

    @classmethod
    def of(cls, panels: Panels) -> Self:
        defaults = {field.name: field.default for field in fields(Panels)}
        return cls(tuple(item for item in asdict(panels).items() if item[1] != defaults[item[0]]))

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> None:
        if missing := {"holds", "width", "columns", "depth"} - fields.keys():
            raise ShapewiseError(f"missing {', '.join(sorted(missing))}")
        panels = Panels(**fields)
        if (
            panels.holds not in ("weights", "factors")
            or panels.width not in (8, 16, 32)
            or panels.per_word not in (1, 4, 8)
            or min(panels.columns, panels.depth, panels.group, panels.shared_columns - 1, panels.row_bytes)
            < 0
            or (not panels.group and (panels.per_word > 1 or panels.holds == "factors" or panels.format))
        ):
            raise ShapewiseError("not a layout that sw-pack-weights makes")


def panels_of(ir_type: Attribute) -> Panels | None:
    encoding = getattr(ir_type, "encoding", None)
    given: dict[str, Any] = dict(encoding.data) if isinstance(encoding, PanelsAttr) else {}
    return Panels(**given) if given else None
