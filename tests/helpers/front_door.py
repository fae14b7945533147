"""Helpers for the tests of the reader, the reference and the command line."""

import io
import os
import resource
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

from shapewise.cli.main import main
from shapewise.lab.timing import Ratio, Timing

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
SMALL_EXAMPLES = [
    "grouped_scales",
    "huge_stride",
    "masked_experts",
    "masked_mha_decode",
    "skewed_experts",
    "tiny_mha",
    "unaligned_head",
]
CLAUSES = {
    "attention": ("mask", "kv_lengths", "dynamic_scale", "dynamic_softcap", "dynamic_window"),
    "cached_attention": ("mask", "beams"),
    "head_matmul": ("kv_lengths",),
    "masked_softmax": ("mask", "kv_lengths"),
    "matmul": ("bias",),
    "qmatmul": ("zero_points", "bias"),
    "grouped_matmul": ("scales", "row_scales", "group_ids", "row_counts"),
}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def example(name):
    return EXAMPLES / f"{name}.mlir"


def shapewise(*arguments):
    """Run the command in this process."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        status = main([str(argument) for argument in arguments])
    return Outcome(status, out.getvalue(), err.getvalue())


def command_line(*arguments):
    return [sys.executable, "-m", "shapewise", *map(str, arguments)]


def shapewise_process(*arguments, limits=None, **options):
    """Run the command in a new process, under the given resource limits."""

    def restrict():
        for kind, limit in (limits or {}).items():
            resource.setrlimit(kind, (limit, limit))

    done = subprocess.run(
        command_line(*arguments), capture_output=True, text=True, preexec_fn=restrict, timeout=600, **options
    )
    return Outcome(done.returncode, done.stdout, done.stderr)


def path_with_our_commands():
    return os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def one_op(op, result, attributes="", **operands):
    """A program of one op, on its line 2. A bare type such as "2x3xf32" is a tensor."""
    types = {name: _full_type(short) for name, short in operands.items()}
    clauses = [name for name in CLAUSES.get(op, ()) if name in types]
    plain = [name for name in types if name not in clauses]
    result = _full_type(result)
    return (
        f"func.func @main({', '.join(f'%{name}: {full}' for name, full in types.items())}) -> {result} {{\n"
        f"  %out = sw.{op} {', '.join(f'%{name}' for name in plain)}"
        f"{''.join(f' {name}(%{name} : {types[name]})' for name in clauses)} {{{attributes}}}"
        f" : ({', '.join(types[name] for name in plain)}) -> {result}\n"
        f"  func.return %out : {result}\n}}\n"
    )


def _full_type(short):
    return f"tensor<{short}>" if short[0] in "0123456789?" else short


def pretended_timings(seconds, doubt=0.01):
    """What a race would find of these times. The first is the baseline."""
    (_, first), *_ = seconds.items()
    found = {}
    for rival, own in seconds.items():
        speedup, margin = first / own, 1 + doubt if found else 1
        ratio = Ratio(speedup, speedup / margin, speedup * margin)
        found[rival] = Timing(own, (own, own), ratio, speedups=tuple(ratio))
    return found
