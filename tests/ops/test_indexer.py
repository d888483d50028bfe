import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.calls import peak_bytes
from tests.support.selection import check_indexer, indexer_inputs


@pytest.mark.few_processors
@pytest.mark.parametrize(
    "shape",
    [
        *[
            (1, 1, 1, 1, 8),
            (2, 3, 257, 64, 128),
            (1, 35, 130, 17, 72),
            (1, 2, 800, 33, 16),
            (2, 9, 63, 5, 256),
        ],
        *[(1, 3, 140, 65, 136), (1, 11, 70, 150, 128)],
    ],
    ids=str,
)
def test_shapes(target, dtype, shape):
    check_indexer(target, *indexer_inputs(target, dtype, *shape), scale=-0.3)


@pytest.mark.few_processors
@pytest.mark.parametrize("heads", [4, 70])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.kernels_ci
def test_hidden_keys_score_minus_infinity_whatever_they_hold(target, heads, index_dtype):
    q, k, weights = indexer_inputs(target, torch.bfloat16, 2, 5, 600, heads, 64)
    far = torch.iinfo(index_dtype).max
    visible = target.tensor([[0, 257, 1, -far, 256], [600, 385, far, 0, 601]], index_dtype)
    k[0, 257:] = math.nan
    check_indexer(target, q, k, weights, visible=visible)


@pytest.mark.parametrize("heads", [3, 40])
def test_a_nan_reaches_only_its_own_query_or_key(target, heads):
    q, k, weights = indexer_inputs(target, torch.bfloat16, 1, 4, 40, heads, 32)
    q[0, 1, 2, 3] = k[0, 7, 0] = weights[0, 3, 0] = math.nan
    check_indexer(target, q, k, weights)


@pytest.mark.parametrize("layout", layouts.ALL)
def test_layouts_and_16_bit_weights(target, layout):
    q, k, weights = indexer_inputs(target, torch.bfloat16, 2, 3, 50, 35, 24)
    scores = target.lanewise.indexer_scores
    assert_same(scores(*map(layout, (q, k, weights.half()))), scores(q, k, weights.half().float()))


@pytest.mark.parametrize("dim", [0, 1])
def test_keys_past_32_bit_offsets(target, dim):
    q, k, weights = indexer_inputs(target, torch.bfloat16, 2, 2, 5, 40, 16)
    check_indexer(target, q, layouts.far_apart(k, dim), weights)


@pytest.mark.parametrize(
    "shape", [(0, 2, 3, 4, 8), (1, 0, 3, 4, 8), (1, 2, 0, 4, 8), (1, 2, 3, 0, 8)], ids=str
)
def test_empty_inputs(target, shape):
    check_indexer(target, *indexer_inputs(target, torch.bfloat16, *shape))


def test_full_size_needs_only_the_scores(gpu, dtype):
    inputs = indexer_inputs(gpu, dtype, 1, 64, 16384, 64, 128)
    check_indexer(gpu, *inputs, visible=gpu.randint(0, 16384, 1, 64))
    assert peak_bytes(lambda: gpu.lanewise.indexer_scores(*inputs)) < 2 * 64 * 16384 * 4
