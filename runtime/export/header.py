"""The header of an export. What comes from the user's IR enters it only as escaped names and strings."""

from shapewise.dialects.elements import F32, F64, Element, stored_as
from shapewise.dialects.sizes import UNKNOWN
from shapewise.runtime.export.interface import CODES, Interface, Parameter, dynamic_axes, escaped

_HEADER = """\
/* Written by shapewise export, for target {target.name}: the CPU must have {features}.
   Link with: cc main.c {name}.o -lpthread -lm */
#ifndef SHAPEWISE_{name}_H
#define SHAPEWISE_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

enum {{
{codes}
}};

/* Arrays are dense and row-major, and one that is written may overlap no other.
   It uses at most `threads` threads, or all {threads} that were planned if that is 0.
   Returns 0, or a code from above. */
int {name}(
{parameters});
{shapes}
static inline const char *{name}_error(int code) {{
    switch (code) {{
{messages}
    default: return "unknown code";
    }}
}}

#ifdef __cplusplus
}}
#endif

#endif
"""
_SHAPES = """
/* Checks the sizes, and gives the whole shape of each result that depends on them. */
int {name}_shapes(
{parameters});
"""


def _c_type(element: Element) -> str:
    """Narrow floats are passed as their bits."""
    stored = stored_as(element)
    return {F32: "float", F64: "double"}.get(stored, f"{'u' * (stored.kind != 'signed')}int{stored.bits}_t")


def _c_string(text: str) -> str:
    """A question mark could start a trigraph."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in data) + '"'


def _pointer(parameter: Parameter, name: str) -> str:
    sizes = "".join(f"{'?' if size is UNKNOWN else size} x " for size in parameter.shape)
    qualifier = "" if parameter.is_written else "const "
    return f"{qualifier}{_c_type(parameter.element)} *{name} /* {sizes}{parameter.element} */"


def _listed(parameters: list[str]) -> str:
    return ",\n".join(f"    {parameter}" for parameter in parameters)


def header_text(interface: Interface) -> str:
    name, results = interface.name, interface.results()
    taken = {"threads", *(result.name + suffix for result in results for suffix in ("", "_shape"))}
    parameters, sizes = [], []
    for parameter in interface.inputs().values():
        own = escaped(parameter.name, taken)
        own_sizes = [f"int64_t {escaped(f'{own}_size{axis}', taken)}" for axis in dynamic_axes(parameter)]
        parameters += [_pointer(parameter, own), *own_sizes]
        sizes += own_sizes
    parameters += [*(_pointer(result, result.name) for result in results), "int threads"]
    shapes = [f"int64_t result{n}_shape[{len(results[n].shape)}]" for n in interface.dynamic_results()]

    messages = CODES | {
        f"CHECK_{number}": f"{location}: " * bool(location) + message.replace("{}", "_")
        for number, (message, location) in enumerate(interface.manifest.checks, 1)
    }
    return _HEADER.format(
        name=name,
        target=interface.target,
        features=", ".join(interface.target.features),
        threads=interface.manifest.threads,
        codes=_listed([f"{name}_{code} = {number}" for number, code in enumerate(messages)]),
        parameters=_listed(parameters),
        shapes=_SHAPES.format(name=name, parameters=_listed(sizes + shapes)) if shapes else "",
        messages="\n".join(f"    case {name}_{code}: return {_c_string(m)};" for code, m in messages.items()),
    )
