"""The work that every engine is timed on: inputs, and a float64 answer to check against."""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import bfloat16

Array = np.ndarray


def _normal(seed: int, *shape: int) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def _attend(q: Array, k: Array, v: Array, causal: bool = False) -> Array:
    q, k, v = (x.astype(np.float64) for x in (q, k, v))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
    if causal:
        scores[..., ~np.tri(*scores.shape[-2:], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


@dataclass(frozen=True)
class Attention:
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    causal: bool = False
    tolerance = 2e-5

    def inputs(self) -> tuple[Array, ...]:
        kv = (self.batch, self.kv_heads, self.keys, self.head_size)
        q = _normal(0, self.batch, self.heads, self.queries, self.head_size)
        return q, _normal(1, *kv), _normal(2, *kv)

    def answer(self) -> Array:
        q, k, v = self.inputs()
        return _attend(q, k, v, self.causal)

    def work(self) -> tuple[float, float]:
        """The least FLOPs and bytes."""
        scores = self.batch * self.heads * self.queries * ((self.keys + 1) / 2 if self.causal else self.keys)
        vectors = self.batch * (self.heads * self.queries + self.kv_heads * self.keys)
        return 4 * scores * self.head_size, 8 * vectors * self.head_size


@dataclass(frozen=True)
class CachedAttention(Attention):
    """One decoding step. Ours reads a [positions, B, Hkv, D] cache; each peer has its own best layout."""


@dataclass(frozen=True)
class TinyMha:
    """nn.MultiheadAttention(16, 8) on a [16, 16, 16] input, projections included."""

    tolerance = 2e-5

    def inputs(self) -> tuple[Array, ...]:
        weights = [_normal(1, 48, 16), _normal(2, 48), _normal(3, 16, 16), _normal(4, 16)]
        return _normal(0, 16, 16, 16), *(w / 4 for w in weights)

    def answer(self) -> Array:
        x, w_in, b_in, w_out, b_out = (a.astype(np.float64) for a in self.inputs())
        q, k, v = (x @ w_in.T + b_in).reshape(16, 16, 3, 8, 2).transpose(2, 0, 3, 1, 4)
        return _attend(q, k, v).swapaxes(1, 2).reshape(16, 16, 16) @ w_out.T + b_out

    def work(self) -> tuple[float, float]:
        return 2 * 256 * 16 * (48 + 16) + Attention(16, 8, 8, 16, 16, 2).work()[0], 2 * 4 * 16**3


@dataclass(frozen=True)
class QMatmul:
    """x[m, k] times signed, group-scaled weights[n, k]."""

    m: int
    n: int
    k: int
    bits: int
    group_size: int
    dtype: str = "float32"
    activations: str = "float"  # "int8" lets an engine quantize x on the fly

    @property
    def tolerance(self) -> float:
        if self.activations == "int8":
            return 2e-2
        return 2e-3 if self.dtype == "float16" else 2e-5

    def inputs(self) -> tuple[Array, ...]:
        rng, top = np.random.default_rng(1), 2 ** (self.bits - 1)
        values = rng.integers(-top, top, (self.n, self.k), dtype=np.int8)
        scales = rng.uniform(0.5, 1.5, (self.n, self.k // self.group_size)) / top / 32
        # Scales are exact in f16, so an engine that stores them so loses nothing.
        scales = scales.astype(np.float16).astype(np.float32)
        return _normal(0, self.m, self.k).astype(self.dtype), values, scales

    def dense(self) -> Array:
        _, values, scales = self.inputs()
        return values * np.repeat(scales, self.group_size, axis=1)

    def answer(self) -> Array:
        return self.inputs()[0].astype(np.float64) @ self.dense().T.astype(np.float64)

    def work(self) -> tuple[float, float]:
        """A byte product counts as half a FLOP: without VNNI, a CPU does twice as many in the same time."""
        flops = self.m * self.n * self.k * (1 if self.activations == "int8" else 2)
        return flops, self.n * self.k * (self.bits / 8 + 4 / self.group_size)


@dataclass(frozen=True)
class HalfGemv:
    """An f16 matrix[n, k], as the caller stores it, times an f16 vector[k]."""

    n: int
    k: int
    tolerance = 2e-3

    def inputs(self) -> tuple[Array, ...]:
        return _normal(0, self.n, self.k).astype("f2"), _normal(1, self.k).astype("f2")

    def answer(self) -> Array:
        matrix, vector = self.inputs()
        return matrix.astype(np.float64) @ vector.astype(np.float64)

    def work(self) -> tuple[float, float]:
        return 2 * self.n * self.k, 2 * self.n * self.k


@dataclass(frozen=True)
class Bf16Matmul:
    """x[m, k] times weights[n, k], both bf16, as most checkpoints store them."""

    m: int
    n: int
    k: int
    tolerance = 5e-3

    def inputs(self) -> tuple[Array, ...]:
        """f32 arrays whose values are exact in bf16."""
        arrays = _normal(0, self.m, self.k), _normal(1, self.n, self.k)
        return tuple(a.astype(bfloat16).astype(np.float32) for a in arrays)

    def answer(self) -> Array:
        x, weights = self.inputs()
        return x.astype(np.float64) @ weights.T.astype(np.float64)

    def work(self) -> tuple[float, float]:
        return 2 * self.m * self.n * self.k, 2 * self.n * self.k


@dataclass(frozen=True)
class Grouped:
    """rows[g] consecutive rows of x, each times its expert's f32 weights[g, n, k]."""

    rows: tuple[int, ...]
    n: int
    k: int
    tolerance = 2e-5

    def inputs(self) -> tuple[Array, ...]:
        ids = np.repeat(np.arange(len(self.rows), dtype=np.int32), self.rows)
        return _normal(0, len(ids), self.k), _normal(1, len(self.rows), self.n, self.k), ids

    def answer(self) -> Array:
        x, weights, ids = self.inputs()
        return np.concatenate([x[ids == g].astype(np.float64) @ w.T for g, w in enumerate(weights)])

    def work(self) -> tuple[float, float]:
        return 2 * sum(self.rows) * self.n * self.k, 4 * sum(map(bool, self.rows)) * self.n * self.k


Workload = Attention | TinyMha | QMatmul | HalfGemv | Bf16Matmul | Grouped

# name: (workload, target for the fastest peer's time divided by ours)
SUITE: dict[str, tuple[Workload, float]] = {
    "mha-tiny": (TinyMha(), 4.5),
    "attn-tiny-d2": (Attention(16, 8, 8, 16, 16, 2), 4.5),
    "attn-bert-d64": (Attention(1, 12, 12, 512, 512, 64), 1.2),
    "attn-odd-d17": (Attention(2, 8, 8, 197, 197, 17), 1.6),
    "attn-siglip-d72": (Attention(1, 16, 16, 729, 729, 72), 1.2),
    "attn-prefill-d128": (Attention(1, 16, 4, 1024, 1024, 128, causal=True), 1.7),
    "attn-decode-d128": (Attention(1, 32, 8, 1, 4096, 128), 2.2),
    "attn-decode-d100": (Attention(1, 32, 32, 1, 1024, 100), 1.8),
    "cached-d128": (CachedAttention(1, 32, 8, 1, 4096, 128), 2.2),
    "cached-d100": (CachedAttention(4, 16, 16, 1, 1024, 100), 1.4),
    "w8-f16-m1": (QMatmul(1, 14336, 4096, 8, 64, "float16"), 1.7),
    "w8-f16-m2": (QMatmul(2, 14336, 4096, 8, 64, "float16"), 2.1),
    "w8-f16-m256": (QMatmul(256, 4096, 4096, 8, 64, "float16"), 1.15),
    "w8a8-m512": (QMatmul(512, 1536, 576, 8, 32, activations="int8"), 1.3),
    "w4-m1": (QMatmul(1, 14336, 4096, 4, 32), 2.1),
    "w4-m16": (QMatmul(16, 4096, 4096, 4, 32), 1.4),
    "w4a8-m1": (QMatmul(1, 14336, 4096, 4, 32, activations="int8"), 2.0),
    "w4a8-m256": (QMatmul(256, 4096, 4096, 4, 32, activations="int8"), 1.7),
    "gemv-f16": (HalfGemv(8192, 8192), 1.8),
    "bf16-m512": (Bf16Matmul(512, 2048, 2048), 1.1),
    "moe-skewed": (Grouped((64, 1, 0, 3, 17, 0, 2, 9), 2048, 2048), 2.0),
}
MEAN_TARGET = 2.1  # geometric, over the whole suite

# Other shapes of the same kinds, to show that the gains are not keyed to the ones above.
NEIGHBOURS: dict[str, tuple[Workload, float]] = {
    "tiny-d4": (Attention(8, 4, 4, 12, 12, 4), 1.5),
    "tiny-d8": (Attention(4, 8, 8, 24, 24, 8), 1.5),
    "dense-d40": (Attention(2, 8, 8, 300, 300, 40), 1.0),
    "dense-d80": (Attention(1, 16, 16, 257, 257, 80), 1.0),
    "dense-d128": (Attention(1, 8, 8, 640, 640, 128), 1.0),
    "dense-cross-d64": (Attention(2, 8, 8, 1024, 77, 64), 1.0),
    "dense-decode-d64": (Attention(4, 12, 12, 1, 2000, 64), 1.0),
    "causal-d64": (Attention(1, 12, 12, 700, 700, 64, causal=True), 1.15),
    "causal-d96": (Attention(2, 8, 2, 384, 384, 96, causal=True), 1.15),
    "decode-gqa-d64": (Attention(1, 14, 2, 1, 8192, 64), 1.3),
    "decode-gqa-d80": (Attention(2, 24, 8, 1, 1500, 80), 1.3),
    "decode-mqa-d256": (Attention(1, 8, 1, 1, 4096, 256), 1.3),
    "w8-m1": (QMatmul(1, 11008, 4096, 8, 128), 1.15),
    "w8-f16-m4": (QMatmul(4, 5120, 5120, 8, 32, "float16"), 1.15),
    "w8-m40": (QMatmul(40, 3072, 3072, 8, 128), 1.15),
    "w4-m3": (QMatmul(3, 8960, 1536, 4, 64), 1.15),
    "w4-m8": (QMatmul(8, 4096, 11008, 4, 128), 1.15),
    "w4-m100": (QMatmul(100, 2048, 5632, 4, 32), 1.15),
    "w4a8-m7": (QMatmul(7, 5120, 5120, 4, 64, activations="int8"), 1.15),
    "w8a8-m64": (QMatmul(64, 3072, 3072, 8, 128, activations="int8"), 1.15),
    "gemv-f16-wide": (HalfGemv(3000, 20001), 1.15),
    "gemv-f16-tall": (HalfGemv(32000, 2048), 1.15),
    "bf16-m100": (Bf16Matmul(100, 5632, 1536), 1.0),
    "moe-16": (Grouped((40, 0, 2, 1, 5, 0, 0, 12, 1, 3, 0, 0, 7, 1, 0, 24), 1408, 2048), 1.3),
    "moe-4": (Grouped((150, 6, 1, 30), 1024, 1536), 1.3),
}
