"""The programs that a sweep times: IR files, and the points of grids."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from shapewise.dialects.calls import flattened
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QuantizedOp
from shapewise.dialects.signature import CONSTANT, annotate_argument, arguments_of, entry_function
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.lab import grids
from shapewise.lab.samples import make_inputs, solve_inputs
from shapewise.mlir import read_module
from shapewise.mlir.compile import read_program
from shapewise.passes.planning.describe import ASSUMED_SIZE
from shapewise.storage.arrays import converted, load_arrays

Shapes = Mapping[str, tuple[int, ...]]
_MOST_ASSUMED_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Case:
    name: str
    module: ModuleOp
    axes: Mapping[str, str] = field(default_factory=dict)
    given: Mapping[str, Array] | Path = field(default_factory=dict)
    """Some of the inputs, or a file of them. The rest are seeded samples."""
    shapes: Shapes = field(default_factory=dict)

    def inputs(self) -> dict[str, Array]:
        given = load_arrays(self.given) if isinstance(self.given, Path) else self.given
        arguments = {argument.name: argument for argument in arguments_of(entry_function(self.module))}
        given = {name: converted(x, arguments[name]) if name in arguments else x for name, x in given.items()}
        return make_inputs(self.module, {n: np.asarray(x, order="C") for n, x in given.items()}, self.shapes)


def _with_constant_weights(module: ModuleOp, float_weights: bool = False) -> ModuleOp:
    """A model packs its quantized weights once. Packing them at each call would drown every difference."""
    function = entry_function(module)
    for op in (flat := flattened(function)).walk():
        weights = []
        if isinstance(op, QuantizedOp | GroupedMatmulOp):
            weights = [value for name, value in op.named_operands.items() if name in op.PACKABLE]
        elif float_weights and isinstance(op, MatmulOp):
            weights = [op.b] * (len(shape := shape_of(op.b.type)) == 2 and UNKNOWN not in shape)
        for value in weights:
            if isinstance(value, BlockArgument) and value.block is flat.body.block:
                annotate_argument(function, value.index, CONSTANT, True)
    return module


def grid_cases(kind: str, words: Sequence[str]) -> Iterator[Case]:
    for point in grids.points(kind, words):
        axes = {
            axis: str(value).lower() if isinstance(value, bool) else str(value)
            for axis, value in point.items()
        }
        name = " ".join([kind, *(f"{axis}={value}" for axis, value in axes.items())])
        try:
            sample = grids.KINDS[kind](**point)
            module = read_module(sample.text)
        except ShapewiseError as error:
            raise ShapewiseError(f"{name}: {error.message}") from None
        yield Case(name, _with_constant_weights(module, sample.binds_float_weights), axes, sample.inputs)


def _ir_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not (files := sorted(path.glob("*.mlir")) if path.is_dir() else [path]):
            raise ShapewiseError(f"{path} holds no .mlir file")
        yield from files


def file_cases(paths: Sequence[Path], shapes: Sequence[Shapes] = ({},)) -> list[Case]:
    """Each file at each set of `shapes`. NAME.npz, if it lies beside NAME.mlir, gives inputs."""
    files, cases, known = list(dict.fromkeys(_ir_files(paths))), {}, set()
    stems_differ = len({file.stem for file in files}) == len(files)
    for file in files:
        module = _with_constant_weights(read_program(file))
        names = {argument.name for argument in arguments_of(entry_function(module))}
        known |= names
        beside = (file.with_suffix(suffix) for suffix in (".npz", ".safetensors"))
        given: Mapping[str, Array] | Path = next(filter(Path.is_file, beside), {})
        for wanted in shapes:
            own = {name: shape for name, shape in wanted.items() if name in names}
            label = [f"{name}={'x'.join(map(str, shape))}" for name, shape in own.items() if len(shapes) > 1]
            name = " ".join([file.stem if stems_differ else str(file), *label])
            cases[name] = Case(name, module, {}, given, own)
    if unknown := {name for wanted in shapes for name in wanted} - known:
        raise ShapewiseError(f"--shape: {unknown_name('argument', min(unknown), known)}")
    return list(cases.values())


def other_uses(case: Case) -> list[Case]:
    """The ways in which the same file poses other problems, which a table must answer too."""
    uses = [case]
    bound = _with_constant_weights(case.module.clone(), float_weights=True)
    if arguments_of(entry_function(bound)) != arguments_of(entry_function(case.module)):
        uses.append(replace(case, name=f"{case.name} (weights bound)", module=bound))
    if assumed := _assumed_shapes(case):
        uses += [replace(use, name=f"{use.name} (each ? as {ASSUMED_SIZE})", shapes=assumed) for use in uses]
    return uses[1:]


def _assumed_shapes(case: Case) -> Shapes:
    """The sizes that `opt` plans for, if the user gave none, and they suit the ops and are modest."""
    given = load_arrays(case.given) if isinstance(case.given, Path) else case.given
    shapes = {
        argument.name: tuple(ASSUMED_SIZE if size is UNKNOWN else size for size in argument.shape)
        for argument in arguments_of(entry_function(case.module))
        if UNKNOWN in argument.shape
    }
    is_recorded = any(argument.example for argument in arguments_of(entry_function(case.module)))
    if case.shapes or shapes.keys() & given.keys() or is_recorded:
        return {}
    try:
        solved = solve_inputs(case.module, {}, shapes)
    except ShapewiseError:
        return {}
    grown = (math.prod(shape) for shape in set(solved) - set(solve_inputs(case.module, {}, {})))
    return shapes if max(grown, default=0) <= _MOST_ASSUMED_ELEMENTS else {}
