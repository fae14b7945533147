"""A BERT encoder layer under sw.jit. Run it to see its kernels on a padded batch."""

import numpy as np

import shapewise as sw


@sw.jit(dynamic={"x": [0, 1], "lengths": [0]})
def bert_layer(x, lengths, w, heads):
    """x is [batch, tokens, width], padded past `lengths`. `w` maps each name to a weight and a bias."""
    batch, tokens, width = x.shape

    def linear(y, name):
        return sw.qmatmul(y, *w[name])

    def split(y):
        return y.reshape(batch, tokens, heads, -1).transpose(0, 2, 1, 3)

    q, k, v = (split(linear(x, name)) for name in "qkv")
    mixed = sw.attention(q, k, v, kv_lengths=lengths)
    mixed = mixed.transpose(0, 2, 1, 3).reshape(batch, tokens, width)
    x = sw.layer_norm(x + linear(mixed, "o"), *w["attention_norm"], eps=1e-12)
    return sw.layer_norm(x + linear(sw.gelu(linear(x, "up")), "down"), *w["mlp_norm"], eps=1e-12)


def random_weights(width, hidden):
    """Matrices [N, K], not yet packed, and the gains of the norms, each with its bias."""
    rng = np.random.default_rng(0)
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (hidden, width), "down": (width, hidden)}
    linears = {
        name: (rng.standard_normal((n, k), np.float32) / k**0.5, rng.random(n, np.float32) - 0.5)
        for name, (n, k) in shapes.items()
    }
    return linears, {
        name: tuple(rng.random((2, width), np.float32)) for name in ("attention_norm", "mlp_norm")
    }


if __name__ == "__main__":
    linears, norms = random_weights(384, 1536)
    weights = {name: (sw.pack_weights(matrix), bias) for name, (matrix, bias) in linears.items()} | norms
    batch = np.random.default_rng(1).standard_normal((2, 16, 384), np.float32)
    for kernel in bert_layer.profile(batch, np.array([16, 9]), weights, heads=12):
        print(f"{kernel.seconds * 1e6:8.1f} us  {kernel.name}")
