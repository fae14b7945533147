"""Reading and printing IR: encodings, locations, names, constants and limits."""

import codecs

import numpy as np
import pytest
from front_door import EXAMPLES, example
from xdsl.parser import Parser

from shapewise.dialects.constants import constant_array
from shapewise.dialects.errors import ShapewiseError, location_of
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import arguments_of, entry_function
from shapewise.mlir import new_context, read_module

TEXT = "// Café, 5 µs\n" + example("unaligned_head").read_text()


def in_function(*lines, arguments="%x: tensor<2xf32>"):
    return "\n".join([f"func.func @main({arguments}) {{", *lines, "func.return", "}"])


def first_constant(module):
    return constant_array(entry_function(module).body.block.first_op.results[0])


def names(module):
    return [argument.name for argument in arguments_of(entry_function(module))]


@pytest.mark.parametrize(
    "path", sorted(set(EXAMPLES.glob("*.mlir")) - {EXAMPLES / "own_op.mlir"}), ids=lambda path: path.stem
)
@pytest.mark.parametrize("generic", [False, True])
def test_examples_round_trip(path, generic):
    module = read_module(path)
    assert read_module(print_module(module, print_generic_format=generic)).is_structurally_equivalent(module)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        TEXT.encode("latin-1"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        TEXT.encode("utf-32"),
        TEXT.replace(" ", "\N{NO-BREAK SPACE}").encode(),
        TEXT.encode() + b"\x1a",
        TEXT.replace("%q", "\x1b[95m%q\x1b[0m").encode(),
    ],
    ids=range(12),
)
def test_any_way_of_saving_reads_the_same(tmp_path, data):
    path = tmp_path / "mon modèle {1}.mlir"
    path.write_bytes(data)
    module = read_module(str(path))
    assert print_module(module) == print_module(read_module(TEXT))
    assert location_of(entry_function(module).body.block.first_op) == f"{path}:4:3"


def test_printed_locations_are_kept(tmp_path):
    (path := tmp_path / "é.mlir").write_bytes(TEXT.encode())
    again = read_module(print_module(read_module(path), print_debuginfo=True))
    assert location_of(entry_function(again).body.block.first_op) == f"{path}:4:3"


def test_argument_names_survive_printing():
    text = in_function(
        "%w = arith.constant 1.0 : f32",
        "%w_9 = arith.constant 2.0 : f32",
        "%7 = arith.constant 3.0 : f32",
        arguments='%w_2: f32, %w_1: f32, %0: f32, %b: f32 {sw.name = "naïve \\"b\\""}',
    )
    printed = print_module(read_module(text))
    assert names(read_module(printed)) == ["w_2", "w_1", "0", 'naïve "b"']
    assert "%w_2: f32, %w_1: f32, %0: f32, " in printed
    assert printed.count("sw.name") == 1


@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        ("dense<0xFF800000> : tensor<3xf32>", [-np.inf] * 3),
        ("dense<0xFC00> : tensor<2xf16>", [-np.inf] * 2),
        ("dense<[0.0, 0xFF80]> : tensor<2xbf16>", [0, -np.inf]),
        ("dense<[0x7FC00000, 1]> : tensor<2xf32>", [np.nan, 1]),
        ("dense<[0.0, -0.0]> : tensor<2xf32>", [0.0, -0.0]),
        ("dense<[123456792.0, 1e-3]> : tensor<2xf32>", [123456792, 1e-3]),
        ('dense<"0x0000803F"> : tensor<2xf32>', [1, 1]),
        ("dense<[[true], [false]]> : tensor<2x1xi1>", [[True], [False]]),
        ("dense<-3> : tensor<200xi8>", [-3] * 200),
        ("dense<> : tensor<0xf32>", []),
        ("0xFF800000 : f32", -np.inf),
    ],
)
def test_constants_keep_their_bits_here_and_in_stock_xdsl(literal, expected):
    module = read_module(in_function(f"%c = arith.constant {literal}"))
    printed = print_module(module)
    for reading in (module, read_module(printed), Parser(new_context(), printed).parse_module()):
        array = first_constant(reading)
        assert array.tobytes() == np.array(expected, array.dtype).tobytes()


ALIAS_BOMB = "#a0 = [1, 1]\n" + "".join(f"#a{i + 1} = [#a{i}, #a{i}]\n" for i in range(60))
SOFTMAX = "sw.softmax {} : (tensor<2xf32>) -> tensor<2xf32>"


@pytest.mark.parametrize(
    ("text", "place", "message"),
    [
        ("", "1:1", "the input is empty"),
        ("// nothing\n", "1:1", "the input is empty"),
        ("\0\1\2\n", "1:1", "binary file"),
        ("}\n", "1:1", "expected an operation"),
        (in_function('%y = sw.softmax %x {reason = "' + "a" * 5000), "2:30", "string does not end"),
        ("builtin.module {\n" * 1000, "65:16", "nesting is over the limit of 64"),
        (in_function("%c = arith.constant dense<" + "[" * 9999), "2:89", "nesting is over the limit"),
        ("#a0 = [1]\n" + "".join(f"#a{i + 1} = [#a{i}]\n" for i in range(999)), "65:1", "nesting is over"),
        (in_function(arguments=f"%x: tensor<{'1x' * 10**6}f32>"), "1:29", "rank is over the limit of 16"),
        (in_function("%c = arith.constant dense<-1.0e9> : tensor<2xf16>"), "2:1", "too large for its type"),
        (ALIAS_BOMB, "17:1", "expands to over the limit"),
        (
            in_function("%c = arith.constant dense<1.0> : tensor<99999x99999xf32>"),
            "2:34",
            "39,999,200,004 bytes",
        ),
        (
            in_function('%c = arith.constant dense<"0x00"> : tensor<9999999999xi8>'),
            "2:37",
            "limit of 256 MiB",
        ),
        (in_function("%c = arith.constant dense_resource<w> : tensor<2xf32>"), "2:35", "dense_resource"),
        (in_function("%c = arith.constant dense<[1.0]> : tensor<2xf32>"), "2:26", r"shape \[1\]"),
        (
            in_function("%c = arith.constant dense<0xFF800000> : tensor<2xf16>"),
            "2:27",
            "no bit pattern of f16",
        ),
        (in_function("%c = arith.constant dense<300> : tensor<2xi8>"), "2:1", "300"),
        (in_function("%c = arith.constant 1 : i99999999999"), "2:25", "limit of 1024 bits"),
        (in_function("%c = arith.constant 1.0 : f8E5M2"), "2:1", "f8E5M2 is not supported"),
        (in_function("%c = arith.constant {valeu = 1} 1.0 : f32"), "2:1", "unknown attribute 'valeu'"),
        (in_function(arguments="%x: tensor<99999999999x99999999999xf32>"), "1:1", r"limit of 2\^48"),
        (in_function(arguments="%x: tensor<*xf32>"), "1:1", "ranked tensor"),
        (in_function(arguments="%x: f32, %x: f32"), "1:26", "already defined"),
        (in_function(arguments='%x: f32, %y: f32 {sw.name = "x"}'), "1:1", "2 arguments are named 'x'"),
        (in_function(arguments="%x: f32 {sw.constnt}"), "1:1", "did you mean 'sw.constant'"),
        (in_function(arguments="%x: f32 {constant}"), "1:1", "did you mean 'sw.constant'"),
        (in_function(arguments="%x: memref<2xf32, strided<[2]>>"), "1:1", "takes no layout"),
        (
            in_function("%a = " + SOFTMAX.format("%b"), "%b = " + SOFTMAX.format("%x")),
            "2:17",
            "before it is defined",
        ),
        (in_function("%a = " + SOFTMAX.format("%a")), "2:17", "before it is defined"),
        (in_function("%a = " + SOFTMAX.format("%xx")), "2:17", "did you mean '%x'"),
        (in_function("%a = sw.sofmax %x"), "2:6", "did you mean 'sw.softmax'"),
        (in_function("%a = gpu.exp %x : tensor<2xf32>"), "2:6", "'gpu.exp' is not supported"),
        (in_function("%a = arith.addf %x, %x : tensor<2xf32>"), "2:1", "'arith.addf' is not supported"),
        (in_function("func.return", "^next:"), "1:1", "single block"),
        (in_function("func.return"), "2:1", "func.return"),
        (in_function() + "\n" + in_function(), "1:1", "main"),
        ("%c = arith.constant 1.0 : f32\n", "1:1", "only functions"),
        ("func.func @main(%x: f32) {\n}", "1:1", "must end with func.return"),
        ("func.func @main() -> tensor<2xf32> {\n func.return\n}", "2:2", "same types"),
        ("func.func @main(%x: f32) -> f32 { return %x : f32 }", "1:1", "results must be plain tensors"),
        ('module attributes {sw.target = "avx3"} {}', "1:1", "did you mean 'avx2'"),
        ('module attributes {sw.traget = "avx2"} {}', "1:1", "did you mean 'sw.target'"),
    ],
    ids=lambda value: value[-24:].encode("unicode_escape").decode(),
)
def test_bad_text_gets_a_located_error(text, place, message):
    with pytest.raises(ShapewiseError, match=message) as caught:
        read_module(text)
    assert caught.value.location.startswith(f"<text>:{place}")


def test_files_that_cannot_be_read(tmp_path):
    with pytest.raises(ShapewiseError, match=r"cannot read absent\.mlir: No such file"):
        read_module("absent.mlir")
    with pytest.raises(ShapewiseError, match="Is a directory"):
        read_module(tmp_path)
    with (tmp_path / "big.mlir").open("wb") as stream:
        stream.truncate(1 << 30)
    with pytest.raises(ShapewiseError, match="over the limit of 64 MiB"):
        read_module(tmp_path / "big.mlir")
