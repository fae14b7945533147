"""A user's script, written for this release. It must run unchanged, so never edit it."""

import sys
from pathlib import Path

import numpy as np

import shapewise as sw

IR = Path(__file__).parent / "ir"
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def close(got, wanted, tolerance=1e-4):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def attend(q, k, v, visible=True, scale=None, softcap=None):
    scores = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    scores = np.where(visible, softcap * np.tanh(scores / softcap) if softcap else scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


sw.set_num_threads(2)
q, k, v = normal(3, 1, 2, 9, 5)
below = np.tri(9, dtype=bool)
close(sw.attention(q, k, v, causal="upper_left"), attend(q, k, v, below))
close(
    sw.attention(q=q, k=k, v=v, mask=below, scale=0.5, window=[-1, 2], softcap=3, kv_lengths=np.array([9])),
    attend(q, k, v, below, 0.5, 3),
)
keys, values = np.zeros((2, 12, 1, 2, 5), np.float32)
beams = np.zeros((12, 1), np.int64)
out = sw.cached_attention(q, k, v, keys, values, offset=0, mask=None, beams=beams, window=(-1, -1))
close(out, attend(q, k, v, below))
assert np.array_equal(keys[:9], k.transpose(2, 0, 1, 3))

x, w, bias = normal(5, 64), normal(64, 7), normal(7)
close(sw.matmul(a=x, b=w, bias=bias), x @ w + bias)
nibbles, scales = rng.integers(0, 16, (7, 64), np.uint8), normal(7, 2)
zero_points = np.full((7, 2), 8, np.uint8)
packed = sw.pack_weights(values=nibbles, scales=scales, zero_points=zero_points, bits=4, group_size=32)
assert isinstance(packed, sw.PackedWeights) and packed.shape == (7, 64) and packed.nbytes > 0
dense = (nibbles - 8.0) * scales.repeat(32, 1)
close(sw.qmatmul(x=x, packed=packed, bias=bias), x @ dense.T + bias)
close(sw.qmatmul(x, packed, activations="int8"), x @ dense.T, 3e-2)
close(sw.qmatmul(x, sw.pack_weights(w.T)), x @ w)

experts, ids = rng.integers(-128, 128, (3, 7, 64), np.int8), np.array([2, 0, -1, 2, 1])
packed = sw.pack_weights(experts, np.full((3, 1, 2), 0.5, np.float32), block_shape=(7, 32))
wanted = np.einsum("mk,mnk->mn", x, experts[ids] * 0.5) * (ids >= 0)[:, None]
close(sw.grouped_matmul(x, packed, group_ids=ids, row_scales=np.ones((5, 2), np.float32)), wanted)
assert not sw.grouped_matmul(normal(3, 2, 64), packed, row_counts=np.array([2, 1, 0]))[2].any()

asked = []


def choose(problem: sw.Problem, target: sw.Target, candidates: list[sw.Candidate]) -> sw.Candidate:
    asked.append((problem.op, dict(problem.sizes), dict(problem.types), problem.options["group_size"]))
    assert problem.flops == 2 * 5 * 256 * 256 and problem.bytes > 256 * 256
    assert target.vector_bits == 32 * target.lanes and target.name and target.registers and target.cores
    assert target.l1_bytes < target.l2_bytes and target.l3_bytes
    assert [c.estimate for c in candidates] == sorted(c.estimate for c in candidates)
    for c in candidates:
        assert c.kernel in ("blocked", "direct") and 0 <= c.waste < 1
        assert min(c.tile_rows, c.block_rows, c.block_columns, c.splits, c.pad, c.align_rows) >= 1
    return next(c for c in candidates if not c.fused and c.threads == 1).because("a test")


weights = {"w": rng.integers(-128, 128, (256, 256), np.int8), "scales": np.ones((256, 4), np.float32) / 64}
x = normal(5, 256).astype(np.float16)
for backend in ("reference", "numpy", "native"):
    program = sw.compile(IR / "grouped_scales.mlir", backend, choose, 1, weights, "host")
    assert isinstance(program, sw.Program)
    close(program(x=x), x.astype(np.float32) @ weights["w"].T / 64, 2e-3)
types = {"x": "f16", "w": "i8", "scales": "f32", "result": "f16"}
assert asked[0] == ("qmatmul", {"batch": 1, "m": 5, "n": 256, "k": 256}, types, 64), asked
name, location, seconds = entry = program.profile(x)[-1]
assert (entry.name, entry.location, entry.seconds) == (name, location, seconds) and ".mlir:" in location

try:
    sw.compile(path_or_text="func.func @main() {\n  sw.nothing\n}")
except sw.ShapewiseError as error:
    assert "sw.nothing" in error.message and error.location.endswith(":2:3")
else:
    sys.exit("bad IR was accepted")
print("kept")
