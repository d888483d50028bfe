"""An e4m3 KV cache. torch's own conversion is the reference for its rounding."""

import copy

import torch

from .cache import Cache
from .eight_bit import E4M3


def encoded(values, descales):
    return (values.float() / descales).clamp(-448, 448).to(E4M3)


def random_descales(target, *shape):
    """Unit-variance values then reach the subnormals in some heads, and saturate in others."""
    return (0.03 * target.randn(*shape, dtype=torch.float32).clamp(-2, 3).exp()).contiguous()


class Fp8Cache(Cache):
    """`sequences` holds what the codes stand for, in float64."""

    def __init__(self, target, dtype, lengths, capacity, page_size=None, kv_heads=2, head_size=64):
        self.descales = random_descales(target, 2, len(lengths), kv_heads)
        super().__init__(target, dtype, lengths, capacity, page_size, kv_heads, head_size)
        self.sequences = self._rounded(self.sequences)

    def stored(self):
        codes = copy.copy(self)
        codes.sequences = encoded(self.sequences, self._factors).float()
        return Cache.stored(codes).to(E4M3)

    def run(self, q, *new, **options):
        return super().run(q, *new, k_descale=self.descales[0], v_descale=self.descales[1], **options)

    def assert_step(self, results, q, *new, **options):
        super().assert_step(results, q, *(self._rounded(torch.stack(new)) if new else ()), **options)

    @property
    def _factors(self):
        return self.descales[:, :, None, :, None]

    def _rounded(self, keys_and_values):
        return encoded(keys_and_values, self._factors).double() * self._factors
