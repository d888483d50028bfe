"""A KV cache, dense or paged, beside the sequences that it stands for."""

import math

import torch

from .attention import assert_attends, random_qkv
from .bounds import assert_same


def angles(target, positions, rotary_dim):
    """cos and sin, in bf16. Their products with 16-bit values are exact in f32, so an FMA changes no bit."""
    turns = target.randn(positions, rotary_dim // 2, dtype=torch.float32, std=3.0)
    return turns.cos().bfloat16(), turns.sin().bfloat16()


def rotated(x, cos, sin, lengths, interleaved, advances=True):
    positions = lengths.clamp(0, len(cos))[:, None] + torch.arange(x.shape[1], device=x.device) * advances
    cos, sin = (table.float()[positions.clamp(max=len(cos) - 1)][:, :, None] for table in (cos, sin))
    half, out = cos.shape[-1], x.clone()
    steps = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half), (half, 2 * half)]
    first, second = (slice(*step) for step in steps)
    a, b = x[..., first].float(), x[..., second].float()
    out[..., first], out[..., second] = a * cos - b * sin, b * cos + a * sin
    return out


class Cache:
    """Sequences [B, capacity, Hkv, D], and the same stored as the op takes them. Unused slots hold NaN."""

    def __init__(self, target, dtype, lengths, capacity, page_size=None, kv_heads=2, head_size=64):
        self.target, self.dtype, self.page_size = target, dtype, page_size
        self.lengths = target.tensor(lengths)
        self.sequences = target.randn(2, len(lengths), capacity, kv_heads, head_size, dtype=dtype)
        for index, length in enumerate(lengths):
            self.sequences[:, index, max(length, 0) :] = math.nan
        self.table = self.starts = None
        if page_size:
            self.pages = len(lengths) * capacity // page_size + 3
            self.table = torch.randperm(self.pages)[3:].view(len(lengths), -1).to(target.device, torch.int32)
        self.k, self.v = self.stored()

    def stored(self):
        if not self.page_size:
            return self.sequences.clone()
        pages = self.sequences.new_full((2, self.pages, self.page_size, *self.sequences.shape[3:]), math.nan)
        valid = (self.table >= 0) & (self.table < self.pages)
        pages[:, self.table[valid].long()] = self.sequences.unflatten(2, (-1, self.page_size))[:, valid]
        return pages

    def pad_left(self, starts):
        self.starts = self.target.tensor(starts, torch.int64)
        for index, start in enumerate(starts):
            self.sequences[:, index, : max(start, 0)] = math.nan
        for stored, values in zip((self.k, self.v), self.stored(), strict=True):
            stored.copy_(values)

    def tokens(self, queries, group=2):
        """New q, k and v."""
        _, batch, _, kv_heads, head_size = self.sequences.shape
        return random_qkv(
            self.target, self.dtype, batch, queries, queries, group * kv_heads, kv_heads, head_size
        )

    def run(self, q, *new, **options):
        options = {"cache_seqlens": self.lengths, "block_table": self.table, "return_lse": True, **options}
        attend = self.target.lanewise.flash_attn_with_kvcache
        return attend(q, self.k, self.v, *new, cache_leftpad=self.starts, **options)

    def assert_step(self, results, q, *new, **options):
        """Checks the results of one call, and every slot of the cache after it."""
        capacity = self.sequences.shape[2]
        for index, length in enumerate(self.lengths.tolist()):
            end = 0 if length < 0 else min(length + (new[0].shape[1] if new else 0), capacity)
            if new and 0 <= length < end:
                self.sequences[:, index, length:end] = torch.stack(new)[:, index, : end - length]
            k, v = self.sequences[:, index, None, :end]
            if self.page_size:
                valid = (self.table[index] >= 0) & (self.table[index] < self.pages)
                valid = valid.repeat_interleave(self.page_size)[:end, None, None]
                k, v = k.where(valid, 0), v.where(valid, 0)
            start = 0 if self.starts is None else max(self.starts[index].item(), 0)
            k, v = k[:, start:], v[:, start:]
            own = [result[index, None] for result in results]
            assert_attends(self.target, own, q[index, None], k, v, **options)
        assert_same((self.k, self.v), tuple(self.stored()))

    def check(self, q, *new, given=None, **options):
        """`given` holds arguments that change no result."""
        results = self.run(q, *new, **options, **(given or {}))
        self.assert_step(results, q, *new, **options)
        return results
