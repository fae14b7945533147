"""The flags `--load` and `-p`: finding passes, reading a list of them, and applying it."""

import argparse
import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping, Sequence

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from shapewise.dialects.base import OWN_OPS
from shapewise.dialects.errors import ShapewiseError, unknown_name
from shapewise.dialects.panels import OWN_FORMATS
from shapewise.lab.subjects import LOADED, run_file
from shapewise.passes.planning.policies import load_policy
from shapewise.universe import PASSES, UNIVERSE

Passes = Mapping[str, Callable[[], type[ModulePass]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p",
        "--passes",
        action="append",
        default=[],
        help=f"passes to apply first, separated by commas: {', '.join(PASSES)}, a loaded one, or xdsl-opt's",
    )
    parser.add_argument(
        "--load",
        action="append",
        default=[],
        metavar="FILE.py",
        help="register each ModulePass, op and weight format that it defines",
    )


def chosen_passes(args: argparse.Namespace) -> list[ModulePass]:
    """The passes that `-p` lists, with a pipeline as its stages."""
    loaded = _load(args.load)
    if not (text := ",".join(filter(None, args.passes))):
        return []
    from xdsl.universe import Universe

    passes = _parse(text, {**Universe.get_multiverse().all_passes, **UNIVERSE.all_passes, **loaded})
    return [stage for p in passes for stage in (p.stages() if hasattr(p, "stages") else [p])]


def _load(files: Sequence[str]) -> Passes:
    found: dict[str, type[ModulePass]] = {}
    for file in dict.fromkeys(files):
        defined = [value for value in run_file(file).values() if isinstance(value, type)]
        classes = [c for c in defined if issubclass(c, ModulePass)]
        own = [c for c in dict.fromkeys(classes) if c.__module__ == LOADED and not inspect.isabstract(c)]
        own = [c for c in own if isinstance(getattr(c, "name", None), str)]
        if not own and not any(c.__name__ in OWN_FORMATS or c in OWN_OPS.values() for c in defined):
            raise ShapewiseError(
                f"{file} defines no subclass of xDSL's ModulePass with a name and apply(), "
                "and no class under @register_op or @register_format"
            )
        for pass_type in own:
            if pass_type.name in PASSES or found.setdefault(pass_type.name, pass_type) is not pass_type:
                raise ShapewiseError(f"{file}: another pass is already called {pass_type.name!r}")
    return {name: (lambda known=known: known) for name, known in found.items()}


def _parse(text: str, available: Passes) -> list[ModulePass]:
    # xDSL wants quotes around a path or a name like x86-64, and no space after a comma.
    text = re.sub(r'\b(policy|target|through)=([^\s"{}=]+)(?=[\s}])', r'\1="\2"', text.strip())
    text = re.sub(r'("[^"]*")|,\s+', lambda match: match[1] or ",", text)
    try:
        return [_build(spec, available) for spec in parse_pipeline(text)]
    except ArgSpecParseError as error:
        reason = str(error).strip().splitlines()[-1].strip()
        raise ShapewiseError(
            f"cannot read the passes {text!r}: {reason}; write PASS{{a=1 b=2}},PASS"
        ) from None


def _build(spec: ArgSpec, available: Passes) -> ModulePass:
    if spec.name not in available:
        raise ShapewiseError(unknown_name("pass", spec.name, available))
    pass_type = available[spec.name]()
    known = [field.name for field in dataclasses.fields(pass_type) if field.init]
    for name in spec.parameters:
        if name.replace("-", "_") not in known:
            raise ShapewiseError(f"{spec.name}: {unknown_name('option', name, known)}")
    try:
        stage = pass_type.from_spec(spec)
    except ValueError as error:
        raise ShapewiseError(f"{spec}: {error}") from None
    if spec.name in PASSES and (file := getattr(stage, "policy", None) or "").lower().endswith(".py"):
        # It runs once, and before the IR is read, since it may define ops.
        return dataclasses.replace(stage, policy=load_policy(file))  # type: ignore[call-arg]
    return stage
