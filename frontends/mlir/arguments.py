"""Keeping each argument's name, and its other attributes, through a pass that is not ours."""

from collections.abc import Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, ModuleOp
from xdsl.dialects.func import FuncOp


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
