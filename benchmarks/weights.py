"""Random weights in each format, and their values in plain torch.

Each has a standard deviation near 1 / sqrt(k), so that activations keep their size through a layer.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def _random_bytes(*shape: int, device: torch.device) -> torch.Tensor:
    words = torch.empty(math.prod(shape) // 8, dtype=torch.int64, device=device)
    return words.random_(-(2**63), None).view(torch.uint8).view(shape)


def random_dense(*shape: int, device: torch.device) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(std=shape[-1] ** -0.5)


class Mxfp4(NamedTuple):
    blocks: torch.Tensor
    scales: torch.Tensor

    @classmethod
    def random(cls, *shape: int, device: torch.device) -> Mxfp4:
        *rows, k = shape
        middle = 127 - round(math.log2(3 * math.sqrt(k)))  # Uniform codes have an RMS near 3.
        scales = torch.randint(middle - 1, middle + 2, (*rows, k // 32), dtype=torch.uint8, device=device)
        return cls(_random_bytes(*rows, k // 32, 16, device=device), scales)

    def values(self) -> torch.Tensor:
        codes = torch.tensor(_E2M1 + tuple(-value for value in _E2M1), device=self.blocks.device)
        pairs = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], -1)
        blocks = F.embedding(self.blocks.int(), pairs).flatten(-2)
        return (blocks * torch.exp2(self.scales.float() - 127)[..., None]).flatten(-2)

    def gguf(self) -> torch.Tensor:
        codes = torch.stack([self.blocks & 15, self.blocks >> 4], -1).flatten(-2)
        return torch.cat([self.scales[..., None], codes[..., :16] | codes[..., 16:] << 4], -1).flatten(-2)


# Where a block's f16 factors are, and their sizes for values with an RMS of 1.
_GGUF_FACTORS = {
    "q4_0": (slice(2), [1 / 4.6]),
    "q4_k": (slice(4), [1 / 260, 7.5 / 260]),
    "q6_k": (slice(-2, None), [1 / 1370]),
    "q8_0": (slice(2), [1 / 74]),
}
GGUF_FORMATS = tuple(_GGUF_FACTORS)


class Gguf(NamedTuple):
    raw: torch.Tensor
    ggml_type: int
    values: torch.Tensor

    @classmethod
    def random(cls, format: str, n: int, k: int, device: torch.device) -> Gguf:
        """Draws its rows from 512 random ones, since the gguf package dequantizes slowly."""
        import gguf

        kind = gguf.GGMLQuantizationType[format.upper()]
        size, width = gguf.GGML_QUANT_SIZES[kind]
        blocks = _random_bytes(512, k // size, width, device=torch.device("cpu"))
        place, factors = _GGUF_FACTORS[format]
        spread = torch.randn(512, k // size, 1) / math.sqrt(k)
        blocks[..., place] = (spread * torch.tensor(factors)).half().view(torch.uint8)
        raw, rows = blocks.flatten(1), torch.randint(512, (n,), device=device)
        values = torch.from_numpy(gguf.dequantize(raw.numpy(), kind))
        return cls(raw.to(device)[rows], int(kind), values.to(device)[rows])
