import math

import pytest
import torch

from tests.support import layouts
from tests.support.attention import attention
from tests.support.bounds import Estimate, assert_same, assert_within


def random_inputs(target, dtype, batch, queries, heads, head_size, rows, listed):
    return (
        target.randn(batch, queries, heads, head_size, dtype=dtype),
        target.randn(batch, rows, head_size, dtype=dtype),
        target.randint(0, rows, batch, queries, listed),
    )


def check(target, q, kv, indices, **options):
    """Against dense attention of each query over its own gathered rows."""
    out = target.lanewise.sparse_attention(q, kv, indices, **options)
    assert out.dtype == q.dtype
    keep = (indices >= 0) & (indices < kv.shape[1])
    for b in range(len(q)):
        rows = kv[b, indices[b] * keep[b]].masked_fill(~keep[b, :, :, None], 0)[:, :, None]
        for s in range(q.shape[1]):
            own = (q[b, s, None, None], rows[s, None], rows[s, None], target.between_products(q.dtype))
            expected = attention(*own, attn_mask=keep[b, s], **options)[0]
            assert_within(out[b, s], Estimate(*(part[0, 0] for part in expected)))
    return out


@pytest.mark.few_processors
@pytest.mark.parametrize(
    "shape",
    [
        *[(1, 1, 1, 8, 1, 1), (2, 2, 3, 72, 40, 33), (1, 1, 17, 512, 900, 640), (1, 3, 64, 512, 200, 70)],
        *[(2, 9, 70, 136, 300, 97), (1, 17, 33, 24, 2000, 1100), (1, 2, 4, 264, 50, 256)],
    ],
    ids=str,
)
def test_shapes(target, dtype, shape):
    check(target, *random_inputs(target, dtype, *shape), s_aux=target.randn(shape[2], dtype=torch.float32))


@pytest.mark.few_processors
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_skipped_entries_anywhere_and_rows_that_nobody_lists(target, index_dtype, with_sinks):
    q, kv, indices = random_inputs(target, torch.bfloat16, 1, 17, 34, 32, 80, 600)
    indices = indices.to(index_dtype).clamp(1, 78)
    kv[:, 0] = kv[:, 79] = math.nan
    lists, far = indices[0], torch.iinfo(index_dtype)
    lists[0] = lists[1, :-1] = lists[2, 1:] = lists[3, ::2] = lists[4, 60:530] = -1
    lists[5, :4] = target.tensor([80, far.max, far.min + 5, -2], index_dtype)
    lists[6, 3:] = -1
    lists[6, 30::30] = 7  # Repeats round alike, and the bound allows for no more than 25 that do.
    out = check(target, q, kv, indices, s_aux=target.randn(34) if with_sinks else None)
    assert not out[0, 0].any()


@pytest.mark.few_processors
@pytest.mark.parametrize("scale", [0.0, -0.4, 5.0])
def test_scales_and_extreme_sinks(target, scale):
    q, kv, indices = random_inputs(target, torch.bfloat16, 1, 17, 36, 16, 90, 200)
    indices[..., 5::7] = -1
    sinks = target.tensor([-math.inf, -200, 0, 200] * 9, torch.float32)
    check(target, q, kv, indices, softmax_scale=scale, s_aux=sinks)


@pytest.mark.parametrize("layout", layouts.ALL)
def test_layouts(target, layout):
    inputs, attend = (
        random_inputs(target, torch.bfloat16, 2, 9, 33, 40, 30, 20),
        target.lanewise.sparse_attention,
    )
    assert_same(attend(*map(layout, inputs)), attend(*inputs))


def test_queries_with_heads_first_and_part_of_a_cache_are_read_in_place(native):
    q, kv, indices = random_inputs(native, torch.bfloat16, 2, 4, 4, 64, 30, 20)
    assert (
        layouts.copied_shapes(lambda: native.lanewise.sparse_attention(q.transpose(1, 2), kv[:, :9], indices))
        == []
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_rows_past_32_bit_offsets(target, dim):
    q, kv, indices = random_inputs(target, torch.bfloat16, 2, 9, 33, 16, 3, 9)
    attend = target.lanewise.sparse_attention
    assert_same(attend(q, layouts.far_apart(kv, dim), indices), attend(q, kv, indices))


@pytest.mark.parametrize("empty", ["batch", "queries", "heads", "rows", "listed"])
def test_empty_inputs(target, empty):
    batch, queries, heads, rows, listed = (
        0 if name == empty else 2 for name in ("batch", "queries", "heads", "rows", "listed")
    )
    q, kv = target.randn(batch, queries, heads, 8), target.randn(batch, rows, 8)
    out = target.lanewise.sparse_attention(q, kv, target.randint(0, 2, batch, queries, listed))
    assert_same(out, torch.zeros_like(q))


@pytest.mark.parametrize(("queries", "listed"), [(1, 640), (20, 640), (300, 200), (1, 8320)])
def test_full_sizes(gpu, dtype, queries, listed):
    q, kv, indices = random_inputs(gpu, dtype, 1, queries, 64, 512, 9000, listed)
    indices[:, 5::7, :130] = indices[:, 6::7, 64:] = -1
    check(gpu, q, kv, indices.masked_fill(indices % 50 == 0, -1), s_aux=gpu.randn(64, dtype=torch.float32))
