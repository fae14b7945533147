from xdsl.ir import Dialect

from shapewise.dialects.tile.base import ClausesAttr
from shapewise.dialects.tile.ops import OPS
from shapewise.dialects.tile.types import TileType

TILE = Dialect("tile", list(OPS), [TileType, ClausesAttr])
