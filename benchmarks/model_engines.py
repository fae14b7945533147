"""Each engine's way to run a language model. `weights` is a width, or the name of a random model."""

import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from model_files import RANDOM_MODELS, converted, random_gguf, small_folder, small_gguf
from race import BEST_SETTINGS, Worker

os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NNCF_CI": "1"}
os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

Tokens = list[int]
CONTEXT, LARGE_CONTEXT = 1024, 4352
PEER_SETTINGS = BEST_SETTINGS | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
"""NumPy puts our weights in huge pages. With this, glibc does so for whatever a peer allocates."""


class Runner(NamedTuple):
    generate: Callable[[Tokens, int], Iterable[int]]
    """Exactly so many greedy tokens, from an empty cache."""
    logits: Callable[[Tokens], Any]
    stored: int
    """Bytes of weights, with every copy of the tied embedding."""
    generate_batch: Callable[[list[Tokens], int], Iterable[Tokens]] | None = None
    """A token for each of some prompts of one length, at each step."""


def shapewise(weights: str, threads: int) -> Runner:
    from shapewise.models import load

    if weights in RANDOM_MODELS:
        model = load(random_gguf(weights), threads=threads, context=LARGE_CONTEXT)
    else:
        model = load(small_folder(), None if weights == "f32" else weights, threads=threads, context=CONTEXT)
    return Runner(
        partial(model.generate, stop_at_eos=False),
        model.logits,
        model.nbytes,
        partial(model.generate_batch, stop_at_eos=False),
    )


def torch(weights: str, threads: int, change: Callable[[Any], Any] = lambda model: None) -> Runner:
    import torch as pt
    from transformers import AutoModelForCausalLM

    pt.set_num_threads(threads)
    pt.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(small_folder(), dtype=pt.float32)
    model.generation_config.eos_token_id = None
    change(model)

    def generate(prompt: Tokens, count: int) -> Tokens:
        ids = pt.tensor([prompt])
        output = model.generate(ids, attention_mask=pt.ones_like(ids), do_sample=False, max_new_tokens=count)
        return output[0, len(prompt) :].tolist()

    packed = [layer.packed for layer in model.modules() if hasattr(layer, "packed")]
    stored = sum(array.nbytes for array in (*model.parameters(), *packed))
    return Runner(generate, lambda ids: model(pt.tensor([ids])).logits[0].numpy(), stored)


def accelerate(weights: str, threads: int) -> Runner:
    from shapewise.torch import accelerate

    return torch("f32", threads, lambda model: accelerate(model, None if weights == "f32" else weights))


def llamacpp(weights: str, threads: int) -> Runner:
    """Through the C API, with llama.cpp's own defaults rather than those of the Python class."""
    import llama_cpp as ll

    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    ll.llama_backend_init()
    kind = {"int8": "Q8_0", "int4": "Q4_0", "int4-km": "Q4_K_M"}.get(weights)
    path, length = (small_gguf(kind), CONTEXT) if kind else (random_gguf(weights), LARGE_CONTEXT)
    model = ll.llama_model_load_from_file(bytes(path), ll.llama_model_default_params())
    vocabulary, batch = (
        ll.llama_vocab_n_tokens(ll.llama_model_get_vocab(model)),
        ll.llama_batch_init(length, 0, 1),
    )

    @cache
    def context_for(sequences: int) -> Any:
        options = ll.llama_context_default_params()
        options.n_ctx = options.n_batch = length
        options.n_seq_max, options.n_threads, options.n_threads_batch = sequences, threads, threads
        return ll.llama_init_from_model(model, options)

    def feed(prompts: list[Tokens], past: int, rows: int = 1) -> Any:
        """The last `rows` logits of each."""
        context, count = context_for(len(prompts)), len(prompts[0])
        if not past:
            ll.llama_memory_clear(ll.llama_get_memory(context), False)
        batch.n_tokens = len(prompts) * count
        for at, (sequence, i) in enumerate(np.ndindex(len(prompts), count)):
            batch.token[at], batch.pos[at], batch.logits[at] = (
                prompts[sequence][i],
                past + i,
                i >= count - rows,
            )
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
        if ll.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(ll.llama_get_logits(context), (len(prompts) * rows, vocabulary))

    def generate_batch(prompts: list[Tokens], count: int) -> Iterator[Tokens]:
        past = 0
        for _ in range(count):
            yield (tokens := feed(prompts, past).argmax(1).tolist())
            prompts, past = [[token] for token in tokens], past + len(prompts[0])

    def generate(prompt: Tokens, count: int) -> Iterator[int]:
        return (token for (token,) in generate_batch([prompt], count))

    return Runner(generate, lambda ids: feed([ids], 0, len(ids)).copy(), path.stat().st_size, generate_batch)


def onnxruntime(weights: str, threads: int) -> Runner:
    """GenAI's graph. The timed one computes only the last token's logits, as the other engines do."""
    import onnxruntime_genai as og

    searched = ["algo_config=k_quant_last"] * (weights == "int4-k")  # and an int8 head
    builder = ["-i", small_folder(), "-e", "cpu", "-p", weights.removesuffix("-k"), "--extra_options"]
    builder += ["hf_token=false", *searched, "prune_lm_head=true", "-o"]
    folder = converted(f"ort-{weights}", "onnxruntime_genai.models.builder", *builder)

    @cache
    def load(file: str) -> Any:
        config = og.Config(str(folder))
        decoder = {"filename": file, "session_options": {"intra_op_num_threads": threads}}
        config.overlay(json.dumps({"model": {"decoder": decoder}}))
        return og.Model(config)

    def start(file: str, prompt: Tokens, length: int) -> Any:
        options = og.GeneratorParams(load(file))
        options.set_search_options(do_sample=False, min_length=length, max_length=length)
        generator = og.Generator(load(file), options)
        generator.append_tokens(np.array(prompt, np.int32))
        return generator

    def generate(prompt: Tokens, count: int) -> Tokens:
        generator = start("model.onnx", prompt, len(prompt) + count)
        for _ in range(count):
            generator.generate_next_token()
        return generator.get_sequence(0)[len(prompt) :].tolist()

    def logits(ids: Tokens) -> Any:
        import onnx

        model = onnx.load(folder / "model.onnx", load_external_data=False)
        pruning = next(node for node in model.graph.node if node.name == "/lm_head/prune/Gather")
        model.graph.node[-1].input[0] = pruning.input[0]
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "sequence_length"
        onnx.save(model, folder / "unpruned.onnx")
        return start("unpruned.onnx", ids, len(ids) + 1).get_output("logits")[0]

    return Runner(generate, logits, (folder / "model.onnx.data").stat().st_size)


def ctranslate2(weights: str, threads: int) -> Runner:
    import ctranslate2 as ct

    arguments = ["--model", small_folder(), "--quantization", weights, "--force", "--output_dir"]
    folder = converted(f"ct2-{weights}", "ctranslate2.converters.transformers", *arguments)
    generator = ct.Generator(str(folder), compute_type=weights, intra_threads=threads)
    words = json.loads((folder / "vocabulary.json").read_text())

    def generate(prompt: Tokens, count: int) -> Tokens:
        options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
        return generator.generate_batch([[words[i] for i in prompt]], **options)[0].sequences_ids[0]

    stored = (folder / "model.bin").stat().st_size
    return Runner(generate, lambda ids: np.array(generator.forward_batch([ids]))[0], stored)


def openvino(weights: str, threads: int) -> Runner:
    """GenAI's pipeline is timed. It gives no logits, so those come from its files on the plain runtime."""
    import openvino as ov
    import openvino_genai as genai

    export = ["export", "openvino", "-m", small_folder(), "--task", "text-generation-with-past"]
    export += ["--group-size", "32"] * (weights == "int4")  # the default, 128, does not divide 576
    folder = converted(f"ov-{weights}", "optimum.commands.optimum_cli", *export, "--weight-format", weights)
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    scheduler = genai.SchedulerConfig()
    scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, CONTEXT
    pipeline = genai.LLMPipeline(folder, "CPU", scheduler_config=scheduler, **config)

    def generate(prompt: Tokens, count: int) -> Tokens:
        return pipeline.generate(ov.Tensor(np.array([prompt])), max_new_tokens=count, ignore_eos=True).tokens[
            0
        ]

    def logits(prompt: Tokens) -> Any:
        ids = np.array([prompt])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": np.zeros(1, np.int32)}
        model = ov.Core().compile_model(folder / "openvino_model.xml", "CPU", config)
        return model(feeds | {"position_ids": np.arange(ids.size)[None]})[0][0]

    return Runner(generate, logits, (folder / "openvino_model.bin").stat().st_size)


_WIDTHS = {
    torch: "f32",
    shapewise: "int8 int4 f32",
    accelerate: "int8 int4 f32",
    llamacpp: "int8 int4 int4-km",
    onnxruntime: "int8 int4 int4-k",
    ctranslate2: "int8",
    openvino: "int8 int4",
}
VARIANTS = [f"{engine.__name__}/{w}" for engine, widths in _WIDTHS.items() for w in widths.split()]


def _serve(label: str, _: Any, threads: int, pipe: Connection) -> None:
    """Runs each task that arrives on the engine's model."""
    name, weights = label.split("/")
    engine, runner = next(engine for engine in _WIDTHS if engine.__name__ == name), None
    while True:
        task, argument = pipe.recv()
        try:
            runner = runner or engine(weights, threads)
            pipe.send(task(runner, argument))
        except Exception as failure:  # one engine's absence must not end the comparison
            pipe.send(RuntimeError(f"{label}: {type(failure).__name__}: {failure}"))


@contextmanager
def serving(label: str, threads: int) -> Iterator[Callable[..., Any]]:
    is_ours = label.startswith(("shapewise/", "accelerate/"))
    worker = Worker(label, None, threads, _serve, {} if is_ours else PEER_SETTINGS)

    def ask(task: Callable[[Runner, Any], Any], argument: Any = None) -> Any:
        if isinstance(reply := worker.ask((task, argument)), Exception):
            raise reply
        return reply

    try:
        yield ask
    finally:
        worker.process.kill()


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
