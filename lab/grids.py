"""Grids of shapes, written out as IR. Each kind is a function, and its keywords are the axes."""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import shapewise as sw
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.panels import ceil_div
from shapewise.lab.subjects import Subject
from shapewise.machine.memory import require_memory
from shapewise.mlir import read_module

MAX_POINTS = 10_000
_FP8_BLOCK = 128
_QUANTIZE = {"f32": None, "i8": "int8", "i4": "int4"}


@dataclass(frozen=True)
class Sample:
    """A program, and those of its inputs whose values bear on its speed."""

    text: str
    inputs: Mapping[str, Array] = field(default_factory=dict)
    binds_float_weights: bool = False


def _tensor(element: str, *shape: int) -> str:
    return f"tensor<{'x'.join(map(str, shape))}x{element}>"


def _program(op: str, operands: dict[str, str], result: str, attributes: str = "", **clauses: str) -> str:
    marks = {"w": " {sw.constant}", "scales": " {sw.constant}"}
    arguments = [f"%{name}: {ir_type}{marks.get(name, '')}" for name, ir_type in (operands | clauses).items()]
    head = [", ".join(f"%{name}" for name in operands), *(f"{n}(%{n} : {t})" for n, t in clauses.items())]
    head += [f"{{{attributes}}}"] if attributes else []
    return (
        f"func.func @main({', '.join(arguments)}) -> {result} {{\n"
        f"  %out = sw.{op} {' '.join(head)} : ({', '.join(operands.values())}) -> {result}\n"
        f"  func.return %out : {result}\n}}\n"
    )


def attention(
    batch: int = 1,
    heads: int = 8,
    kv_heads: int = 0,
    queries: int = 0,
    length: int = 128,
    head_size: int = 64,
    causal: bool = False,
    type: str = "f32",
) -> Sample:
    """`length` keys. `kv_heads` and `queries` follow `heads` and `length` if they are 0."""
    q = _tensor(type, batch, heads, queries or length, head_size)
    kv = _tensor(type, batch, kv_heads or heads, length, head_size)
    attributes = 'causal = "lower_right"' if causal else ""
    return Sample(_program("attention", {"q": q, "k": kv, "v": kv}, q, attributes))


def matmul(m: int = 64, n: int = 512, k: int = 512, type: str = "f32", constant: bool = True) -> Sample:
    operands = {"x": _tensor(type, m, k), "w" if constant else "b": _tensor(type, n, k)}
    return Sample(_program("matmul", operands, _tensor(type, m, n), "transpose_b"))


def qmatmul(
    m: int = 1,
    n: int = 1024,
    k: int = 1024,
    type: str = "f32",
    weights: str = "i8",
    group_size: int = 64,
    activations: str = "float",
) -> Sample:
    """A `group_size` of 0 means one scale an output."""
    group_size = group_size or max(k, 1)
    scales = _tensor("f32", n, ceil_div(k, group_size))
    operands = {"x": _tensor(type, m, k), "w": _tensor(weights, n, k), "scales": scales}
    attributes = f'group_size = {group_size}, activations = "{activations}"'
    return Sample(_program("qmatmul", operands, _tensor(type, m, n), attributes))


def experts(
    experts: int = 16, rows: int = 256, n: int = 512, k: int = 512, weights: str = "f32", skew: float = 1.0
) -> Sample:
    """Expert g gets a share of the rows in proportion to 1 / (g + 1)^skew."""
    if not 1 <= experts <= 2**20 or rows > 2**24:
        raise ShapewiseError("a grid takes 1 to 2^20 experts and up to 2^24 rows")
    shares = np.arange(1.0, experts + 1) ** -skew
    ids = np.searchsorted(np.cumsum(shares / shares.sum()), (np.arange(rows) + 0.5) / max(rows, 1))
    clauses, attributes, floats = {"group_ids": _tensor("i32", rows)}, "", weights
    if weights in ("i8", "f8E4M3FN"):
        scales = _tensor("f32", experts, ceil_div(n, _FP8_BLOCK), ceil_div(k, _FP8_BLOCK))
        clauses, floats = {"scales": scales, **clauses}, "f32"
        attributes = f"block_shape = array<i64: {_FP8_BLOCK}, {_FP8_BLOCK}>"
    operands = {"x": _tensor(floats, rows, k), "w": _tensor(weights, experts, n, k)}
    text = _program("grouped_matmul", operands, _tensor(floats, rows, n), attributes, **clauses)
    return Sample(text, {"group_ids": ids.astype(np.int32)})


def rowwise(function: str = "add", rows: int = 64, columns: int = 1024, type: str = "f32") -> Sample:
    x = _tensor(type, rows, columns)
    if function == "softmax":
        return Sample(_program("softmax", {"x": x}, x))
    return Sample(
        _program("elementwise", {"x": x} | ({"y": x} if function == "add" else {}), x, f'kind = "{function}"')
    )


def layer(kind: str = "gated_mlp", rows: int = 16, width: int = 512, weights: str = "f32") -> Sample:
    """Parts of a transformer. The hidden width is three times `width`, and keys and values have a quarter."""
    if weights not in _QUANTIZE:
        raise ShapewiseError(f"a layer's weights are {', '.join(_QUANTIZE)}, not {weights}")
    require_memory(4 * width * (rows + 9 * width), "the layer")
    hidden, narrow, quantize = 3 * width, ceil_div(width, 4), _QUANTIZE[weights]
    shapes = {"x": (rows, width), "residual": (rows, width), "gain": (width,), "bias": (width,)}
    matrices = {"q": (width, width), "k": (width, narrow), "v": (width, narrow)}
    matrices |= {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    times = sw.qmatmul if quantize else np.matmul
    layers: dict[str, Callable[..., Any]] = {
        "norm": lambda x, residual, gain: sw.rms_norm(x + residual, gain),
        "qkv": lambda x, gain, q, k, v: tuple(map(partial(times, sw.rms_norm(x, gain)), (q, k, v))),
        "gated_mlp": lambda x, gain, gate, up, down: (
            x + times(sw.silu(times(h := sw.rms_norm(x, gain), gate)) * times(h, up), down)
        ),
        "gelu_mlp": lambda x, up, down, gain, bias: sw.layer_norm(
            x + times(sw.gelu(times(x, up)), down), gain, bias
        ),
    }

    def argument(name: str) -> Any:
        zeros = np.zeros((shapes | matrices)[name], np.float32)
        return sw.pack_weights(zeros.T, quantize=quantize) if quantize and name in matrices else zeros

    arguments = map(argument, inspect.signature(layers[kind]).parameters)
    return Sample(sw.jit(layers[kind]).ir(*arguments), binds_float_weights=True)


KINDS: dict[str, Callable[..., Sample]] = {
    kind.__name__: kind for kind in (attention, matmul, qmatmul, experts, rowwise, layer)
}

_USUAL_AXES = {
    "attention": ("head_size=4,16,64", "length=4,16,64,256"),
    "matmul": ("n=64,256,1024", "m=1,8,64,256"),
    "qmatmul": ("weights=i8,i4", "m=1,8,64,256"),
    "experts": ("skew=0,1,2", "rows=16,128,1024"),
    "rowwise": ("function=add,exp,softmax", "rows=1,16,256"),
    "layer": ("kind=norm,qkv,gated_mlp", "rows=1,16,256"),
}
_WORDS = {
    "function": ("add", "exp", "tanh", "softmax"),
    "kind": ("norm", "qkv", "gated_mlp", "gelu_mlp"),
    "type": ("f32", "f16", "bf16"),
    "weights": ("f32", "f16", "bf16", "f8E4M3FN", "i8", "ui8", "i4", "ui4"),
    "activations": ("float", "int8"),
    "causal": ("false", "true"),
    "constant": ("false", "true"),
}


def axes_of(kind: str) -> dict[str, Any]:
    """Each axis of a kind of grid, with its value when it is not given."""
    return {name: axis.default for name, axis in inspect.signature(KINDS[kind]).parameters.items()}


def _value(axis: str, word: str, like: object) -> Any:
    if axis in _WORDS:
        if word not in _WORDS[axis]:
            raise ShapewiseError(unknown_name(f"value of {axis}", word, _WORDS[axis]))
        return word == "true" if isinstance(like, bool) else word
    try:
        if 0 <= (number := float(word) if isinstance(like, float) else int(word)) < math.inf:
            return number
    except ValueError:
        pass
    raise ShapewiseError(
        f"{axis} takes {'' if isinstance(like, float) else 'whole '}numbers from 0 up, not {word!r}"
    )


def points(kind: str, words: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Every combination of `AXIS=VALUE,VALUE,...`, with the last axis changing fastest."""
    if kind not in KINDS:
        raise ShapewiseError(unknown_name("kind of grid", kind, KINDS))
    defaults, axes = axes_of(kind), {}
    for word in words or _USUAL_AXES[kind]:
        axis, equals, values = word.partition("=")
        if not equals:
            raise ShapewiseError(f"expected AXIS=VALUE,VALUE,... after --grid {kind}, not {word!r}")
        if axis not in defaults:
            raise ShapewiseError(unknown_name(f"{kind} axis", axis, defaults))
        if axis in axes:
            raise ShapewiseError(f"axis {axis} is given twice")
        axes[axis] = list(dict.fromkeys(_value(axis, value, defaults[axis]) for value in values.split(",")))
    if (count := math.prod(map(len, axes.values()))) > MAX_POINTS:
        raise ShapewiseError(f"the grid has {count} points, over the limit of {MAX_POINTS}")
    return (dict(zip(axes, values)) for values in itertools.product(*axes.values()))


def grid_subjects(kind: str, words: Sequence[str]) -> Iterator[Subject]:
    for point in points(kind, words):
        axes = {
            axis: str(value).lower() if isinstance(value, bool) else str(value)
            for axis, value in point.items()
        }
        name = " ".join([kind, *(f"{axis}={value}" for axis, value in axes.items())])
        try:
            sample = KINDS[kind](**point)
            module = read_module(sample.text)
        except ShapewiseError as error:
            raise ShapewiseError(f"{name}: {error.message}") from None
        subject = Subject(name, module, sample.inputs, text=(sample.text, "<text>"), axes=axes)
        yield subject.with_weights_bound(sample.binds_float_weights)
