"""A subject under one policy, compiled as a user's own call would be: its decisions, its answer, its call."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import cycle, product
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument, entry_function, set_examples
from shapewise.lab.checking import Comparison, Reference, named_outputs
from shapewise.lab.samples import solve_inputs, with_own_caches
from shapewise.lab.subjects import Subject
from shapewise.lab.timing import Call, K
from shapewise.machine.host import usable_threads
from shapewise.machine.memory import aligned_bytes, require_memory
from shapewise.machine.target import find_target
from shapewise.mlir import new_context, verify_program
from shapewise.passes.decisions import Decisions, listening
from shapewise.passes.own_passes import OwnPassesPass, after_pass, steps_of
from shapewise.passes.planning.policies import PolicySpec, load_policy
from shapewise.passes.verifier import verify_ops
from shapewise.runtime.arguments import Layout, admit, conform, layout_of, unpacked
from shapewise.runtime.calls.dispatch import Dispatcher
from shapewise.runtime.calls.program import Program
from shapewise.runtime.calls.variants import Variant, Variants, annotate
from shapewise.runtime.native import NativeCode, arenas

_COLD_CACHES = 3  # so many times the last cache's size are read before a cold weight is read again
_MOST_COPIES = 4096
_MOST_MOVED_BYTES = 64 << 20  # more lie on so many pages that any choice of them is alike
_PAUSE_SECONDS = 0.004  # the pool's workers are asleep by then
_LOGIT_TOLERANCE = 1e-4
_ROUNDING_MARGIN = 2.5
_CHECKED_TOKENS = 64

Check = Callable[["Compiled", Mapping[str, Array]], list[Comparison]]


class Compiled:
    """Nothing is compiled until it is asked for."""

    def __init__(
        self,
        subject: Subject,
        policy: PolicySpec,
        threads: int | None = None,
        target: str = "host",
        backend: str = "native",
        loops: ModuleOp | None = None,
    ) -> None:
        """`loops` are the subject, lowered already."""
        self.subject, self.threads, self.target, self.backend = subject, threads, target, backend
        self.module = loops or subject.module
        self.policy = self._asked_for = load_policy(policy, threads)
        self.first_passes: list[ModulePass] = []
        """Those that come before the pipeline."""
        if subject.passes and subject.text and not loops:
            options = {
                "policy": self.policy,
                "threads": threads,
                "target": None if target == "host" else target,
            }
            self.first_passes = [_filled_in(stage, **options) for stage in subject.passes]
        elif subject.passes:
            self.policy = replace(self.policy, passes=(*subject.passes, *self.policy.passes))
        if backend == "reference" and self.policy.passes:  # which runs no pipeline
            self.first_passes.append(OwnPassesPass(self.policy))  # type: ignore[arg-type]
        if self.first_passes:
            self.module = self.module.clone()
            list(transforming(self.module, self.first_passes))
        self.variants = Variants(self.module, backend, target)
        self.arguments = self.variants.arguments
        if added := {a.name for a in self.arguments} - {a.name for a in subject.arguments}:
            raise ShapewiseError(f"the passes added the argument '{min(added)}', which has no input")
        self.bound = [
            i for i, a in enumerate(self.arguments) if (a.constant or a.panels) and not a.is_updated
        ]

    def with_answers(self, answers: Mapping[str, bool]) -> "Compiled":
        """Under the same policy, but for these fusions."""
        return Compiled(self.subject, self._asked_for.overriding(answers), self.threads, self.target)

    @cached_property
    def layouts(self) -> list[Layout]:
        """Those of the call, found without making up its values."""
        subject, given = self.subject, self.subject.given
        is_whole = len(given) == len(subject.arguments) and not subject.shapes
        shapes = [] if is_whole else solve_inputs(subject.module, given, subject.shapes)
        made_up = {argument.name: shape for argument, shape in zip(subject.arguments, shapes)}
        return [
            layout_of(a, admit(a, given[a.name])) if a.name in given else Layout(made_up[a.name], a.strides)
            for a in self.arguments
        ]

    def annotated(self) -> ModuleOp:
        """The IR before the pipeline, with the call's sizes and strides written into it."""
        function = entry_function(module := self.module.clone())
        annotate(function, self.arguments, self.layouts, self.bound)
        set_examples(function, [layout.shape for layout in self.layouts])
        return module

    def specialize(self) -> tuple[ModuleOp, Decisions]:
        """The IR that a call lowers, and what was decided on the way there. It runs nothing."""
        with listening() as decisions:
            return self.variants.specialized(self.layouts, self.bound, self.policy, self.threads), decisions

    def program(self, inputs: Mapping[str, Array]) -> tuple[Program, list[Array]]:
        """With its weights bound, and the other arguments."""
        weights = {i: admit(self.arguments[i], inputs[self.arguments[i].name]) for i in self.bound}
        program = Program(Dispatcher(self.variants, self.policy, self.threads, weights))
        return program, [inputs[argument.name] for argument in program.arguments]

    def outputs(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The results and the updated caches, or a model's logits. The inputs stay as they are."""
        if self.subject.model:  # its caches are large, and each call writes the same places
            program, arrays = self.program(inputs)
            return {f"{self.subject.phase}_logits": program(*arrays)}
        program, arrays = self.program(own := with_own_caches(self.arguments, inputs))
        return named_outputs(self.arguments, own, program(*arrays))

    def call(self) -> Call:
        """The compiled code, ready to be timed. Where weights must be cold, it goes round copies of them."""
        calls = [partial(launch, arrays) for launch, arrays in self.launches()]
        turns = cycle(calls)
        return calls[0] if len(calls) == 1 else lambda: next(turns)()

    @cached_property
    def variant(self) -> Variant:
        return self.variants.find(self.layouts, self.bound, self.policy, self.threads)

    @property
    def digest(self) -> str:
        """Of its machine code."""
        assert isinstance(self.variant.code, NativeCode)
        return self.variant.code.digest

    @cached_property
    def arena_bytes(self) -> int:
        return int(self.launches()[0][0].arena_bytes)

    def count_kernels(self) -> int:
        launch, arrays = self.launches()[0]
        return len(launch.profile(arrays))

    def launches(self) -> list[tuple[Any, tuple[Array, ...]]]:
        """Native code with its arrays: once, or once for each copy of cold weights."""
        variant, weights = self.variant, set(self.bound or range(len(self.arguments)))
        cold = {a.name: a for i, a in enumerate(self.arguments) if i in weights or a.is_updated}
        size = sum(self.subject.inputs[a.name].nbytes * min(1, a.element.bits / 8) for a in cold.values())
        cold_bytes = min(self.subject.model_bytes, _COLD_CACHES * find_target().l3_bytes)
        require_memory(int(cold_bytes), "timing it with cold weights")
        launches, pairs = [], list(zip(self.arguments, variant.arguments))
        for copy in range(min(math.ceil(max(1, cold_bytes) / max(1, size)), _MOST_COPIES)):
            arrays = tuple(self._array(a, wanted, copy if a.name in cold else 0) for a, wanted in pairs)
            launches.append((variant.code.bind(arrays, self.threads or usable_threads()), arrays))
        return launches

    def _array(self, given: Argument, wanted: Argument, copy: int) -> Array:
        """Rivals share it, since where an array happens to lie can change a time by a few percent."""
        key = given.name, wanted.type, wanted.transposed, wanted.strides, copy
        if key not in self.subject.conformed:
            array = admit(given, self.subject.inputs[given.name])
            if copy or given.type != wanted.type:
                array = unpacked(given, array)
            self.subject.conformed[key] = conform(wanted, np.copy(array) if copy else array)
        return self.subject.conformed[key]


def arranged_afresh(rivals: Mapping[K, Compiled]) -> dict[K, Call]:
    """Their calls as another process might have them: on other memory, with threads that were just woken."""
    arrays = next(iter(rivals.values())).subject.conformed
    if sum(array.nbytes for array in arrays.values()) <= _MOST_MOVED_BYTES:
        arrays.update({key: _moved(array) for key, array in arrays.items()})
    # By what these rivals need, since an earlier subject may have left an arena of any size.
    if (needed := max(compiled.arena_bytes for compiled in rivals.values())) <= _MOST_MOVED_BYTES:
        arenas.arena = _moved(np.zeros(needed, np.uint8))
    time.sleep(_PAUSE_SECONDS)
    return {key: compiled.call() for key, compiled in rivals.items()}


def _moved(array: Array) -> Array:
    """A copy that starts on a random cache line. A view with gaps stays where it is."""
    if not (array.size and array.flags.forc):
        return array
    skipped = 64 * random.randrange(1 << 14)
    memory = aligned_bytes(skipped + array.nbytes)[skipped:]
    copy = np.ndarray(array.shape, array.dtype, memory.data, strides=array.strides)
    copy[...] = array
    return copy.view(type(array))


def transforming(module: ModuleOp, passes: Sequence[ModulePass]) -> Iterator[ModulePass]:
    """Applies the passes in place, and yields each. One of ours must be given a whole program."""
    for stage, following in zip(passes, [*passes[1:], None]):
        for step in steps_of(stage, new_context(), module):
            with after_pass(step):
                (verify_ops if following and not following.name.startswith("sw-") else verify_program)(module)
            yield step


def _filled_in(stage: ModulePass, **options: object) -> ModulePass:
    """A pass of ours that leaves one of the options open takes it from here."""
    left_open = {name: value for name, value in options.items() if getattr(stage, name, "") is None}
    return replace(stage, **left_open) if stage.name.startswith("sw-") else stage


def checker(subject: Subject, inputs: Mapping[str, Array]) -> Check:
    """What holds a policy's outputs for these inputs to the right ones, those before any pass."""
    if not subject.model:
        reference = Reference(subject.module, inputs)
        return lambda compiled, outputs: reference.check(outputs)

    # A model is too large for the float64 reference. It reads its own text, since noise makes it erratic.
    length, plain = min(_CHECKED_TOKENS, subject.model.context), replace(subject, passes=())
    writer = subject.model.with_policy("default")
    text = list(writer.generate([1], length, temperature=0.8, seed=0, stop_at_eos=False))
    expected = _logits(Compiled(plain, "default"), text)

    def error(compiled: Compiled) -> float:
        distance = np.linalg.norm(_logits(compiled, text) - expected) / np.linalg.norm(expected)
        return float(np.nan_to_num(distance, nan=np.inf))

    # `unfused` leaves activations as floats, so its error is what rounding them can do.
    rounding = cache(lambda: error(Compiled(plain, "unfused")))

    def check(compiled: Compiled, outputs: Mapping[str, Array]) -> list[Comparison]:
        found = error(compiled)
        bound = _LOGIT_TOLERANCE + (_ROUNDING_MARGIN * rounding() if found > _LOGIT_TOLERANCE else 0)
        return [Comparison(name, found, bound) for name in outputs]

    return check


def _logits(compiled: Compiled, text: Sequence[int]) -> Array:
    """Less their means, as a model's phase reads the text from its start. Of a chunk, every eighth row's."""
    inputs = compiled.subject.inputs
    program, _ = compiled.program(inputs)
    batch, size = inputs["ids"].shape
    rows = []
    for offset, row in product(range(0, len(text), size), range(size - 1, -1, -8)):
        ids = np.tile(np.resize(text[offset:], size), (batch, 1))
        step = {**inputs, "ids": ids, "offsets": np.full(batch, offset), "rows": np.array([row])}
        rows.append(program(*(step[argument.name] for argument in program.arguments)))
    logits = np.concatenate(rows)
    return logits - logits.mean(-1, keepdims=True)
