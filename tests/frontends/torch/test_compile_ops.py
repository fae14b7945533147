"""The rules and the decompositions of the `torch.compile` backend, against eager PyTorch."""

import pytest

torch = pytest.importorskip("torch")

from compiling import Compiled  # noqa: E402
from torch.nn import functional as F  # noqa: E402

attention = F.scaled_dot_product_attention

# x and y are floats, and i holds integers from -3 to 3, all of one shape.
NATIVE = {
    "arithmetic": lambda x, y, i: (2**x, x**y, 1 - x, 1 / x, x.add(y, alpha=2), x.clamp(min=y)),
    "nan": lambda x, y, i: (x.log().relu(), x.log().amax(-1), torch.maximum(x.log(), y), x.log().isnan()),
    "activations": lambda x, y, i: (F.gelu(x, approximate="tanh"), F.silu(x), x.sigmoid(), x.erf()),
    "roots": lambda x, y, i: (x.rsqrt(), x**-2, x.floor()),
    "integers": lambda x, y, i: (i // 2, i % 3, i / 2, i * x, i**2, i > 1.5, i.byte() + 200, (x * 3).int()),
    "booleans": lambda x, y, i: (
        (x > 0) + (y > 0),
        ~(x > 0) ^ (i > 0),
        (x > 0).all(1),
        torch.where(x > 0, 1, 0),
    ),
    "reductions": lambda x, y, i: (
        x.sum((0, 2), True),
        x.min(),
        x.argmax(-1),
        x.var(-1),
        x.std(1, False),
        i.sum(),
    ),
    "norms": lambda x, y, i: (x.softmax(0), F.layer_norm(x, x.shape[-2:]), F.rms_norm(x, x.shape[-1:])),
    "products": lambda x, y, i: (
        x @ y.mT,
        x[0] @ y[0, 0],
        torch.addmm(x[0, :, :1], x[0], y[0].T, beta=2, alpha=3),
    ),
    "slices": lambda x, y, i: (x[:, 1:-1] * 2, x[..., 1::3] * 2, x[:, -2:] * 2, x[-1] * 2, x[:, -99:2] * 2),
    "empty slice": lambda x, y, i: x[:, 99:] * 2,
    "slices by sizes": lambda x, y, i: (x[..., x.shape[0] - x.shape[1] :] * 2, x[:, x.shape[0]] * 2),
    "layout": lambda x, y, i: (x.flip(1), torch.cat([x, i], 1), (x + 1).chunk(2, -1), (x.mT * 2).mT.view(-1)),
    "ids": lambda x, y, i: (x.gather(2, i.abs()), x[:, i[0, 0], i[0, 1]], x.index_select(1, i[0, 0].abs())),
    "sizes": lambda x, y, i: (x * x.shape[1], torch.arange(1, x.shape[1], 2), torch.ones(x.shape[0] + 1)),
    "decomposed": lambda x, y, i: (
        F.hardswish(x),
        x.log_softmax(1),
        F.normalize(x),
        x.masked_fill(y > 0, -2),
    ),
    "decomposed layout": lambda x, y, i: (x.triu(1), torch.stack([x, y], 1), x.repeat(2, 1, 1)),
    "decomposed loss": lambda x, y, i: F.cross_entropy(x[0], i[0, :, 0].abs()),
    "padding": lambda x, y, i: (
        F.pad(x, (1, 0))[..., :-1] + y,
        F.pad(i, (-2, 3, 1, -1), value=7),
        F.pad(x, (x.shape[0], -x.shape[1])),
        F.pad(x, (2, 1), "circular"),
    ),
    "running sums and windows": lambda x, y, i: (x.cumsum(1), x.roll(2, 1), x.unfold(2, 3, 2).sum(-1)),
    "diagonals": lambda x, y, i: (x.diagonal(1, 1, 2) * 2, x[0].trace()),
    "norms of channels": lambda x, y, i: (
        F.batch_norm(x, y[0, :, 0], y[1, :, 0].abs(), y[2, :, 0], y[0, :, 1]),
        F.instance_norm(x + 100, weight=y[0, :, 0]),
        F.group_norm(x[:, :4], 2, y[0, :4, 0], y[1, :4, 0]),
    ),
    "convolutions": lambda x, y, i: (
        F.conv1d(x, y[..., :3], y[:, 0, 0], stride=2, padding=1),
        F.conv1d(x[:, :4], y[:2, :4, :3], y[0, 0, :2], padding="same", dilation=3),
        F.conv2d(x[None], y[None, :, :2, :3], stride=(2, 3)),
    ),
    "causal attention": lambda x, y, i: attention(
        x[None], y[None, :1], y[None, :1], is_causal=True, enable_gqa=True
    ),
    "rows without keys": lambda x, y, i: attention(x[None], y[None], y[None], x[0, :, :1] + y[0, :, 0] > 1.5),
    "rows without keys, rank 3": lambda x, y, i: attention(
        x, y, y, x[0, :, :1] + y[0, :, 0] > 1.5, scale=0.5
    ),
}


def operands(*shape):
    torch.manual_seed(0)
    return torch.randn(shape), torch.randn(shape), torch.randint(-3, 4, shape)


@pytest.mark.parametrize("name", NATIVE)
def test_static_shapes(name):
    compiled = Compiled(NATIVE[name])
    compiled.check(*operands(3, 5, 7))
    assert (compiled.native_calls, compiled.left) == (1, set())


@pytest.mark.slow
@pytest.mark.parametrize("name", NATIVE)
def test_dynamic_shapes(name):
    compiled = Compiled(NATIVE[name], dynamic=True)
    for shape in [(3, 5, 7), (4, 6, 9)]:
        compiled.check(*operands(*shape))
        assert compiled.native_calls


def test_a_running_sum_keeps_small_terms_beside_a_large_one():
    x = torch.tensor([1e8, 1, -1e8, 3e38, 3e38, -3e38])
    assert Compiled(lambda x: x.cumsum(0)).check(x)[2] == 1


def test_an_op_stays_whole_unless_all_its_parts_are_native():
    compiled = Compiled(
        lambda x, y, i: (F.group_norm(x.double(), 1), x.logcumsumexp(0), x[y > 0].shape[0] * x)
    )
    compiled.check(*operands(3, 5, 7))
    assert compiled.left == {"_to_copy", "native_group_norm", "logcumsumexp"}
