"""What a command works on. IR, a function, a module, an ONNX file or a model's phase is a `Subject`."""

import hashlib
import inspect
import math
import re
import runpy
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xdsl.dialects.builtin import IntegerAttr, ModuleOp
from xdsl.ir import BlockArgument
from xdsl.passes import ModulePass

import shapewise as sw
from shapewise.dialects.calls import flattened
from shapewise.dialects.elements import F32, Array
from shapewise.dialects.errors import ShapewiseError, blaming, unknown_name
from shapewise.dialects.printer import print_module
from shapewise.dialects.products import GroupedMatmulOp, MatmulOp, QuantizedOp
from shapewise.dialects.signature import (
    CONSTANT,
    MODEL_BYTES,
    Argument,
    annotate_argument,
    arguments_of,
    entry_function,
)
from shapewise.dialects.sizes import UNKNOWN, shape_of
from shapewise.dialects.symbols import Guards
from shapewise.graph.places import CallChain
from shapewise.lab.samples import NamedShapes, make_inputs
from shapewise.lab.terminal import status
from shapewise.machine.memory import require_memory
from shapewise.mlir import new_context
from shapewise.mlir.compile import read_program
from shapewise.mlir.parser import parse_module
from shapewise.mlir.text import load_text, path_or_stdin
from shapewise.passes.decisions import listening
from shapewise.passes.planning.policies import importing_beside
from shapewise.runtime.arguments import PanelArray
from shapewise.runtime.calls.program import Traced
from shapewise.storage.arrays import converted, load_arrays

PHASES = ("prefill", "decode")
LOADED = "shapewise_loaded"
"""The `__name__` of a user's file while it runs."""
_HUB_NAME = re.compile(r"\w[\w-]*(/[\w.-]+)?")
_ASSUMED_LENGTH = 128
_KERNELBENCH = {"Model", "get_inputs", "get_init_inputs"}

Given = Mapping[str, Array | int | float]
LeftOut = Callable[[str, ShapewiseError], None]
"""Is told of a subject that cannot be read or sized, by its name. The others then go on."""


@dataclass(frozen=True)
class Subject:
    """One program, and a call of it."""

    source: str
    module: ModuleOp
    given: Mapping[str, Array] = field(default_factory=dict)
    """Its weights, and the inputs that are not made up."""
    shapes: NamedShapes = field(default_factory=dict)
    seed: int = 0
    passes: Sequence[ModulePass] = ()
    """What `-p` lists."""
    text: tuple[str, str] | None = None
    """The IR, with the name of its file, if that is what the subject is."""
    guards: Guards = field(default_factory=Guards)
    """The sizes that a traced program is right for."""
    axes: Mapping[str, str] = field(default_factory=dict)
    """Its place in a grid."""
    model_bytes: float = 0
    """If it is a layer of a model, all the weights that pass through the caches between two of its calls."""
    model: Any = None
    phase: str = ""
    tokens: int = 0
    """Those that a model's call reads."""
    cached_tokens: int = 0
    callers: Mapping[int, str] = field(default_factory=dict)
    """By the id of a location in a helper function, the line that tells this call of it from the others."""

    @property
    def name(self) -> str:
        return f"{self.source} {self.phase}".rstrip()

    @cached_property
    def arguments(self) -> list[Argument]:
        return arguments_of(entry_function(self.module))

    @cached_property
    def inputs(self) -> dict[str, Array]:
        return make_inputs(self.module, self.given, self.shapes, self.seed)

    @cached_property
    def conformed(self) -> dict[object, Array]:
        """The inputs in each form that compiled code has asked for."""
        return {}

    @cached_property
    def fingerprint(self) -> str:
        """Ids and lengths set the amount of work. The values of floats and of weights do not."""
        steering = (self.inputs[a.name] for a in self.arguments if not (a.element.is_float or a.constant))
        shapes = [array.shape for array in self.inputs.values()]
        return ascii((print_module(self.module), shapes, digest(steering), self.passes, self.model_bytes))

    def afresh(self) -> "Subject":
        """A copy to work on, so that the inputs that are made up for it are freed with it."""
        return replace(self)

    def with_weights_bound(self, floats: bool = False) -> "Subject":
        """A model packs its quantized weights once. Packing at each call would drown every difference."""
        if not self.text:
            return self
        function = entry_function(module := self.module.clone())
        for op in (flat := flattened(function)).walk():
            weights = []
            if isinstance(op, QuantizedOp | GroupedMatmulOp):
                weights = [value for name, value in op.named_operands.items() if name in op.PACKABLE]
            elif floats and isinstance(op, MatmulOp):
                shape = shape_of(op.b.type)
                weights = [op.b] if len(shape) == 2 and UNKNOWN not in shape else []
            for value in weights:
                if isinstance(value, BlockArgument) and value.block is flat.body.block:
                    annotate_argument(function, value.index, CONSTANT, True)
        return replace(self, module=module)


@dataclass(frozen=True)
class ModelOptions:
    phase: str | None = None
    """None for both."""
    weights: str | None = "int8"
    context: int | None = None
    prompt_tokens: int = 128
    new_tokens: int = 32
    batch: int = 1
    threads: int | None = None


class _Source(NamedTuple):
    """Something that was read, but has no sizes yet."""

    name: str
    arguments: Collection[str]
    sized: Callable[[str, Given, NamedShapes], Subject]


def digest(arrays: Iterable[Array]) -> str:
    state = hashlib.sha256()
    for array in arrays:
        state.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return state.hexdigest()


def kind_of(word: str) -> str:
    """One of "ir", "function", "onnx" and "model". A folder of IR files is IR."""
    path = Path(word)
    if path.is_dir():
        return "model" if (path / "config.json").exists() or any(path.glob("*.gguf")) else "ir"
    if re.fullmatch(r"(?is).*\.py(:[^/]*)?", word):
        return "function"
    if path.suffix.lower() in (".onnx", ".gguf"):
        return "onnx" if path.suffix.lower() == ".onnx" else "model"
    is_local = path.exists() or path.suffix.lower() == ".mlir" or ("/" in word and path.parent.is_dir())
    return "model" if _HUB_NAME.fullmatch(word) and not is_local else "ir"


def read_subjects(
    words: Sequence[str],
    given: Given,
    shape_sets: Sequence[NamedShapes] = ({},),
    options: ModelOptions | None = None,
    use_arrays_beside: bool = False,
    left_out: LeftOut | None = None,
) -> list[Subject]:
    """Each at each set of shapes. An input or a shape goes to every subject with an argument of its name."""
    sources, subjects, failed = list[_Source](), dict[str, Subject](), list[str]()

    @contextmanager
    def on_its_own(name: str) -> Iterator[None]:
        try:
            yield
        except ShapewiseError as error:
            if left_out is None:
                raise
            left_out(name, error)
            failed.append(name)

    for word in dict.fromkeys(chain.from_iterable(map(_files_in, words))):
        with on_its_own(word):
            match kind_of(word):
                case "model":
                    subjects |= {phase.name: phase for phase in _phases(word, options or ModelOptions())}
                case "function":
                    sources += _functions(word)
                case "onnx":
                    sources.append(_onnx(word))
                case _:
                    sources.append(_ir_file(word, use_arrays_beside))
    known = {name for source in sources for name in source.arguments}
    for name in [*given, *(name for shapes in shape_sets for name in shapes)]:
        # A step's outputs feed the next, and what could not be read may have had any argument.
        if name not in known and not re.fullmatch(r"result[0-9]+", name) and not failed:
            raise ShapewiseError(unknown_name("argument", name, known))
    for source in sources:
        inputs = {name: x for name, x in given.items() if name in source.arguments}
        for shapes in shape_sets:
            own = {name: shape for name, shape in shapes.items() if name in source.arguments}
            axes = {name: "x".join(map(str, shape)) for name, shape in own.items() if len(shape_sets) > 1}
            name = " ".join([source.name, *map("=".join, axes.items())])
            with on_its_own(name):
                subjects[name] = replace(source.sized(name, inputs, own), axes=axes)
    return list(subjects.values())


def _files_in(word: str) -> list[str]:
    """Those of a folder of IR. Any other word stands for itself."""
    is_folder = Path(word).is_dir() and kind_of(word) == "ir"
    return (is_folder and sorted(map(str, Path(word).glob("*.mlir")))) or [word]


def _ir_file(file: str, use_arrays_beside: bool) -> _Source:
    if Path(file).is_dir():
        raise ShapewiseError(f"{file} holds no .mlir file")
    text = load_text(path_or_stdin(file))
    module = read_program(parse_module(new_context(), *text))
    beside = [Path(file).with_suffix(suffix) for suffix in (".npz", ".safetensors") if use_arrays_beside]
    names = [argument.name for argument in arguments_of(entry_function(module))]
    return _Source(text[1], names, partial(_of_ir, module, text, next(filter(Path.is_file, beside), None)))


def _of_ir(
    module: ModuleOp, text: tuple[str, str], beside: Path | None, name: str, given: Given, shapes: NamedShapes
) -> Subject:
    arguments = {argument.name: argument for argument in arguments_of(entry_function(module))}
    arrays = {**(load_arrays(beside) if beside else {}), **given}
    typed = {n: converted(x, arguments[n]) if n in arguments else np.asarray(x) for n, x in arrays.items()}
    whole = module.attributes.get(MODEL_BYTES)
    model_bytes = whole.value.data if isinstance(whole, IntegerAttr) else 0
    return Subject(name, module, typed, shapes, text=text, model_bytes=model_bytes)


def _of_trace(
    name: str, traced: Traced, arrays: Mapping[str, Array], stand_ins: Collection[Array]
) -> Subject:
    """The `stand_ins` only gave their shapes. Their values are made up to suit the ops, as for IR."""
    function, given = entry_function(module := traced.module.clone()), {**arrays, **traced.constants}
    for index, argument in enumerate(arguments_of(function)):
        if argument.name in traced.constants or isinstance(given[argument.name], PanelArray):
            annotate_argument(function, index, CONSTANT, True)
    shapes = {label: x.shape for label, x in arrays.items() if any(x is other for other in stand_ins)}
    real = {label: x for label, x in given.items() if label not in shapes}
    return Subject(name, module, real, shapes, guards=traced.guards)


def _of_call(name: str, jitted: Any, args: Any, kwargs: Any, stand_ins: Collection[Array] = ()) -> Subject:
    with listening() as heard:
        traced, arrays = jitted.traced(*args, **kwargs)
    in_use = {id(op.location) for op in traced.module.walk()}  # the ids of others may be given out again
    chains, callers = [each for each in heard.of(CallChain) if id(each.location) in in_use], {}
    for location, places in chains:
        others = {other.places for other in chains if other.places[0] == places[0]} - {places}
        parted = [next((i for i, (a, b) in enumerate(zip(places, other)) if a != b), 0) for other in others]
        if any(parted):
            callers[id(location)] = "{}:{}:{}".format(*places[max(parted)])
    return replace(_of_trace(name, traced, arrays, stand_ins), callers=callers)


def _stand_in(name: str, shape: Sequence[int], dtype: Any, value: int = 1) -> Array:
    require_memory(math.prod(size or 1 for size in shape) * np.dtype(dtype).itemsize, f"making up {name!r}")
    return np.full(shape, value, dtype)


def _without_f64(name: str, value: Any) -> Any:
    is_f64 = isinstance(value, np.ndarray) and value.dtype.name == "float64"
    return converted(value, Argument(name, F32.type)) if is_f64 else value


def run_file(file: str) -> dict[str, Any]:
    """The names that a user's file defines. It can import its neighbours, as a script can."""
    with importing_beside(file), blaming(f"loading {file}", file):
        return runpy.run_path(file, run_name=LOADED)


def _functions(word: str) -> Iterator[_Source]:
    file, _, name = (word, "", "") if word.lower().endswith(".py") else word.rpartition(":")
    defined = {key: value for key, value in run_file(file).items() if callable(value)}
    if name and name not in defined:
        raise ShapewiseError(unknown_name("function", name, defined), file)
    names = [name] if name else [key for key, function in defined.items() if hasattr(function, "example")]
    if defined.keys() >= _KERNELBENCH and name in ("", "Model"):
        from shapewise.torch.compiler.modules import ModuleFunction

        with blaming("making its Model and its inputs", file, file):
            model = ModuleFunction.of_kernelbench(defined)
        yield _Source(word, model.signature.parameters, partial(_of_function, file, model))
        return
    if not names:
        raise ShapewiseError(f"no function has an `example`; name one, as in {file}:NAME", file)
    for name in names:
        with blaming(f"reading the arguments of {name}", location=file):
            parameters = _signature(function := _as_function(defined[name], name, file)).parameters
        yield _Source(f"{file}:{name}", parameters, partial(_of_function, file, function))


def _signature(function: Any) -> inspect.Signature:
    return inspect.signature(function) if callable(function) else function.signature


def _as_function(function: Any, name: str, file: str) -> Any:
    """Only a file that has imported PyTorch can hold a module."""
    modules = sys.modules["torch"].nn.Module if sys.modules.get("torch") else ()
    if isinstance(function, type) and issubclass(function, modules):
        raise ShapewiseError(f"{name} is a class; name an instance of it, with an `example`", file)
    if not isinstance(function, modules):
        return function
    from shapewise.torch.compiler.modules import ModuleFunction

    return ModuleFunction(function, getattr(function, "example", ()))


def _of_function(file: str, function: Any, name: str, given: Given, shapes: NamedShapes) -> Subject:
    signature, example = _signature(function), getattr(function, "example", ())
    if not isinstance(example, tuple | list):
        raise ShapewiseError(f"its example must be a tuple of arrays, not a {type(example).__name__}", name)
    with blaming("its example", location=name):
        call = signature.bind_partial(*example)
    types = {n: x.dtype for n, x in call.arguments.items() if isinstance(x, np.ndarray) and x.dtype != float}
    stand_ins = {n: _stand_in(n, shapes[n], types.get(n, np.float32)) for n in shapes if n not in given}
    call.arguments.update(stand_ins | {n: _without_f64(n, x) for n, x in given.items()})
    for p in signature.parameters.values():
        is_required = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if is_required and p.name not in call.arguments:
            hint = f"give --shape {p.name}=4x256 or --input, or set the function's `example`"
            raise ShapewiseError(f"argument '{p.name}' has no size; {hint}", name)
    with blaming(f"tracing {name}", file, name):
        jitted = function if hasattr(function, "traced") else sw.jit(function)
        return _of_call(name, jitted, call.args, call.kwargs, stand_ins.values())


def _onnx(word: str) -> _Source:
    from shapewise.onnx import Backend
    from shapewise.onnx.files import load_model

    status(f"loading {word}", logged=True)
    model = load_model(Path(word))
    weights = {tensor.name for tensor in model.graph.initializer}
    types = {value.name: value.type.tensor_type for value in model.graph.input if value.name not in weights}
    return _Source(word, types, partial(_of_onnx, Backend.prepare(model), types))


def _of_onnx(
    prepared: Any, types: Mapping[str, Any], name: str, given: Given, shapes: NamedShapes
) -> Subject:
    """An open size follows its namesake; or else it is 1 on the first axis, and a length on any other."""
    from onnx.helper import tensor_dtype_to_np_dtype

    known = {**shapes, **{label: np.shape(x) for label, x in given.items()}}
    named: dict[object, int] = {}
    for label, shape in known.items():
        named |= {axis.dim_param: size for axis, size in zip(types[label].shape.dim, shape) if axis.dim_param}
    inputs, stand_ins = {}, []
    for label, declared in types.items():
        with blaming(f"reading the type of input {label!r}", location=name):
            dtype = tensor_dtype_to_np_dtype(declared.elem_type)
        if label in given:
            value = given[label]
            inputs[label] = value if isinstance(value, np.ndarray) else np.array(value, dtype)
            inputs[label] = _without_f64(label, inputs[label]) if dtype == np.float32 else inputs[label]
            continue
        shape = known.get(label) or tuple(
            axis.dim_value or named.setdefault(axis.dim_param or (label, at), _ASSUMED_LENGTH if at else 1)
            for at, axis in enumerate(declared.shape.dim)
        )
        # 0 is an id of every table, and 1 in a mask hides nothing.
        inputs[label] = _stand_in(label, shape, dtype, int(dtype.kind not in "iu" or "mask" in label.lower()))
        if dtype.kind not in "biu" and "mask" not in label.lower():
            stand_ins.append(inputs[label])
    traced, arrays = prepared.traced(inputs)
    return _of_trace(name, traced, arrays, stand_ins)


def _phases(word: str, options: ModelOptions) -> Iterator[Subject]:
    """The first chunk of the prompt, and the decoding step half way through the new tokens."""
    from shapewise.models import load

    status(f"loading {word}", logged=True)
    model = load(word, options.weights, context=options.context, threads=options.threads)
    if (needed := options.prompt_tokens + options.new_tokens) > model.context:
        hint = "lower --prompt-tokens or --new-tokens, or raise --context"
        raise ShapewiseError(f"{needed:,} tokens are past the context of {model.context:,}; {hint}", word)
    for phase in [options.phase] if options.phase else PHASES:
        length = options.prompt_tokens + (options.new_tokens // 2 if phase == "decode" else 0)
        function, arguments, tokens = model.phase(phase, batch=options.batch, prompt_tokens=length)
        subject, cached = _of_call(word, function, arguments, {}), length if phase == "decode" else tokens
        yield replace(subject, model=model, phase=phase, tokens=tokens, cached_tokens=cached)
