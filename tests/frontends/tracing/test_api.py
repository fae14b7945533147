"""The Python functions and `Program`, used rightly and wrongly."""

import copy
import pickle

import numpy as np
import pytest
from front_door import one_op
from support import BF16, FP8, values

import shapewise as sw

BACKENDS = ("native", "numpy", "reference")
LAYER = one_op("matmul", "?x3xf32", a="?x4xf32", b="4x3xf32")
Q, A, B = (
    values((2, 2, 3, 4)),
    values((2, 4), "i4").astype(np.float32),
    values((4, 3), "i4").astype(np.float32),
)
W, SCALES = values((3, 4), "i4"), np.ones((3, 1), np.float32)
EXPERTS = values((2, 3, 4))


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_attention_takes_each_option():
    q, k, v = values((3, 2, 2, 5, 4))
    mask, lengths, (i, j) = values((5, 5)), np.array([5, 4]), np.ogrid[:5, :5]
    scores = 2 * np.tanh(q @ k.swapaxes(2, 3) * 0.3 / 2) + mask
    visible = (j <= i) & (j >= i - 2) & (j < lengths.reshape(2, 1, 1, 1))
    options = {"causal": "upper_left", "scale": 0.3, "window": [2, -1], "softcap": 2, "kv_lengths": [5, 4]}
    expected = softmax(np.where(visible, scores, -np.inf)) @ v
    np.testing.assert_allclose(sw.attention(q, k, v, mask, **options), expected, atol=1e-5)


def test_decoding_with_beams_matches_a_cache_that_is_reordered():
    rng, (keys, cached), beams = (
        np.random.default_rng(0),
        np.zeros((2, 6, 3, 1, 4), np.float32),
        np.zeros((6, 3), int),
    )
    past = np.zeros((2, 3, 1, 0, 4), np.float32)
    for step in range(6):
        q, k, v = values((3, 3, 1, 1, 4), seed=rng)
        past = np.concatenate([past, [k, v]], 3)
        out = sw.cached_attention(q, k, v, keys, cached, step, beams=beams)
        np.testing.assert_allclose(out, softmax(q @ past[0].swapaxes(2, 3) / 2) @ past[1], atol=1e-5)
        beams[step] = rng.integers(0, 3, 3)
        past = past[:, beams[step]]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 5, 4), (4,)),
        ((2, 1, 5, 4), (3, 4, 2)),
        ((5, 0), (0, 2)),
        ((4,), (4, 0)),
    ],
)
def test_matmul_is_numpys(a, b):
    a, b = (values(shape, "i4").astype(np.float32) for shape in (a, b))
    out = sw.matmul(a, b)
    assert out.shape == (a @ b).shape and np.array_equal(out, a @ b)


def test_results_are_new_arrays_of_the_first_operands_type():
    first, second = (sw.qmatmul(A.astype(BF16), sw.pack_weights(W), np.float32([1, 2, 3])) for _ in range(2))
    assert first.dtype == BF16 and np.array_equal(first, A @ W.T + [1, 2, 3])
    assert first.flags.writeable and not np.shares_memory(first, second)

    packed = sw.pack_weights(
        np.stack([W, -W]).astype(FP8), np.full((2, 1, 2), 2, np.float32), block_shape=(3, 2)
    )
    x, row_scales = np.stack([A, A]).astype(FP8), np.full((2, 2, 2), 0.5, np.float32)
    out = sw.grouped_matmul(x, packed, row_counts=[2, 1], row_scales=row_scales)
    assert out.dtype == BF16 and np.array_equal(out, [A @ W.T, -A @ W.T * [[1], [0]]])


def test_row_scales_without_weight_scales():
    x, row_scales = values((2, 7), "i4").astype(np.float32), np.float32([[1, 2, 3], [4, 5, 6]])
    w = values((1, 3, 7), "i8")
    out = sw.grouped_matmul(x, sw.pack_weights(w, block_shape=(1, 3)), [0, 0], row_scales=row_scales)
    assert np.array_equal(out, x * row_scales.repeat(3, 1)[:, :7] @ w[0].T)


def test_packed_int4_takes_half_a_byte_a_weight():
    w, scales = values((256, 1024), "ui4"), values((256, 8))
    assert sw.pack_weights(w, scales, bits=4, group_size=128).nbytes == w.size // 2 + scales.nbytes
    assert sw.pack_weights(w, scales, group_size=128).nbytes == w.size + scales.nbytes


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda packed: pickle.loads(pickle.dumps(packed))]
)
def test_packed_weights_own_their_memory_and_can_be_copied(duplicate):
    w, scales = W.copy(), SCALES.copy()
    packed = duplicate(sw.pack_weights(w, scales, np.ones((3, 1), int), bits=4))
    w[:], scales[:] = 0, 0
    assert packed.shape == (3, 4) and np.array_equal(sw.qmatmul(A, packed), A @ (W - 1).T)
    assert [array.ctypes.data % 64 for array in packed._arrays] == [0, 0, 0]


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(sw.ShapewiseError("bad", "file:1:2")))
    assert str(error) == "file:1:2: error: bad"


def attention(**changes):
    return lambda: sw.attention(**{"q": Q, "k": Q, "v": Q} | changes)


def packing(*arguments, **options):
    return lambda: sw.pack_weights(*arguments, **options)


def experts(x=A, *arguments, **options):
    return lambda: sw.grouped_matmul(x, sw.pack_weights(EXPERTS), *arguments, **options)


def layer(*arguments, **named):
    return lambda: sw.compile(LAYER)(*arguments, **named)


MISTAKES = [
    (attention(q=None), "'q' must be an array"),
    (attention(q="q"), "'q' must be an array"),
    (attention(q=[[1], [1, 2]]), "'q' is not an array"),
    (attention(q=np.ma.array(Q)), "'q' is a masked array"),
    (attention(q=Q.astype(float)), "'q' has dtype float64"),
    (attention(q=Q.astype(np.complex64)), "'q' has dtype complex64"),
    (attention(q=Q.astype(np.int32)), "q .*i32"),
    (attention(q=Q[0]), "q .*rank 4"),
    (attention(q=np.float32(1)), "q .*rank 4"),
    (attention(k=Q.astype(np.float16)), "types differ"),
    (attention(k=Q[..., :3]), "head sizes differ"),
    (attention(q=Q[..., :0], k=Q[..., :0]), "head size of q"),
    (attention(q=Q[:, :1]), "no multiple of 2 KV heads"),
    (attention(k=Q[:1], v=Q[:1]), "batch sizes differ"),
    (attention(mask=np.ones((3, 3), int)), "mask .*i64"),
    (attention(mask=np.ones((3, 2), bool)), "mask has size 2 on axis 1"),
    (attention(mask=np.ones((1,) * 5, bool)), "mask has rank 5"),
    (attention(causal=True), "causal must be"),
    (attention(causal="upperleft"), "upper_left"),
    (attention(scale="1"), "scale must be a number"),
    (attention(scale=np.ones(2, np.float32)), "scale"),
    (attention(score_mod=1), "score_mod"),
    (attention(scale=False), "scale must be a number"),
    (attention(scale=np.nan), "scale must be"),
    (attention(scale=1e300), "scale must be"),
    (attention(scale=10**400), "scale must be"),
    (attention(softcap=0), "softcap must be positive"),
    (attention(window=3), "window must be"),
    (attention(window=(1, 2, 3)), "window must be"),
    (attention(window=(-2, 0)), "window must be"),
    (attention(window=(1.5, 0)), "window must be"),
    (attention(window=(2**64, 0)), "window must be"),
    (attention(kv_lengths=[1.0, 2.0]), "'kv_lengths' has dtype float64"),
    (attention(kv_lengths=[True, True]), "'kv_lengths' has dtype bool"),
    (attention(kv_lengths=2), "kv_lengths .*rank 1"),
    (attention(kv_lengths=[1]), "batch sizes differ"),
    (attention(kv_lengths=np.uint64([1, 2**63])), "'kv_lengths' holds 9223372036854775808"),
    (lambda: sw.matmul(A, A), "inner sizes differ"),
    (lambda: sw.matmul(np.float32(1), B), "rank 1 or more"),
    (lambda: sw.matmul(A, B, np.ones(2, np.float32)), "bias has size 2"),
    (lambda: sw.matmul(values((2, 2, 4)), values((3, 4, 3))), "sizes 2 and 3 do not broadcast"),
    (packing(W[0]), r"must be \[N, K\] or \[G, N, K\]"),
    (packing(W.astype(int)), "integer weights are int8 or uint8"),
    (packing(W, bits=3), "bits must be 4 or 8"),
    (packing(W, bits=np.array([4, 8])), "bits must be 4 or 8"),
    (packing(W * 0 + 8, bits=4), "'values' holds 8, outside -8..7"),
    (packing(W.view(np.uint8) * 0 + 16, bits=4), "'values' holds 16, outside 0..15"),
    (packing(W, SCALES, np.full((3, 1), -9), bits=4), "'zero_points' holds -9"),
    (packing(W, SCALES, SCALES), "'zero_points' has dtype float32"),
    (packing(W, SCALES.astype(np.int32)), "'scales' .* must hold floats"),
    (packing(W, SCALES, group_size=2), r"'scales' has shape \[3, 1\], but must be \[3, 2\]"),
    (packing(W, SCALES, group_size=0), "group_size must be a positive integer"),
    (packing(W, SCALES, block_shape=(1, 1)), "block_shape does not apply"),
    (packing(B, SCALES), "scales does not apply to f32"),
    (packing(EXPERTS, SCALES), "need a block_shape"),
    (packing(EXPERTS, block_shape=(1, (2, 3))), "block_shape must be"),
    (packing(EXPERTS, block_shape=128), "block_shape must be"),
    (lambda: sw.qmatmul(A, W), "must come from pack_weights"),
    (lambda: sw.qmatmul(B, sw.pack_weights(W)), "inner sizes differ"),
    (lambda: sw.qmatmul(A, sw.pack_weights(W), activations="int4"), "int8"),
    (lambda: sw.qmatmul(A, sw.pack_weights(A), activations="int8"), "float weights take only"),
    (lambda: sw.qmatmul(A, sw.pack_weights(EXPERTS)), "packed weights of rank 2"),
    (lambda: sw.grouped_matmul(A, sw.pack_weights(W), [0, 0]), "packed weights of rank 3"),
    (experts(), "exactly one of group_ids and row_counts"),
    (experts(A, [0, 0], row_counts=[1, 1]), "exactly one of group_ids and row_counts"),
    (experts(A, [0]), "row counts differ"),
    (experts(A, [0, 2]), r"group_ids\[1\] is 2, outside -1\.\.1"),
    (experts(A, [-2, 0]), r"group_ids\[0\] is -2"),
    (experts(A, [0, 2**32]), r"group_ids\[1\] is 4294967296"),
    (experts(A, [0, 0], row_scales=A), "need block_shape"),
    (experts(EXPERTS, row_counts=[4, 0]), r"row_counts\[0\] is 4, outside 0\.\.3"),
    (experts(EXPERTS, row_counts=[0, -1]), r"row_counts\[1\] is -1"),
    (layer(A), "'b' is missing"),
    (layer(A, B, B), "takes 2 arguments"),
    (layer(A, B, a=A), "'a' is given twice"),
    (layer(A, bb=B), "did you mean 'b'"),
    (layer(B, B), r"'a' has shape \[4, 3\], but must be \[\?, 4\]"),
    (layer(A.astype(np.float16), B), "'a' has dtype float16, but must be float32"),
    (lambda: sw.compile(LAYER, constants={"b": B})(A, b=B), "'b' is bound as a constant"),
    (lambda: sw.compile(LAYER, constants={"bb": B}), "did you mean 'b'"),
    (lambda: sw.compile(LAYER, constants={"b": A}), "'b' has shape"),
    (lambda: sw.compile(LAYER, constants=[B]), "constants must map"),
    (lambda: sw.compile(LAYER, backend="nativ"), "did you mean 'native'"),
    (lambda: sw.compile(LAYER, policy="fuse"), "did you mean 'fused'"),
    (lambda: sw.compile(LAYER, target="avx"), "did you mean 'avx2'"),
    (lambda: sw.compile(LAYER, threads=0), "threads must be"),
    (lambda: sw.compile(LAYER, "numpy").profile(A, B), "only the native backend"),
    (lambda: sw.compile(None), "path"),
    (lambda: sw.set_num_threads(1.5), "threads must be"),
]


@pytest.mark.parametrize(("call", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistake(call, message):
    with pytest.raises(sw.ShapewiseError, match=message):
        call()


def decode_step():
    new, (keys, cached) = values((2, 1, 1, 4)), values((2, 3, 2, 1, 4))
    inputs = {"q": new, "k": new, "v": new, "keys": keys, "values": cached, "offset": 2}
    return inputs | {"mask": np.ones(3, bool), "beams": np.zeros((3, 2), int)}


@pytest.fixture(scope="module", params=["function", *BACKENDS])
def decode(request):
    new, cache = "?x1x1x4xf32", "memref<?x?x1x4xf32>"
    types = {"q": new, "k": new, "v": new, "keys": cache, "values": cache, "offset": "index"}
    text = one_op("cached_attention", new, **types, mask="?xi1", beams="?x?xi64")
    return sw.cached_attention if request.param == "function" else sw.compile(text, request.param)


def frozen(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("offset", lambda _: 3, "cache is full"),
        ("offset", lambda _: 2**63 - 1, "cache is full"),
        ("offset", lambda _: -1, "offset"),
        ("offset", lambda _: 2**70, "argument 'offset'"),
        ("offset", lambda _: 1.0, "'offset' has dtype float64"),
        ("offset", lambda _: [1], "'offset' has shape|offset has 1"),
        ("mask", lambda _: np.ones(2, bool), "mask"),
        ("beams", lambda _: np.array([[0, 0], [0, 2], [0, 0]]), r"beams.* 2, .*outside 0\.\.1"),
        ("beams", lambda _: np.array([[-1, 0], [0, 0], [0, 0]]), "beams.* -1, .*outside"),
        ("values", lambda given: given["values"][:2], "positions differ"),
        ("values", lambda given: frozen(given["values"]), "'values' .* writable"),
        ("values", lambda given: given["values"].astype(">f4"), "'values' .* native float32"),
        ("values", lambda given: memoryview(given["values"]), "'values' .* writable NumPy array"),
        ("values", lambda given: np.ndarray((3, 2, 1, 4), "f4", bytearray(16), 0, (0, 0, 0, 4)), "broadcast"),
        ("values", lambda given: given["keys"], "share memory"),
        ("values", lambda given: given["keys"][::-1], "share memory"),
        ("values", lambda given: given["keys"][:], "share memory"),
    ],
)
def test_a_refused_step_leaves_the_caches_unchanged(decode, name, change, message):
    decode(**decode_step())  # so that the fast path of a known call is tried too
    given = decode_step()
    caches, before = (given["keys"], given["values"]), (given["keys"].copy(), given["values"].copy())
    with pytest.raises(sw.ShapewiseError, match=message):
        decode(**given | {name: change(given)})
    assert np.array_equal(caches, before)


def test_caches_may_be_interleaved_in_one_array(decode):
    apart, together = decode_step(), decode_step()
    both = np.stack([together["keys"], together["values"]], 2)
    assert np.array_equal(
        decode(**together | {"keys": both[:, :, 0], "values": both[:, :, 1]}), decode(**apart)
    )
    assert np.array_equal(both, np.stack([apart["keys"], apart["values"]], 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_arguments_go_by_position_or_name_and_constants_are_copied(backend):
    program = sw.compile(LAYER, backend)
    for out in (program(A, B), program(A, b=B), program(b=B, a=A)):
        assert np.array_equal(out, A @ B)
    b = B.copy()
    bound = sw.compile(LAYER, backend, constants={"b": b})
    b[:] = 0
    assert [argument.name for argument in bound.arguments] == ["a"]
    assert np.array_equal(bound(A), A @ B) and np.array_equal(bound(a=A[:1]), A[:1] @ B)
    assert np.array_equal(sw.compile(LAYER, backend, constants={"a": A, "b": B})(), A @ B)


@pytest.mark.parametrize("backend", BACKENDS)
def test_weights_that_are_not_constant_are_read_and_checked_at_every_call(backend):
    program, w = (
        sw.compile(one_op("qmatmul", "2x3xf32", x="2x4xf32", w="3x4xi4", scales="3x1xf32"), backend),
        W.copy(),
    )
    for w[0, 0] in (-8, 7):
        assert np.array_equal(program(A, w, SCALES), A @ w.T)
    w[0, 0] = 8
    with pytest.raises(sw.ShapewiseError, match="'w' holds 8"):
        program(A, w, SCALES)


@pytest.mark.parametrize("backend", BACKENDS)
def test_scalars_and_several_results(backend):
    text = """func.func @main(%x: tensor<2x4xf32>, %by: f32)
        -> (tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>) {
      %y = sw.elementwise %x, %by {kind = "mul"} : (tensor<2x4xf32>, f32) -> tensor<2x4xf32>
      func.return %y, %y, %x : tensor<2x4xf32>, tensor<2x4xf32>, tensor<2x4xf32>
    }"""
    program = sw.compile(text, backend)
    for by in (2, 0.5, np.float32(3), np.float64(4), np.array(5, np.float32)):
        y, again, x = program(A, by)
        assert np.array_equal([y, again, x], [A * by, A * by, A])
        assert not np.shares_memory(y, again) and not np.shares_memory(x, A)
