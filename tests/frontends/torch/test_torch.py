"""`accelerate` on plain PyTorch modules."""

import copy
import io
import sys
import types
import weakref

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

import shapewise as sw  # noqa: E402
from shapewise.machine.host import available_cores  # noqa: E402
from shapewise.torch import accelerate  # noqa: E402
from shapewise.torch.tensors import as_array, as_tensor  # noqa: E402

slow = pytest.mark.slow


def twins(make=lambda: nn.Sequential(nn.Linear(70, 70), nn.ReLU(inplace=True), nn.Linear(70, 70))):
    torch.manual_seed(0)
    stock = make().eval()
    return stock, copy.deepcopy(stock)


def assert_near(actual, expected, share):
    torch.testing.assert_close(actual, expected, rtol=0, atol=share * expected.abs().max().item())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tensors_are_shared_both_ways(dtype):
    tensor = torch.arange(12, dtype=dtype).reshape(3, 4).T[1:].requires_grad_()
    array = as_array(tensor)
    np.testing.assert_array_equal(array.astype(np.float32), tensor.detach().float().numpy())
    back = as_tensor(array)
    assert (back.data_ptr(), back.stride(), back.dtype) == (tensor.data_ptr(), tensor.stride(), dtype)


@pytest.mark.parametrize(
    ("weights", "dtype", "share"),
    [
        (None, torch.float32, 1e-5),
        ("int8", torch.float32, 0.02),
        ("int4", torch.float32, 0.15),
        pytest.param(None, torch.bfloat16, 0.02, marks=slow),
        pytest.param("int8", torch.bfloat16, 0.03, marks=slow),
        pytest.param("int8", torch.float16, 0.02, marks=slow),
    ],
)
def test_a_plain_call_works_and_backward_is_refused(weights, dtype, share):
    stock, model = (twin.to(dtype) for twin in twins())
    report = accelerate(model, weights)
    assert (list(report.replaced), report.skipped) == (["0", "2"], {})
    x = torch.randn(2, 3, 70, dtype=dtype)
    y = model(x)
    assert_near(y, stock(x), share)
    with pytest.raises(sw.ShapewiseError, match="inference only"):
        y.sum().backward()
    with torch.inference_mode():
        assert torch.equal(model(x), y)
    assert not model.requires_grad_(False)(x).requires_grad


def test_float_weights_stay_shared():
    _, layer = twins(lambda: nn.Linear(70, 70))
    weight = layer.weight
    assert accelerate(layer, None).replaced == {"": "linear"}
    with torch.no_grad():
        weight.zero_()
    assert layer.weight is weight
    assert torch.equal(layer(torch.randn(2, 3, 70)), layer.bias.expand(2, 3, 70))


@pytest.mark.parametrize(("weights", "bytes_each"), [("int8", 1.1), ("int4", 0.8)])
def test_quantizing_frees_the_float_weights(weights, bytes_each):
    layer = nn.Linear(512, 384, bias=False)
    original = weakref.ref(layer.weight)
    accelerate(layer, weights)
    assert original() is None
    assert sum(parameter.numel() for parameter in layer.parameters()) == 0
    assert layer.packed.nbytes <= bytes_each * 512 * 384
    assert (layer.weight.shape, layer.weight.dtype) == ((384, 512), torch.float32)


@pytest.mark.parametrize(("weights", "steps"), [("int8", 254), ("int4", 15)])
def test_weights_are_rounded_to_within_half_a_step(weights, steps):
    stock, layer = twins(lambda: nn.Linear(70, 70))
    with torch.no_grad():
        for twin in (stock, layer):
            twin.weight[0], twin.weight[1], twin.weight[2] = 0, 1e5, twin.weight[2].abs()
    accelerate(layer, weights)
    error = (layer.state_dict()["weight"] - stock.weight).abs().amax(1)
    assert (error <= 1.01 * stock.weight.abs().amax(1) / steps).all()


def test_a_checkpoint_loads_into_the_stock_model_but_not_into_packed_weights():
    stock, model = twins()
    accelerate(model, "int4")
    stock.load_state_dict(model.state_dict())
    x = torch.randn(2, 3, 70)
    assert_near(model(x), stock(x), 1e-5)
    with pytest.raises(sw.ShapewiseError, match="before calling accelerate"):
        model.load_state_dict(stock.state_dict())


def test_reading_packed_weights_directly_is_right_and_warns():
    _, layer = twins(lambda: nn.Linear(70, 70))
    accelerate(layer, "int8")
    x = torch.randn(2, 3, 70)
    with pytest.warns(UserWarning, match="read directly"):
        assert_near(nn.functional.linear(x, layer.weight, layer.bias), layer(x), 1e-5)
    with pytest.raises(sw.ShapewiseError, match="cannot be changed"):
        layer.weight.zero_()


@pytest.mark.parametrize("weights", [None, "int8"])
def test_an_accelerated_model_can_be_copied_and_pickled(weights):
    _, model = twins()
    accelerate(model, weights)
    x = torch.randn(2, 3, 70)
    expected, stream = model(x), io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    for twin in (copy.deepcopy(model), torch.load(stream, weights_only=False)):
        assert torch.equal(twin(x), expected)


def test_hooks_and_shared_layers_survive():
    layer, calls = nn.Linear(70, 70), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    model = nn.Sequential(layer, layer)
    assert accelerate(model).replaced == {"0": "int8 linear"}
    model(torch.randn(2, 3, 70))
    assert len(calls) == 2
    assert accelerate(model, "int4").skipped == {"0": "it is int8 already"}


def test_what_cannot_be_replaced_is_skipped_with_its_reason():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    broken = nn.Linear(4, 4)
    nn.init.constant_(broken.weight, torch.inf)
    layers = {
        "subclass": Doubling(4, 4),
        "float64": nn.Linear(4, 4, dtype=torch.float64),
        "meta": nn.Linear(4, 4, device="meta"),
        "finite": broken,
        "itself": nn.MultiheadAttention(4, 2),
    }
    report = accelerate(nn.ModuleDict(layers | {"encoder": nn.TransformerEncoderLayer(4, 2, 8)}))
    assert not report.replaced
    assert all(word in report.skipped[word] for word in layers)
    assert "skipped encoder.linear1 and 1 more: TransformerEncoderLayer reads its weights" in str(report)


@slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torch_compile_calls_shapewise_and_a_trace_is_refused():
    _, model = twins()
    accelerate(model)
    compiled = torch.compile(model, backend="eager")
    for x in torch.randn(2, 2, 3, 70):
        assert torch.equal(compiled(x), model(x))
    with pytest.raises(sw.ShapewiseError, match="as constants"):
        torch.jit.trace(model, x)


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_weights_are_rounded_as_pack_weights_rounds_them(weights):
    (stock, layer), x = twins(lambda: nn.Linear(70, 70, bias=False)), torch.randn(3, 70)
    accelerate(layer, weights)
    packed = sw.pack_weights(as_array(stock.weight), quantize=weights)
    np.testing.assert_array_equal(as_array(layer(x)), sw.qmatmul(as_array(x), packed))


def test_a_release_of_transformers_without_the_attention_interface_may_be_imported(monkeypatch):
    for name in ("transformers", "transformers.modeling_utils"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    monkeypatch.delitem(sys.modules, "shapewise.torch.huggingface", raising=False)
    assert accelerate(nn.Sequential(nn.Linear(70, 70))).replaced == {"0": "int8 linear"}


def test_bad_arguments_are_refused():
    with pytest.raises(sw.ShapewiseError, match="did you mean 'int8'"):
        accelerate(nn.Linear(2, 2), "uint8")
    with pytest.raises(sw.ShapewiseError, match="not a str"):
        accelerate("gpt2")
    _, model = twins()
    accelerate(model)
    with pytest.raises(sw.ShapewiseError, match="71"):
        model(torch.randn(2, 71))


class Probe(nn.Module):
    """Records how many threads PyTorch has when it is called."""

    interrupt = False

    def forward(self, x):
        self.threads = torch.get_num_threads()
        if self.interrupt:
            raise KeyboardInterrupt
        return x


def test_pytorch_keeps_its_threads_except_between_our_layers():
    light, heavy = nn.Sequential(Probe(), nn.Linear(70, 70)), nn.Sequential(Probe(), nn.Conv1d(3, 3, 1))
    model, x, before = nn.Sequential(heavy, light), torch.randn(2, 3, 70), torch.get_num_threads()
    accelerate(model)
    torch.set_num_threads(3)
    try:
        model(x)
        assert (heavy[0].threads, light[0].threads, torch.get_num_threads()) == (3, 1, 3)
        light[0].interrupt = True
        with pytest.raises(KeyboardInterrupt):
            model(x)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_tangent_is_refused_and_never_dropped(weights, grad):
    forward_ad, (_, model), x = torch.autograd.forward_ad, twins(), torch.randn(2, 3, 70)
    accelerate(model, weights)
    expected = model(x)
    with forward_ad.dual_level(), torch.set_grad_enabled(grad):
        assert torch.equal(model(x), expected)
        with pytest.raises(sw.ShapewiseError, match="inference only"):
            model(forward_ad.make_dual(x, torch.ones_like(x)))
    with pytest.raises(sw.ShapewiseError, match="inference only"):
        torch.func.jvp(model, (x,), (x,))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_autocast_gives_the_stock_type(weights):
    (stock, model), x = twins(), torch.randn(2, 3, 70)
    accelerate(model, weights)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = stock(x), model(x)
    assert actual.dtype == torch.bfloat16
    assert_near(actual, expected, 0.03)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_tensor_with_the_negative_bit(weights):
    (_, model), x = twins(), torch.randn(2, 3, 70, dtype=torch.complex64).conj().imag
    accelerate(model, weights)
    assert x.is_neg()
    assert torch.equal(model(x), model(x.clone()))


def recording(seen):
    def choose(problem, target, candidates):
        seen.append(max(candidate.threads for candidate in candidates))
        return candidates[0]

    return choose


@pytest.mark.parametrize("weights", [None, "int8"])
def test_a_policy_reaches_its_model_alone_within_pytorchs_thread_limit(weights):
    (other, model), seen = twins(lambda: nn.Sequential(nn.Linear(256, 256), nn.ReLU())), []
    x, before = torch.randn(64, 256), torch.get_num_threads()
    accelerate(model, weights, policy=recording(seen))
    accelerate(other, weights)
    expected = other(x)
    assert not seen
    try:
        for limit in (2, 1):
            torch.set_num_threads(limit)
            assert_near(model(x), expected, 1e-5)
            assert seen[-1] == min(limit, available_cores())
    finally:
        torch.set_num_threads(before)


def test_a_policy_file_is_saved_by_name(tmp_path):
    (tmp_path / "rule.py").write_text(
        "def choose(problem, target, candidates):\n    raise ValueError('asked')"
    )
    (_, model), stream = twins(), io.BytesIO()
    accelerate(model, None, policy=tmp_path / "rule.py")
    torch.save(model, stream)
    with pytest.raises(sw.ShapewiseError, match="asked"):
        torch.load(io.BytesIO(stream.getvalue()), weights_only=False)(torch.randn(2, 70))
