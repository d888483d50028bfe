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


def random_q4_0(n: int, k: int, device: torch.device) -> torch.Tensor:
    steps = (torch.randn(n, k // 32, 1, device=device) / (4.6 * math.sqrt(k))).half()
    return torch.cat([steps.view(torch.uint8), _random_bytes(n, k // 32, 16, device=device)], -1).flatten(1)


def q4_0_values(raw: torch.Tensor) -> torch.Tensor:
    steps, packed = raw.unflatten(1, (-1, 18)).split([2, 16], -1)
    codes = torch.cat([packed & 15, packed >> 4], -1)
    return ((codes.float() - 8) * steps.contiguous().view(torch.float16)).flatten(1)
