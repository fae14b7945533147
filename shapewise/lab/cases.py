"""The programs that a sweep times: IR files, and the points of grids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.products import GroupedMatmulOp, QuantizedOp
from shapewise.dialects.signature import CONSTANT, annotate_argument, arguments_of, entry_function
from shapewise.lab import grids
from shapewise.lab.samples import make_inputs
from shapewise.source import read_module
from shapewise.storage.arrays import converted, load_arrays

Shapes = Mapping[str, tuple[int, ...]]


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


def _with_constant_weights(module: ModuleOp) -> ModuleOp:
    """A model packs its quantized weights once. Packing them at each call would drown every difference."""
    function = entry_function(module)
    for op in function.body.block.ops:
        if isinstance(op, QuantizedOp | GroupedMatmulOp):
            for name, value in op.named_operands.items():
                if name in op.PACKABLE and isinstance(value, BlockArgument):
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
        yield Case(name, _with_constant_weights(module), axes, sample.inputs)


def _ir_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not (files := sorted(path.glob("*.mlir")) if path.is_dir() else [path]):
            raise ShapewiseError(f"{path} holds no .mlir file")
        yield from files


def file_cases(paths: Sequence[Path], shapes: Shapes) -> list[Case]:
    """`shapes` size the arguments of those names. NAME.npz, if it lies beside NAME.mlir, gives inputs."""
    files, cases, known = list(dict.fromkeys(_ir_files(paths))), [], set()
    stems_differ = len({file.stem for file in files}) == len(files)
    for file in files:
        module = _with_constant_weights(read_module(file))
        names = {argument.name for argument in arguments_of(entry_function(module))}
        known |= names
        beside = (
            other for suffix in (".npz", ".safetensors") if (other := file.with_suffix(suffix)).is_file()
        )
        own_shapes = {name: shape for name, shape in shapes.items() if name in names}
        cases.append(Case(file.stem if stems_differ else str(file), module, {}, next(beside, {}), own_shapes))
    if unknown := shapes.keys() - known:
        raise ShapewiseError(f"--shape: {unknown_name('argument', min(unknown), known)}")
    return cases
