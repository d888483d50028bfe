"""The host time of one eager op call, beside SDPA's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F

from ..timing import launch_microseconds
from ..weights import Mxfp4, random_dense
from ..workload import Outcome, Row, Trial, Workload

_OPS = (
    "flash_attn_func",
    "flash_attn_func+mask",
    "flash_attn_with_kvcache",
    "scaled_dot_product_attention",
    "mxfp4_matmul",
    "moe_route",
    "moe_experts",
)


def _calls(lanewise: ModuleType, device: torch.device) -> dict[str, Callable[[], object]]:
    """Decode steps. On the CPU the kernel's time counts too, so there they have next to no work."""
    keys, heads, size = (1024, 32, 2048) if device.type == "cuda" else (2, 4, 32)
    q, k, v = (
        random_dense(1, *shape, 128, device=device) for shape in ((1, heads), *[(keys, heads // 4)] * 2)
    )
    q_heads, k_heads, v_heads = (tensor.transpose(1, 2) for tensor in (q, k, v))
    lengths = torch.full((1,), keys, device=device)
    mask = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=device)
    x, logits = random_dense(1, size, device=device), random_dense(1, 8, device=device)
    weight, gate_up, down = (
        Mxfp4.random(*shape, size, device=device) for shape in ((size,), (8, 2 * size), (8, size))
    )
    ids, weights = lanewise.moe_route(logits, 2)
    return {
        "SDPA": lambda: F.scaled_dot_product_attention(q_heads, k_heads, v_heads, enable_gqa=True),
        "flash_attn_func": lambda: lanewise.flash_attn_func(q, k, v, causal=True),
        "flash_attn_func+mask": lambda: lanewise.flash_attn_func(q, k, v, attn_mask=mask),
        "flash_attn_with_kvcache": lambda: lanewise.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
        "scaled_dot_product_attention": lambda: lanewise.scaled_dot_product_attention(
            q_heads, k_heads, v_heads, enable_gqa=True
        ),
        "mxfp4_matmul": lambda: lanewise.mxfp4_matmul(x, weight),
        "moe_route": lambda: lanewise.moe_route(logits, 2),
        "moe_experts": lambda: lanewise.moe_experts(x, ids, weights, gate_up, down),
    }


def _host_time(op: str, lanewise: ModuleType, device: torch.device) -> Workload:
    calls = _calls(lanewise, device)

    def run() -> Outcome:
        ours, sdpa = launch_microseconds([calls[op], calls["SDPA"]], device)
        return Outcome(ours, figures={"sdpa_us": sdpa, "of_sdpa": ours / sdpa})

    return Workload(Trial("Lanewise", run), [])


def rows() -> list[Row]:
    return [Row(f"host/calls/{op}", partial(_host_time, op)) for op in _OPS]
