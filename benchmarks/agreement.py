"""How many kernels XLA and Inductor make of each example, and how many the policies that model them make.

It times nothing. It needs jax and torch, and prints Markdown.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import jax
import torch
import torch._inductor.config
import torch._inductor.exc
from engines import EXAMPLES
from functions import FUNCTIONS, LITERATURE, Work
from xdsl.context import Context

import shapewise as sw
from shapewise.mlir import read_module
from shapewise.passes.canonicalize import CanonicalizeTensorsPass
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import FuseKernelsPass, Partition
from shapewise.passes.plan import PlanPass


def xla_kernels(work: Work) -> int:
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


COMPILERS: dict[str, Callable[[Work], int]] = {"xla": xla_kernels, "inductor": inductor_kernels}


def main() -> None:
    print("| Function | XLA | xla.py | Inductor | inductor.py |\n|---|--:|--:|--:|--:|")
    pairs: dict[str, list[tuple[int, int]]] = {name: [] for name in COMPILERS}
    for work in (*FUNCTIONS, *LITERATURE):
        for name, count in COMPILERS.items():
            pairs[name].append((count(work), policy_kernels(work, name)))
        cells = " | ".join(str(count) for found in pairs.values() for count in found[-1])
        print(f"| `{work.name}` | {cells} |", flush=True)
    for name, found in pairs.items():
        same, near = (sum(abs(theirs - ours) <= most for theirs, ours in found) for most in (0, 1))
        print(f"\n{name}.py makes as many kernels on {same} of {len(found)}, and is within one on {near}")


if __name__ == "__main__":
    main()
