"""`shapewise generate`: stream a language model's answer to a prompt, or hold a conversation with it."""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import chain

from shapewise.cli import options
from shapewise.dialects.errors import ShapewiseError, printable
from shapewise.lab.terminal import progress, say, status
from shapewise.models import Model, load
from shapewise.models.sampling import Sampling


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name, a folder or a GGUF file")
    # With nargs="?", argparse would not find a prompt that follows an option.
    add("prompt", metavar="[PROMPT]", help="without one, each line of input is a turn").required = False
    add("--system", metavar="TEXT", help="a system message")
    add("--raw", action="store_true", help="continue the text, without the chat template")
    options.add_weights(parser)
    add("--max-tokens", type=options.integer_in(1, 2**31), default=256, metavar="N", help="default: 256")
    add("--temperature", type=float, default=0, metavar="T", help="default: 0, greedy")
    add("--top-k", type=int, metavar="K", help="sample from so many of the likeliest tokens")
    add("--top-p", type=float, default=1, metavar="P", help="sample from this share")
    add("--min-p", type=float, default=0, metavar="P", help="the least odds, as a share of the best token's")
    add("--repetition-penalty", type=float, default=1, metavar="R", help="default: 1, none")
    add("--seed", type=options.integer_in(0, 2**64 - 1), metavar="N", help="of the sample")
    add("--context", type=options.integer_in(1, 2**24), metavar="N", help="default: the model's own")
    options.add_policy(parser)
    options.add_threads(parser)


def run(args: argparse.Namespace) -> int:
    if args.prompt == "":
        raise ShapewiseError("the prompt is empty")
    if args.raw and (args.prompt is None or args.system is not None):
        raise argparse.ArgumentError(None, "--raw needs a prompt, and takes no --system")
    sampling = Sampling(**{field.name: getattr(args, field.name) for field in fields(Sampling)})
    model = _loaded(args)
    messages = [] if args.system is None else [{"role": "system", "content": args.system}]
    if args.prompt is not None and not messages:
        _answer(model, model.tokenizer.encode(args.prompt, chat=not args.raw), args.max_tokens, sampling)
        return 0
    for turn in _turns() if args.prompt is None else [args.prompt]:
        messages.append({"role": "user", "content": turn})
        answer = _answer(model, model.tokenizer.encode(messages, chat=True), args.max_tokens, sampling)
        messages.append({"role": "assistant", "content": answer})
    return 0


def _loaded(args: argparse.Namespace) -> Model:
    def show(done: int, total: int) -> None:
        status(f"packing layer {done + 1} of {total}")

    started, given = (
        time.perf_counter(),
        {"context": args.context, "policy": args.policy, "threads": args.threads},
    )
    with progress():
        status(f"loading {args.model}", logged=True)
        model = load(args.model, args.weights, progress=show, **given)
    say(f"loaded in {time.perf_counter() - started:.1f} s", file=sys.stderr)
    return model


def _turns() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        say("Type a message and press Enter. Ctrl-D ends the conversation.", file=sys.stderr)
    while True:
        if is_typed:
            print("\n> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if turn := line.removeprefix("\ufeff").strip():
            yield turn


def _answer(model: Model, prompt: list[int], most: int, sampling: Sampling) -> str:
    tokens, marks, answer = model.generate(prompt, most, **asdict(sampling)), [time.perf_counter()], ""
    with progress():
        status(f"reading {len(prompt):,} tokens", logged=True)
        first = next(tokens)

    def timed() -> Iterator[int]:
        for token in chain([first], tokens):
            marks.append(time.perf_counter())
            if token not in model.config.end_ids:
                yield token

    try:
        for piece in model.tokenizer.decode(timed(), after=prompt):
            answer += piece
            shown = "".join(letter if letter in "\n\t" else printable(letter) for letter in piece)
            print(shown if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)
    say(_speeds(marks, len(prompt)), file=sys.stderr)
    return answer


def _speeds(marks: list[float], prompt: int) -> str:
    started, first, *later = marks
    text = f"{prompt:,} prompt tokens in {first - started:.1f} s, any compiling included"
    text += f"; {len(later) + 1:,} new tokens"
    # The second token waits for the decoding step to compile.
    return f"{text}, {(len(later) - 1) / (later[-1] - later[0]):.1f} tokens/s" if later[1:] else text
