"""The checksums by which CPUAdamW notices a write from outside."""

import numpy as np
import pytest
import torch

from tests.support import layouts

TILE = 64 * 1024  # Bytes.
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["bf16", "f32"])


def checksums(target, tensors):
    return target.lanewise.optim.copies.Checksums(target.reachable(tensors))()


def reference(tensor):
    """SplitMix64 of each word and its position, with the halves summed apart."""
    raw = tensor.cpu().flatten().clone().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    x = np.frombuffer(raw + bytes(-len(raw) % 8), "<u8")
    x = x + np.arange(len(x), dtype="u8") * np.uint64(0xD1B54A32D192ED03) + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    halves = (x ^ x >> np.uint64(31)).view("<u4").reshape(-1, 2)
    return halves.sum(0, dtype="u4").view("<i8").item()


@each_dtype
def test_sizes_around_words_vectors_and_tiles(target, dtype):
    tile = TILE // dtype.itemsize
    sizes = [0, 1, 2, 3, 4, 5, 0, 0, 7, 8, 9, 1023, 1025, tile - 1, tile, 2 * tile + 3, 0]
    tensors = [target.randn(size, dtype=dtype) for size in sizes] + [target.randn(dtype=dtype)]
    assert checksums(target, tensors) == list(map(reference, tensors))
    assert checksums(target, tensors[:1]) == [0]


@each_dtype
def test_strides_do_not_matter(target, dtype):
    for shape in [(3, 1, 5, 7), (4, 8), (TILE // dtype.itemsize // 100 + 1, 100)]:
        tensor = target.randn(*shape, dtype=dtype)
        views = [
            layout(tensor)
            for layout in (
                layouts.embedded,
                layouts.offset_by_one,
                layouts.odd_row_stride,
                layouts.every_other_element,
                layouts.reversed_dimensions,
            )
        ]
        assert checksums(target, views) == [reference(tensor)] * len(views)


@each_dtype
def test_changes_that_a_plain_sum_would_miss(target, dtype):
    original = target.randn(16, 64, dtype=dtype)
    original[0, 0] = 0

    def changed(place, values):
        copy = original.clone()
        copy[place] = values
        return copy

    bits = original.view(torch.int16)
    one_up_one_down = bits.clone()
    one_up_one_down[2, 0], one_up_one_down[2, 4] = bits[2, 0] + 1, bits[2, 4] - 1
    variants = [
        original,
        -original,
        original.flip(0),
        original.roll(1),
        original.roll(4),
        changed([1, 9], original[[9, 1]]),
        changed((0, 0), -0.0),
        changed((0, 0), torch.nan),
        changed((slice(2), 3), -original[:2, 3]),
        changed((5, slice(8)), -original[5, :8]),
        one_up_one_down.view(dtype),
    ]
    assert len(set(checksums(target, variants))) == len(variants)


def test_offsets_past_32_bits(gpu):
    tensor = torch.zeros(2**31 + 8, dtype=torch.bfloat16, device=gpu.device)
    views, seen = [tensor, tensor[1:], tensor[::2]], []
    for place in (2, 2**31 + 2):
        tensor[place] = 1
        seen.append(checksums(gpu, views))
        tensor[place] = 0
    assert [len(set(each)) for each in zip(*seen, checksums(gpu, views), strict=True)] == [3, 3, 3]
