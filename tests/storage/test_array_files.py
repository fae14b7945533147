"""Array files as users have them, and files that are written whole or not at all."""

import io
import json
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e4m3fnuz
from safetensors.numpy import save_file
from xdsl.dialects.builtin import TensorType

from shapewise.dialects.elements import ELEMENTS
from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.signature import Argument
from shapewise.storage.arrays import converted, load_array, load_arrays, save_arrays
from shapewise.storage.files import open_atomically, write_atomically

VALUES = np.arange(6).reshape(2, 3)


def as_argument(array, element):
    return converted(array, Argument("x", TensorType(ELEMENTS[element].type, array.shape)))


@pytest.mark.filterwarnings("ignore:.*which one-byte type")
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("shape", [(2, 3), (), (0, 3)])
def test_every_dtype_survives_saving(tmp_path, element, shape):
    array = np.resize(VALUES, shape).astype(ELEMENTS[element].dtype)
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "theirs.npz", x=array)
    save_arrays(tmp_path / "ours.npz", {"x": array, "file": array})
    for name in ("x.npy", "theirs.npz", "ours.npz"):
        loaded = load_array(tmp_path / name, "x")
        assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (array.dtype, shape, array.tobytes())
    assert np.load(tmp_path / "ours.npz")["file"].tobytes() == array.tobytes()


def test_safetensors(tmp_path):
    arrays = {"a": VALUES.astype(np.float16), "b": VALUES.astype(bfloat16), "c": VALUES > 2}
    save_file(arrays, tmp_path / "x.safetensors", metadata={"format": "np"})
    for name, loaded in load_arrays(tmp_path / "x.safetensors").items():
        assert loaded.dtype == arrays[name].dtype and np.array_equal(loaded, arrays.pop(name))
    assert not arrays
    header = json.dumps({"w": {"dtype": "F8_E4M3", "shape": [2, 3], "data_offsets": [0, 6]}}).encode()
    data = VALUES.astype(float8_e4m3fn).tobytes()
    (tmp_path / "fp8").write_bytes(len(header).to_bytes(8, "little") + header + data)
    assert load_array(tmp_path / "fp8").astype(float).tolist() == VALUES.tolist()


@pytest.mark.parametrize("start", [b"PK", b"\x80\x04", b"\x93N", b"PK\x03"])
def test_a_safetensors_length_may_look_like_another_format(tmp_path, start):
    size = int.from_bytes(start, "little")
    header = json.dumps({"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
    (tmp_path / "w").write_bytes(size.to_bytes(8, "little") + header.ljust(size) + b"\3\4")
    assert load_array(tmp_path / "w").tolist() == [3, 4]


@pytest.mark.parametrize("save", [np.save, np.savez])
def test_what_is_assumed_of_raw_bytes_is_said(tmp_path, save):
    with open(tmp_path / "x", "wb") as stream:
        save(stream, VALUES.astype(float8_e4m3fnuz))
    with pytest.warns(UserWarning, match="does not say .* read as float8_e4m3fn; "):
        assert load_array(tmp_path / "x").dtype == float8_e4m3fn


def test_plain_files_are_mapped(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(1 << 20))
    save_file({"x": np.ones(1 << 20)}, tmp_path / "x.safetensors")
    for path in tmp_path.iterdir():
        tracemalloc.start()
        total, peak = load_array(path).sum(), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert total == 1 << 20 and peak < 1 << 20


@pytest.mark.filterwarnings("error")
def test_fortran_order_and_big_endian(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(VALUES.astype(">f4")))
    array = as_argument(load_array(tmp_path / "x.npy"), "f32")
    assert array.dtype == np.float32 and np.array_equal(array, VALUES)


@pytest.mark.parametrize(
    ("dtype", "element"), [("f8", "f32"), (">f8", "bf16"), ("i8", "i32"), ("i8", "ui4"), ("u2", "index")]
)
def test_default_types_and_indices_are_converted_with_a_note(dtype, element):
    with pytest.warns(UserWarning, match=f"argument 'x' was converted from .* to {element}"):
        array = as_argument(VALUES.astype(dtype), element)
    assert array.dtype == ELEMENTS[element].dtype and array.astype(float).tolist() == VALUES.tolist()


@pytest.mark.parametrize(
    ("array", "element", "message"),
    [
        (np.array([1, 2**31]), "i32", "holds 2147483648, which does not fit in i32"),
        (np.array([-1]), "ui8", "holds -1"),
        (np.array([8]), "i4", "holds 8"),
        (np.array([0, 2]), "i1", "holds 2"),
        (np.array([2**63], np.uint64), "index", "holds 9223372036854775808"),
        (np.array([-np.inf, 1e5]), "f16", "holds 100000.0"),
        (np.array([500.0]), "f8E4M3FN", "holds 500.0"),
        (np.float32([1]), "f16", "has dtype float32"),
        (np.uint8([1]), "i8", "has dtype uint8"),
        (np.array([1.0]), "i32", "has dtype float64"),
        (np.array(["1"]), "f32", "has dtype <U1"),
    ],
)
def test_other_conversions_are_refused(array, element, message):
    with pytest.raises(ShapewiseError, match=f"argument 'x' {message}"):
        as_argument(array, element)


def test_pickles_are_refused(tmp_path):
    objects = np.array([{}], object)
    np.save(tmp_path / "x.npy", objects)
    np.savez(tmp_path / "x.npz", x=objects)
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(VALUES))
    for path in tmp_path.iterdir():
        with pytest.raises(ShapewiseError, match=r"cannot read .*pickle"):
            load_arrays(path)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    np.savez(tmp_path / "x.npz", x=VALUES)
    save_file({"x": VALUES}, tmp_path / "x.safetensors")
    for path in tmp_path.iterdir():
        for size in reversed(range(path.stat().st_size)):
            os.truncate(path, size)
            with pytest.raises(ShapewiseError, match=f"cannot read .*{path.name}"):
                load_arrays(path)


def test_a_header_cannot_claim_more_than_the_file_holds(tmp_path):
    with open(tmp_path / "x.npy", "wb") as stream:
        np.lib.format.write_array_header_1_0(
            stream, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        )
    with pytest.raises(ShapewiseError, match="truncated"):
        load_arrays(tmp_path / "x.npy")


def test_one_of_several_arrays_is_chosen_by_name(tmp_path):
    np.savez(tmp_path / "x.npz", query=VALUES, key=-VALUES)
    assert load_array(tmp_path / "x.npz", "key").min() == -5
    with pytest.raises(ShapewiseError, match="did you mean 'key'"):
        load_array(tmp_path / "x.npz", "keys")


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    write_atomically(path := tmp_path / "out", "old")
    with pytest.raises(KeyboardInterrupt), open_atomically(path) as stream:
        stream.write(b"half of the n")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_a_device_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_arrays(pipe, {"x": VALUES})
        assert np.array_equal(np.load(io.BytesIO(reader.read()))["x"], VALUES)
    assert pipe.is_fifo()


def test_writing_keeps_links_and_permissions(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_atomically(link, b"new")
    assert link.is_symlink() and real.read_text() == "new" and real.stat().st_mode & 0o777 == 0o600
    for path in (tmp_path, tmp_path / "absent" / "out"):
        with pytest.raises(ShapewiseError, match="cannot write"):
            write_atomically(path, b"")
