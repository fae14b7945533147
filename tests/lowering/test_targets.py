"""Code for other CPUs, executed: natively where this CPU can, and AArch64 under qemu-user."""

import re
import shutil
import subprocess
from random import Random

import numpy as np
import pytest
from front_door import one_op, shapewise
from random_cases import KINDS
from support import FP8, for_target, plan, run_checked, values
from weight_formats import check_kernel

import shapewise as sw
from shapewise.dialects.elements import ELEMENTS
from shapewise.lab import grids
from shapewise.lowering.llvm.manifest import ALIGNMENT, ARENA_BYTES, SCRATCH, THREAD_LIMIT
from shapewise.lowering.llvm.module import emit_module
from shapewise.machine.target import TARGETS, runnable_targets
from shapewise.runtime import codegen, jit

EMULATED = [name for name, target in TARGETS.items() if target.architecture == "aarch64"]
TOOLS = ("qemu-aarch64", "aarch64-linux-gnu-as", "aarch64-linux-gnu-ld")
# The oldest core has no dot product, so it would catch one.
CORES = {"neon": "max", "neon-nodot": "cortex-a53"}
BASE = 0x10000000

# Maps its standard input at BASE, and calls `measure` or `run` as the first three words there say.
HARNESS = f"""
    .global _start
_start:
    mov x0, 0; mov x1, 0; mov x2, 2; mov x8, 62; svc 0                              // lseek to the end
    mov x1, x0; mov x0, {BASE}; mov x2, 3; mov x3, 0x11; mov x4, 0; mov x5, 0
    mov x8, 222; svc 0                                                              // mmap
    ldr x9, [x0]; ldp x0, x1, [x0, 8]; adr x2, parallel
    adr x30, exit
    cbz x9, 1f
    b run
1:  b measure
exit:
    mov x8, 93; svc 0
parallel:                                                                           // every task, in turn
    ldr x10, [x0, {8 * SCRATCH}]; mov x9, x2; mov x0, x3; add x3, x1, x10; mov x1, 0; mov x2, x4
    br x9
"""


class Image:
    """The memory of the emulated process."""

    def __init__(self):
        self.bytes = bytearray(ALIGNMENT)

    def add(self, data):
        """Returns its offset."""
        self.bytes += bytes(-len(self.bytes) % ALIGNMENT) + data
        return len(self.bytes) - len(data)

    def add_array(self, array):
        low, high = np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        offset = self.add(b"\xff" * (high - low)) + array.ctypes.data - low
        self.view(offset, array.shape, array.dtype, array.strides)[...] = array
        return offset

    def view(self, offset, shape, dtype, strides=None):
        return np.ndarray(shape, dtype, self.bytes, offset, strides)


class EmulatedCode:
    """Stands in for `native_code`, and keeps to the contract in lowering/llvm/manifest.py."""

    def __init__(self, folder, lowered, target):
        text, self.manifest = emit_module(lowered(), target)
        self.folder, self.core = folder, CORES[target.name]
        (folder / "code.o").write_bytes(jit.object_code(text, target))
        subprocess.run([TOOLS[1], "-o", "harness.o"], input=HARNESS.encode(), cwd=folder, check=True)
        subprocess.run([TOOLS[2], "-o", "program", "harness.o", "code.o"], cwd=folder, check=True)

    def bind(self, arrays, threads):
        return self.run

    def execute(self, image, is_run, frame, pointers):
        offsets = [image.add(np.int64(words).tobytes()) for words in (frame, pointers)]
        image.view(0, 3, np.int64)[:] = is_run, *(BASE + offset for offset in offsets)
        (path := self.folder / "image").write_bytes(image.bytes)
        with path.open("r+b") as file:
            subprocess.run(
                [TOOLS[0], "-cpu", self.core, "./program"], stdin=file, cwd=self.folder, check=True
            )
        image.bytes = bytearray(path.read_bytes())
        return image.view(offsets[0], len(frame), np.int64).tolist()

    def run(self, arrays):
        manifest, frame = self.manifest, [0] * self.manifest.slots
        frame[THREAD_LIMIT] = 1
        for index, is_stride, axis, slot in manifest.extents:
            array = arrays[index]
            frame[slot] = array.strides[axis] // array.itemsize if is_stride else array.shape[axis]
        frame, image = self.execute(Image(), False, frame, [0] * 4), Image()
        results = [
            np.full([frame[slot] for slot in slots], np.nan).astype(ELEMENTS[element].dtype)
            for element, slots in manifest.results
        ]
        offsets = [image.add_array(array) for array in (*arrays, *results)]
        arena = image.add(b"\xff" * frame[ARENA_BYTES])
        self.execute(image, True, frame, [BASE + offset for offset in (*offsets, arena)])
        for offset, array in zip(offsets, (*arrays, *results)):
            if array.flags.writeable:
                array[...] = image.view(offset, array.shape, array.dtype, array.strides)
        return results


@pytest.fixture
def target(request, monkeypatch, tmp_path_factory):
    if request.param not in runnable_targets():
        if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
            pytest.skip(f"needs {missing[0]}")

        def emulated(key, lowered, target, places=()):
            return EmulatedCode(tmp_path_factory.mktemp("emulated"), lowered, target)

        monkeypatch.setattr(codegen, "native_code", emulated)
    return request.param


# Every other test runs the host's best.
other_targets = pytest.mark.parametrize(
    "target", sorted({*EMULATED, *runnable_targets()} - {runnable_targets()[0]}), indirect=True
)


def check(target, op, result, attributes, given=None, **types):
    """One op of static shapes, on random values wherever none are given."""
    program = sw.compile(one_op(op, result, attributes, **types), target=target)
    inputs = {a.name: values(a.shape, a.element.name, seed) for seed, a in enumerate(program.arguments)}
    run_checked(program, inputs | (given or {}))


@other_targets
def test_attention(target):
    attributes = 'causal = "lower_right", softcap = 5.0 : f32, ' + plan(
        "queries", tile_rows=8, block_columns=16
    )
    keys = "1x2x21x17xf32"
    check(target, "attention", "1x4x9x17xf32", attributes, q="1x4x9x17xf32", k=keys, v=keys, mask="21xi1")


@pytest.mark.slow
@other_targets
@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_K", "Q6_K", "Q3_K", "IQ4_NL"])
def test_block_formats(target, name):
    for kernel in ("streamed", "integer", "staged"):
        check_kernel(name, kernel, target=target)


@other_targets
def test_cached_attention(target):
    heads, new, cache = "2x4x1x10xf16", "2x2x1x10xf16", "memref<12x2x2x10xf16>"
    given = {"offset": np.array(11), "beams": values((12, 2), "i1").astype(np.int64)}
    types = {"q": heads, "k": new, "v": new, "keys": cache, "values": cache, "offset": "index"}
    check(
        target, "cached_attention", heads, plan("head", tile_rows=2, pad=4), given, **types, beams="12x2xi64"
    )


@other_targets
@pytest.mark.parametrize(("element", "kernel"), [("f16", "direct"), ("bf16", "blocked")])
def test_narrow_floats(target, element, kernel):
    check(
        target,
        "matmul",
        f"3x19x{element}",
        plan(kernel, tile_rows=3),
        a=f"3x37x{element}",
        b=f"37x19x{element}",
    )


@other_targets
@pytest.mark.parametrize("weight", ["ui4", "i8"])
def test_int8_activations(target, weight):
    """On integers whose largest is 127 quantizing loses nothing, so the answer must be that of floats."""
    x = values((3, 80), "i8").clip(-127).astype(np.float32)
    x[:, ::32] = 127
    inputs = {
        "x": x,
        "w": values((19, 80), weight),
        "scales": values((19, 3)),
        "zero_points": values((19, 3), weight),
    }
    types = {"x": "3x80xf32", "w": f"19x80x{weight}", "scales": "19x3xf32", "zero_points": f"19x3x{weight}"}
    attributes = 'group_size = 32, activations = "int8", ' + plan("direct", tile_rows=3, block_columns=64)
    text = one_op("qmatmul", "3x19xf32", attributes, **types)
    expected = sw.compile(text.replace('"int8"', '"float"'), "reference")(**inputs)
    np.testing.assert_allclose(
        sw.compile(text, target=target)(**inputs), expected, atol=2e-5 * abs(expected).max()
    )


@other_targets
def test_fp8_experts(target):
    attributes = "block_shape = array<i64: 16, 16>, " + plan(
        "blocked", tile_rows=4, block_rows=8, block_columns=32
    )
    types = {"x": "9x24xf8E4M3FN", "w": "3x20x24xf8E4M3FN", "scales": "3x2x2xf32", "row_scales": "9x2xf32"}
    given = {"group_ids": np.int32([2, 0, -1, 2, 2, 2, 2, 0, 2])}
    check(target, "grouped_matmul", "9x20xf32", attributes, given, **types, group_ids="9xi32")


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (13, 33, 17), (40, 70, 1031)])
@pytest.mark.parametrize("transposed", [False, True])
def test_bf16_in_pairs(tmp_path, m, n, k, transposed):
    tiles = plan("paired", fused=False, tile_rows=6, block_rows=24, block_columns=64)
    types = {"x": f"{m}x{k}xbf16", "w": f"{n}x{k}xbf16" if transposed else f"{k}x{n}xbf16"}
    text = for_target(
        one_op("matmul", f"{m}x{n}xbf16", "transpose_b, " * transposed + tiles, **types), "avx512-bf16"
    )
    (tmp_path / "paired.mlir").write_text(text)
    assert "simd.dot" in shapewise("opt", tmp_path / "paired.mlir", "-p", "sw-pipeline").out
    for backend in ["numpy", "native"] if "avx512-bf16" in runnable_targets() else ["numpy"]:
        program = sw.compile(text, backend)
        run_checked(
            program, {a.name: values(a.shape, "bf16", seed) for seed, a in enumerate(program.arguments)}
        )


@pytest.mark.parametrize("element", ["bf16", "f16", "f32"])
def test_only_bf16_operands_are_multiplied_in_pairs(tmp_path, element):
    matrix = f"512x512x{element}"
    (tmp_path / "product.mlir").write_text(one_op("matmul", matrix, x=matrix, w=matrix))
    planned = shapewise("opt", tmp_path / "product.mlir", "-p", "sw-plan{target=avx512-bf16}").out
    assert "sw.matmul" in planned and ("paired" in planned) == (element == "bf16")


@pytest.mark.parametrize("target", runnable_targets())
def test_every_fp8_value(target):
    w = np.arange(256, dtype=np.uint8).view(FP8).reshape(1, 256, 1)
    ones = {"x": np.ones((1, 1), np.float32), "scales": np.ones((1, 2, 1), np.float32)}
    sample = grids.experts(experts=1, rows=1, n=256, k=1, weights="f8E4M3FN")
    result = sw.compile(sample.text, target=target)(w=w, **sample.inputs, **ones)
    np.testing.assert_array_equal(result.ravel(), w.astype(np.float32).ravel())


def test_constants_for_decoding_do_not_push_a_tile_out_of_the_registers(tmp_path):
    sample = grids.experts(experts=4, rows=1000, n=512, k=256, weights="f8E4M3FN")
    (path := tmp_path / "experts.mlir").write_text(sample.text)
    done = shapewise("opt", path, "-p", "sw-pipeline", "-t", "asm", "--target", "avx2")
    assert done.status == 0
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?)\tj\w+\t\1$", done.out, re.MULTILINE)
    tile = max((body for _, body in loops), key=lambda body: body.count("vfmadd"))
    assert tile.count("vfmadd") >= 48 and tile.count("(%rsp)") < 12


@pytest.mark.slow
@other_targets
@pytest.mark.parametrize("kind", KINDS)
def test_random_programs(target, kind):
    for seed in range(6):
        random = Random(f"{target} {seed}")
        case = KINDS[kind](random).vary(random)
        case.options["target"] = target
        print(case)
        program = case.compile("native")
        for _ in range(2):
            case.check(program, case.inputs(random))


def test_a_target_that_this_cpu_lacks_is_refused():
    lacking = next(name for name in TARGETS if name not in runnable_targets())
    with pytest.raises(sw.ShapewiseError, match=f"cannot run target {lacking}"):
        sw.compile(one_op("softmax", "3xf32", source="3xf32"), target=lacking)(values(3))
