"""What identifies a module in the compile cache: all of it, but for where in the source its ops stand."""

import hashlib
from typing import NamedTuple

from xdsl.dialects import builtin
from xdsl.ir import Attribute, ParametrizedAttribute, SSAValue

from shapewise.dialects.errors import location_of
from shapewise.dialects.panels import OWN_FORMATS
from shapewise.dialects.records import RecordAttr


class Fingerprint(NamedTuple):
    digest: str
    places: tuple[str, ...]
    """The ops' distinct locations. Modules of one digest list theirs in the same order."""


def fingerprint(module: builtin.ModuleOp) -> Fingerprint:
    """It is many times quicker than printing the module, since most attributes and types are shared."""
    values: dict[SSAValue, int] = {}
    places: dict[str, int] = {}
    attributes: dict[str, int] = {}
    by_id: dict[int, int] = {}

    def content(attribute: Attribute) -> object:
        match attribute:
            case ParametrizedAttribute():
                return list(map(number, attribute.parameters))
            case builtin.ArrayAttr():
                return list(map(number, attribute))
            case builtin.DictionaryAttr():
                return {name: number(value) for name, value in attribute.data.items()}
            case (
                builtin.IntAttr()
                | builtin.FloatData()
                | builtin.StringAttr()
                | builtin.BytesAttr()
                | RecordAttr()
            ):
                return attribute.data
        return str(attribute)

    def number(attribute: Attribute) -> int:
        if id(attribute) not in by_id:
            text = f"{attribute.name} {content(attribute)!r}"
            by_id[id(attribute)] = attributes.setdefault(text, len(attributes))
        return by_id[id(attribute)]

    lines = sorted(own.digest for own in OWN_FORMATS.values())
    for op in module.walk():
        blocks = [block for region in op.regions for block in region.blocks]
        defined = [*op.results, *(value for block in blocks for value in block.args)]
        values.update((value, len(values)) for value in defined)
        named = {name: number(value) for name, value in (op.properties | op.attributes).items()}
        operands, types = [values.get(value) for value in op.operands], [number(v.type) for v in defined]
        nested = [[len(block.ops) for block in region.blocks] for region in op.regions]
        place = places.setdefault(location_of(op), len(places))
        lines.append(f"{op.name} {operands} {named} {types} {nested} {place}")
    text = "\n".join([*attributes, *lines]).encode(errors="backslashreplace")
    return Fingerprint(hashlib.sha256(text).hexdigest(), tuple(places))
