"""sw-own-passes and sw-own-tile-passes: apply those of a policy, and hold each to leaving a valid program."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.passes import ModulePass

from shapewise.dialects.errors import ShapewiseError, blaming, location_of
from shapewise.dialects.signature import arguments_of, entry_function, functions, tensor_functions
from shapewise.dialects.tile.ops import has_tiles
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.verifier import verify_program


@contextmanager
def following_arguments(module: ModuleOp) -> Iterator[None]:
    """`arg_attrs` goes by position, and xDSL leaves it alone when a pass erases, adds or moves arguments."""
    functions = [op for op in module.walk() if isinstance(op, FuncOp) and op.body.blocks]
    before = [(function, function.args, function.arg_attrs) for function in functions]
    yield
    for function, old, attributes in before:
        if not attributes or function.arg_attrs is not attributes or not function.body.blocks:
            continue
        entries = dict(zip(old, attributes))
        # An argument whose type changes becomes a new value, which keeps the hint of the one that is gone.
        gone = [value for value in entries if value not in function.args]
        for value in function.args:
            if value not in entries and (same := [v for v in gone if v.name_hint == value.name_hint]):
                entries[value] = entries[same[0]]
                gone.remove(same[0])
        function.arg_attrs = ArrayAttr(entries.get(value, DictionaryAttr({})) for value in function.args)


def is_ours(stage: ModulePass) -> bool:
    return type(stage).__module__.startswith("shapewise.")


def steps_of(stage: ModulePass, context: Context, module: ModuleOp) -> Iterator[ModulePass]:
    """Applies the pass, and yields it. For one that stands for a policy's passes, it does so with each."""
    if not isinstance(stage, OwnPassesPass):
        _apply(stage, context, module)
        yield stage
        return
    for own in stage.passes_for(module):
        before, had_tensors = _interface(module), bool(tensor_functions(module))
        _apply(own, context, module)
        with after_pass(own):
            verify_program(module)
            if bool(tensor_functions(module)) == had_tensors and _interface(module) != before:
                raise ShapewiseError("the program's arguments and results must stay as they were")
        yield own


def _apply(stage: ModulePass, context: Context, module: ModuleOp) -> None:
    """A pass that is not ours may raise anything, and may know nothing of the arguments' attributes."""
    if is_ours(stage):
        stage.apply(context, module)
        return
    is_stock = type(stage).__module__.startswith("xdsl.")
    code = None if is_stock else inspect.unwrap(type(stage).apply)
    with blaming(f"pass {stage.name}", code, location_of(module)), following_arguments(module):
        stage.apply(context, module)


def _interface(module: ModuleOp) -> object:
    entry = entry_function(module)
    return [(argument.name, argument.type) for argument in arguments_of(entry)], entry.function_type.outputs


@contextmanager
def after_pass(stage: ModulePass) -> Iterator[None]:
    """What is found wrong inside is blamed on the pass."""
    try:
        yield
    except ShapewiseError as error:
        raise ShapewiseError(f"after pass {stage.name}: {error.message}", error.location) from None


@dataclass(frozen=True)
class OwnPassesPass(ModulePass):
    name = "sw-own-passes"

    policy: str | None = None

    def passes_for(self, module: ModuleOp) -> Sequence[ModulePass]:
        return load_policy(self.policy).passes if tensor_functions(module) else ()

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        list(steps_of(self, ctx, op))


@dataclass(frozen=True)
class OwnTilePassesPass(OwnPassesPass):
    name = "sw-own-tile-passes"

    def passes_for(self, module: ModuleOp) -> Sequence[ModulePass]:
        return load_policy(self.policy).tile_passes if any(map(has_tiles, functions(module))) else ()
