"""The planar formats in plain torch, from docs/storage.md: random weights, and their values in float64."""

import math

import torch
import torch.nn.functional as F

# GGML's code, and a block's bytes. The quick tests run where `gguf` and numpy are absent.
_GGML = {
    "q8_0": (8, 34),
    "q4_0": (2, 18),
    "q4_1": (3, 20),
    "q5_0": (6, 22),
    "q5_1": (7, 24),
    "q3_k": (11, 110),
    "q4_k": (12, 144),
    "q5_k": (13, 176),
    "q6_k": (14, 210),
    "iq4_nl": (20, 18),
    "iq4_xs": (23, 136),
}
GGUF = list(_GGML)
INT4 = [f"int4_{scale}_g{group}" for scale in ("bf16", "f16", "f32") for group in (32, 64, 128, 256)]
HALF_BLOCKS = [f"{name}_g128" for name in ("q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs")]
ALL = [*GGUF, "nvfp4", *INT4, *HALF_BLOCKS]
# One of each kind of codes, and one of each way to store scales.
KINDS = ["q3_k", "q4_k", "q5_0", "q6_k", "q8_0", "iq4_xs", "nvfp4"]
VARIED = [*GGUF, "nvfp4", "int4_bf16_g128", "int4_f16_g32", "int4_f32_g64", "q4_k_g128"]

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
_PLANES = {"q3": (2, 1), "q5": (4, 1), "q6": (4, 2), "q8": (4, 4)}
_E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_IQ4 = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]


def block_size(name):
    return 256 if name.endswith(("_k", "_xs")) or name in HALF_BLOCKS else 32


def whole_blocks(name, k):
    return -(-k // block_size(name)) * block_size(name)


def _word_units(name):
    """The format without its half blocks, and the units that share a block's word."""
    return (name.removesuffix("_g128"), 4) if name in HALF_BLOCKS else (name, 8)


def ggml_type(name):
    return _GGML[name][0]


def random_gguf(name, *shape):
    """Random bytes, but for the f16 factors, which keep a product's outputs near 1."""
    *outer, k = shape
    size, width = block_size(name), _GGML[name][1]
    blocks = torch.randint(256, (*outer, k // size, width), dtype=torch.uint8)
    count = 2 if name in ("q4_1", "q5_1", "q4_k", "q5_k") else 1
    spread = {"q8_0": 74, "q3_k": 40, "q4_k": 300, "q5_k": 600, "q6_k": 1400, "iq4_nl": 70, "iq4_xs": 1300}
    factors = torch.randn(*blocks.shape[:-1], count) / spread.get(name, 8) / math.sqrt(max(k, 1))
    start = width - 2 if name in ("q3_k", "q6_k") else 0
    blocks[..., start : start + 2 * count] = factors.half().view(torch.uint8)
    return blocks.flatten(-2)


def random_weight(target, name, *shape):
    return target.lanewise.QuantizedWeight(*random_parts(target, name, *shape), name)


def random_parts(target, name, *shape):
    """Every code, under scales that leave each weight exact in bf16 and f16, so that bounds stay tight."""
    (*outer, k), (name, word_units) = shape, _word_units(name)
    units, (low, high) = k // 32, _PLANES.get(name[:2], (4, 0))

    def whole(least, most, count):
        return target.randint(least, most + 1, *outer, count)

    def powers(spread, count):
        return 2.0 ** (whole(-2, 1, count) - round(math.log2(spread * math.sqrt(max(k, 1)))))

    def signs(count):
        return 2 * whole(0, 1, count) - 1

    def pairs(first, second):
        return torch.stack([first, second], -1).flatten(-2)

    spread = 70 if name[:2] in ("q8", "iq") else 2 ** (low + high - 1)
    if name in ("q4_k", "q5_k"):
        factors = powers(4 * spread, units // word_units).half()
        planes = pairs(factors, factors), pairs(whole(0, 7, units), whole(0, 63, units)).byte()
    elif name in ("q3_k", "q6_k", "iq4_xs"):
        count = units if name == "iq4_xs" else 2 * units
        factors = powers(2 * spread, units // word_units).half()
        planes = pairs(factors, torch.zeros_like(factors)), (2 ** whole(0, 2, count) * signs(count)).char()
    elif name in ("q4_1", "q5_1"):
        scales = powers(spread, units)
        planes = (pairs(scales, -scales * whole(0, 31, units)).half(),)
    elif name == "nvfp4":
        planes = powers(8, 1), (whole(0x30, 0x47, 2 * units) + 128 * whole(0, 1, 2 * units)).byte()
    elif name.startswith("int4"):
        _, scale, group = name.split("_")
        groups = -(-k // int(group[1:]))
        scales = (powers(spread, groups) * signs(groups)).to(_DTYPES[scale])
        zeros = whole(0, 255, 4 * -(-groups // 8)).byte()
        planes = (scales, zeros[..., : 2 * -(-groups // 4)]) if scale == "f32" else (zeros, scales)
    else:
        planes = ((powers(spread, units) * signs(units)).half(),)
    scales = torch.cat([plane.contiguous().view(torch.uint8) for plane in planes], -1)
    codes = target.randint(0, 256, *outer, 4 * (low + high) * units, dtype=torch.uint8)
    return _padded(codes, 16), _padded(scales, 4)


def _padded(rows, size):
    return F.pad(rows, (0, -rows.shape[-1] % size))


def _fields(plane, bits):
    """[..., units * 4 * bits] bytes give [..., units, 32] fields."""
    words = plane.unflatten(-1, (-1, 4 * bits)).int()
    return torch.cat([words >> shift & 2**bits - 1 for shift in range(0, 8, bits)], -1)


def _codes(codes, name):
    low, high = _PLANES.get(name[:2], (4, 0))
    units = codes.shape[-1] // (4 * (low + high))
    first, second = codes[..., : 4 * low * units], codes[..., 4 * low * units : 4 * (low + high) * units]
    if name == "q8_0":
        return torch.cat([plane.unflatten(-1, (-1, 16)) for plane in (first, second)], -1).flatten(-2).long()
    if name == "nvfp4":
        return torch.stack([first & 15, first >> 4], -1).flatten(-2).long()
    return (_fields(first, low) + (_fields(second, high) << low if high else 0)).flatten(-2).long()


def values_of(weight):
    codes, scales, name = weight
    name, word_units = _word_units(name)
    codes = _codes(codes, name)
    k = codes.shape[-1]

    def take(dtype, count):
        nonlocal scales
        own, scales = scales[..., : count * dtype.itemsize], scales[..., count * dtype.itemsize :]
        return own.flatten().clone().view(dtype).view(*own.shape[:-1], count).double()

    def each(values, span):
        return values.repeat_interleave(span, -1)[..., :k]

    def table(entries):
        return torch.tensor(entries, dtype=torch.float64, device=codes.device)[codes]

    if name == "nvfp4":
        return table(_E2M1) * take(torch.float32, 1) * each(take(torch.float8_e4m3fn, k // 16), 16)
    if name.startswith("int4"):
        _, scale, group = name.split("_")
        groups = -(-k // int(group[1:]))
        if scale == "f32":
            steps, zeros = take(torch.float32, groups), take(torch.uint8, -(-groups // 2))
        else:
            zeros, steps = take(torch.uint8, 4 * -(-groups // 8)), take(_DTYPES[scale], groups)
        zeros = torch.stack([zeros % 16, zeros // 16], -1).flatten(-2)
        return (codes - each(zeros, int(group[1:]))) * each(steps, int(group[1:]))
    if name in ("q4_1", "q5_1"):
        both = take(torch.float16, k // 16)
        return codes * each(both[..., 0::2], 32) + each(both[..., 1::2], 32)
    if name in ("q4_k", "q5_k"):
        both = each(take(torch.float16, k // 16 // word_units).unflatten(-1, (-1, 2)).mT, word_units)
        both = both * take(torch.uint8, k // 16).unflatten(-1, (-1, 2)).mT
        return codes * each(both[..., 0, :], 32) - each(both[..., 1, :], 32)
    values = table(_IQ4) if name[0] == "i" else codes - 2 ** (int(name[1]) - 1)
    if block_size(name) == 32:
        return values * each(take(torch.float16, k // 32), 32)
    span = 32 if name == "iq4_xs" else 16
    return values * (
        each(take(torch.float16, k // 16 // word_units)[..., 0::2], 32 * word_units)
        * each(take(torch.int8, k // span), span)
    )
