"""Writing the programs that run as IR files, for `explain`, `sweep` and `tune`."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from shapewise.dialects import signature
from shapewise.dialects.base import SwOp
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.printer import print_module
from shapewise.dialects.sizes import UNKNOWN
from shapewise.lowering.kernels.problem import bucket
from shapewise.passes.planning.policies import Policy
from shapewise.runtime.arguments import Layout
from shapewise.runtime.calls.settings import Settings
from shapewise.runtime.calls.variants import Variants, annotate, with_callees
from shapewise.storage.arrays import save_arrays
from shapewise.storage.files import write_atomically


class Recorder:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._seen: set[object] = set()

    def add(
        self,
        variants: Variants,
        arrays: Sequence[Array],
        layouts: Sequence[Layout],
        constants: Collection[int],
        policy: Policy,
    ) -> None:
        """Calls that are planned alike are one program, and it keeps the sizes of the first."""
        buckets = [(tuple(map(bucket, shape)), strides) for shape, strides in layouts]
        if (key := (variants, *buckets)) in self._seen:
            return
        self._seen.add(key)
        functions = [function.clone() for function in with_callees(variants.function)]
        module, arguments = ModuleOp(functions, dict(variants.module.attributes)), variants.arguments
        packed = [index for index, argument in enumerate(arguments) if argument.panels]
        annotate(functions[-1], arguments, layouts, [*constants, *packed])
        digest = hashlib.sha256(f"{print_module(module)}{buckets}".encode(errors="replace")).hexdigest()
        if (path := self._folder / f"{_title(module)}_{digest[:8]}.mlir") in self._seen:
            return
        self._seen.add(path)

        for index, (argument, layout) in enumerate(zip(arguments, layouts)):
            if UNKNOWN in argument.shape:
                signature.annotate_argument(functions[-1], index, signature.EXAMPLE, layout.shape)
        # Offsets and ids steer the work, and made-up ones might be out of range.
        steering = {
            argument.name: array
            for argument, array in zip(arguments, arrays)
            if array.dtype.kind in "iu" and argument.element.bits >= 32 and UNKNOWN not in argument.shape
        }
        if steering:
            save_arrays(path.with_suffix(".npz"), steering)
        header = f"// Recorded under the policy {json.dumps(policy.name)}.\n"
        write_atomically(path, header + located_text(module))

    def close(self) -> None:
        """The keys of launches keep a recorder, which must not keep programs and their weights."""
        self._seen.clear()


def located_text(module: ModuleOp) -> str:
    return print_module(module, print_debuginfo=True).replace(" loc(unknown)", "")


def _title(module: ModuleOp) -> str:
    """The file that the program comes from, or else its last op."""
    function = signature.entry_function(module)
    names = [op.name.removeprefix("sw.") for op in function.walk() if isinstance(op, SwOp)]
    source = next(filter(None, map(location_of, function.body.ops)), "").rsplit(":", 2)[0]
    return (
        re.sub(r"\W+", "_", Path(source).stem or "".join(names[-1:]), flags=re.ASCII).strip("_")[:60]
        or "program"
    )


@contextmanager
def record(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Write each distinct program that runs meanwhile, in any thread, into the folder."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, TypeError, ValueError) as error:
        raise ShapewiseError(
            f"cannot make the folder {folder}: {getattr(error, 'strerror', error)}"
        ) from None
    recorder = Recorder(Path(folder).absolute())
    Settings.recorders += (recorder,)
    try:
        yield
    finally:
        Settings.recorders = tuple(other for other in Settings.recorders if other is not recorder)
        recorder.close()
