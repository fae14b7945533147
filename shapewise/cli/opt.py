"""`shapewise opt`: xdsl-opt's flags, dialects and passes, with our reader, printer and errors."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from io import BytesIO
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import ShrinkException
from xdsl.xdsl_opt_main import xDSLOptMain

from shapewise.cli import subjects
from shapewise.cli.diagnostics import expectations, verify_diagnostics
from shapewise.cli.main import describe
from shapewise.cli.passes import chosen_passes
from shapewise.dialects.base import OWN_OPS
from shapewise.dialects.errors import ShapewiseError, blaming, error_at, location_of, unknown_name
from shapewise.dialects.printer import print_module
from shapewise.dialects.signature import LOOPS, tensor_functions
from shapewise.lab.compiled import Compiled
from shapewise.lab.subjects import kind_of
from shapewise.machine.target import TARGET_ATTRIBUTE, TARGET_NAMES, find_target, record_target, target_of
from shapewise.mlir import new_context, verify_program
from shapewise.mlir.parser import parse_module
from shapewise.mlir.text import load_text, path_or_stdin
from shapewise.passes.own_passes import after_pass, steps_of
from shapewise.passes.verifier import verify_ops
from shapewise.runtime.calls.recording import located_text
from shapewise.storage.files import write_atomically
from shapewise.universe import FROM_LINALG, PASSES

_SEPARATOR = "// -----"
_CODE_FORMATS = ("llvm", "asm")


class _StockTool(xDSLOptMain):
    """What xdsl-opt has registered, without its reading of the command line."""

    version_format = f"shapewise {version('shapewise')}, on xdsl {{xdsl_version}}"

    def __init__(self) -> None:
        self.available_frontends, self.available_passes, self.available_targets = {}, {}, {}
        self.ctx = Context()
        self.register_all_dialects()
        self.register_all_frontends()
        self.register_all_passes()
        self.register_all_targets()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _StockTool().register_all_arguments(parser)
    subjects.add_arguments(parser)
    add = parser.add_argument_group("as mlir-opt spells them").add_argument
    add("--pass-pipeline", type=_flattened, metavar="builtin.module(...)", help="in place of -p")
    add("--mlir-print-ir-after-all", action="store_true", help="on standard error")
    add("--mlir-print-op-generic", dest="print_op_generic", action="store_true")
    add("--mlir-print-debuginfo", dest="print_debuginfo", action="store_true")
    add("--mlir-timing", dest="time_passes", action="store_true")
    # Each spelling is a flag of its own, since one with an optional value would swallow the file's name.
    add("--verify-each", "--verify-each=true", "--verify-each=1", action="store_true", default=True)
    add("--verify-each=false", "--verify-each=0", dest="verify_each", action="store_false")
    parser.add_argument(
        "--verify-diagnostics", action="store_true", help="require just the errors that comments expect"
    )
    parser.add_argument(
        "-t",
        "--target",
        dest="targets",
        action="append",
        default=[],
        metavar="TARGET",
        help=f"what to print: mlir, llvm or asm; given again, the CPU: {', '.join(TARGET_NAMES)}",
    )


def _flattened(text: str) -> str:
    """`builtin.module(a, func.func(b))` as `a, b`. A pass of xDSL's finds the functions itself."""
    if not re.fullmatch(r"(?s)\s*(builtin\.module|any)\s*\(.*\)\s*", text) or text.count("(") != text.count(
        ")"
    ):
        raise argparse.ArgumentTypeError(f"expected builtin.module(PASS,PASS), not {text!r}")
    nesting = r"\b(?:builtin\.module|func\.func|any)\s*\(|[)\s]"
    return re.sub(rf"(\{{[^}}]*\}})|{nesting}", lambda match: match[1] or "", text)


def run(args: argparse.Namespace) -> int:
    tool = _StockTool()
    tool.args, tool.ctx.allow_unregistered = args, args.allow_unregistered_dialect
    _sort_targets(tool)
    if args.pass_pipeline is not None and args.passes:
        raise argparse.ArgumentError(None, "give the passes by -p or by --pass-pipeline, not by both")
    args.passes = args.passes or [args.pass_pipeline]
    passes = chosen_passes(args)
    if args.input_file in (None, "-") and sys.stdin.isatty():
        print("reading IR from the terminal; end it with Ctrl-D", file=sys.stderr)
    try:
        outputs = [_process(tool, text, name, passes) for text, name in _texts(args)]
    except ShapewiseError as error:
        if isinstance(error.__cause__, ShrinkException):
            return int(not args.shrink)
        raise
    output = f"{_SEPARATOR}\n".join(outputs)
    if args.output_file in (None, "-"):
        sys.stdout.write(output)
    else:
        write_atomically(Path(args.output_file), output)
    return int(args.shrink)


def _texts(args: argparse.Namespace) -> Iterator[tuple[str, str]]:
    """Each piece of IR, with its name. IR that is given no sizes may be any that xdsl-opt reads."""
    word = args.input_file or "-"
    if kind_of(word) != "ir" or args.shape or args.input or args.inputs:
        for subject in subjects.read(args, [word]):
            yield located_text(Compiled(replace(subject, passes=()), "default").annotated()), subject.name
        return
    (text, name), line = load_text(path_or_stdin(word)), 0
    for chunk in text.split(_SEPARATOR) if args.split_input_file else [text]:
        yield "\n" * line + chunk, name
        line += chunk.count("\n")


def _sort_targets(tool: _StockTool) -> None:
    """xdsl-opt's `--target` is the output format; a compiler's is the CPU. No name is both."""
    args, formats = tool.args, {*tool.available_targets, *_CODE_FORMATS}
    args.target, args.cpu = "mlir", None
    for name in args.targets:
        if name in TARGET_NAMES:
            args.cpu = name
        elif name.partition("{")[0] in formats:
            args.target = name
        else:
            raise argparse.ArgumentError(None, unknown_name("target", name, [*formats, *TARGET_NAMES]))
    if args.frontend and args.frontend.partition("{")[0] not in tool.available_frontends:
        raise argparse.ArgumentError(None, unknown_name("frontend", args.frontend, tool.available_frontends))


def _process(tool: _StockTool, text: str, name: str, passes: list[ModulePass]) -> str:
    args = tool.args
    failure = None
    # IR that has nothing to do with shapewise is held only to xdsl-opt's rules.
    ours = "|".join(map(re.escape, ["sw.", *OWN_OPS]))
    uses_sw = bool(re.search(rf"^(?:[^/\n]|/(?!/))*?\b({ours})", text, re.MULTILINE))
    is_program = any(_wants_program(p) for p in passes[:1]) or (
        uses_sw and not args.allow_unregistered_dialect
    )
    is_parsed = False
    try:
        if args.frontend in (None, "mlir"):
            names = uses_sw or any(p.name in PASSES for p in passes)
            # xDSL's own linalg reads less of what MLIR prints.
            context = (
                new_context() if "linalg." in text and any(p.name in PASSES for p in passes[:1]) else tool.ctx
            )
            module = parse_module(
                context, text, name, implicit_module=not args.no_implicit_module, record_names=names
            )
        else:
            with blaming(f"frontend {args.frontend}", location=name):
                module = tool.parse_chunk(BytesIO(text.encode()), args.frontend) or ModuleOp([])
        is_parsed = True
        _verify(args, module, is_program)
        if args.cpu:
            _set_cpu(module, args.cpu)
        _apply(tool, module, passes)
        output = _render(tool, module)
    except ShapewiseError as error:
        output = describe(error) + "\n"
        if args.parsing_diagnostics and not is_parsed and not expectations(text):
            return output
        if not args.verify_diagnostics:
            raise
        failure = error
    if args.verify_diagnostics:
        verify_diagnostics(text, name, failure)
    return output


def _wants_program(stage: ModulePass) -> bool:
    return stage.name in PASSES and stage.name != FROM_LINALG


def _verify(args: argparse.Namespace, module: ModuleOp, is_program: bool) -> None:
    if not args.disable_verify:
        (verify_program if is_program else verify_ops)(module)


def _set_cpu(module: ModuleOp, cpu: str) -> None:
    target = find_target(cpu)
    if TARGET_ATTRIBUTE in module.attributes and (planned := target_of(module).name) != target.name:
        raise ShapewiseError(f"this IR was planned for {planned}, not for {target.name}", location_of(module))
    record_target(module, target)


def _apply(tool: _StockTool, module: ModuleOp, passes: list[ModulePass]) -> None:
    args = tool.args
    for stage, following in zip(passes, [*passes[1:], None]):
        start = time.perf_counter()
        for step in steps_of(stage, tool.ctx, module):
            seconds = time.perf_counter() - start
            with after_pass(step):
                if args.verify_each:
                    _verify(args, module, _wants_program(following) if following else stage.name in PASSES)
            if args.time_passes:
                print(f"Pass {step.name} took {seconds:.4f} seconds", file=sys.stderr)
            if args.mlir_print_ir_after_all:
                print(f"// -----// IR Dump After {step.name} //----- //", file=sys.stderr)
                print(_printed(args, module), file=sys.stderr)
            start = time.perf_counter()
        if following and args.print_between_passes:
            print(f"IR after {stage.name}:\n{print_module(module)}")


def _printed(args: argparse.Namespace, module: ModuleOp) -> str:
    return print_module(
        module,
        highlight=args.syntax_highlight,
        print_generic_format=args.print_op_generic,
        print_properties_as_attributes=args.print_no_properties,
        print_debuginfo=args.print_debuginfo,
    )


def _render(tool: _StockTool, module: ModuleOp) -> str:
    args = tool.args
    if args.target == "mlir":
        return _printed(args, module)
    ours = any(LOOPS in op.attributes or op.name.startswith("sw.") for op in module.walk())
    if args.target in _CODE_FORMATS and (ours or args.target not in tool.available_targets):
        from shapewise.runtime import codegen

        for function in tensor_functions(module):
            raise error_at(function, f"-t {args.target} needs IR that is lowered; add -p sw-pipeline")
        return (codegen.llvm_text if args.target == "llvm" else codegen.assembly_text)(
            module, target_of(module)
        )
    with blaming(f"target {args.target}", location=location_of(module)):
        return tool.output_resulting_program(module)
