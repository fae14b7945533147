"""What `accelerate` does to a language model: its perplexity, and the speed at which it generates.

    python benchmarks/models.py [--model NAME] [--weights f32 int8 int4] [--rounds N]

Needs the extra `torch`, and transformers. The text in models.txt was written for this benchmark by a model.
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shapewise.torch import accelerate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).with_name("models.txt").read_text(encoding="utf-8")
PROMPT_TOKENS, NEW_TOKENS = 128, 64
STOCK = "stock f32"
VARIANTS: dict[str, Any] = {"f32": None, "int8": "int8", "int4": "int4"}


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    with torch.inference_mode():
        return model(tokens, labels=tokens).loss.exp().item()


def seconds_to_generate(model: Any, prompt: torch.Tensor) -> float:
    start = time.perf_counter()
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
    )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL, help="a name on the Hugging Face Hub, or a folder")
    parser.add_argument("--weights", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--rounds", type=int, default=5, help="how often each variant generates")
    args = parser.parse_args()

    tokens = AutoTokenizer.from_pretrained(args.model)(TEXT, return_tensors="pt").input_ids
    prompt = tokens[:, :PROMPT_TOKENS]
    models = {
        name: AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        for name in (STOCK, *args.weights)
    }
    for name in args.weights:
        accelerate(models[name], VARIANTS[name])
    perplexities = {name: perplexity(model, tokens) for name, model in models.items()}

    # The variants take turns, so that a busy moment hits them alike. The first round only compiles.
    rounds = [
        {n: seconds_to_generate(model, prompt) for n, model in models.items()} for _ in range(args.rounds + 1)
    ][1:]

    print(f"{args.model}, {torch.get_num_threads()} threads; perplexity over {tokens.shape[1]} tokens")
    print(f"{NEW_TOKENS} new tokens after {PROMPT_TOKENS}, median of {args.rounds} rounds\n")
    print("| Weights | Perplexity | Change | Seconds | Speed-up | Range |\n|---|--:|--:|--:|--:|--:|")
    for name, value in perplexities.items():
        ratios = [times[STOCK] / times[name] for times in rounds]
        print(
            f"| {name} | {value:.2f} | {value / perplexities[STOCK] - 1:+.1%} "
            f"| {statistics.median(times[name] for times in rounds):.2f} "
            f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
        )


if __name__ == "__main__":
    main()
