"""Attention masks and document ids."""

import math

import torch


def random_keep(target, *shape):
    """Blocks of 32 queries by 64 keys that are empty, whole or mixed. The first block is mixed."""
    *outer, queries, keys = shape
    kinds = torch.randint(0, 3, (*outer, -(-queries // 32), -(-keys // 64)))
    kinds[..., :1, :1] = 1
    share = kinds.repeat_interleave(32, -2).repeat_interleave(64, -1)[..., :queries, :keys] / 2
    return (torch.rand(shape) < share).to(target.device)


def additive(keep, dtype, std=1.0):
    """-inf where `keep` hides a key. Elsewhere it is random in every other run of 64 keys, and 0 between."""
    values = std * torch.randn(keep.shape) * (torch.arange(keep.shape[-1]) // 64 % 2 == 0)
    return values.to(keep.device, dtype).masked_fill(~keep, -math.inf)


def documents(target, *rows, dtype=torch.int32):
    """Each row is a list of (id, length)."""
    return target.tensor([[name for name, length in row for _ in range(length)] for row in rows], dtype)


def hiding_only_together(target, tokens):
    """Options under which no query sees every fifth key, though any two of them leave it in sight."""
    position = torch.arange(tokens, device=target.device)
    behind, doc_ids = position[:, None] - position, position // 2 % 2
    would_see = (behind.abs() <= 40) & (doc_ids[:, None] == doc_ids)
    keep = ~(would_see & (position % 5 == 3))
    return {"attn_mask": keep, "doc_ids": doc_ids[None], "window_size": (40, 40)}
