"""linalg on tensors: what torch-mlir printed, and the forms that mlir-opt prints."""

# ruff: noqa: E501 (MLIR's lines are long)

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from front_door import shapewise
from support import values

import shapewise as sw

CASES = Path(__file__).parent / "cases"
NAMES = sorted(file.stem for file in CASES.glob("*.mlir"))


def assert_answer(source, name, backend="native"):
    arrays = dict(np.load(CASES / f"{name}.npz"))
    wanted = arrays.pop("result0")
    np.testing.assert_allclose(sw.compile(source, backend)(**arrays), wanted, atol=2e-5 * abs(wanted).max())


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
@pytest.mark.parametrize("name", NAMES)
def test_torch_mlirs_files_give_pytorchs_answers(name, backend):
    assert_answer(CASES / f"{name}.mlir", name, backend)


@pytest.mark.skipif(not shutil.which("mlir-opt-22"), reason="needs mlir-22-tools")
@pytest.mark.parametrize(
    "flag",
    [
        "--mlir-print-op-generic",
        "--linalg-generalize-named-ops",
        "--linalg-specialize-generic-ops",
        "--linalg-fuse-elementwise-ops",
        "--linalg-fold-unit-extent-dims",
    ],
)
@pytest.mark.parametrize("name", NAMES)
def test_they_survive_mlir_opt(name, flag):
    done = subprocess.run(
        ["mlir-opt-22", flag, CASES / f"{name}.mlir"], capture_output=True, text=True, check=True
    )
    assert_answer(done.stdout, name, "reference")


@pytest.mark.parametrize("name", ["causal_sdpa", "masked_fill", "packed_heads"])
def test_attention_is_recovered_however_pytorch_spells_it(name):
    passes = "sw-from-linalg,sw-plan{policy=fused},sw-fuse"
    assert "sw.attention" in shapewise("opt", CASES / f"{name}.mlir", "-p", passes).out


def test_commands_convert_unasked():
    file = CASES / "attention.mlir"
    assert shapewise("run", file, "--inputs", file.with_suffix(".npz"), "--check").status == 0
    assert "sw.attention" in shapewise("explain", file).out
    assert "sw-from-linalg" in shapewise("opt", file, "-p", "sw-plan").err


def program(body, result, **arguments):
    listed = ", ".join(f"%{name}: tensor<{short}>" for name, short in arguments.items())
    return f"func.func @main({listed}) -> tensor<{result}> {{\n{body}\n  return %y : tensor<{result}>\n}}\n"


def assigned(array, index, part):
    copy = array.copy()
    copy[index] = part
    return copy


X, W = values((3, 4)), values((5, 4), seed=1)
ZEROS = "%z = arith.constant dense<0.0> : tensor<{}>\n".format
FORMS = {
    "indexing maps": (
        ZEROS("3x5xf32")
        + """%y = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
          affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
          ins(%x, %w : tensor<3x4xf32>, tensor<5x4xf32>) outs(%z : tensor<3x5xf32>) -> tensor<3x5xf32>""",
        X @ W.T,
    ),
    "a short reduce from a start": (
        """%z = arith.constant dense<2.0> : tensor<4xf32>
        %y = linalg.reduce { arith.addf } ins(%x : tensor<3x4xf32>) outs(%z : tensor<4xf32>) dimensions = [0]""",
        X.sum(0) + 2,
    ),
    "a reduce with a body": (
        ZEROS("3xf32")
        + """%y = linalg.reduce ins(%x : tensor<3x4xf32>) outs(%z : tensor<3xf32>) dimensions = [1]
          (%in: f32, %init: f32) {
            %m = arith.minimumf %in, %init : f32
            linalg.yield %m : f32
          }""",
        np.minimum(X.min(1), 0),
    ),
    "map, softmax and elementwise": (
        """%a = linalg.map { arith.subf } ins(%x, %x : tensor<3x4xf32>, tensor<3x4xf32>) outs(%x : tensor<3x4xf32>)
        %b = linalg.softmax dimension(0) ins(%x : tensor<3x4xf32>) outs(%a : tensor<3x4xf32>) -> tensor<3x4xf32>
        %y = linalg.elementwise kind=#linalg.elementwise_kind<sub> ins(%a, %b : tensor<3x4xf32>, tensor<3x4xf32>)
          outs(%a : tensor<3x4xf32>) -> tensor<3x4xf32>""",
        -np.exp(X) / np.exp(X).sum(0),
    ),
    "slices, concat and broadcast": (
        ZEROS("2x2xf32")
        + """%r = tensor.extract_slice %w[1, 0] [1, 2] [1, 2] : tensor<5x4xf32> to tensor<2xf32>
        %b = linalg.broadcast ins(%r : tensor<2xf32>) outs(%z : tensor<2x2xf32>) dimensions = [1]
        %i = tensor.insert_slice %b into %x[1, 1] [2, 2] [1, 1] : tensor<2x2xf32> into tensor<3x4xf32>
        %y = tensor.concat dim(0) %i, %w : (tensor<3x4xf32>, tensor<5x4xf32>) -> tensor<8x4xf32>""",
        np.concatenate([X[:1], np.column_stack([X[1:, 0], W[1, ::2], W[1, ::2], X[1:, 3]]), W]),
    ),
    "a reversing slice": (
        "%y = tensor.extract_slice %w[4, 3] [5, 2] [-1, -3] : tensor<5x4xf32> to tensor<5x2xf32>",
        W[::-1, ::-3],
    ),
    "strided insertions": (
        """%r = tensor.extract_slice %x[0, 0] [3, 2] [1, 1] : tensor<3x4xf32> to tensor<3x2xf32>
        %y = tensor.insert_slice %r into %w[4, 1] [3, 2] [-2, 2] : tensor<3x2xf32> into tensor<5x4xf32>""",
        assigned(W, np.s_[::-2, 1::2], X[:, :2]),
    ),
    "an element": (
        """%i = arith.constant 2 : index
        %j = arith.constant 3 : index
        %e = tensor.extract %x[%i, %j] : tensor<3x4xf32>
        %y = tensor.insert %e into %w[%j, %i] : tensor<5x4xf32>""",
        assigned(W, (3, 2), X[2, 3]),
    ),
    "a pad": (
        """%c = arith.constant 7.0 : f32
        %y = tensor.pad %x low[1, 0] high[0, 2] {
        ^bb0(%i: index, %j: index):
          tensor.yield %c : f32
        } : tensor<3x4xf32> to tensor<4x6xf32>""",
        np.pad(X, [(1, 0), (0, 2)], constant_values=7),
    ),
    "an embedding under a triangle": (
        """%ids = arith.constant dense<[4, 0, 2]> : tensor<3xi64>
        %zero = arith.constant 0.0 : f32
        %y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
          iterator_types = ["parallel", "parallel"]} ins(%ids : tensor<3xi64>) outs(%x : tensor<3x4xf32>) {
        ^bb0(%id: i64, %out: f32):
          %row = arith.index_cast %id : i64 to index
          %i = linalg.index 0 : index
          %j = linalg.index 1 : index
          %below = arith.cmpi sle, %j, %i : index
          %e = tensor.extract %w[%row, %j] : tensor<5x4xf32>
          %s = arith.select %below, %e, %zero : f32
          linalg.yield %s : f32
        } -> tensor<3x4xf32>""",
        np.tril(W[[4, 0, 2]]),
    ),
    "a sliding window": (
        ZEROS("3xf32")
        + """%y = linalg.generic {indexing_maps = [affine_map<(i, k) -> (i + k, 1)>,
          affine_map<(i, k) -> (k, 0)>, affine_map<(i, k) -> (i)>], iterator_types = ["parallel", "reduction"]}
          ins(%w, %x : tensor<5x4xf32>, tensor<3x4xf32>) outs(%z : tensor<3xf32>) {
        ^bb0(%a: f32, %b: f32, %out: f32):
          %p = arith.mulf %a, %b : f32
          %s = arith.addf %out, %p : f32
          linalg.yield %s : f32
        } -> tensor<3xf32>""",
        np.correlate(W[:, 1], X[:, 0]),
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_form(name):
    body, wanted = FORMS[name]
    text = program(body, "x".join([*map(str, wanted.shape), "f32"]), x="3x4xf32", w="5x4xf32")
    np.testing.assert_allclose(sw.compile(text)(X, W), wanted, atol=1e-5)


def test_dynamic_sizes_and_weights_in_a_resource():
    body = """%c0 = arith.constant 0 : index
      %zero = arith.constant 0.0 : f32
      %w = arith.constant dense_resource<torch_tensor_4_5_torch.float32> : tensor<4x5xf32>
      %rows = tensor.dim %x, %c0 : tensor<?x4xf32>
      %e = tensor.empty(%rows) : tensor<?x5xf32>
      %z = linalg.fill ins(%zero : f32) outs(%e : tensor<?x5xf32>) -> tensor<?x5xf32>
      %y = linalg.matmul ins(%x, %w : tensor<?x4xf32>, tensor<4x5xf32>) outs(%z : tensor<?x5xf32>) -> tensor<?x5xf32>"""
    blob = f'torch_tensor_4_5_torch.float32: "0x04000000{W.T.tobytes().hex()}"'
    run = sw.compile(
        program(body, "?x5xf32", x="?x4xf32")
        + f"{{-#\n dialect_resources: {{ builtin: {{ {blob} }} }}\n#-}}\n"
    )
    for rows in (X, X[:1]):
        np.testing.assert_allclose(run(rows), rows @ W.T, atol=1e-5)


def test_every_unsupported_op_is_named_with_its_place():
    body = """%a = linalg.conv_1d ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
      %y = linalg.map { math.atan } ins(%a : tensor<4xf32>) outs(%x : tensor<4xf32>)"""
    with pytest.raises(sw.ShapewiseError, match=r"linalg.conv_1d at <text>:2:1, math.atan at <text>:3:7"):
        sw.compile(program(body, "4xf32", x="4xf32"))


def test_shapes_that_do_not_fit_are_located():
    body = "%y = linalg.matmul ins(%x, %x : tensor<3x4xf32>, tensor<3x4xf32>) outs(%x : tensor<3x4xf32>) -> tensor<3x4xf32>"
    with pytest.raises(sw.ShapewiseError, match=r"<text>:2:1: error: .*inner sizes differ"):
        sw.compile(program(body, "3x4xf32", x="3x4xf32"))


def each(body, result, **arguments):
    """A pointwise function of one row of arguments, whose elements are %a, %b and so on."""
    size = next(iter(arguments.values())).partition("x")[0]
    listed = ", ".join(f"%{a}: {short.partition('x')[2]}" for a, short in zip("ab", arguments.values()))
    types = ", ".join(f"tensor<{short}>" for short in arguments.values())
    text = f"""%z = tensor.empty() : tensor<{size}x{result}>
      %y = linalg.generic {{indexing_maps = [{", ".join(["affine_map<(i) -> (i)>"] * (len(arguments) + 1))}],
        iterator_types = ["parallel"]}} ins({", ".join(f"%{name}" for name in arguments)} : {types}) outs(%z : tensor<{size}x{result}>) {{
      ^bb0({listed}, %out: {result}):
        {body}
        linalg.yield %r : {result}
      }} -> tensor<{size}x{result}>"""
    return program(text, f"{size}x{result}", **arguments)


@pytest.mark.parametrize(
    ("body", "result", "wanted"),
    [
        ("%c = arith.constant 200 : i64\n%t = arith.trunci %c : i64 to i8\n%r = arith.extui %t : i8 to i32", "i32", 200),
        ("%c = arith.constant 1 : i64\n%d = arith.constant -1 : i64\n%r = arith.cmpi ult, %c, %d : i64", "i1", True),
        ("%c = arith.constant true\n%r = arith.addi %c, %c : i1", "i1", False),
        ("%c = arith.constant -128 : i8\n%d = arith.constant 2 : i8\n%r = arith.divsi %c, %d : i8", "i8", -64),
        ("%c = arith.constant 123456789.0 : f64\n%r = arith.fptosi %c : f64 to i64", "i64", 123456789),
        ("%c = arith.constant 1.0e10 : f64\n%d = arith.constant 10000000001.0 : f64\n%e = arith.subf %d, %c : f64\n%r = arith.truncf %e : f64 to f32", "f32", 1),
        ("%c = arith.constant 0.1 : f64\n%w = arith.extf %a : f32 to f64\n%r = arith.cmpf ogt, %w, %c : f64", "i1", True),
        ("%c = arith.constant 0.1 : f64\n%w = arith.extf %a : f32 to f64\n%r = arith.cmpf oeq, %c, %w : f64", "i1", False),
    ],
)  # fmt: skip
def test_constants_keep_their_own_types(body, result, wanted):
    assert sw.compile(each(body, result, x="1xf32"), "reference")(np.float32([0.1])).tolist() == [wanted]


@pytest.mark.parametrize(
    ("body", "element"),
    [
        ("%w = arith.sitofp %a : i64 to f64\n%r = arith.fptosi %w : f64 to i64", "i64"),
        ("%w = arith.extf %a : f32 to f64\n%c = arith.constant 1.0e10 : f64\n%s = arith.addf %w, %c : f64\n%d = arith.subf %s, %c : f64\n%r = arith.truncf %d : f64 to f32", "f32"),
        ("%w = arith.extf %a : f32 to f64\n%e = math.exp %w : f64\n%r = arith.truncf %e : f64 to f32", "f32"),
    ],
)  # fmt: skip
def test_f64_that_would_lose_digits_is_refused(body, element):
    with pytest.raises(sw.ShapewiseError, match=r"<text>:\d+:\d+: error: .*f64 is supported only"):
        sw.compile(each(body, element, x=f"1x{element}"))


@pytest.mark.parametrize("backend", ["native", "numpy", "reference"])
def test_an_assertion_that_fails_is_an_error(backend):
    body = """%zero = arith.constant 0 : i32
        %holds = arith.cmpi sge, %a, %zero : i32
        cf.assert %holds, "no {} negatives"
        %r = arith.addi %a, %a : i32"""
    run = sw.compile(each(body, "i32", x="3xi32"), backend)
    assert run(np.int32([0, 1, 2])).tolist() == [0, 2, 4]
    with pytest.raises(sw.ShapewiseError, match=r"<text>:8:9: error: .*no { ?} negatives"):
        run(np.int32([0, -1, 2]))


@pytest.mark.parametrize(("predicate", "why"), [("eq", "sizes differ"), ("sle", "too long")])
def test_an_assertion_on_sizes_is_checked(predicate, why):
    body = f"""%c0 = arith.constant 0 : index
      %m = tensor.dim %x, %c0 : tensor<?xf32>
      %n = tensor.dim %w, %c0 : tensor<?xf32>
      %holds = arith.cmpi {predicate}, %m, %n : index
      cf.assert %holds, "too long"
      %y = linalg.exp ins(%x : tensor<?xf32>) outs(%x : tensor<?xf32>) -> tensor<?xf32>"""
    run = sw.compile(program(body, "?xf32", x="?xf32", w="?xf32"))
    assert run(X[0], X[1]).shape == (4,)
    with pytest.raises(sw.ShapewiseError, match=why):
        run(X[0], X[1, :2])


@pytest.mark.parametrize(
    ("element", "cast"), [("i8", ""), ("ui8", "%b = builtin.unrealized_conversion_cast %a : ui8 to i8")]
)
def test_uint8_arguments_give_their_bits(element, cast):
    text = each(f"{cast}\n%r = arith.uitofp %{'b' if cast else 'a'} : i8 to f32", "f32", x=f"2x{element}")
    assert sw.compile(text)(np.uint8([3, 200])).tolist() == [3, 200]


def test_a_quantized_product_of_integers_is_exact():
    a, b = values((2, 300), "i8"), values((300, 3), "i8", seed=1)
    body = """%z = arith.constant dense<7> : tensor<2x3xi32>
      %c = arith.constant -128 : i32
      %y = linalg.quantized_matmul ins(%a, %b, %c, %c : tensor<2x300xi8>, tensor<300x3xi8>, i32, i32) outs(%z : tensor<2x3xi32>) -> tensor<2x3xi32>"""
    wanted = (a.astype(int) + 128) @ (b.astype(int) + 128) + 7
    assert np.array_equal(
        sw.compile(program(body, "2x3xi32", a="2x300xi8", b="300x3xi8"), "reference")(a, b), wanted
    )


def test_a_softmax_keeps_its_nan_and_a_select_hides_one():
    body = """%low = arith.constant dense<0xFF800000> : tensor<2x3xf32>
      %s = linalg.select ins(%m, %x, %low : tensor<2x3xi1>, tensor<2x3xf32>, tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>
      %y = linalg.softmax dimension(1) ins(%s : tensor<2x3xf32>) outs(%x : tensor<2x3xf32>) -> tensor<2x3xf32>"""
    x, shown = np.float32([[1, 2, np.nan]] * 2), np.array([[True, True, False], [False] * 3])
    result = sw.compile(program(body, "2x3xf32", x="2x3xf32", m="2x3xi1"))(x, shown)
    np.testing.assert_allclose(result, [[0.268941, 0.731059, 0], [np.nan] * 3], 1e-5)


def test_an_argmax_stops_at_a_nan_as_its_body_does():
    x = np.load(CASES / "argmax.npz")["arg0"].copy()
    x[..., 0], x[..., 1], x[..., 2], x[..., 3] = 0, 1, np.nan, 9
    assert (sw.compile(CASES / "argmax.mlir", "reference")(x) == 1).all()
