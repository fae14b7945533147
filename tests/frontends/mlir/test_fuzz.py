"""Seeded mutations of IR, tuning tables and array files. Only a diagnostic or a right answer may come out."""

import random
import re
import signal
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from front_door import SMALL_EXAMPLES, example, one_op, shapewise
from safetensors.numpy import save_file

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.printer import print_module
from shapewise.mlir import read_module
from shapewise.storage.arrays import load_array

TOKEN = re.compile(r'\d+|[%@#]?[A-Za-z_][A-Za-z_.]*|"[^"\n]*"|\S')
NUMBERS = ["0", "1", "2", "3", "16", "17", "?", "-1", "0.5", "2147483648", "99999999999999999999"]
ODDITIES = [
    '"',
    "{",
    "}",
    "<",
    "%",
    "\\",
    "é",
    "²",
    "\0",
    "^bb0:",
    "unit",
    "true",
    "null",
    "[]",
    "1e999",
    "loc(",
]
SMALL_PROGRAMS = [
    one_op("qmatmul", "?x3xf16", "group_size = 4", x="?x6xf16", w="3x6xi4", scales="3x2xf32"),
    one_op(
        "attention",
        "1x2x3x2xf32",
        "window = array<i64: 1, 0>",
        q="1x2x3x2xf32",
        k="1x1x?x2xf32",
        v="1x1x?x2xf32",
    ),
    one_op("grouped_matmul", "4x2xf32", x="4x3xf32", w="2x2x3xf32", group_ids="4xi32"),
]


def rounds(quick, slow):
    return pytest.mark.parametrize(
        "seeds", [range(quick), pytest.param(range(quick, slow), marks=pytest.mark.slow)]
    )


def mutated(text, rng):
    tokens = list(TOKEN.finditer(text))
    numbers = [token for token in tokens if token[0].isdigit()]
    lines = text.splitlines(keepends=True)
    token, number, line = rng.choice(tokens), rng.choice(numbers), rng.randrange(len(lines))
    alike = [other[0] for other in tokens if other[0][0] == token[0][0]]
    match rng.randrange(8):
        case 0:
            return (
                text[: token.start()]
                + rng.choice(["", rng.choice(tokens)[0], *ODDITIES])
                + text[token.end() :]
            )
        case 1:
            return text[: token.start()] + rng.choice(alike) + text[token.end() :]
        case 2:
            return text[: number.start()] + rng.choice(NUMBERS) + text[number.end() :]
        case 3:
            return "".join(lines[:line] + lines[line : line + 1] * rng.choice([0, 2]) + lines[line + 1 :])
        case 4:
            lines.insert(rng.randrange(len(lines)), lines.pop(line))
            return "".join(lines) if rng.random() < 0.7 else text[: token.start()]
        case 5:
            return text.replace(
                rng.choice(["f32", "f16", "i32", "i8"]), rng.choice(["f16", "bf16", "i64", "ui8", "i1"])
            )
    # One size changed everywhere often leaves a valid program, which then has to be right.
    return re.sub(rf"(?<=[<x]){number[0]}(?=x)", rng.choice(NUMBERS[:7]), text)


def run_mutant(path, text, *arguments):
    path.write_bytes(text.encode())
    status, out, err = shapewise(*arguments)
    assert status == 0 or (status == 1 and "error: " in err), f"{err}\n{text}"
    assert "internal error" not in err and "FAILED" not in out, f"{out}{err}\n{text}"
    return status


@contextmanager
def ctrl_c_after(cpu_seconds):
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def without_comments(path):
    return re.sub("//.*\n", "", path.read_text())


@rounds(200, 3000)
def test_the_reader_gives_a_located_error_or_a_module_that_round_trips(seeds):
    texts = [without_comments(example(name)) for name in (*SMALL_EXAMPLES, "spelled_out_attention")]
    texts += [print_module(read_module(text), print_generic_format=True) for text in texts]
    accepted = 0
    for rng in map(random.Random, seeds):
        text = mutated(rng.choice(texts), rng) + "\n"
        try:
            printed = print_module(read_module(text))
        except ShapewiseError as error:
            assert re.fullmatch(r"<text>:\d+:\d+", error.location), f"{error}\n{text}"
        else:
            assert print_module(read_module(printed)) == printed, text
            accepted += 1
    assert 0 < accepted < len(seeds)


@rounds(16, 300)
def test_mutated_programs_are_refused_or_right(tmp_path, seeds):
    texts, path = (
        [*SMALL_PROGRAMS, *(without_comments(example(name)) for name in SMALL_EXAMPLES)],
        tmp_path / "x.mlir",
    )
    statuses = Counter()
    for rng in map(random.Random, seeds):
        text, policy = mutated(rng.choice(texts), rng), rng.choice(["default", "fused", "unfused"])
        if not re.search(r"2147483648x", text):  # valid, but takes gigabytes
            statuses[run_mutant(path, text, "run", path, "--check", "--policy", policy)] += 1
    assert statuses[0] and statuses[1]


@rounds(10, 200)
def test_mutated_loops_are_refused_or_run_within_bounds(tmp_path, seeds):
    """Loops are code, so a mutant may compute anything. The numpy backend must still never crash."""
    path, texts, statuses = tmp_path / "x.mlir", [], Counter()
    for program in SMALL_PROGRAMS:
        path.write_text(program)
        texts.append(shapewise("opt", path, "-p", "sw-pipeline").out)
    for rng in map(random.Random, seeds):
        path.write_bytes((text := mutated(rng.choice(texts), rng)).encode())
        with ctrl_c_after(cpu_seconds=5):  # a valid mutant may loop for years
            status, _, err = shapewise("run", path, "--backend", "numpy")
        assert status in (0, 1, 130) and "internal error" not in err, f"{err}\n{text}"
        statuses[status] += 1
    assert statuses[0] and statuses[1]


@rounds(60, 600)
def test_mutated_tuning_tables_are_refused_or_give_a_right_answer(tmp_path, seeds):
    program, table = tmp_path / "x.mlir", tmp_path / "table.json"
    program.write_text(one_op("matmul", "2x3xf32", a="2x4xf32", b="4x3xf32"))
    status, _, err = shapewise("tune", program, "-o", table)
    assert status == 0, err
    text, line = table.read_text(), ("run", program, "--policy", table, "--check")
    statuses = Counter(run_mutant(table, mutated(text, rng), *line) for rng in map(random.Random, seeds))
    assert statuses[0] and statuses[1]


@rounds(400, 8000)
@pytest.mark.filterwarnings("ignore")
def test_damaged_array_files_are_refused_or_read(tmp_path, seeds):
    array = np.arange(6, dtype=np.float32).reshape(2, 3)
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "x.npz", x=array)
    save_file({"x": array}, tmp_path / "x.safetensors")
    originals, refused = [path.read_bytes() for path in sorted(tmp_path.iterdir())], 0
    for rng in map(random.Random, seeds):
        data = bytearray(original := rng.choice(originals))
        data[rng.randrange(len(data))] = rng.choice([*b"09-O,", rng.randrange(256)])
        (tmp_path / "mutant").write_bytes(data)
        try:
            loaded = load_array(tmp_path / "mutant").copy()
        except ShapewiseError:
            refused += 1
        else:
            # Only .npz has a checksum. The others cannot tell changed values from true ones.
            assert (
                np.array_equal(loaded, array) if original.startswith(b"PK") else loaded.nbytes <= array.nbytes
            )
    assert 0 < refused < len(seeds)
