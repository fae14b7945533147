"""A Llama decoder layer under sw.jit. Run it to see the kernels of one decoding step."""

import numpy as np

import shapewise as sw


@sw.jit(dynamic={"x": [0]})
def llama_layer(x, w, keys, values, offset):
    """x is [tokens, width], the caches are [positions, 1, KV heads, head size], and `w` is a dict."""
    tokens, size = x.shape[0], keys.shape[-1]
    positions = offset + np.arange(tokens, like=x)
    angles = positions[:, None] * 10000 ** (-np.arange(0, size, 2) / size)
    cos, sin = np.cos(angles), np.sin(angles)

    def heads(y):
        return y.reshape(1, tokens, -1, size).transpose(0, 2, 1, 3)

    def rotated(y):
        a, b = np.split(y, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    h = sw.rms_norm(x, w["attention_norm"])
    q, k, v = (heads(sw.qmatmul(h, w[name])) for name in "qkv")
    mixed = sw.cached_attention(rotated(q), rotated(k), v, keys, values, offset)
    x = x + sw.qmatmul(mixed.transpose(0, 2, 1, 3).reshape(tokens, -1), w["o"])
    h = sw.rms_norm(x, w["mlp_norm"])
    return x + sw.qmatmul(sw.silu(sw.qmatmul(h, w["gate"])) * sw.qmatmul(h, w["up"]), w["down"])


def random_weights(width, kv_width, hidden):
    """Matrices [N, K], not yet packed, and the gains of the norms."""
    rng = np.random.default_rng(0)
    shapes = {"q": (width, width), "k": (kv_width, width), "v": (kv_width, width), "o": (width, width)}
    shapes |= {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    matrices = {
        name: rng.standard_normal(shape, np.float32) / shape[1] ** 0.5 for name, shape in shapes.items()
    }
    return matrices, dict(zip(("attention_norm", "mlp_norm"), 0.5 + rng.random((2, width), np.float32)))


if __name__ == "__main__":
    matrices, gains = random_weights(576, 192, 1536)
    weights = {name: sw.pack_weights(matrix, quantize="int8") for name, matrix in matrices.items()} | gains
    caches = np.zeros((2, 128, 1, 3, 64), np.float32)
    prompt = np.random.default_rng(1).standard_normal((20, 576), np.float32)
    last = llama_layer(prompt, weights, *caches, np.int64(0))[-1:]
    for kernel in llama_layer.profile(last, weights, *caches, np.int64(20)):
        print(f"{kernel.seconds * 1e6:8.1f} us  {kernel.name}")
