"""Which temporaries share memory. Only their order is fixed here; `measure` turns it into offsets."""

import math
from dataclasses import dataclass, field
from functools import cache

from xdsl.dialects import memref
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, Operation

from shapewise.dialects import simd
from shapewise.dialects.elements import element_of
from shapewise.dialects.sizes import UNKNOWN, shape_of

_LIKELY_SIZE = 256
"""What a dynamic size is taken for. A wrong guess can waste memory, but cannot make buffers overlap."""


@dataclass(eq=False)
class Piece:
    """A temporary, or all those of a call."""

    op: Operation
    size: int
    first_use: int
    last_use: int
    start: int = 0
    below: list["Piece"] = field(default_factory=list)
    """It starts where the highest of these ends."""

    def meets(self, other: "Piece") -> bool:
        return self.first_use <= other.last_use and other.first_use <= self.last_use


class Arenas:
    def __init__(self) -> None:
        self.pieces = cache(self._arrange)
        self._uses = cache(self._allocs_used)

    def _allocs_used(self, top: Operation) -> dict[memref.AllocOp, None]:
        """By the op, or by what it holds or calls."""
        used: dict[memref.AllocOp, None] = {}
        for op in top.walk():
            used |= {value.owner: None for value in op.operands if isinstance(value.owner, memref.AllocOp)}
            if isinstance(op, simd.CallOp):
                used |= self._uses(op.routine)
        return used

    def _lifetimes(self, block: Block) -> list[Piece]:
        """In order of first use."""
        pieces: dict[Operation, Piece] = {}
        for time, op in enumerate(block.ops):
            for alloc in () if isinstance(op, simd.RoutineOp) else self._uses(op):
                if isinstance(op, ReturnOp):
                    pieces.pop(alloc, None)
                elif alloc.parent is block:
                    shape = [
                        _LIKELY_SIZE if size is UNKNOWN else size for size in shape_of(alloc.memref.type)
                    ]
                    size = max(1, math.prod(shape) * element_of(alloc.memref).size)
                    pieces.setdefault(alloc, Piece(alloc, size, time, time)).last_use = time
            if isinstance(op, simd.CallOp) and (inner := self.pieces(op.routine.body.block)):
                pieces[op] = Piece(op, max(piece.start + piece.size for piece in inner), time, time)
        return list(pieces.values())

    def _arrange(self, block: Block) -> list[Piece]:
        """First fit among the pieces still in use. The result is in order of address."""
        pieces, live = self._lifetimes(block), list[Piece]()
        for piece in pieces:
            live = sorted(filter(piece.meets, live), key=lambda other: other.start)
            for other in live:
                if piece.start + piece.size > other.start:
                    piece.start = max(piece.start, other.start + other.size)
            for other in live:
                lower, upper = (other, piece) if other.start < piece.start else (piece, other)
                upper.below.append(lower)
            live.append(piece)
        for piece in pieces:
            highest: list[Piece] = []
            for lower in sorted(piece.below, key=lambda other: -other.start):
                if not any(map(lower.meets, highest)):  # or it lies below that one already
                    highest.append(lower)
            piece.below = highest
        return sorted(pieces, key=lambda piece: piece.start)
