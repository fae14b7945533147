"""Rounding float weights to integers, with a scale for each group of inputs."""

from dataclasses import dataclass

import shapewise as sw
import torch
from shapewise.torch.tensors import as_array

_CHUNK = 2**20
"""Weights are rounded this many at a time, which bounds the float temporaries."""


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int
    symmetric: bool


SCHEMES = {"int8": Scheme(8, 64, symmetric=True), "int4": Scheme(4, 32, symmetric=False)}


def pack(weight: torch.Tensor, scheme: Scheme) -> sw.PackedWeights:
    """Quantize and pack weights `[N, K]`."""
    depth = weight.shape[1]
    chunks = [_round(rows, scheme) for rows in weight.detach().split(max(_CHUNK // depth, 1))]
    values, scales, zero_points = (as_array(torch.cat(parts)) for parts in zip(*chunks))
    return sw.pack_weights(
        values[:, :depth],
        scales,
        None if scheme.symmetric else zero_points,
        bits=scheme.bits,
        group_size=scheme.group_size,
    )


def _round(rows: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    # Zeros fill the last group. They change no range, since every range takes in zero.
    padded = torch.nn.functional.pad(rows.float(), (0, -rows.shape[1] % scheme.group_size))
    groups = padded.reshape(len(rows), -1, scheme.group_size)
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    if scheme.symmetric:
        most = 2 ** (scheme.bits - 1) - 1
        least, dtype, scales = -most, torch.int8, torch.maximum(-low, high) / most
    else:
        most = 2**scheme.bits - 1
        least, dtype, scales = 0, torch.uint8, high / most - low / most
    scales = scales.clamp(min=torch.finfo(torch.float32).tiny)
    zero_points = torch.zeros_like(scales) if scheme.symmetric else (-low / scales).round()
    values = ((groups / scales).round() + zero_points).clamp(least, most)
    return values.flatten(1).to(dtype), scales.squeeze(-1), zero_points.squeeze(-1).to(dtype)
