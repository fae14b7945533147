"""Products with int8 activations on AVX2, on one core, beside a loop of nothing but their dot products.

It compiles for the target avx2, so it also runs on CPUs that have more. Prints Markdown.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import chain

import numpy as np
from xdsl.dialects.builtin import MemRefType, ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region

import shapewise as sw
from shapewise.dialects.elements import I32
from shapewise.dialects.panels import PanelsAttr
from shapewise.dialects.signature import LOOPS, Argument
from shapewise.lab.timing import compare
from shapewise.lowering.formats.registry import BLOCK_FORMATS
from shapewise.lowering.kernels.product.integer import native_dot
from shapewise.lowering.loops.buffers import argument_view, scratch
from shapewise.lowering.loops.builder import Builder
from shapewise.lowering.loops.contract import contract, tile_of
from shapewise.machine.instructions import SHORT_PAIRS, Dot
from shapewise.machine.memory import aligned_bytes
from shapewise.machine.target import TARGETS

AVX2 = TARGETS["avx2"]
SHAPES = [(512, 2048, 2048), (100, 1000, 2816), (8, 2048, 2048)]
ROWS, VECTORS, STEPS, PASSES = 4, 2, 256, 200


def bare_dots(dot: Dot) -> tuple[int, Callable[[], object]]:
    """The multiply-adds of a call, and the call: the microkernel on words in L1, with no scales."""
    block = Block(arg_types=[MemRefType(I32.type, [STEPS * VECTORS * AVX2.lanes])])
    b = Builder(block, AVX2)
    words = argument_view(b, block.args[0], Argument("words", block.args[0].type))
    with b.parallel("dots", (), 1, 1):
        out = scratch(b, "sums", b.lanes, element=I32)
        with b.loop(0, PASSES):
            sums = contract(
                b,
                tile_of(ROWS, VECTORS, b.splat(0, I32).bits_as(dot.sums)),
                STEPS,
                lambda row, step: words.raw_splat(row * STEPS + step).bits_as(dot.b),
                lambda j, step: words.raw((step * VECTORS + j) * b.lanes).bits_as(dot.a),
                combine=lambda x, w, total: total.plus_dot(w, x),
            )
            for total in chain(*sums):
                out.store(0, total.bits_as(I32))
    block.add_op(ReturnOp())
    function = FuncOp("main", (block.arg_types, []), Region(block))
    function.attributes[LOOPS] = UnitAttr()
    program = sw.compile(ModuleOp([function]), threads=1, target=AVX2.name)
    count = PASSES * STEPS * ROWS * VECTORS * AVX2.vector_bits // dot.a.bits
    return count, partial(program, aligned_bytes(4 * STEPS * VECTORS * AVX2.lanes).view(np.int32))


def product(name: str, m: int, n: int, k: int) -> Callable[[], object]:
    chosen, rng = BLOCK_FORMATS[name], np.random.default_rng(0)
    data = rng.integers(16, 64, (n, k // chosen.inputs * chosen.file_bytes), np.uint8)  # so no scale is NaN
    x, y = f"tensor<{m}x{k}xf32>", f"tensor<{m}x{n}xf32>"
    w = f"tensor<{n}x{data.shape[1]}xui8, {PanelsAttr.of(chosen.layout(AVX2.panel_width, n, k))}>"
    text = f"""func.func @main(%x: {x}, %w: {w}) -> {y} {{
      %y = sw.qmatmul %x, %w {{activations = "int8"}} : ({x}, {w}) -> {y}
      func.return %y : {y}
    }}"""
    program = sw.compile(text, threads=1, constants={"w": data}, target=AVX2.name)
    return partial(program, rng.standard_normal((m, k), np.float32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["Q4_0", "Q4_K", "Q6_K", "Q8_0"], metavar="FORMAT")
    parser.add_argument("--seconds", type=float, default=2, help="for each format")
    args = parser.parse_args()
    print("| Format | Peak, G multiply-adds a second |", *(" x ".join(map(str, s)) + " |" for s in SHAPES))
    print("|---|--:|" + "--:|" * len(SHAPES))
    for name in args.formats:
        count, dots = bare_dots(native_dot(BLOCK_FORMATS[name], AVX2) or SHORT_PAIRS)
        calls = {(count,): dots} | {shape: product(name, *shape) for shape in SHAPES}
        peak, *rates = (np.prod(sizes) / t.seconds / 1e9 for sizes, t in compare(calls, args.seconds).items())
        print(
            f"| {name} | {peak:.0f} |", *(f"{rate:.0f} ({rate / peak:.0%}) |" for rate in rates), flush=True
        )


if __name__ == "__main__":
    main()
