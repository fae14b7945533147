"""A whole encoder, all-MiniLM-L6-v2 in f32, through ONNX and through torch.compile, beside its peers.

    python benchmarks/encoder.py [--threads N] [--only ENGINE ...]

Needs the extra `bench`. It exits with status 1 if a target is missed.
"""

import argparse
import sys
import time
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
from engines import Variants
from fresh import in_fresh_process
from huggingface_hub import hf_hub_download
from race import Engine, race, workers

from shapewise.machine.host import available_cores

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COMPILE_TARGET = 1.1
FIRST_RESULT_SECONDS = 15


def onnx_file() -> str:
    return hf_hub_download(ONNX_MODEL, "onnx/model.onnx")


@dataclass(frozen=True)
class Batch:
    rows: int
    length: int
    target: float
    """The least ratio of the fastest peer's time to the ONNX backend's."""
    tolerance: float = 1e-4

    def feeds(self) -> dict[str, Any]:
        ids = np.random.default_rng(0).integers(1000, 30000, (self.rows, self.length))
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    def answer(self) -> Any:
        import onnxruntime as ort

        return ort.InferenceSession(onnx_file()).run(None, self.feeds())[0]


BATCHES = [Batch(1, 16, 1.3), Batch(16, 128, 1.05)]


def shapewise(work: Batch, threads: int) -> Variants:
    from shapewise.onnx import Backend

    prepared, feeds = Backend.prepare(onnx_file(), threads=threads), work.feeds()
    yield "onnx", lambda: prepared.run(feeds)[0]


@cache
def torch_model(backend: str | None) -> Any:
    import torch as pt
    from transformers import AutoModel

    model = AutoModel.from_pretrained(MODEL, dtype=pt.float32, add_pooling_layer=False)
    return pt.compile(model, backend=backend) if backend else model


def torch(backend: str | None, work: Batch, threads: int) -> Variants:
    import torch as pt

    pt.set_num_threads(threads)
    model, feeds = torch_model(backend), {name: pt.from_numpy(ids) for name, ids in work.feeds().items()}
    yield backend or "eager", pt.inference_mode()(lambda: model(**feeds)[0].numpy())


def onnxruntime(fused: bool, work: Batch, threads: int) -> Variants:
    import onnxruntime as ort
    from onnxruntime.transformers.optimizer import optimize_model

    model, options, feeds = onnx_file(), ort.SessionOptions(), work.feeds()
    if fused:
        optimized = optimize_model(model, "bert", num_heads=12, hidden_size=384, opt_level=0)
        model = optimized.model.SerializeToString()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(model, options)
    yield "fused" if fused else "plain", lambda: session.run(None, feeds)[0]


def openvino(work: Batch, threads: int) -> Variants:
    import openvino as ov

    core, feeds = ov.Core(), work.feeds()
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    for name in ("dynamic", "static"):
        model = core.read_model(onnx_file())
        if name == "static":
            model.reshape({source: [work.rows, work.length] for source in model.inputs})
        request = core.compile_model(model, "CPU", config).create_infer_request()
        yield name, lambda request=request: request.infer(feeds, share_outputs=True)[0]


OURS: dict[str, Engine] = {"shapewise-onnx": shapewise, "shapewise-compile": partial(torch, "shapewise")}
PEERS: dict[str, Engine] = {
    "torch": partial(torch, None),
    "inductor": partial(torch, "inductor"),
    "onnxruntime": partial(onnxruntime, False),
    "onnxruntime-fused": partial(onnxruntime, True),
    "openvino": openvino,
}


def first_result(engine: Engine, threads: int) -> float:
    """Seconds from loading the model to its first result."""
    start = time.perf_counter()
    _, call = next(engine(BATCHES[0], threads))
    call()
    return time.perf_counter() - start


def compare(work: Batch, times: dict[str, float]) -> bool:
    """Print a row for each of our routes. One that gave no right answer has a ratio of 0."""
    met = True
    for route, rivals, target in (
        ("shapewise-onnx", PEERS, work.target),
        ("shapewise-compile", ["inductor"], COMPILE_TARGET),
    ):
        if route in times and (rival := min(times.keys() & rivals, key=times.__getitem__, default=None)):
            ratio = times[rival] / times[route]
            met &= ratio >= target
            print(
                f"| {work.rows} x {work.length} | {route} | {times[route] * 1e3:.2f} "
                f"| {rival} | {times[rival] * 1e3:.2f} | {ratio:.2f} | {target} |"
            )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--only", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    args = parser.parse_args()
    ours, met = [name for name in OURS if name in args.only], True

    print("| Batch | Route | ms | Fastest peer | ms | Ratio | Target |\n|---|---|--:|---|--:|--:|--:|")
    with workers(args.threads, {name: (OURS | PEERS)[name] for name in args.only}) as entrants:
        for work in BATCHES:
            met &= compare(work, dict.fromkeys(ours, np.inf) | race(work, entrants))
    print()
    for route in ours:
        seconds = in_fresh_process(first_result, OURS[route], args.threads)
        met &= seconds <= FIRST_RESULT_SECONDS
        print(f"First result of {route} from an empty cache: {seconds:.1f} s (target {FIRST_RESULT_SECONDS})")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
