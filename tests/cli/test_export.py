"""Exports, linked into C programs and run: natively, and for AArch64 under qemu-user."""

import os
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
from front_door import EXAMPLES, example, one_op, shapewise
from support import assert_right, values

import shapewise as sw
from shapewise.mlir import read_module

FLAGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I."]
THREADED = {"policy": "fused", "threads": 3}
TOOLS = {
    "host": (["cc"], []),
    "neon": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64", "-cpu", "max"]),
    "neon-nodot": (["aarch64-linux-gnu-gcc", "-static"], ["qemu-aarch64", "-cpu", "cortex-a53"]),
}
PRELUDE = r"""
#define _POSIX_C_SOURCE 200809L
#include <assert.h>
#include <dirent.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
int threads_now(void) {
    int count = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) count++;
    return count;
}
void *load(const char *path) {
    void *data = malloc(1 << 20);
    assert(fread(data, 1, 1 << 20, fopen(path, "rb")));
    return data;
}
"""
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks into /proc")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def try_export(text, name, *flags):
    with open("program.mlir", "w") as file:
        file.write(text)
    return shapewise("export", "program.mlir", "-o", ".", f"--name={name}", *flags)


def export(text, name, *flags):
    status, _, err = try_export(text, name, "--policy=fused", "--threads=3", *flags)
    assert status == 0, err


def run_c(source, names, target="host"):
    """Its standard output."""
    compiler, emulator = TOOLS[target]
    for tool in (compiler[0], *emulator[:1]):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    objects = [f"{name}.o" for name in names]
    line = [*compiler, *FLAGS, "-xc", "-", "-xnone", *objects, "-lpthread", "-lm", "-o", "main"]
    subprocess.run(line, input=source.encode(), check=True)
    return subprocess.run([*emulator, "./main"], check=True, stdout=subprocess.PIPE, timeout=600).stdout


def run_main(body, names, target="host", before=""):
    includes = "".join(f'#include "{name}.h"\n' for name in names)
    return run_c(f"{PRELUDE}{includes}{before}\nint main(void) {{\n{body}\n}}\n", names, target)


@pytest.mark.parametrize("target", TOOLS)
def test_the_example_gives_what_the_jit_gives(target):
    export(example("tiny_mha").read_text(), "tiny_mha", f"--target={target}")
    printed = run_c((EXAMPLES / "from_c.c").read_text(), ["tiny_mha"], target)
    actual, program = (
        np.float32(printed.split()).reshape(16, 16, 16),
        sw.compile(example("tiny_mha"), **THREADED),
    )
    inputs = {
        argument.name: np.float32(np.arange(np.prod(argument.shape)) * 7 % 17 / 8 - 1).reshape(argument.shape)
        for argument in program.arguments
    }
    assert_right(program.module, inputs, {"result0": actual})
    assert target != "host" or actual.tobytes() == program(**inputs).tobytes()


PRODUCT = one_op("matmul", "?x200xf32", x="?x64xf32", w="64x200xf32")
SOFTMAX = one_op("softmax", "?x?xf32", source="?x?xf32")


@pytest.mark.parametrize("target", ["host", "neon"])
def test_two_exports_with_dynamic_shapes_share_their_workers(target):
    x, w = values((300, 64)), values((64, 200), seed=1)
    np.savez("weights.npz", w=w)
    x.tofile("x")
    export(PRODUCT, "worker", "--inputs=weights.npz", "--shape=x=300x64", f"--target={target}")
    export(SOFTMAX, "run", "--shape=source=300x200", f"--target={target}")
    callers = """
        float *x, y[300 * 200], z[300 * 200];
        void *again(void *unused) {
            float *own = malloc(sizeof y);
            for (int i = 0; i < 10; i++) assert(!worker(x, 300, own, 3) && !memcmp(own, y, sizeof y));
            return unused;
        }"""
    body = """
        int before = threads_now(), status;
        int64_t shape[2];
        pthread_t other;
        x = load("x");
        assert(!worker_shapes(7, shape) && shape[0] == 7 && shape[1] == 200);
        assert(worker(x, -1, y, 1) == worker_NEGATIVE && worker(x, 1, y, -1) == worker_NEGATIVE);
        assert(!worker(x, 0, y, 1) && !worker(x, 300, y, 1) && threads_now() == before);
        assert(!worker(x, 300, y, 0) && !run(y, 300, 200, z, 99) && threads_now() == before + 2);
        assert(!pthread_create(&other, NULL, again, NULL) && !again(NULL) && !pthread_join(other, NULL));
        #ifdef HOST
        if (!fork()) _exit(again(NULL) || threads_now() != 3);
        assert(wait(&status) > 0 && !status);
        #endif
        (void)status;
        fwrite(y, 1, sizeof y, stdout);
        fwrite(z, 1, sizeof z, stdout);
        assert(!run(y, 7, 13, z, 2));
        fwrite(z, 4, 7 * 13, stdout);"""
    out = np.frombuffer(
        run_main(body, ["worker", "run"], target, "#define HOST\n" * (target == "host") + callers), "f4"
    )
    y, z = out[: 2 * 300 * 200].reshape(2, 300, 200)
    assert_right(read_module(PRODUCT), {"x": x, "w": w}, {"result0": y})
    for source, result in ((y, z), (y.ravel()[:91].reshape(7, 13), out[-91:].reshape(7, 13))):
        assert_right(read_module(SOFTMAX), {"source": source}, {"result0": result})
    assert target != "host" or y.tobytes() == sw.compile(PRODUCT, constants={"w": w}, **THREADED)(x).tobytes()


def test_failures_have_codes_and_messages():
    heads = "1x1x?x4xf32"
    text = one_op("attention", heads, q=heads, k=heads, v=heads, kv_lengths="1xi32")
    export(text, "attend", "--policy=unfused")
    body = """
        float q[8] = {0}, out[8];
        int32_t length = 3;
        int64_t huge = (int64_t)1 << 40;
        puts(attend_error(attend(q, 2, q, 2, q, 1, &length, out, 1)));
        puts(attend_error(attend(q, 2, q, 2, q, 2, &length, out, 1)));
        assert(attend(q, huge, q, huge, q, huge, &length, out, 1) == attend_OUT_OF_MEMORY);
        length = 2;
        assert(attend(q, 2, q, 2, q, 2, &length, out, 1) == attend_OK);"""
    unequal, too_long = run_main(body, ["attend"]).decode().splitlines()
    assert unequal.startswith("program.mlir:2:3: ") and unequal != too_long and "length" in too_long


def test_names_and_messages_from_the_ir_stay_text():
    names = ["int", "w.0", "w_0", "threads", "result0", "EOF", "*/ é ??/", "7", "_t"]
    arguments = [
        f'%a{i}: memref<?xi8> {{sw.type = tensor<?xi8>, sw.name = "{n}"}}' for i, n in enumerate(names)
    ]
    text = rf"""func.func @main({", ".join(arguments)}) -> memref<1xf32> attributes {{sw.loops}} {{
        %no = arith.constant false
        simd.check %no {{message = "\"); */ é ??/ \\ \n%s"}} loc("\"a\".py":1:1)
        %out = memref.alloc() : memref<1xf32>
        func.return %out : memref<1xf32>
    }}"""
    export(text, "odd")
    printed = run_main(f"puts(odd_error(odd({'NULL, 0, ' * len(names)}NULL, 1)));", ["odd"])
    assert printed.decode() == '"a".py:1:1: "); */ é ??/ \\ \n%s\n'
    if shutil.which("c++"):
        subprocess.run(["c++", *FLAGS, "-fsyntax-only", "-xc++", "-"], input=b'#include "odd.h"', check=True)


@pytest.mark.parametrize("renames", [0, 1])
def test_an_export_that_is_stopped_never_leaves_a_new_object_beside_an_old_header(
    tmp_path, monkeypatch, renames
):
    files = [tmp_path / "model.o", tmp_path / "model.h"]
    for file in files:
        file.write_bytes(b"old")
    rename, done = os.replace, []

    def stopping(source, destination):
        if destination in files and len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(source, destination))

    monkeypatch.setattr(os, "replace", stopping)
    assert try_export(SOFTMAX, "model").status == 130
    assert len({file.read_bytes() == b"old" for file in files if file.exists()}) == 1


@pytest.mark.parametrize(
    "name", ["my-model", "../up", "7b", "", "é", "int", "class", "main", "exp", "free", "_x"]
)
def test_a_name_that_c_cannot_take_is_refused(tmp_path, name):
    status, _, err = try_export(SOFTMAX, name)
    assert status == 1 and f"the name {name!r}" in err and err.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["program.mlir"]


@pytest.mark.parametrize(
    ("text", "arrays", "message"),
    [
        (PRODUCT, {"v": np.ones(1)}, "unknown argument 'v'"),
        (PRODUCT, {"w": np.ones((3, 3), np.float32)}, "has shape [3, 3]"),
        (PRODUCT.replace("200xf32>", "200xf32> {sw.strides = array<i64: 1, 64>}", 1), {}, "dense"),
        (example("masked_mha_decode").read_text(), {"keys": values((64, 4, 2, 20))}, "updated in place"),
    ],
    ids=["unknown", "shape", "strides", "cache"],
)
def test_arguments_that_cannot_be_exported_are_refused(text, arrays, message):
    np.savez("weights.npz", **arrays)
    status, _, err = try_export(text, "model", *["--inputs=weights.npz"] * bool(arrays))
    assert status == 1 and message in err, err


TRACED = """
import numpy as np
import shapewise as sw

rng = np.random.default_rng(0)
packed = sw.pack_weights(rng.standard_normal((24, 64), np.float32), quantize="int4")
plain, gain = rng.standard_normal((24, 8), np.float32), rng.standard_normal(64, np.float32)


@sw.jit(dynamic={"x": [0]})
def layer(x):
    y = np.tanh(sw.qmatmul(sw.rms_norm(x, gain), packed)) @ plain
    return y if x.shape[0] % 4 == 1 and x.shape[0] < 20 else -y
"""


def test_a_traced_function_runs_from_c_with_its_weights_at_the_sizes_that_it_was_traced_for(tmp_path):
    (tmp_path / "f.py").write_text(TRACED)
    assert shapewise("export", "f.py:layer", "--shape", "x=5x64", "-o", ".", "--name", "layer").status == 0
    (x := values((21, 64))).tofile("x")
    body = """
        float *x = load("x"), y[21 * 8];
        assert(layer(x, 6, y, 0) == layer_OTHER_SIZES && layer(x, 21, y, 0) == layer_OTHER_SIZES);
        assert(!layer(x, 9, y, 0));
        fwrite(y, 4, 9 * 8, stdout);"""
    expected = runpy.run_path("f.py")["layer"](x[:9])
    assert np.allclose(np.frombuffer(run_main(body, ["layer"]), "f4"), expected.ravel(), atol=1e-4)


@pytest.mark.slow
def test_an_onnx_encoder_runs_from_c_with_its_weights():
    runtime = pytest.importorskip("onnxruntime")
    path = pytest.importorskip("huggingface_hub").hf_hub_download(
        "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
    )
    assert shapewise("export", path, "--shape", "input_ids=1x16", "-o", ".", "--name", "encode").status == 0
    ids = np.array([[101, 7592, 1010, 2088, 999, 102, 0], [101, 2023, 2003, 1037, 3231, 1012, 102]])
    inputs = {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": 0 * ids}
    np.stack(list(inputs.values())).tofile("inputs")
    body = """
        int64_t *in = load("inputs");
        static float out[2 * 7 * 384];
        assert(!encode(in, 2, 7, in + 14, 2, 7, in + 28, 2, 7, out, 0));
        fwrite(out, 1, sizeof out, stdout);"""
    (expected,) = runtime.InferenceSession(path).run(None, inputs)
    assert np.allclose(np.frombuffer(run_main(body, ["encode"]), "f4"), expected.ravel(), atol=1e-3)


def test_a_language_model_is_refused():
    status, _, err = shapewise("export", "model.gguf", "-o", ".", "--name", "model")
    assert status == 2 and "cannot be exported" in err
