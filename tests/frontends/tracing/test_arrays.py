"""Arrays as users have them."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from front_door import one_op
from support import EXECUTORS, LAYOUTS, laid_out, plan, run_checked, values

import shapewise as sw

HEADS = "?x2x?x5xf32"
ATTENTION = one_op(
    "attention", HEADS, plan("queries"), q=HEADS, k=HEADS, v=HEADS, mask="?x?xi1", kv_lengths="?xi32"
)
MATMUL = one_op("matmul", "?x?xf16", plan("blocked", tile_rows=2), a="?x?xf16", b="?x?xf16", bias="?xf32")


def attention_inputs(batch=2, length=7):
    inputs = dict(zip("qkv", values((3, batch, 2, length, 5))))
    return inputs | {
        "mask": values((length, length), "i1"),
        "kv_lengths": np.full(batch, length // 2, np.int32),
    }


def matmul_inputs(rows=3, depth=19, columns=21):
    return {
        "a": values((rows, depth), "f16"),
        "b": values((depth, columns), "f16", 1),
        "bias": values(columns),
    }


@pytest.fixture(scope="module", params=EXECUTORS)
def programs(request):
    return [
        (sw.compile(ATTENTION, request.param), attention_inputs),
        (sw.compile(MATMUL, request.param), matmul_inputs),
    ]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def field_of_records(array):
    """Its strides are no multiple of its element's size."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


FORMS = {name: lambda array, name=name: laid_out(array, name) for name in LAYOUTS} | {
    "read-only": read_only,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "records": field_of_records,
    "buffer": lambda array: memoryview(array.copy()),
    "matrix": lambda array: array.view(np.matrix) if array.ndim == 2 else array,
}


@pytest.mark.parametrize("form", FORMS)
def test_form(programs, form):
    for program, inputs in programs:
        run_checked(program, inputs(), FORMS[form])


def test_memory_mapped(programs, tmp_path):
    def mapped(array):
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", array)
        return np.load(path, mmap_mode="r")

    for program, inputs in programs:
        assert type(run_checked(program, inputs(), mapped)["result0"]) is np.ndarray


def test_broadcast(programs):
    for program, inputs in programs:
        for axis in (0, -1):
            views = {name: np.broadcast_to(a.take([0], axis), a.shape) for name, a in inputs().items()}
            run_checked(program, views, np.asarray)


def test_empty(programs):
    (attention, _), (matmul, _) = programs
    assert run_checked(attention, attention_inputs(batch=0))["result0"].shape == (0, 2, 7, 5)
    assert run_checked(attention, attention_inputs(length=0))["result0"].shape == (2, 2, 0, 5)
    assert run_checked(matmul, matmul_inputs(rows=0))["result0"].shape == (0, 21)
    assert run_checked(matmul, matmul_inputs(columns=0))["result0"].shape == (3, 0)
    inputs = matmul_inputs(depth=0)
    assert (run_checked(matmul, inputs)["result0"] == inputs["bias"].astype(np.float16)).all()


def test_equal_shapes_in_other_layouts_do_not_share_a_launch():
    a, b = values((2, 6, 6), "i4").astype(np.float32)
    for _ in range(2):
        for left in (a, a.T, a[::-1], a.astype(">f4"), a.astype(">f4").T):
            assert np.array_equal(sw.matmul(left, b), left @ b)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">i4", "u4", "i8", "u8"])
def test_indices_of_any_integer_type(dtype):
    w = np.float32([[[1]], [[2]], [[3]]])
    out = sw.grouped_matmul(np.ones((3, 1), np.float32), sw.pack_weights(w), np.array([2, 0, 1], dtype))
    assert out.ravel().tolist() == [3, 1, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_pack_alike_from_any_layout(layout):
    w, scales, zero_points = values((20, 50), "i4"), values((20, 4)), values((20, 4), "i4")
    x = np.eye(50, dtype=np.float32)
    expected = (w - zero_points.repeat(16, 1)[:, :50]) * scales.repeat(16, 1)[:, :50]
    for weights, options in ((w, {"bits": 4}), (w.astype(ml_dtypes.int4), {})):
        packed = sw.pack_weights(
            *(laid_out(a, layout) for a in (weights, scales, zero_points)), group_size=16, **options
        )
        np.testing.assert_allclose(sw.qmatmul(x, packed), expected.T, rtol=1e-6)


def peak_bytes(call):
    """What a first call at a new size allocates, once its code is compiled."""
    call(0)
    tracemalloc.start()
    try:
        call(1)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_outer_strides_force_no_copy():
    q, storage = values((1, 2, 1, 64)), np.zeros((2, 30002, 4, 64), np.float32)
    k, v = storage[:, None, ::-1, ::2].swapaxes(2, 3)
    assert peak_bytes(lambda n: sw.attention(q, k[:, :, n:], v[:, :, n:])) < k.nbytes / 10

    matrix = storage.reshape(-1, 256)[::2, :200]
    assert peak_bytes(lambda n: sw.matmul(matrix[n:], storage[0, 0].ravel()[:200])) < matrix.nbytes / 10

    keys, cached = storage[:, :, None, ::2]
    assert peak_bytes(lambda n: sw.cached_attention(q, q, q, keys[n:], cached[n:], 30000)) < keys.nbytes / 10
    assert np.array_equal(storage[0, 30001, ::2], q[0, :, 0])
