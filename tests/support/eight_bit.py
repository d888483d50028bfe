"""Eight-bit attention, against float64 on the rounded inputs."""

import torch

from .attention import attention
from .bounds import assert_within

E4M3 = torch.float8_e4m3fn


def quantized(qkv):
    scales = [tensor.abs().max().item() / 448 for tensor in qkv]
    return [(tensor.float() / scale).to(E4M3) for tensor, scale in zip(qkv, scales, strict=True)], scales


def decoded(codes, scales):
    return [tensor.double() * scale for tensor, scale in zip(codes, scales, strict=True)]


def has_byte_products(target, head_size):
    return target.environment.get("LANEWISE_GPU_PATH") == "hopper" and head_size <= 128


def check_fp8(target, codes, scales, **options):
    out = target.lanewise.fp8_attention(*codes, *scales, **options)
    assert out.dtype == torch.bfloat16
    probabilities = E4M3 if has_byte_products(target, out.shape[-1]) else torch.bfloat16
    assert_within(out, attention(*decoded(codes, scales), probabilities, **options)[0])
    return out


def int8_rounded(x, dims):
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round() * scale


def e4m3_rounded(v, nudge=0.0):
    scale = v.abs().amax(1, keepdim=True) / 448
    return (v / scale * (1 + nudge)).to(E4M3).double() * scale


def tie_steps(v):
    """What a value may move by, where it lies halfway between two codes. Elsewhere 0."""
    return (e4m3_rounded(v.double(), 1e-6) - e4m3_rounded(v.double(), -1e-6)).abs()


def rounded_inputs(target, q, k, v, fp8_v):
    q, k, v = q.double(), k.double(), v.double()
    if target.is_rdna3:
        return q, k, v
    blocks = (k - k.mean(1, keepdim=True)).split(32, 1)
    v = e4m3_rounded(v) if fp8_v else v
    return int8_rounded(q, 3), torch.cat([int8_rounded(block, (1, 3)) for block in blocks], 1), v


def assert_rows_near(out, expected, share, slack=0.0):
    errors = ((out - expected).abs() - slack).clamp(min=0).norm(dim=-1)
    assert (errors <= share * expected.norm(dim=-1)).all(), (
        (errors / expected.norm(dim=-1)).nan_to_num().max()
    )
