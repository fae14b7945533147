"""A weight format of your own: NF4, the 4-bit NormalFloat of QLoRA.

shapewise run examples/own_format.mlir --load examples/own_format.py --check
"""

import numpy as np

from shapewise.ir import F16, Blocks, Field, bits, register_format

LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)


@register_format
class NF4(Blocks):
    """A record is an f16 scale and 64 codes, two to a byte with the first on top."""

    inputs = block = 64
    planes = (4,)
    codebook = LEVELS

    def fields(self):
        return {"scale": Field(F16, [bits(0, count=16)])}

    def code_bits(self, i):
        return bits(2 + i // 2, first=0 if i % 2 else 4, count=4)

    def dequantize(self, records):
        """The reference reads only this, so `--check` finds a mistake in the lines above."""
        scales, pairs = records[:, :2].view("<f2"), records[:, 2:]
        codes = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(len(records), -1)
        return np.float64(LEVELS)[codes] * scales
