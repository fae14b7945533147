"""Whether decoding stalls under torch.compile, as the cache of keys grows through new buckets of sizes.

    python benchmarks/decoding.py [--threads N] [--tokens N] [--width N] [--cache FOLDER]

A 2-layer GPT-2 with random weights generates in two new processes. The first fills the compile cache.
Needs the extra `bench`. It exits with status 1 if a step of the second takes too long.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

MOST_MEDIANS = 10
PROMPT_TOKENS = 4


def steps(args: argparse.Namespace) -> list[float]:
    """The seconds of each decoding step in which Dynamo compiled nothing."""
    import torch
    import transformers
    from torch._dynamo.utils import counters

    torch.manual_seed(0)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    config = transformers.GPT2Config(n_layer=2, n_embd=args.width, n_head=args.width // 64)
    model = transformers.GPT2LMHeadModel(config).eval()
    compiled = torch.compile(model, backend="shapewise")
    ids, cache, times = torch.randint(config.vocab_size, (1, PROMPT_TOKENS)), None, []
    with torch.no_grad():
        for _ in range(args.tokens):
            graphs, start = counters["stats"]["unique_graphs"], time.perf_counter()
            output = compiled(input_ids=ids, past_key_values=cache, use_cache=True)
            if counters["stats"]["unique_graphs"] == graphs:
                times.append(time.perf_counter() - start)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--width", type=int, default=768, help="a multiple of 64 (default: GPT-2's own)")
    parser.add_argument("--cache", metavar="FOLDER", help="run once, with this compile cache as it stands")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:
        os.environ["SHAPEWISE_CACHE_DIR"] = args.cache or empty
        for name in [args.cache] if args.cache else ["empty", "warm"]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                times = pool.submit(steps, args).result()
            worst = max(times) / statistics.median(times)
            print(f"{name}: the slowest step is {worst:.1f} medians. Steps in ms:")
            print(" ", *(f"{seconds * 1e3:.1f}" for seconds in times))
    return int(worst > MOST_MEDIANS)


if __name__ == "__main__":
    sys.exit(main())
