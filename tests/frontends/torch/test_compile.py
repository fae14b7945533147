"""`torch.compile(backend="shapewise")` on plain PyTorch code, against eager PyTorch."""

import copy
import logging
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")

from compiling import Compiled  # noqa: E402
from own_passes import ADD_TO_MUL  # noqa: E402
from torch import nn  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn import functional as F  # noqa: E402
from torch.testing import assert_close  # noqa: E402

import shapewise as sw  # noqa: E402

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def mlp():
    return nn.Sequential(nn.Linear(13, 21), nn.GELU(), nn.LayerNorm(21), nn.Linear(21, 7))


@slow
def test_the_backend_is_found_without_an_import():
    script = (
        "import sys, torch\n"
        "assert torch.compile(lambda x: x * 2, backend='shapewise')(torch.ones(3)).sum() == 6\n"
        "assert 'shapewise.runtime.native' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("dynamic", "graphs"), [(True, 1), (None, 2)])
def test_a_model_is_one_native_call_at_any_size(dynamic, graphs):
    compiled = Compiled(mlp(), dynamic=dynamic)
    for shape in [(3, 5), (4, 9), (6, 11)]:
        compiled.check(torch.randn(*shape, 13))
        assert compiled.native_calls == 1
    assert (compiled.graphs, compiled.left) == (graphs, set())


def test_empty_and_strided_inputs():
    compiled = Compiled(mlp(), dynamic=False)
    for x in (
        torch.randn(0, 13),
        torch.randn(13, 5).T,
        torch.randn(11, 27)[1::2, 1::2],
        torch.randn(13).expand(5, 13),
    ):
        compiled.check(x)
        assert compiled.native_calls == 1


def test_what_stays_in_pytorch_is_reported_with_its_reason(caplog):
    compiled = Compiled(lambda x: (x * 2).logcumsumexp(0).tanh().double().exp())
    with caplog.at_level(logging.INFO, "shapewise.torch"):
        compiled.check(torch.randn(5))
    assert (compiled.native_calls, compiled.left) == (2, {"logcumsumexp", "_to_copy", "exp"})
    for text in (str(compiled.report), caplog.text):
        assert "aten.logcumsumexp.default: shapewise has no such op" in text
        assert "aten.exp.default: shapewise has no torch.float64" in text
        assert f"{__file__}:" in text


def test_control_flow_stays_in_pytorch_and_is_reported():
    compiled = Compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)))
    for sign in (1, -1):
        compiled.check(torch.rand(5) * sign)
    assert compiled.left == {"cond"}


def test_a_convnet_keeps_its_convolutions():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)
    compiled = Compiled(nn.Sequential(*layers).eval())
    compiled.check(torch.randn(2, 3, 8, 8).to(memory_format=torch.channels_last))
    assert compiled.left == {"convolution"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_batch_norm_in_training_mode(dtype):
    stock, x = nn.BatchNorm1d(7).to(dtype), torch.randn(5, 7, dtype=dtype)
    twin = copy.deepcopy(stock)
    assert_close([Compiled(twin)(x), *twin.buffers()], [stock(x), *stock.buffers()], rtol=0.02, atol=0.02)


def test_a_negative_size_is_divided_as_in_python():
    compiled = Compiled(lambda x: (x + -(-len(x) // 4), x + -len(x) % 4, x + len(x) // -4), dynamic=True)
    for length in (9, 12, 14):
        compiled.check(torch.zeros(length))
    assert (compiled.graphs, compiled.native_calls, compiled.left) == (1, 1, set())


def test_a_policys_passes_reach_the_program():
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + x, backend="shapewise", options={"policy": ADD_TO_MUL})
    assert_close(compiled(x := torch.randn(5)), x * x)


def test_changed_weights_are_never_stale():
    model, x = nn.Linear(13, 7), torch.randn(5, 13)
    compiled, weight = Compiled(model), model.weight
    weight.grad = torch.ones_like(weight)
    for change in (
        lambda: None,
        lambda: weight.mul_(2),
        lambda: weight.data.add_(1),
        lambda: weight.detach().numpy().fill(3),
        lambda: setattr(weight, "data", torch.randn(7, 13)),
        lambda: model.load_state_dict(nn.Linear(13, 7).state_dict()),
        torch.optim.SGD([weight], lr=1).step,
        lambda: model.load_state_dict(nn.Linear(13, 7).state_dict(), assign=True),
    ):
        change()
        compiled.check(x)
        assert compiled.native_calls == 1


def test_an_input_can_still_be_resized():
    compiled, x = Compiled(lambda x: x * 2), torch.ones(3)
    compiled.check(x)
    assert x.resize_(1000).numel() == 1000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.norm, self.dropout = mlp(), nn.BatchNorm1d(7), nn.Dropout(0.5)

    def forward(self, x):
        heads = self.dropout(self.norm(self.layers(x)))[None, None]
        return F.scaled_dot_product_attention(heads, heads, heads)


def test_training_gives_the_gradients_the_dropout_and_the_buffers_of_eager():
    stock, x, outcomes = Block(), torch.randn(6, 13), []
    compiled = Compiled(twin := copy.deepcopy(stock))
    for run, model in ((stock, stock), (compiled, twin)):
        torch.manual_seed(1)
        with torch.enable_grad():
            y = run(given := x.clone().requires_grad_())
            y.square().mean().backward()
        outcomes.append([y, given.grad, *(p.grad for p in model.parameters()), *model.buffers()])
    assert_close(outcomes[1], outcomes[0], rtol=1e-3, atol=1e-4)
    assert compiled.native_calls
    assert "it computes gradients" in str(compiled.report) and "torch.no_grad()" in str(compiled.report)


def test_tangents_are_refused_and_not_dropped():
    compiled = Compiled(lambda x: x * 2)
    with forward_ad.dual_level(), pytest.raises(sw.ShapewiseError, match="forward-mode"):
        compiled(forward_ad.make_dual(torch.ones(3), torch.ones(3)))


def test_updates_and_aliases_are_those_of_eager():
    def update(x, overlapping):
        x[1:].mul_(2)
        y = overlapping + 1
        return x.T, y, y[1], y.clone()

    stock, given = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4)
    compiled = Compiled(update)
    view, y, row, clone = results = compiled(given, given[:2])
    assert_close((results, given), (update(stock, stock[:2]), stock))
    assert compiled.native_calls
    assert (view.data_ptr(), row.data_ptr()) == (given.data_ptr(), y[1].data_ptr())
    assert clone.data_ptr() != y.data_ptr()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float16, 4e-3), (torch.bfloat16, 3e-2), (torch.float64, 1e-12)]
)
def test_other_floats(dtype, tolerance):
    compiled = Compiled(mlp().to(dtype))
    compiled.check(torch.randn(5, 13, dtype=dtype), tolerance=tolerance)
    assert compiled.native_calls == (dtype is not torch.float64)


def test_autocast():
    compiled = Compiled(mlp())
    with torch.autocast("cpu", torch.bfloat16):
        assert compiled.check(torch.randn(5, 13), tolerance=3e-2).dtype is torch.bfloat16
    assert compiled.native_calls == 1


@pytest.mark.parametrize("wrong", [-1, 5])
def test_an_id_out_of_range_raises_what_pytorch_does(wrong):
    with pytest.raises(IndexError, match=r"sw\.gather"):
        Compiled(nn.Embedding(5, 3))(torch.tensor([0, wrong]))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"polcy": "fused"}}, "polcy.*policy"),
        ({"options": {"policy": "fusde"}}, "fusde"),
        ({"options": {"report": {}}}, "takes a Report"),
        ({"mode": "max-autotune"}, "no mode"),
    ],
)
def test_wrong_options_are_refused(keywords, message):
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"ShapewiseError: .*{message}"):
        torch.compile(lambda x: x * 2, backend="shapewise", **keywords)(torch.ones(3))


def test_policies_reach_the_program_and_it_is_recorded(tmp_path, monkeypatch):
    def recorded_under(policy, compiled):
        with sw.record(folder := tmp_path / policy):
            assert_close(compiled(x := torch.randn(5, 13)), model(x))
        (file,) = folder.glob("*.mlir")
        return f'policy "{policy}"' in file.read_text() and "sw.matmul" in file.read_text()

    compiled = Compiled(model := nn.Linear(13, 7))
    monkeypatch.setenv("SHAPEWISE_POLICY", "unfused")
    assert recorded_under("unfused", compiled)
    sw.set_policy("fused")
    try:
        assert recorded_under("fused", compiled)
        own = torch.compile(model, backend="shapewise", options={"policy": "invariant"})
        assert recorded_under("invariant", own)
    finally:
        sw.set_policy(None)
