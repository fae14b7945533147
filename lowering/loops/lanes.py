"""Moving values between lanes. Shuffles stay within groups of four where they can, as CPUs prefer."""

from collections.abc import Callable, Sequence

from shapewise.lowering.loops.vectors import Vec

_GROUP = 4


def _within_groups(a: Vec, b: Vec, pattern: Sequence[int]) -> Vec:
    """In `pattern`, 0..3 are a group's lanes in a, and 4..7 the same group's in b."""
    groups = range(0, a.lanes, _GROUP)
    return a.shuffle(
        [start + pick % _GROUP + pick // _GROUP * a.lanes for start in groups for pick in pattern], b
    )


def _alternate_groups(a: Vec, b: Vec, parity: int) -> Vec:
    return a.shuffle([lane for lane in range(2 * a.lanes) if lane // _GROUP % 2 == parity], b)


def _pairs(vectors: Sequence[Vec]) -> list[tuple[Vec, Vec]]:
    return list(zip(vectors[0::2], [*vectors[1::2], vectors[-1]]))


def _group_stages(lanes: int) -> range:
    return range((lanes // _GROUP).bit_length() - 1)


def transpose(rows: Sequence[Vec]) -> list[Vec]:
    """The columns of a square of 32-bit lanes."""
    quads = []
    for a, b, c, d in zip(*[iter(rows)] * _GROUP):
        halves = [(_within_groups(a, b, p), _within_groups(c, d, p)) for p in ((0, 4, 1, 5), (2, 6, 3, 7))]
        quads.append([_within_groups(ab, cd, p) for ab, cd in halves for p in ((0, 1, 4, 5), (2, 3, 6, 7))])
    by_lane = []
    for lane in range(_GROUP):
        parts = [quad[lane] for quad in quads]
        for _ in _group_stages(len(rows)):
            parts = [_alternate_groups(a, b, parity) for parity in (0, 1) for a, b in _pairs(parts)]
        by_lane.append(parts)
    return [by_lane[column % _GROUP][column // _GROUP] for column in range(len(rows))]


def sum_each(vectors: Sequence[Vec], combine: Callable[[Vec, Vec], Vec] = Vec.__add__) -> Vec:
    """A vector whose lane i is the sum of `vectors[i]`."""
    # Neighbouring lanes are not added first, since LLVM would use a horizontal add, which is slower.
    for low, high in ((0, 4, 1, 5), (2, 6, 3, 7)), ((0, 1, 4, 5), (2, 3, 6, 7)):
        vectors = [combine(_within_groups(a, b, low), _within_groups(a, b, high)) for a, b in _pairs(vectors)]
    for _ in _group_stages(vectors[0].lanes):
        vectors = [
            combine(_alternate_groups(a, b, 0), _alternate_groups(a, b, 1)) for a, b in _pairs(vectors)
        ]
    return vectors[0]


def order_of_sum_each(lanes: int) -> list[int]:
    """Adding neighbours in this list, round after round, gives the bits that `sum_each` gives."""
    return [start + lane for start in range(0, lanes, _GROUP) for lane in (0, 2, 1, 3)][:lanes]


def order_across_lanes(lanes: int) -> list[int]:
    """Likewise for `across_lanes`, whose sum is the same for any rotation of its vector."""
    return sorted(range(lanes), key=lambda lane: f"{lane:b}"[::-1])


def across_lanes(vector: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    """All the lanes combined, in every lane."""
    distance = vector.lanes
    while distance := distance // 2:
        vector = combine(vector, vector.shuffle([lane ^ distance for lane in range(vector.lanes)]))
    return vector


def pick(vectors: Sequence[Vec], places: Sequence[tuple[int, int]]) -> Vec:
    """A vector whose lanes come from these (vector, lane) places."""
    first, *others = dict.fromkeys(which for which, _ in places)
    result, lanes = vectors[first], [lane for _, lane in places]
    for other in others:
        picks = [result.lanes + lane if which == other else now for (which, lane), now in zip(places, lanes)]
        result, lanes = result.shuffle(picks, vectors[other]), list(range(len(places)))
    return result.shuffle(lanes)
