"""Finding the first pass after which a program's answer is wrong, by running the program after each."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import entry_function, tensor_functions
from shapewise.dialects.tile.ops import has_tiles
from shapewise.lab.checking import Comparison
from shapewise.lab.compiled import Compiled, transforming
from shapewise.mlir import new_context, verify_program
from shapewise.passes.own_passes import is_ours, steps_of
from shapewise.passes.pipeline import stages
from shapewise.passes.widen_indices import WidenIndicesPass
from shapewise.runtime.calls.fingerprints import fingerprint


def first_wrong_pass(
    compiled: Compiled, check: Callable[[Compiled], list[Comparison]]
) -> tuple[ModulePass, Comparison] | None:
    """Tensor ops run on the reference, so they show no fault of a later pass. A model is too large for it."""
    subject = replace(compiled.subject, passes=())
    seen = {fingerprint(subject.module).digest}
    for stage, module in _after_each_pass(compiled):
        if (digest := fingerprint(module).digest) in seen or (subject.model and is_ours(stage)):
            continue
        seen.add(digest)
        with suppress(ShapewiseError):  # between two passes of `-p`, it need not be a program
            verify_program(copy := module.clone())
            is_tensors = bool(tensor_functions(copy))
            if not is_tensors and not has_tiles(entry_function(copy)):
                WidenIndicesPass().apply(new_context(), copy)
            backend = "reference" if is_tensors and not subject.model else compiled.backend
            now = Compiled(subject, "default", compiled.threads, compiled.target, backend, copy)
            if wrong := next((comparison for comparison in check(now) if not comparison.passed), None):
                return stage, wrong
    return None


def _after_each_pass(compiled: Compiled) -> Iterator[tuple[ModulePass, ModuleOp]]:
    module = compiled.subject.module.clone()
    for stage in transforming(module, compiled.first_passes):
        yield stage, module
    if compiled.backend != "reference":
        module, target = compiled.annotated(), None if compiled.target == "host" else compiled.target
        for stage in stages(compiled.policy, compiled.threads, target):
            for step in steps_of(stage, new_context(), module):
                yield step, module
