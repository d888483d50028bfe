"""transformers' `rope_parameters`, from what a GGUF file records of them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .file import GGUFFile
from .reading import read_dense

_DIVISORS = "rope_freqs.weight"
# Not yarn_attn_factor, which llama.cpp passes over too. The converter fills it from either of two settings,
# one of which replaces YaRN's own factor while the other multiplies it.
_YARN_KEYS = {"beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow", "truncate": "yarn_truncate"}
_LLAMA3_CONTEXT = 8192


def rope_parameters(file: GGUFFile) -> dict[str, Any]:
    base = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base", 10000.0)}
    kind = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear", 0.0)) or 1.0
    if kind not in ("none", "linear", "yarn"):
        raise file.error(f"its RoPE scaling is {kind!r}, and Lanewise reads only linear, YaRN and Llama 3's")
    if kind == "none" or factor == 1:
        return base | (_llama3(file, base["rope_theta"]) if _DIVISORS in file.tensors else {})
    scaled = base | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        context = file.setting("rope.scaling.original_context_length", 0) or file.setting("context_length")
        given = {name: file.setting(f"rope.scaling.{key}", None) for name, key in _YARN_KEYS.items()}
        scaled |= {name: value for name, value in given.items() if value is not None}
        scaled["original_max_position_embeddings"] = context
    return scaled


def proportional_rope(file: GGUFFile) -> dict[str, Any]:
    """Gemma 4 rotates a part of each global head. The file gives the other frequencies huge divisors."""
    share = (_take_divisors(file) == 1).double().mean().item()
    theta = file.positive("rope.freq_base")
    return {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": theta}


def _take_divisors(file: GGUFFile) -> Tensor:
    divisors = read_dense(file.tensor(_DIVISORS), torch.device("cpu")).double()
    file.discard(_DIVISORS)
    return divisors


def _llama3(file: GGUFFile, theta: float) -> dict[str, Any]:
    """Llama 3's parameters, which a file holds only as each frequency's divisor.

    1 / divisor rises from 1 / factor to 1 along a ramp, which is linear in the turns that a frequency makes
    in the original context. The steepest step between neighbours lies on that ramp.
    """
    divisors = _take_divisors(file)
    if (factor := divisors.max().item()) == 1 and divisors.min() == 1:
        return {}
    context = min(_LLAMA3_CONTEXT, file.setting("context_length") // 2)
    steps = torch.arange(len(divisors), dtype=torch.float64, device="cpu")
    turns = context / (2 * math.pi) * theta ** (-steps / len(divisors))
    ramp = (factor / divisors - 1) / (factor - 1)
    slope, at = (ramp.diff() / turns.diff()).max(0)
    low = turns[at] - ramp[at] / slope
    if not torch.allclose(((turns - low) * slope).clamp(0, 1), ramp, rtol=0, atol=1e-4):
        raise file.error(f"its {_DIVISORS} is not Llama 3's scaling, the only one that Lanewise reads there")
    low_turns, high_turns = (float(f"{value.item():.6g}") for value in (low, low + 1 / slope))
    return {
        "rope_type": "llama3",
        "factor": factor,
        "low_freq_factor": low_turns,
        "high_freq_factor": high_turns,
        "original_max_position_embeddings": context,
    }
