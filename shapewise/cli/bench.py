"""`shapewise bench`"""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from shapewise.cli import options, passes
from shapewise.dialects.elements import Array
from shapewise.dialects.errors import ShapewiseError
from shapewise.lab import bench, report
from shapewise.lab.bench import Measure
from shapewise.lab.cases import file_cases
from shapewise.lab.units import duration
from shapewise.machine.host import host_cpu_name, usable_threads
from shapewise.passes.planning.policies import load_policy
from shapewise.passes.planning.policy import Policy
from shapewise.storage.arrays import load_arrays


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="FILE_OR_MODEL",
        help="a .mlir or .onnx file; or a language model: a Hugging Face name, a folder or a GGUF file",
    )
    add("--policy", action="append", metavar="P", help="repeat it to compare each with the first")
    options.add_threads(parser)
    add("--seconds", type=options.seconds, default=3.0, metavar="S", help="how long to time (default: 3)")
    add("--json", action="store_true", help="print JSON")
    options.add_shapes(parser)
    add("--inputs", metavar="PATH", help="arguments by name from a .npz or .safetensors file")
    passes.add_arguments(parser)
    options.add_weights(parser)
    tokens = options.integer_in(1, 2**24)
    add("--prompt-tokens", type=tokens, default=128, metavar="N", help="for a language model (default: 128)")
    add("--new-tokens", type=tokens, default=32, metavar="N", help="for a language model (default: 32)")


def run(args: argparse.Namespace) -> int:
    specs = options.policies_by_name(args.policy) if args.policy else {load_policy(None).name: None}
    policies = {name: load_policy(spec, args.threads) for name, spec in specs.items()}
    path = Path(args.source)
    is_model = path.suffix.lower() == ".gguf" or not (
        path.is_file() or path.suffix.lower() in (".mlir", ".onnx")
    )
    is_onnx = path.suffix.lower() == ".onnx"
    if (is_model or is_onnx) and (args.passes or args.load):
        raise argparse.ArgumentError(None, "-p and --load are for IR; `shapewise import` writes a model's")
    if is_model and (args.shapes or args.inputs):
        raise argparse.ArgumentError(None, "a language model takes --prompt-tokens, not --shape or --inputs")
    try:
        subject, measures = (_model if is_model else _onnx if is_onnx else _program)(args, policies)
    except ModuleNotFoundError as error:
        raise ShapewiseError(str(error)) from None
    threads = usable_threads(args.threads)
    if args.json:
        results = [
            {"policy": policy, "measure": measure.name, **measure.summary(policy)}
            for measure in measures
            for policy in policies
        ]
        facts = {"source": args.source, "inputs": subject, "cpu": host_cpu_name(), "threads": threads}
        print(json.dumps(facts | {"results": results}, indent=1))
    else:
        print(f"{args.source}: {subject}; {threads} thread{'s' * (threads > 1)}\n")
        _print_table(measures, list(policies))
    return 0


def _status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _sizes(inputs: Mapping[str, Array]) -> str:
    shown = [f"{name} {'x'.join(map(str, array.shape))}" for name, array in inputs.items() if array.ndim]
    return ", ".join(shown[:4] + ["..."] * (len(shown) > 4))


def _program(args: argparse.Namespace, policies: Mapping[str, Policy]) -> tuple[str, list[Measure]]:
    stages = passes.chosen_passes(args)
    (case,) = file_cases([Path(args.source)], [args.shapes])
    case = replace(case, given=Path(args.inputs)) if args.inputs else case
    inputs, calls = case.inputs(), {}
    for name, policy in policies.items():
        module = passes.transformed(case.module, stages, policy=policy, threads=args.threads)
        calls[name] = bench.program_call(replace(case, module=module), inputs, policy, args.threads)
    return _sizes(inputs), bench.time_calls(calls, args.seconds)


def _onnx(args: argparse.Namespace, policies: Mapping[str, Policy]) -> tuple[str, list[Measure]]:
    given = load_arrays(args.inputs) if args.inputs else {}
    calls, inputs = bench.onnx_calls(Path(args.source), given, args.shapes, policies, args.threads)
    _status("compiling, and then timing")
    return _sizes(inputs), bench.time_calls(calls, args.seconds)


def _model(args: argparse.Namespace, policies: Mapping[str, Policy]) -> tuple[str, list[Measure]]:
    from shapewise.models import load

    _status(f"loading {args.source}")
    context = args.prompt_tokens + args.new_tokens + 1
    model = load(args.source, args.weights, context=context, threads=args.threads)
    models = {name: model.with_policy(policy) for name, policy in policies.items()}
    measures = bench.time_models(models, args.prompt_tokens, args.new_tokens, args.seconds, _status)
    sizes = f"{args.prompt_tokens:,} prompt tokens, {args.new_tokens:,} new ones"
    return f"{model.nbytes / 1e6:,.0f} MB of weights, {sizes}", measures


def _print_table(measures: Sequence[Measure], policies: Sequence[str]) -> None:
    headers = [
        h for m in measures for h in (f"{m.name} tokens/s" if m.tokens else "time", "spread", "speedup")
    ]
    table = report.new_table("policy", *headers, words=(0,))
    for policy in policies:
        cells = []
        for measure in measures:
            found = measure.summary(policy)
            speedup = "{:.2f} ({:.2f} to {:.2f})".format(found["speedup"], *found["speedup_quartiles"])
            speed = f"{found['tokens_per_second']:,.1f}" if measure.tokens else duration(found["seconds"])
            cells += [speed, f"{found['spread']:.0%}", "" if policy == policies[0] else speedup]
        table.add_row(policy, *cells)
    console = report.plain_console()
    console.print(table)
    legend = f"Medians of {found['rounds']:,} interleaved rounds; the spread covers their middle half."
    console.print(
        f"\n{legend}\nspeedup: over {policies[0]}, round by round, with its quartiles.", style="dim"
    )
