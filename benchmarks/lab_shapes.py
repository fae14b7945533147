"""Write the shapes on which the default policy is judged, as a folder for `shapewise sweep`.

    python benchmarks/lab_shapes.py FOLDER

`shapewise calibrate` fits the cost model on none of them.
"""

import argparse
from pathlib import Path

import numpy as np

from shapewise.lab import grids

# Each line is a family, a kind of grid, and its axes.
HELD_OUT = """
    tiny attention batch=1,4,32 heads=4 length=8,24 head_size=4
    tiny attention batch=2 heads=2 length=5,49 head_size=8,32
    dense attention heads=12 length=64,197 head_size=32,64
    odd attention heads=6 length=33,150 head_size=20,40,100
    decode attention heads=32 kv_heads=8 queries=1 length=100,1000,4096 head_size=128
    decode attention batch=1,4 heads=9 kv_heads=3 queries=1 length=200 head_size=64 type=f32,bf16
    decode attention heads=8 kv_heads=1 queries=1 length=8192 head_size=80
    chunk attention heads=12 queries=2,7 length=300 head_size=96 causal=true
    prefill attention heads=4 kv_heads=2 length=512,1024,2048 head_size=48 causal=true
    prefill attention heads=1 length=1500 head_size=128 causal=true type=f16
    float matmul m=3,48,500 n=48,1536 k=384
    unpacked matmul m=2,200 n=320 k=1000 type=f32,f16 constant=false
    quantized qmatmul m=1,7,26,200 n=1280 k=896 weights=i8,ui4 group_size=32
    wide qmatmul m=1,16 n=4096 k=2048 weights=i8,i4 type=f16 group_size=128
    small qmatmul m=1,18,900 n=112 k=160 group_size=0
    bytes qmatmul m=2,24,160 n=768 k=1536 weights=i8,i4 activations=int8
    skewed experts experts=8,32 rows=12,300 n=384 k=512 skew=2
    skewed experts experts=4 rows=64,1000 n=512 k=256 skew=1 weights=bf16,i8,f8E4M3FN
"""


def samples() -> dict[str, grids.Sample]:
    """The programs by file name."""
    found = {}
    for line in HELD_OUT.strip().splitlines():
        family, kind, *words = line.split()
        varying = [word.partition("=")[0] for word in words if "," in word]
        for point in grids.points(kind, words):
            stem = "-".join([family, kind, *(f"{axis}={point[axis]}" for axis in varying)])
            assert stem not in found, f"two shapes are called {stem}"
            found[stem] = grids.KINDS[kind](**point)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    root = parser.parse_args().folder
    root.mkdir(parents=True, exist_ok=True)
    for stem, sample in samples().items():
        (root / f"{stem}.mlir").write_text(sample.text)
        if sample.inputs:
            np.savez(root / f"{stem}.npz", **sample.inputs)
    print(f"{root}: {len(samples())} programs")


if __name__ == "__main__":
    main()
