"""Write the two sets of shapes on which the default policy is judged, as folders for `shapewise sweep`.

    python benchmarks/lab_shapes.py FOLDER

The cost model's constants may be fitted on FOLDER/fit only. FOLDER/held-out measures its regret.
"""

import argparse
from pathlib import Path

import numpy as np

from shapewise.lab import grids

# Each line is a family, a kind of grid, and its axes.
SETS = {
    "fit": """
        tiny attention batch=1,16 heads=8 length=16 head_size=2,16
        dense attention heads=4 length=32,128,384 head_size=64
        odd attention heads=4 length=96 head_size=17,72
        decode attention heads=16 kv_heads=16,2 queries=1 length=64,2048 head_size=64
        chunk attention heads=8 queries=4,12 length=512 head_size=128 causal=true
        prefill attention heads=2 length=768 head_size=64,128 causal=true
        half attention heads=8 queries=1,64 length=256 head_size=64 type=f16
        float matmul m=1,16,256 n=64,768 k=256
        shallow matmul m=150,400,1200 n=24,56 k=12,20 constant=false
        unpacked matmul m=1,96 n=512 k=512 constant=false
        quantized qmatmul m=1,8,128 n=1024 k=1024 weights=i8,i4
        few qmatmul m=3,5,12,32 n=1536 k=576 weights=i8,ui4 group_size=32
        small qmatmul m=2,512 n=128 k=128
        narrow qmatmul m=6,20,40 n=96,200 k=200 group_size=0
        narrow matmul m=6,20,40 n=96 k=200
        bytes qmatmul m=1,64 n=1024 k=1024 weights=i4 group_size=32 activations=int8
        streamed qmatmul m=1,3,12 n=12288 k=4096 weights=i8,i4
        streamed matmul m=1 n=6144 k=6144 type=f16 constant=false
        streamed attention heads=24 kv_heads=24,6,3 queries=1 length=6000 head_size=96
        streamed experts experts=12 rows=80 n=1024 k=2048 skew=1.5
        long attention heads=6 length=900 head_size=24,96
        skewed experts experts=16 rows=32,512 n=256 k=256 skew=1.5 weights=f32,f8E4M3FN
    """,
    "held-out": """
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
    """,
}


def samples(name: str) -> dict[str, grids.Sample]:
    """The programs of one set, by file name."""
    found = {}
    for line in SETS[name].strip().splitlines():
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
    for name in SETS:
        (root / name).mkdir(parents=True, exist_ok=True)
        for stem, sample in samples(name).items():
            (root / name / f"{stem}.mlir").write_text(sample.text)
            if sample.inputs:
                np.savez(root / name / f"{stem}.npz", **sample.inputs)
        print(f"{root / name}: {len(samples(name))} programs")


if __name__ == "__main__":
    main()
