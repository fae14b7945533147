"""Reading the list of passes that `-p` gives."""

import dataclasses
import re
from collections.abc import Callable, Mapping

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import ArgSpec, parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from shapewise.dialects.errors import ShapewiseError, unknown_name

Passes = Mapping[str, Callable[[], type[ModulePass]]]


def parse_passes(text: str, available: Passes) -> list[ModulePass]:
    # xDSL wants quotes around a path or a name like x86-64, and no space after a comma.
    text = re.sub(r'\b(policy|target)=([^\s"{}=]+)(?=[\s}])', r'\1="\2"', text.strip())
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
        return pass_type.from_spec(spec)
    except ValueError as error:
        raise ShapewiseError(f"{spec}: {error}") from None
