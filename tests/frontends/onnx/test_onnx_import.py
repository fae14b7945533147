"""`shapewise import`: what it finds, that its files compute what the model does, and what it leaves out."""

import re
import types

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from onnx.reference import ReferenceEvaluator  # noqa: E402
from onnx_models import floats, model, nbits, node, rng  # noqa: E402

import shapewise as sw  # noqa: E402
from shapewise.cli.main import main  # noqa: E402
from shapewise.onnx import Backend  # noqa: E402
from shapewise.storage.arrays import load_arrays  # noqa: E402


@pytest.fixture
def imported(tmp_path):
    def run(proto, *options, status=0):
        (tmp_path / "model.onnx").write_bytes(
            proto if isinstance(proto, bytes) else proto.SerializeToString()
        )
        assert main(["import", str(tmp_path / "model.onnx"), "-o", str(tmp_path / "out"), *options]) == status
        return sorted((tmp_path / "out").glob("*.mlir"))

    return run


def evaluate(path, **inputs):
    weights = path.with_suffix(".safetensors")
    return sw.compile(path, backend="reference")(
        **inputs, **(load_arrays(weights) if weights.exists() else {})
    )


def expected(proto, **feed):
    return ReferenceEvaluator(proto).run(None, feed)[0]


SPELLINGS = {
    "divided, mask added": [
        node("MatMul", "q kt", "dots"),
        node("Div", "dots two", "scaled"),
        node("Add", "mask scaled", "scores"),
        node("Softmax", "scores", "p"),
    ],
    "scaled before the product, NaN guarded": [
        node("Mul", "q two", "q2"),
        node("Mul", "two kt", "kt2"),
        node("MatMul", "q2 kt2", "dots"),
        node("Add", "dots mask", "scores"),
        node("Softmax", "scores", "raw", axis=3),
        node("IsNaN", "raw", "bad"),
        node("Where", "bad zero raw", "p"),
    ],
    "softcap, mask selected": [
        node("MatMul", "q kt", "dots"),
        node("Div", "dots two", "small"),
        node("Tanh", "small", "bent"),
        node("Mul", "bent three", "capped"),
        node("Where", "mask capped lowest", "scores"),
        node("Softmax", "scores", "wide"),
        node("Cast", "wide", "p", to=onnx.TensorProto.FLOAT),
    ],
}
NUMBERS = {
    name: np.float32(value) for name, value in {"zero": 0, "two": 2, "three": 3, "lowest": -3e38}.items()
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_out_attention(spelling, imported, capsys):
    mask = rng.random((3, 5)) < 0.8 if "selected" in spelling else floats(3, 5)
    feed = {"q": floats(2, 2, 3, 4), "k": floats(2, 2, 5, 4), "v": floats(2, 2, 5, 6), "mask": mask}
    nodes = [node("Transpose", "k", "kt", perm=[0, 1, 3, 2]), *SPELLINGS[spelling], node("MatMul", "p v")]
    proto = model(nodes, feed, NUMBERS)
    (path,) = imported(proto)
    assert not {"MatMul", "Softmax", "Add", "Where"} & set(re.findall(r"\w+", capsys.readouterr().out))
    np.testing.assert_allclose(evaluate(path, **feed), expected(proto, **feed), atol=1e-5)


def test_an_attention_node_keeps_its_options(imported):
    feed = {
        "q": floats(1, 4, 2, 8),
        "k": floats(1, 2, 6, 8),
        "v": floats(1, 2, 6, 8),
        "kv_lengths": np.array([5]),
    }
    attention = node(
        "Attention", "q k v - - - kv_lengths", is_causal=1, left_window_size=2, softcap=2.0, scale=0.5
    )
    proto = model([attention], feed, opset=25)
    np.testing.assert_allclose(evaluate(*imported(proto), **feed), expected(proto, **feed), atol=1e-5)


def test_shapes_that_the_model_computes_are_followed(imported):
    nodes = [
        node("Shape", "x", "shape"),
        node("Slice", "shape start end", "outer"),
        node("Concat", "outer heads", "split", axis=0),
        node("Reshape", "x split", "parts"),
        node("Transpose", "parts", "q", perm=[0, 2, 1, 3]),
        node("Transpose", "parts", "kt", perm=[0, 2, 3, 1]),
        node("MatMul", "q kt", "scores"),
        node("Softmax", "scores", "p", axis=3),
        node("MatMul", "p q"),
    ]
    proto = model(
        nodes, {"x": ["batch", "length", 12]}, {"start": [0], "end": [2], "heads": [3, -1]}, opset=11
    )
    assert "%q: tensor<?x3x?x4xf32>" in imported(proto)[0].read_text()
    assert "%q: tensor<1x3x?x4xf32>" in imported(proto, "--dim", "batch=1")[0].read_text()


def products():
    w, bias = rng.integers(0, 256, (32, 5), np.uint8), floats(5)
    factors = {"w": w, "scale": rng.random(5, np.float32) / 64, "zero": rng.integers(100, 150, 5, np.uint8)}
    integer_chain = [
        node("DynamicQuantizeLinear", "x", "xq xs xz"),
        node("Mul", "xs scale", "both"),
        node("MatMulInteger", "xq w xz zero", "sums"),
        node("Cast", "sums", "wide", to=onnx.TensorProto.FLOAT),
        node("Mul", "wide both", "p"),
    ]
    add = node("Add", "bias p")
    yield pytest.param(
        [node("MatMul", "x w", "p"), add], {"w": floats(32, 5), "bias": bias}, 1e-5, id="matmul"
    )
    yield pytest.param(
        [node("Gemm", "x w bias", transB=1)], {"w": floats(5, 32), "bias": bias}, 1e-5, id="gemm"
    )
    yield pytest.param(
        [node("DequantizeLinear", "w scale zero", "d"), node("MatMul", "x d")], factors, 1e-5, id="dq"
    )
    renamed = [node("Identity", "stored", "w"), node("Gemm", "x w")]
    yield pytest.param(renamed, {"stored": floats(32, 5)}, 1e-5, id="renamed")
    yield pytest.param([*integer_chain, add], factors | {"bias": bias}, 0.02, id="integer")


@pytest.mark.parametrize(("nodes", "constants", "share"), list(products()))
def test_a_product_comes_with_its_weights(nodes, constants, share, imported, capsys):
    proto, x = model(nodes, {"x": ["rows", 32]}, constants), floats(3, 32)
    wanted = expected(proto, x=x)
    np.testing.assert_allclose(evaluate(*imported(proto), x=x), wanted, atol=share * np.abs(wanted).max())
    assert "left out" not in capsys.readouterr().out


def test_four_bit_weights(imported):
    product, constants = nbits(5, 48, 32, 4, zero_points="packed", bias=True)
    proto, x = model([product], {"x": ["rows", 48]}, constants), floats(3, 48)
    (wanted,) = (
        pytest.importorskip("onnxruntime").InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    )
    np.testing.assert_allclose(evaluate(*imported(proto), x=x), wanted, atol=1e-4)


def test_repeats_are_written_once_and_the_rest_is_listed(imported, capsys):
    nodes = [
        node("MatMul", "x w", "a"),
        node("Relu", "a", "b"),
        node("MatMul", "b u", "c"),
        node("Gemm", "c w", "d", alpha=2.0),
        node("Softmax", "d"),
    ]
    proto = model(nodes, {"x": [2, 4]}, {"w": floats(4, 4), "u": floats(4, 4)})
    assert len(imported(proto)) == 1
    report = capsys.readouterr().out
    for line in ("(3 in the model)", "1 Relu", "1 Softmax: not "):
        assert line in report
    assert len(imported(proto, "--all")) == 3


@pytest.mark.parametrize(
    "name", ["../../up", "/root", 'a"\nfunc.func @x() {', "\x1b[2Jé\u2028", "..", "n" * 999]
)
def test_names_stay_text(name, imported, tmp_path, capsys):
    nodes = [onnx.helper.make_node("MatMul", [name, "w"], ["p"], name=name), node(name, "p")]
    (path,) = imported(model(nodes, {name: [2, 4]}, {"w": floats(4, 3)}))
    assert {file.parent for file in tmp_path.rglob("*.*")} == {tmp_path, tmp_path / "out"}
    assert evaluate(path, x=floats(2, 4)).shape == (2, 3)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    assert all(line.isprintable() for line in lines)


PRODUCT = model([node("MatMul", "x w")], {"x": ["batch", 4]}, {"w": floats(4, 3)})


@pytest.mark.parametrize(
    ("proto", "options", "message"),
    [
        (b"", [], "holds no graph"),
        (PRODUCT.SerializeToString()[:60], [], "not a readable ONNX model"),
        (model([node("Relu", "x")], {"x": [2]}), [], "found no attention or matmul"),
        (PRODUCT, ["--dim", "btach=1"], "did you mean 'batch'"),
    ],
    ids=["empty", "truncated", "nothing to take", "misspelt dimension"],
)
def test_bad_input_is_an_error(proto, options, message, imported, capsys):
    assert not imported(proto, *options, status=1)
    error = capsys.readouterr().err
    assert "model.onnx: error:" in error
    assert message in error


@pytest.mark.slow
@pytest.mark.parametrize(("file", "product"), [("model.onnx", "matmul"), ("model_quantized.onnx", "qmatmul")])
def test_minilm(file, product, tmp_path, capsys):
    source = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    assert main(["import", source, "-o", str(tmp_path)]) == 0
    left_out = capsys.readouterr().out.partition("left out")[2]
    assert "MatMul" not in left_out
    assert "Softmax" not in left_out
    paths = sorted(tmp_path.glob("*.mlir"))
    assert [path.name.split("_")[1] for path in paths] == [product, "attention", product, product]
    for path in paths:
        assert main(["explain", str(path)]) == 0
        assert main(["run", str(path), "--check"]) == 0
        if (weights := path.with_suffix(".safetensors")).exists():
            assert main(["run", str(path), "--inputs", str(weights), "--check"]) == 0


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("op", ["Gemm", "MatMul"])
def test_a_statically_quantized_linear_layer(op, form, per_channel, imported, tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    w, bias, x = floats(32, 64), 4 * floats(32), floats(3, 64)
    if op == "Gemm":
        proto = model([node(op, "x w bias", transB=1)], {"x": ["rows", 64]}, {"w": w, "bias": bias}, opset=17)
    else:
        proto = model([node(op, "x w")], {"x": ["rows", 64]}, {"w": w.T}, opset=17)
    samples, path = iter([{"x": x}]), tmp_path / "quantized.onnx"
    reader = types.SimpleNamespace(get_next=lambda: next(samples, None))
    quantization.quantize_static(proto, path, reader, quantization.QuantFormat[form], per_channel=per_channel)
    (piece,) = imported(path.read_bytes())
    assert "sw.qmatmul" in piece.read_text()
    np.testing.assert_allclose(evaluate(piece, x=x), x @ w.T + bias * (op == "Gemm"), atol=0.4)


@pytest.mark.parametrize("shared", [[], ["data"], ["model.onnx", "data"]], ids=str)
def test_external_data_as_the_hugging_face_cache_holds_it(shared, tmp_path, capsys):
    blobs, snapshot = tmp_path / "hub/models--a/blobs", tmp_path / "hub/models--a/snapshots/main"
    for folder in (blobs, snapshot):
        folder.mkdir(parents=True)
    w, x = floats(4, 3), floats(2, 4)
    proto = model([node("MatMul", "x w")], {"x": ["batch", 4]}, {"w": w})
    onnx.save(proto, snapshot / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name, blob in (("model.onnx", "01ab"), ("data", "02cd")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
        if name in shared:
            (tmp_path / "hub/blobs" / blob[:2]).mkdir(parents=True)
            (blobs / blob).rename(tmp_path / "hub/blobs" / blob[:2] / blob)
            (blobs / blob).symlink_to(f"../../blobs/{blob[:2]}/{blob}")
    command = ["import", str(snapshot / "model.onnx"), "-o", str(tmp_path / "out")]
    assert main(command) == 0
    np.testing.assert_allclose(evaluate(*(tmp_path / "out").glob("*.mlir"), x=x), x @ w, atol=1e-5)
    (y,) = Backend.prepare(snapshot / "model.onnx", backend="reference").run([x])
    np.testing.assert_allclose(y, x @ w, atol=1e-5)

    (blobs / "02cd").resolve().rename(tmp_path / "elsewhere")
    (blobs / "02cd").unlink(missing_ok=True)
    assert main(command) == 1
    assert "'data' is missing" in capsys.readouterr().err
    (blobs / "02cd").symlink_to(tmp_path / "elsewhere")
    assert main(command) == 1
    assert "outside the model's folder" in capsys.readouterr().err


@pytest.mark.parametrize("own_opset", ["", ', "" : 17'])
def test_an_opset_that_a_function_imports(own_opset, imported):
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["local" : 1{own_opset}]>
        main (float[2, 3, 4] x, float[4, 5] w) => (float[2, 3, 5] y) {{ y = local.layer(x, w) }}
        <domain: "local", opset_import: ["" : 18]>
        layer (a, b) => (c) {{ p = MatMul(a, b) c = Softmax(p) }}""")
    x, w = floats(2, 3, 4), floats(4, 5)
    np.testing.assert_allclose(evaluate(*imported(proto), a=x, b=w), x @ w, atol=1e-5)
    (y,) = Backend.run_model(proto, [x, w], backend="reference")
    np.testing.assert_allclose(y, np.exp(x @ w) / np.exp(x @ w).sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.parametrize("window", [{}, {"left_window_size": 2}])
@pytest.mark.parametrize("lengths", [(3, 5, 4), ("new", "new", "past")], ids=str)
def test_causal_queries_stand_after_the_past_keys(lengths, window, imported):
    declared = {name: [1, 2, size, 8] for name, size in zip(("q", "new", "past"), lengths)}
    proto = model([node("Attention", "q new new - past past", is_causal=1, **window)], declared, opset=25)
    q, new, past = (floats(1, 2, size, 8) for size in (5 if lengths[0] == "new" else 3, 5, 4))
    keys = np.concatenate((past, new), 2)
    actual = evaluate(*imported(proto), q=q, k=keys, v=keys)
    np.testing.assert_allclose(actual, expected(proto, q=q, new=new, past=past), atol=1e-5)


def test_queries_of_unknown_place_take_a_mask(imported):
    declared = {name: [1, 2, f"{name}_length", 8] for name in ("q", "new", "past")}
    proto = model([node("Attention", "q new new - past past", is_causal=1)], declared)
    q, new, past = (floats(1, 2, size, 8) for size in (3, 5, 4))
    keys = np.concatenate((past, new), 2)
    actual = evaluate(*imported(proto), q=q, k=keys, v=keys, mask=np.tri(3, 9, 4, dtype=bool))
    np.testing.assert_allclose(actual, expected(proto, q=q, new=new, past=past), atol=1e-5)


@pytest.mark.parametrize(
    "product", [[node("Gemm", "x d", transB=1)], [node("Transpose", "d", "t"), node("MatMul", "x t")]]
)
def test_fake_quantized_weights_are_quantized_ones(product, imported):
    nodes = [
        node("QuantizeLinear", "w scale zero", "q", axis=0),
        node("DequantizeLinear", "q scale zero", "d", axis=0),
    ]
    constants = {"w": floats(5, 32), "scale": rng.random(5, np.float32) / 32, "zero": np.zeros(5, np.int8)}
    proto, x = model(nodes + product, {"x": ["rows", 32]}, constants), floats(3, 32)
    (path,) = imported(proto)
    assert "sw.qmatmul" in path.read_text()
    np.testing.assert_allclose(evaluate(path, x=x), expected(proto, x=x), atol=1e-5)


def test_spelled_out_dequantization_is_raised_with_its_weights(imported):
    nodes = [node("Cast", "w", "wide", to=1), node("Mul", "wide scale", "d"), node("MatMul", "x d")]
    constants = {"w": rng.integers(-128, 128, (32, 5), np.int8), "scale": rng.random(5, np.float32)}
    proto, x = model(nodes, {"x": ["rows", 32]}, constants), floats(3, 32)
    (path,) = imported(proto)
    assert "sw.qmatmul" in path.read_text()
    np.testing.assert_allclose(evaluate(path, x=x), expected(proto, x=x), atol=1e-3)


def test_the_results_of_unknown_ops_become_arguments(imported, capsys):
    nodes = [
        node("Tan", "x", "a"),
        node("MatMul", "a w", "b"),
        node("Transpose", "a", "t", perm=[0, 2, 1]),
        node("MatMul", "a t", "c"),
        onnx.helper.make_node("Mystery", ["b", "c"], ["d"], domain="com.microsoft"),
        node("Relu", "d", "e"),
        node("MatMul", "e u"),
    ]
    proto = model(nodes, {"x": [2, "length", 4]}, {"w": floats(4, 3), "u": floats(6, 5)})
    texts = [path.read_text() for path in imported(proto)]
    for text, argument in zip(
        texts, ["%x: tensor<2x?x4x", "%a: tensor<2x?x4x", "%x: tensor<?x6x"], strict=True
    ):
        assert argument in text
    report = capsys.readouterr().out
    assert (
        "1 Relu: the shape of an operand" in report
        and "1 Tan, 1 Transpose, 1 com.microsoft.Mystery" in report
    )


def test_the_pieces_of_an_f16_model_hold_f16(imported):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "p bias", "q"),
        node("Transpose", "q", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "scores"),
        node("Softmax", "scores", "weights"),
        node("MatMul", "weights q"),
    ]
    x, constants = (
        floats(1, 2, 3, 4, dtype="f2"),
        {"w": floats(4, 8, dtype="f2"), "bias": floats(8, dtype="f2")},
    )
    product, attention = imported(proto := model(nodes, {"x": x}, constants))
    assert "f32>" not in product.read_text() + attention.read_text()
    q = evaluate(product, x=x)
    np.testing.assert_allclose(evaluate(attention, q=q, k=q, v=q), expected(proto, x=x), atol=0.05)


def test_a_decoder_whose_mask_is_as_long_as_two_other_sizes(imported):
    nodes = [
        node("Concat", "past q", "k", axis=2),
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "dots"),
        node("Add", "dots mask", "scores"),
        node("Softmax", "scores", "p"),
        node("MatMul", "p k"),
    ]
    inputs = {"q": ["b", 2, "new", 8], "past": ["b", 2, "old", 8], "mask": ["b", 1, 1, "old + 1"]}
    for options in ([], ["--dim", "b=1"]):
        assert [path.name.split("_")[1] for path in imported(model(nodes, inputs), *options)] == ["attention"]
