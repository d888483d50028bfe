import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.selection import check_sparse, sparse_inputs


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
    check_sparse(
        target, *sparse_inputs(target, dtype, *shape), s_aux=target.randn(shape[2], dtype=torch.float32)
    )


@pytest.mark.few_processors
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("with_sinks", [False, True])
def test_skipped_entries_anywhere_and_rows_that_nobody_lists(target, index_dtype, with_sinks):
    q, kv, indices = sparse_inputs(target, torch.bfloat16, 1, 17, 34, 32, 80, 600)
    indices = indices.to(index_dtype).clamp(1, 78)
    kv[:, 0] = kv[:, 79] = math.nan
    lists, far = indices[0], torch.iinfo(index_dtype)
    lists[0] = lists[1, :-1] = lists[2, 1:] = lists[3, ::2] = lists[4, 60:530] = -1
    lists[5, :4] = target.tensor([80, far.max, far.min + 5, -2], index_dtype)
    lists[6, 3:] = -1
    lists[6, 30::30] = 7  # Repeats round alike, and the bound allows for no more than 25 that do.
    out = check_sparse(target, q, kv, indices, s_aux=target.randn(34) if with_sinks else None)
    assert not out[0, 0].any()


@pytest.mark.few_processors
@pytest.mark.parametrize("scale", [0.0, -0.4, 5.0])
@pytest.mark.kernels_ci
def test_scales_and_extreme_sinks(target, scale):
    q, kv, indices = sparse_inputs(target, torch.bfloat16, 1, 17, 36, 16, 90, 200)
    indices[..., 5::7] = -1
    sinks = target.tensor([-math.inf, -200, 0, 200] * 9, torch.float32)
    check_sparse(target, q, kv, indices, softmax_scale=scale, s_aux=sinks)


@pytest.mark.parametrize("listed", [5, 770])
def test_one_query_whose_list_is_split(target, listed):
    q, kv, indices = sparse_inputs(target, torch.bfloat16, 3, 1, 20, 40, 900, listed)
    indices = indices.clamp(min=1)
    kv[:, 0] = math.nan
    indices[0] = indices[1, :, :-2] = indices[2, :, 1::3] = -1
    for scale, sinks in [(None, None), (-0.4, target.tensor([-math.inf, -200, 0, 200] * 5, torch.float32))]:
        assert not check_sparse(target, q, kv, indices, softmax_scale=scale, s_aux=sinks)[0].any()


@pytest.mark.parametrize("layout", layouts.ALL)
def test_layouts(target, layout):
    inputs, attend = (
        sparse_inputs(target, torch.bfloat16, 2, 9, 33, 40, 30, 20),
        target.lanewise.sparse_attention,
    )
    assert_same(attend(*map(layout, inputs)), attend(*inputs))


def test_queries_with_heads_first_and_part_of_a_cache_are_read_in_place(native):
    q, kv, indices = sparse_inputs(native, torch.bfloat16, 2, 4, 4, 64, 30, 20)
    assert (
        layouts.copied_shapes(lambda: native.lanewise.sparse_attention(q.transpose(1, 2), kv[:, :9], indices))
        == []
    )


@pytest.mark.parametrize("dim", [0, 1])
def test_rows_past_32_bit_offsets(target, dim):
    q, kv, indices = sparse_inputs(target, torch.bfloat16, 2, 9, 33, 16, 3, 9)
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


@pytest.mark.parametrize(("queries", "listed"), [(1, 640), (2, 2000), (20, 640), (300, 200), (1, 8320)])
def test_full_sizes(gpu, dtype, queries, listed):
    q, kv, indices = sparse_inputs(gpu, dtype, 1, queries, 64, 512, 9000, listed)
    indices[:, 5::7, :130] = indices[:, 6::7, 64:] = -1
    check_sparse(
        gpu, q, kv, indices.masked_fill(indices % 50 == 0, -1), s_aux=gpu.randn(64, dtype=torch.float32)
    )


@pytest.mark.parametrize("listed", [40, 640, 2000])
def test_a_list_that_the_previous_kernel_is_still_writing(gpu, listed):
    """Attention starts while top-k runs, and finds the last replay's list there."""
    q, kv, _ = sparse_inputs(gpu, torch.bfloat16, 1, 1, 64, 512, 100_000, 1)
    scores = gpu.randn(1, 1, 100_000, dtype=torch.float32)

    def attend_to_the_best():
        indices = gpu.lanewise.topk(scores, listed)[1]
        return indices, gpu.lanewise.sparse_attention(q, kv, indices)

    attend_to_the_best()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        indices, out = attend_to_the_best()
    for replay in range(8):
        if replay % 2:  # Only the last entry changes.
            scores[0, 0, indices[0, 0, -1]] = -math.inf
        else:
            scores.normal_()
        graph.replay()
        torch.cuda.synchronize()
        assert_same(out, check_sparse(gpu, q, kv, indices))
