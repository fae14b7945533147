"""Array files: `.npy`, `.npz` and `.safetensors` in, `.npz` out. Plain files are mapped, not copied."""

import json
import os
import warnings
import zipfile
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
from numpy.lib import format as npy

from shapewise.dialects.elements import BF16, BOOL, F8, INTEGERS, Array, Element
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.signature import Argument
from shapewise.machine.memory import require_memory
from shapewise.storage.files import open_atomically

Path = str | os.PathLike[str]

# NumPy has no name for these two, and saves them as raw bytes of their size.
_RAW_ELEMENTS = {np.dtype("V2"): BF16, np.dtype("V1"): F8}
_SAFETENSORS_DTYPES: dict[str, str | Element] = {
    "BOOL": "?",
    "BF16": BF16,
    "F8_E4M3": F8,
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
}


def load_arrays(path: Path) -> dict[str, Array]:
    """The arrays of a file by name. That of an `.npy` takes the name of the file."""
    try:
        return {name: _typed(array, name, path) for name, array in _read(path).items()}
    except ShapewiseError as error:
        problem = error.message
    except Exception as error:
        # On damaged bytes, zipfile, zlib, NumPy and safetensors raise a dozen unrelated exceptions.
        problem = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        if "pickle" in problem or "Python objects" in problem:
            problem = "it is no .npy, .npz or .safetensors file of numbers; a pickle could run any code"
    raise ShapewiseError(f"cannot read {os.fspath(path)}: {problem}")


def load_array(path: Path, name: str = "") -> Array:
    """The only array of a file or, of several, the one with that name."""
    arrays = load_arrays(path)
    if len(arrays) != 1 and name not in arrays:
        raise ShapewiseError(
            f"{os.fspath(path)} holds {len(arrays)} arrays: {unknown_name('array', name, arrays)}"
        )
    return arrays[name] if name in arrays else arrays.popitem()[1]


def save_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    # Not numpy.savez, which takes the names as keywords and so cannot save one called "file".
    with open_atomically(path) as stream, zipfile.ZipFile(stream, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)


def converted(array: Array | int | float, argument: Argument) -> Array:
    """The array in the argument's dtype. Only numbers, NumPy's default types and indices are converted."""
    if not isinstance(array, np.ndarray):
        return _scalar(array, argument)
    element, found, name = argument.element, array.dtype.newbyteorder("="), argument.name
    if found == element.dtype and array.dtype.isnative:
        return array
    is_index = found.kind in "iu" and element in INTEGERS and element.bits > 8
    if found not in (element.dtype, np.float64 if element.is_float else np.int64) and not is_index:
        raise ShapewiseError(f"argument '{name}' has dtype {found}, but its type is {argument.type}")
    require_memory(array.size * (element.size + 2), f"converting argument '{name}'")
    with np.errstate(all="ignore"):
        result = array.astype(element.dtype)
    if found == element.dtype:
        return result
    if element.is_float:
        misfits = np.isfinite(array) > np.isfinite(result)
    else:
        misfits = (array < element.limits[0]) | (array > element.limits[1])
    if misfits.any():
        value = array.flat[int(np.argmax(misfits))]
        raise ShapewiseError(f"argument '{name}' holds {value}, which does not fit in {element}")
    warnings.warn(f"argument '{name}' was converted from {found} to {element}", ConversionNote, stacklevel=2)
    return result


def _scalar(number: int | float, argument: Argument) -> Array:
    if argument.element.is_float or isinstance(number, int):
        with suppress(ArithmeticError), np.errstate(over="raise"):
            return np.array(number, argument.element.dtype)
    raise ShapewiseError(f"argument '{argument.name}': {number} is no value of {argument.element}")


class ConversionNote(UserWarning):
    label = "note"


def _read(path: Path) -> Mapping[str, Array]:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ShapewiseError("it is not a regular file")
    with open(path, "rb") as stream:
        start = stream.read(9)
    # A safetensors file has no magic: its first 8 bytes are a length, and may look like anything.
    if start[8:] == b"{" and not start.startswith(npy.MAGIC_PREFIX):
        return _read_safetensors(path)
    if isinstance(loaded := np.load(path, mmap_mode="r"), np.ndarray):
        return {os.path.splitext(os.path.basename(path))[0]: np.asarray(loaded)}
    with loaded as archive:
        require_memory(sum(member.file_size for member in archive.zip.infolist()), "unpacking it")
        return dict(archive)


def _read_safetensors(path: Path) -> dict[str, Array]:
    from safetensors import safe_open

    # The library validates the file, but would copy each array, and cannot give NumPy an FP8 one.
    with safe_open(path, "numpy") as file:
        names = file.keys()
    data = np.memmap(path, np.uint8, "r")
    start = 8 + int.from_bytes(data[:8], "little")
    header, arrays = json.loads(data[8:start].tobytes()), {}
    for name in names:
        entry = header[name]
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise ShapewiseError(f"{name!r} has dtype {entry['dtype']}, which is not supported")
        stored = _SAFETENSORS_DTYPES[entry["dtype"]]
        dtype = np.dtype(stored) if isinstance(stored, str) else stored.dtype
        arrays[name] = np.ndarray(entry["shape"], dtype, data, start + entry["data_offsets"][0])
    return arrays


def _typed(array: object, name: str, path: Path) -> Array:
    if not isinstance(array, np.ndarray):
        raise ShapewiseError(f"its entry {name!r} is no array; pickles, as in .pt, are refused")
    if array.dtype == BOOL.dtype and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("a boolean is neither 0 nor 1")
    if (element := _RAW_ELEMENTS.get(array.dtype)) is F8:
        note = (
            f"{os.fspath(path)} does not say which one-byte type {name!r} has, so it is read as "
            "float8_e4m3fn; convert any other, such as float8_e4m3fnuz, before saving"
        )
        warnings.warn(note, ConversionNote, stacklevel=2)
    return array.view(element.dtype) if element else array
