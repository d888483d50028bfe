"""Undoes what llama.cpp's converter does to the weights of some architectures."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...functional.columns import permute_columns
from ...functional.quantized import QuantizedWeight, dequantize
from .names import stem
from .reading import Weight, rearranged


def restore_llama(config: Any, name: str, weight: Weight) -> Weight:
    """ggml rotates a head's neighbouring pairs, and transformers its two halves."""
    heads = {"attn_q": config.num_attention_heads, "attn_k": config.num_key_value_heads}.get(stem(name))
    if heads is None:
        return weight
    return rearranged(weight, lambda rows: rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2))


def restore_qwen35(config: Any, name: str, weight: Weight) -> Weight:
    """transformers keeps the value heads of one key head together, and ggml deals them out in turn.

    The file also holds the delta net's decay itself, not its log, and 1 + weight for the other norms.
    """
    kind, key_heads, value_heads = stem(name), config.linear_num_key_heads, config.linear_num_value_heads
    if isinstance(weight, Tensor) and kind.endswith("norm") and kind != "ssm_norm":
        return weight - 1
    if isinstance(weight, Tensor) and kind == "ssm_a":
        weight = weight.neg().log()
    if key_heads == value_heads:
        return weight

    def regroup(rows: Tensor) -> Tensor:
        return rows.unflatten(0, (value_heads // key_heads, key_heads, -1)).transpose(0, 1).flatten(0, 2)

    if kind in ("attn_gate", "ssm_a", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return rearranged(weight, regroup)
    if kind in ("attn_qkv", "ssm_conv1d"):
        start = 2 * key_heads * config.linear_key_head_dim
        return rearranged(weight, lambda rows: torch.cat((rows[:start], regroup(rows[start:]))))
    if kind != "ssm_out":
        return weight
    if isinstance(weight, QuantizedWeight):
        order = regroup(torch.arange(value_heads, device="cpu"))
        if packed := permute_columns(weight, order, config.linear_value_head_dim):
            return packed
        weight = dequantize(weight, torch.float32)
    return regroup(weight.T).T.contiguous()
