"""Random weights in each format, and their values in float64."""

import math

import torch

from . import planar

FORMATS = ["dense", "transposed", "mxfp4"]
E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
E2M1 += [-magnitude for magnitude in E2M1]
E8M0 = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]


def random_mxfp4(target, *shape):
    """Every code, under scales that differ from block to block and keep outputs near 1."""
    *outer, k = shape
    middle = 127 - round(math.log2(4 * math.sqrt(max(k, 1))))
    return (
        target.randint(0, 256, *outer, k // 32, 16, dtype=torch.uint8),
        target.randint(middle - 2, middle + 2, *outer, k // 32, dtype=torch.uint8),
    )


def random_weight(target, weight_format, dtype, *shape):
    if weight_format == "mxfp4":
        return random_mxfp4(target, *shape)
    if weight_format in planar.ALL:
        return planar.random_weight(target, weight_format, *shape)
    weight = target.randn(*shape, dtype=dtype, std=max(shape[-1], 1) ** -0.5)
    return weight.mT.contiguous().mT if weight_format == "transposed" else weight


def values_of(weight):
    if isinstance(weight, torch.Tensor):
        return weight.double()
    if len(weight) == 3 and weight.format != "mxfp4":
        return planar.values_of(weight)
    blocks, scales = weight[:2]
    codes = torch.stack([blocks & 15, blocks >> 4], dim=-1).reshape(*scales.shape, 32)
    code_values, scale_values = (
        torch.tensor(table, dtype=torch.float64, device=blocks.device) for table in (E2M1, E8M0)
    )
    return (code_values[codes.long()] * scale_values[scales.long()][..., None]).flatten(-2)


def each_part(function, weight):
    if isinstance(weight, torch.Tensor):
        return function(weight)
    return weight.map(function) if len(weight) == 3 else tuple(map(function, weight))


def expert_of(weight, index):
    return each_part(lambda part: part[index], weight)


def expert_count(weight):
    return len(weight if isinstance(weight, torch.Tensor) else weight[0])


def random_q4_0(target, n, k):
    steps = target.randn(n, k // 32, 1, dtype=torch.float16, std=0.2 / math.sqrt(max(k, 1)))
    nibbles = target.randint(0, 256, n, k // 32, 16, dtype=torch.uint8)
    return torch.cat([steps.view(torch.uint8), nibbles], dim=-1).flatten(1)


def q4_0_values(raw):
    blocks = raw.unflatten(1, (-1, 18))
    steps, nibbles = blocks[..., :2].contiguous().view(torch.float16), blocks[..., 2:]
    return ((torch.cat([nibbles & 15, nibbles >> 4], dim=-1).double() - 8) * steps.double()).flatten(1)
