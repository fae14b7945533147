"""A user's script, written for this release. It must run unchanged, so never edit it."""

import sys
import tempfile
from pathlib import Path

import numpy as np

import shapewise as sw

HERE = Path(__file__).parent
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def close(got, wanted, tolerance=1e-4):
    np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())


def mlp(x, w):
    h = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["gain"]
    gate = h @ w["gate"].T
    return x + (gate / (1 + np.exp(-gate)) * (h @ w["up"].T)) @ w["down"]


w = {"gain": normal(64), "gate": normal(96, 64), "up": normal(96, 64), "down": normal(96, 64)}
compiled = sw.jit(mlp, dynamic={"x": [0]}, policy=HERE / "policy.py", threads=2, target="host")
for rows in (1, 5, 33):
    close(compiled(x := normal(rows, 64), w), mlp(x, w))
assert "sw.matmul" in compiled.ir(x, w)
assert all(kernel.name and kernel.location and kernel.seconds >= 0 for kernel in compiled.profile(x, w))
close(sw.jit(mlp, backend="numpy")(x[:2], w), mlp(x[:2], w))


class Never:
    def fuse(self, fusion, target):
        return False


sw.set_policy(Never())
close(sw.jit(mlp)(x, w), mlp(x, w))
sw.set_policy(None)

table = sw.pack_weights(floats := normal(100, 64), quantize="int8")
similarity = sw.jit(lambda ids: sw.qmatmul(table[ids], table, activations="int8"))
assert similarity(np.array([7, 42])).argmax(1).tolist() == [7, 42]
close(sw.qmatmul(x, sw.pack_weights(floats)), x @ floats.T)
close(sw.rms_norm(x, w["gain"], eps=1e-5), x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w["gain"])
close(sw.silu(x), x / (1 + np.exp(-x)))

heads, document = normal(1, 2, 6, 8), np.array([0, 0, 0, 1, 1, 1])
masked = sw.attention(heads, heads, heads, mask_mod=lambda b, h, i, j: document[i] == document[j])
close(masked[:, :, :3], sw.attention(*[heads[:, :, :3]] * 3))

keys, values = np.zeros((2, 16, 1, 2, 8), np.float32)
layer = sw.jit(lambda q, offset: sw.cached_attention(q, q, q, keys, values, offset), dynamic={"q": [2]})
twice = sw.jit(lambda y: y * 2, inline=False)
outer = sw.jit(lambda y, scale: twice(twice(y)) * scale)
close(outer(x, 0.5), x * 2)
close(layer(heads, np.int64(0)), sw.attention(heads, heads, heads, causal="upper_left"))
assert np.array_equal(keys[:6], heads.transpose(2, 0, 1, 3))

folder = sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp()
with sw.record(folder):
    compiled(x, w), layer(heads[:, :, :1], np.int64(6)), similarity(np.array([1, 2])), outer(x, 0.5)
assert len(list(Path(folder).glob("*.mlir"))) == 4
print("kept")
