"""The `shapewise` command: picks a subcommand, and turns whatever goes wrong into one line."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from shapewise.cli.outputs import refuse_overwriting
from shapewise.dialects.errors import ShapewiseError, printable, unknown_name

# Each module has `add_arguments(parser)` and `run(args) -> int`. Only the one in use is imported.
COMMANDS = {
    "opt": ("opt", "apply passes to IR and print it, as xdsl-opt does"),
    "run": ("run", "compile a program and run it"),
    "explain": ("explain", "show what was decided for each op, and why"),
    "sweep": ("sweep", "time the candidate plans over a range of shapes"),
    "bench": ("bench", "compare policies on a whole program or model"),
    "tune": ("tune", "save the fastest plans as a policy"),
    "report": ("report", "draw each policy's kernels, with what each decision is worth, as a page"),
    "calibrate": ("calibrate", "measure this machine for the cost model"),
    "generate": ("generate", "stream a language model's answer to a prompt"),
    "import": ("import_model", "write an ONNX model's attention and matmuls, or a decoder layer, as IR"),
    "export": ("export", "write a program as an object file and a header for C"),
}
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, 1 for bad input or a failed check, 2 for bad usage."""
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
            sys.stdout.flush()
            return status
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return _INTERRUPTED
        except BrokenPipeError:
            # Python flushes again at exit, and would complain a second time.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE
        except Exception as error:
            if os.environ.get("SHAPEWISE_TRACEBACK"):
                raise
            print(describe(error), file=sys.stderr)
            return 1


def opt_main() -> int:
    return main(["opt", *sys.argv[1:]])


def describe(error: Exception) -> str:
    match error:
        case ShapewiseError():
            line = str(error) if error.location else f"error: {error.message}"
        case MemoryError():
            line = f"error: out of memory. {error}".rstrip()
        case OSError() | ModuleNotFoundError():
            line = f"error: {error}"
        case _:
            line = f"error: internal error, a bug in shapewise: {type(error).__name__}: {error} "
            line += "(SHAPEWISE_TRACEBACK=1 shows where)"
    return printable(line)


def _show_warning(message: Warning | str, *details: Any, **more: Any) -> None:
    print(printable(f"{getattr(message, 'label', 'warning')}: {message}"), file=sys.stderr)


class _SuggestingParser(argparse.ArgumentParser):
    """Suggests the right name for a misspelt option or choice."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, extras = self.parse_known_args(args, namespace)
        for extra in extras:
            if extra.startswith("-"):
                self.error(unknown_name("option", extra.partition("=")[0], self._option_string_actions))
        if extras:
            self.error(f"unexpected argument {extras[0]!r}")
        return parsed

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise argparse.ArgumentError(action, unknown_name(action.dest, value, map(str, action.choices)))


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in COMMANDS:
        return _without_command(argv)
    from shapewise.machine.memory import collecting_seldom  # late, since it brings NumPy

    with collecting_seldom():
        return _run_command(argv)


def _run_command(argv: list[str]) -> int:
    module, summary = COMMANDS[argv[0]]
    command = import_module(f"shapewise.cli.{module}")
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = _SuggestingParser(f"shapewise {argv[0]}", description=description, conflict_handler="resolve")
    command.add_arguments(parser)
    try:
        refuse_overwriting(args := parser.parse_args(argv[1:], argparse.Namespace(command_line=argv)))
        return command.run(args)
    except argparse.ArgumentError as error:
        parser.error(str(error))


def _without_command(argv: list[str]) -> int:
    from importlib.metadata import version

    parser = _SuggestingParser(
        "shapewise",
        usage="shapewise [-h] [--version] COMMAND ...",
        description="A small compiler for attention and quantized matmul on CPUs.",
        epilog="commands:\n" + "".join(f"  {name:11}{summary}\n" for name, (_, summary) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"shapewise {version('shapewise')}")
    parser.add_argument("command", nargs="?", choices=COMMANDS, help=argparse.SUPPRESS)
    parser.parse_args(argv[:1])
    parser.print_help(sys.stderr)
    return 2
