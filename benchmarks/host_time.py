"""The host time of one eager op call, beside SDPA's."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
import torch.nn.functional as F

from tools import local

from . import machine, tables
from .results import Sheet
from .weights import Mxfp4, random_dense

_SDPA = "SDPA"
_ROUNDS = 41
_CALLS = 50  # Far fewer launches than the driver queues, so none waits for the device.


def calls(lanewise: ModuleType, device: torch.device) -> dict[str, Callable[[], object]]:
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
        _SDPA: lambda: F.scaled_dot_product_attention(q_heads, k_heads, v_heads, enable_gqa=True),
        "flash_attn_func": lambda: lanewise.flash_attn_func(q, k, v, causal=True),
        "flash_attn_func, with a mask": lambda: lanewise.flash_attn_func(q, k, v, attn_mask=mask),
        "flash_attn_with_kvcache": lambda: lanewise.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
        "mxfp4_matmul": lambda: lanewise.mxfp4_matmul(x, weight),
        "moe_route": lambda: lanewise.moe_route(logits, 2),
        "moe_experts": lambda: lanewise.moe_experts(x, ids, weights, gate_up, down),
    }


@torch.no_grad()
def measure(lanewise: ModuleType, device: torch.device) -> list[list[str]]:
    """The ops take turns, so that a change in the host's clock reaches them all."""
    contenders, problems = calls(lanewise, device), {}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            torch.get_device_module(device).synchronize()
            start = time.perf_counter()
            try:
                for _ in range(_CALLS):
                    call()
            except RuntimeError as error:
                problems[name] = [name, f"not run: {error}", ""]
            samples[name].append((time.perf_counter() - start) * 1e6 / _CALLS)
    medians = {name: statistics.median(times) for name, times in samples.items()}
    sdpa = float("nan") if _SDPA in problems else medians[_SDPA]
    rows = [problems.get(name, [name, f"{us:.1f}", f"{us / sdpa:.2f}"]) for name, us in medians.items()]
    return [["call", "microseconds", "of SDPA's"], *rows]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the run here")
    options = parser.parse_args()
    lanewise, device = local.load(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    sheet = Sheet(
        tables.machine_lines(machine.describe(lanewise, device)), {"calls": measure(lanewise, device)}
    )
    print(*sheet.machine, "", tables.markdown_table(sheet.tables["calls"]), sep="\n")
    sheet.save(options.json)


if __name__ == "__main__":
    main()
