"""`shapewise generate`: stream a language model's answer to a prompt."""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack

from shapewise.cli import options
from shapewise.dialects.errors import ShapewiseError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name, a folder or a GGUF file")
    parser.add_argument("prompt", metavar="PROMPT")
    options.add_weights(parser)
    parser.add_argument(
        "--max-tokens", type=options.integer_in(1, 2**31), default=256, metavar="N", help="default: 256"
    )
    parser.add_argument("--temperature", type=float, default=0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--top-p", type=float, default=1, metavar="P", help="sample from this share")
    parser.add_argument("--seed", type=options.integer_in(0, 2**64 - 1), metavar="N", help="of the sample")
    parser.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    parser.add_argument(
        "--context", type=options.integer_in(1, 2**24), metavar="N", help="default: the model's own"
    )
    options.add_policy(parser)
    options.add_threads(parser)


def run(args: argparse.Namespace) -> int:
    try:
        from shapewise.models import load
    except ModuleNotFoundError as error:
        raise ShapewiseError(str(error)) from None
    if not args.prompt:
        raise ShapewiseError("the prompt is empty")

    started = time.perf_counter()
    with ExitStack() as waiting:
        show = _status(waiting)
        show(f"loading {args.model}")
        model = load(
            args.model,
            args.weights,
            context=args.context,
            policy=args.policy,
            threads=args.threads,
            progress=lambda done, total: show("packing the weights", f": layer {done + 1} of {total}"),
        )
        prompt = model.tokenizer.encode(args.prompt, chat=not args.raw)
        tokens = model.generate(
            prompt, args.max_tokens, temperature=args.temperature, top_p=args.top_p, seed=args.seed
        )
        show(f"compiling, and reading {len(prompt):,} tokens")
        marks = [time.perf_counter()]
        new = (token for token in _marking(tokens, marks, waiting) if token not in model.config.end_ids)
        try:
            for piece in model.tokenizer.decode(new, after=prompt):
                print(piece, end="", flush=True)
        finally:
            if marks[1:]:
                print(flush=True)
    print(_speeds(started, marks, len(prompt)), file=sys.stderr)
    return 0


def _status(waiting: ExitStack) -> Callable[..., None]:
    """A spinner on a terminal, until `waiting` closes. Elsewhere, a line for each stage."""
    if not sys.stderr.isatty():
        stages: set[str] = set()

        def line(stage: str, detail: str = "") -> None:
            if stage not in stages:
                stages.add(stage)
                print(stage, file=sys.stderr, flush=True)

        return line
    from rich.console import Console
    from rich.text import Text

    spinner = waiting.enter_context(Console(stderr=True).status(""))
    return lambda stage, detail="": spinner.update(Text(stage + detail))


def _marking(tokens: Iterable[int], marks: list[float], waiting: ExitStack) -> Iterator[int]:
    for token in tokens:
        marks.append(time.perf_counter())
        waiting.close()
        yield token


def _speeds(started: float, marks: list[float], prompt: int) -> str:
    loaded, first, *later = marks
    text = f"loaded in {loaded - started:.1f} s; {prompt:,} prompt tokens in {first - loaded:.1f} s"
    text += f", compiling included; {len(later) + 1:,} new tokens"
    # The second token waits for the decoding step to compile.
    return f"{text}, {(len(later) - 1) / (later[-1] - later[0]):.1f} tokens/s" if later[1:] else text
