"""Printed tiles are a program: they parse, verify and run, edits count, and bad ones get a located error."""

import random
import re
from functools import cache

import numpy as np
import pytest
from front_door import one_op, shapewise

import shapewise as sw
from shapewise.dialects.printer import print_module
from shapewise.lab.checking import check
from shapewise.lab.samples import make_inputs
from shapewise.mlir import read_module
from shapewise.passes.pipeline import LowerToLoopsPass, run_pipeline
from shapewise.runtime.calls.variants import lowered


def traced(function, *shapes):
    return lambda: sw.jit(function).ir(*(np.ones(shape, "f4") for shape in shapes))


def attention(queries, keys, size):
    q, k = f"1x2x{queries}x{size}xf32", f"1x2x{keys}x{size}xf32"
    return lambda: one_op("attention", q, 'causal = "lower_right"', q=q, k=k, v=k)


def cached(positions, size):
    new, old = f"1x2x1x{size}xf32", f"memref<{positions}x1x2x{size}xf32>"
    return lambda: one_op("cached_attention", new, q=new, k=new, v=new, keys=old, values=old, offset="index")


def entropy(q, k):
    e = np.exp((s := q @ k.T) - s.max(-1, keepdims=True))
    return (e / e.sum(-1, keepdims=True) * s).sum(-1)


KINDS = {
    "chain": traced(lambda x: x / np.sqrt((x * x).sum(-1, keepdims=True) + 1), (5, 19)),
    "product": traced(lambda x, w: np.tanh(x @ w), (7, 9), (9, 20)),
    "quantized": lambda: one_op("qmatmul", "1x20xf32", x="1x32xf32", w="20x32xi4", scales="20x1xf32"),
    "int8": lambda: one_op(
        "qmatmul", "2x16xf32", 'activations = "int8"', x="2x32xf32", w="16x32xi8", scales="16x1xf32"
    ),
    "experts": lambda: one_op("grouped_matmul", "5x8xf32", x="5x8xf32", w="2x8x8xf32", group_ids="5xi32"),
    "attention": attention(20, 20, 4),
    "one query": attention(1, 40, 8),
    "cached": cached(12, 8),
    "stream": traced(entropy, (9, 4), (300, 4)),
    "scan": traced(lambda s, x: sw.scan(lambda s, x: (s * 0.5 + x, s.sum(-1)), s, x), (3, 8), (6, 3, 8)),
}
QUICK = ("chain", "quantized", "scan")
EACH_KIND = [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in KINDS]


class Streaming:
    def choose(problem, target, candidates):
        return next((candidate for candidate in candidates if candidate.streams), candidates[0])

    def fuse(fusion, target):
        return True


def to_tiles(text, policy="default", target="x86-64"):
    run_pipeline(module := read_module(text), policy, 2, target, stop=LowerToLoopsPass)
    return print_module(module)


@cache
def tiles_of(kind):
    return to_tiles(KINDS[kind](), Streaming if kind == "stream" else "default", "avx2")


@pytest.mark.parametrize("kind", EACH_KIND)
def test_printed_tiles_run(kind, tmp_path):
    source, text = read_module(KINDS[kind]()), tiles_of(kind)
    assert "tile.grid" in text and ("tile.fold" in text or kind != "stream")
    assert print_module(read_module(print_module(read_module(text), print_generic_format=True))) == text
    (tmp_path / "tiles.mlir").write_text(text)
    np.savez(tmp_path / "in.npz", **(inputs := make_inputs(source, {}, {}, 0)))
    for backend in "numpy", "native":
        flags = "--backend", backend, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz"
        assert shapewise("run", tmp_path / "tiles.mlir", *flags)[::2] == (0, "")
        assert all(comparison.passed for comparison in check(source, inputs, np.load(tmp_path / "out.npz")))


@pytest.mark.parametrize("backend", ["native", "numpy"])
def test_an_edit_changes_the_answer(backend):
    x = np.arange(95, dtype="f4").reshape(5, 19)
    edited = sw.compile(tiles_of("chain").replace('kind = "sum"', 'kind = "max"'), backend)
    np.testing.assert_allclose(edited(x), x / np.sqrt((x * x).max(-1, keepdims=True) + 1), rtol=1e-6)


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("source", [attention(512, 512, 64), attention(1, 2048, 64), cached(2048, 64)])
def test_causal_attention_is_at_most_80_lines(source, target):
    """The check of a cache's offset is no tiles, and comes before."""
    text = to_tiles(source(), target=target)
    assert len(text[text.index("tile.grid") :].splitlines()) <= 80


def test_the_checked_backend_finds_what_the_verifier_cannot():
    text = tiles_of("chain")
    with pytest.raises(sw.ShapewiseError, match="its subscript reaches 5 on axis 0"):
        read_module(re.sub(r"%x\[(%\w+)", r"%x[\1 + 1", text))
    between = re.sub(r"%x\[(%\w+)", r"%x[\1 + \1 mod 2 * 9", text)
    with pytest.raises(sw.ShapewiseError, match=r"(?s):\d+:\d+: error.*(outside|out of)"):
        sw.compile(between, "numpy")(np.ones((5, 19), "f4"))


WORDS = [
    ["f32", "i32", "i64", "i1", "f16", "bf16", "f64", "i8", "index"],
    ["0", "1", "2", "3", "7", "64", "-1", "100000", "?"],
    ['"sum"', '"max"', '"any"', '"add"', '"exp"', '"where"', '"cast"', '"lt"'],
    ['"outer"', '"inner"', '"direct"', '"blocked"', '"paired"', '"adaptive"', '"i4"', '"i8"', '"Q4_0"'],
    ["+", "-", "*", "floordiv", "mod", "<=", "and"],
    ["min", "max", "first", "end"],
    ["tile.load", "tile.index", "tile.hold", "tile.bitcast", "tile.prefetch", "tile.store", "tile.yield"],
]
ATTRIBUTES = ["transposes", "lazy", "padded", "finite", "spread", "first", "prefetch", "fused", "softmax"]
ATTRIBUTES += ["ways = 4", "rows = 3", "interleave = 2", 'kernel = "inner"', 'kernel = "direct"']
TOKEN = re.compile(r'%\w+|"\w+"|<=|[\w.]+|[-+*?]')


def mutated(text, rng):
    lines = text.splitlines()
    first = next(number for number, line in enumerate(lines) if "tile." in line)
    line = lines[at := rng.randrange(first, len(lines) - 3)]
    if not (tokens := list(TOKEN.finditer(line))) or (way := rng.random()) < 0.05:
        del lines[at]
    elif way < 0.1:
        lines.insert(max(first, at + rng.randint(-3, 3)), lines.pop(at))
    elif way < 0.25:
        added = rng.choice(ATTRIBUTES)
        lines[at] = re.sub(
            r"\{(?=\w)| : ", lambda m: f"{{{added}, " if m[0] == "{" else f" {{{added}}} : ", line, count=1
        )
    else:
        names = re.findall(r"(?:^ *|[(,] ?)(%\w+)", "\n".join(lines[:at]), re.MULTILINE)
        axes = re.findall(r"(\w+): [\d?]", text)
        choices = [
            (token, words)
            for token in tokens[line.lstrip().startswith("%") :]
            for words in (*WORDS, names, axes)
            if token[0] in words or (token[0].isdigit() and "0" in words)
        ]
        token, words = rng.choice(choices or [(tokens[0], names)])
        new = rng.choice(words)
        if way < 0.35 and (axis := re.search(r"\w+: $", line[: token.start()])):  # a bound, in all its types
            return text.replace(f"{axis[0]}{token[0]},", f"{axis[0]}{new},")
        lines[at] = line[: token.start()] + new + line[token.end() :]
    return "\n".join(lines)


def outcome_of(text):
    """Any other exception is a crash."""
    try:
        lowered(read_module(text))
    except sw.ShapewiseError as error:
        assert re.search(r":\d+:\d+$", error.location), f"{error}\n{text}"
        assert not re.search(
            "malformed|invalid value|object has no|not subscriptable|out of range|by zero|unpack",
            error.message,
        ), error
        return "refused"
    return "lowered"


@pytest.mark.parametrize("kind", EACH_KIND)
def test_bad_tiles_get_a_located_error(kind):
    rng = random.Random(0)
    assert {outcome_of(mutated(tiles_of(kind), rng)) for _ in range(25)} >= {"refused"}


@pytest.mark.parametrize(
    ("kind", "old", "new", "message"),
    [
        ("quantized", 'format = "i4"', 'format = "i5"', "tile.weights: unknown format 'i5'"),
        ("quantized", 'format = "i4"', 'format = "Q4_0"', "must be those of Q4_0 weights"),
        ("quantized", r"scales %\w+ \{", "scales 1 {", "tile.weights: expected a memref"),
        ("experts", r"(tile.dot .*\{)", r'\1activations = "int8", ', "need integer weights, not f32"),
        (
            "product",
            r"(%\w+ = tile.dot )%\w+",
            r"%one = arith.constant 1.0 : f32\n\1%one",
            "must have the axis k",
        ),
    ],
)
def test_what_the_lowering_cannot_take_is_refused(kind, old, new, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        read_module(re.sub(old, new, tiles_of(kind), count=1))
