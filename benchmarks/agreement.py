"""How many kernels each compiler makes of each example, and how many the policy that models it makes.

It times nothing, and prints Markdown. It needs torch, and jax, apache-tvm or tinygrad if asked about them.
"""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch._inductor.config
import torch._inductor.exc
import torch._numpy
from engines import EXAMPLES
from functions import FUNCTIONS, LITERATURE, Work
from xdsl.context import Context

import shapewise as sw
from shapewise.mlir import read_module
from shapewise.passes.canonicalize import CanonicalizeTensorsPass
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import FuseKernelsPass, Partition
from shapewise.passes.plan import PlanPass

_TOO_SLOW = {("tinygrad", "jacobi")}
"""It did not finish in minutes."""
_ONLY_VIEWS = re.compile(
    r"(fused|((cast|reshape|transpose|strided_slice|expand_dims|squeeze|broadcast_to|take)\d*)|_)+"
)


def xla_kernels(work: Work) -> int:
    import jax

    text = jax.jit(work.function(jax.numpy)).lower(*work.function().example).compile().as_text()
    return len(re.findall(r" (?:fusion|dot|reduce|sort|custom-call)\(", text[text.index("ENTRY") :]))


def inductor_kernels(work: Work) -> int:
    """Its loop nests and library calls, once its scheduler has fused."""
    counts, function = [], work.function()

    def count_and_stop(nodes: list[Any]) -> None:
        counts.append(len(nodes))
        raise RuntimeError("no code is needed")

    torch._dynamo.reset()
    compiled = torch.compile(lambda *given: function(*(t.numpy() for t in given)), fullgraph=True)
    settings = {"_post_fusion_custom_pass": count_and_stop, "cpp.simdlen": 1, "force_disable_caches": True}
    with torch._inductor.config.patch(settings), suppress(torch._inductor.exc.InductorError):
        compiled(*map(torch.from_numpy, function.example))
    return counts[0]


def tvm_kernels(work: Work) -> int:
    """Those that compute something. One that only moves values is a view here."""
    from tvm import relax
    from tvm.relax.frontend.torch import from_exported_program

    function = work.function(torch._numpy)

    class Wrapped(torch.nn.Module):
        def forward(self, *given: torch.Tensor) -> tuple[torch.Tensor, ...]:
            results = function(*map(torch._numpy.asarray, given))
            return tuple(result.tensor for result in (results if isinstance(results, tuple) else [results]))

    def maximum(node: Any, importer: Any) -> Any:
        return importer.block_builder.emit(relax.op.max(*importer.retrieve_args(node)))

    def ordered(node: Any, importer: Any) -> Any:
        values = importer.block_builder.emit(relax.op.sort(importer.retrieve_args(node)[0]))
        return relax.Tuple([values, values])

    exported = torch.export.export(Wrapped(), tuple(map(torch.from_numpy, function.example)))
    module = from_exported_program(
        exported, custom_convert_map={"amax.default": maximum, "sort.stable": ordered}
    )
    passes = relax.transform
    for stage in (passes.LegalizeOps, passes.AnnotateTIROpPattern, passes.FuseOps, passes.FuseTIR):
        module = stage()(module)
    calls = [binding.value for block in module["main"].body.blocks for binding in block.bindings]
    names = [
        call.args[0].name_hint
        for call in calls
        if isinstance(call, relax.Call) and call.op.name == "relax.call_tir"
    ]
    return sum(not _ONLY_VIEWS.fullmatch(name) for name in names)


def tinygrad_kernels(work: Work) -> int:
    os.environ["DEV"] = "NULL"  # it only schedules
    from tinygrad import Tensor

    def with_keepdims(name: str) -> Callable[..., Any]:
        method = getattr(Tensor, name)
        return lambda x, *axis, keepdims=False, **named: method(x, *axis, **{"keepdim": keepdims} | named)

    names = ("sqrt", "tanh", "exp", "log", "abs", "maximum", "where", "tril", "ones_like", "cumsum")
    numpy = SimpleNamespace(**{name: getattr(Tensor, name) for name in names}, inf=float("inf"))
    numpy.swapaxes, numpy.sort = Tensor.transpose, lambda x, axis: x.sort(axis)[0]
    function = work.function(numpy)
    with patch.multiple(
        Tensor, create=True, **{name: with_keepdims(name) for name in ("sum", "max", "mean")}
    ):
        results = function(*(Tensor.empty(*array.shape) for array in function.example))
    return len(Tensor.schedule_linear(*(results if isinstance(results, tuple) else [results])).src)


def policy_kernels(work: Work, name: str) -> int:
    """Nothing is raised to attention or a softmax, so the rule sees the ops that its compiler does."""
    function = work.function()
    module = read_module(sw.jit(function).ir(*function.example))
    with listening() as heard:
        for stage in (
            CanonicalizeTensorsPass(),
            PlanPass(),
            FuseKernelsPass(str(EXAMPLES / "policies" / f"{name}.py")),
        ):
            stage.apply(Context(), module)
    return len(heard.of(Partition)[0].graph.kernels)


COMPILERS: dict[str, Callable[[Work], int]] = {
    "xla": xla_kernels,
    "inductor": inductor_kernels,
    "tvm": tvm_kernels,
    "tinygrad": tinygrad_kernels,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("compilers", nargs="+", choices=COMPILERS)
    pairs: dict[str, list[tuple[int, int]]] = {name: [] for name in parser.parse_args().compilers}
    print(
        "| Function |",
        " | ".join(f"{name} | {name}.py" for name in pairs),
        f"|\n|---{'|--:|--:' * len(pairs)}|",
    )
    for work in (*FUNCTIONS, *LITERATURE):
        cells = []
        for name, found in pairs.items():
            if (name, work.name) in _TOO_SLOW:
                cells.append("- | -")
            else:
                found.append((COMPILERS[name](work), policy_kernels(work, name)))
                cells.append("{} | {}".format(*found[-1]))
        print(f"| `{work.name}` |", " | ".join(cells), "|", flush=True)
    for name, found in pairs.items():
        same, near = (sum(abs(theirs - ours) <= most for theirs, ours in found) for most in (0, 1))
        print(f"\n{name}.py makes as many kernels on {same} of {len(found)}, and is within one on {near}")


if __name__ == "__main__":
    main()
