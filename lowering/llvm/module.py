"""A lowered function as an LLVM module: `measure`, `run`, the routines, and each distinct kernel."""

from xdsl.dialects.func import FuncOp

from shapewise.dialects.errors import error_at
from shapewise.lowering.llvm.kernel import PARAMETERS
from shapewise.lowering.llvm.manifest import Manifest
from shapewise.lowering.llvm.measure import Measure
from shapewise.lowering.llvm.run import Run
from shapewise.lowering.llvm.shared import Shared
from shapewise.lowering.loops.ranges import unproved
from shapewise.machine.target import Target


def emit_module(function: FuncOp, target: Target, linkage: str = "") -> tuple[str, Manifest]:
    """The functions refer to the attributes #0, which are left for whoever compiles them to define."""
    for op, (low, high) in unproved(function):
        raise error_at(
            op, f"this i32 index may be anywhere in {low}..{high}; run sw-widen-indices before native code"
        )
    shared = Shared(function, target)
    measure, run = Measure(shared), Run(shared)
    measure.finish()
    shared.manifest.symbols = symbols = list(shared.kernels.values())
    addresses = ", ".join(f"ptr @{name}" for name in (*symbols, "measure"))
    entries = {
        "measure(ptr %frame, ptr %report)": measure,
        "run(ptr %frame, ptr %pointers, ptr %parallel)": run,
    }
    parts = [
        *shared.declarations,
        f"@addresses = {linkage} constant [{len(symbols) + 1} x ptr] [{addresses}]",
        *(
            f"define internal void @{name}({PARAMETERS}) #0 {{\n{body}\n  ret void\n}}"
            for body, name in shared.kernels.items()
        ),
        *(f"define {linkage} i64 @{head} #0 {{\n{w.body()}\n  ret i64 0\n}}" for head, w in entries.items()),
        *(routine.definition() for routine in run.routines.values()),
    ]
    return "\n\n".join(parts) + "\n", shared.manifest
