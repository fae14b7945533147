"""Generate text with a language model whose linear layers and attention run through shapewise.

    python examples/generate.py "Why is the sky blue?" --weights int8

Needs the extra `torch`, and transformers. The first run downloads the model (270 MB).
"""

import argparse
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from shapewise.torch import accelerate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name, or a folder"
    )
    parser.add_argument("--weights", choices=["int8", "int4", "f32"], default="int8")
    parser.add_argument("--tokens", type=int, default=64, help="the most tokens to generate")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(accelerate(model, weights=None if args.weights == "f32" else args.weights), file=sys.stderr)

    prompt = args.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False, streamer=streamer)


if __name__ == "__main__":
    main()
