import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.matmul import check_expert_matmul
from tests.support.moe import random_ids
from tests.support.weights import FORMATS, random_weight

each_format = pytest.mark.parametrize("weight_format", FORMATS)

# Tokens, top_k, experts, N, K: one for each kernel, as in the tests of moe_experts.
SHAPES = [
    (1, 3, 5, 40, 288),
    (1, 1, 2, 24, 4128),
    (6, 2, 4, 136, 96),
    (30, 2, 3, 264, 160),
    (24, 1, 2, 1448, 32),
    (50, 2, 2, 40, 1440),
    (210, 2, 3, 264, 288),
]


@pytest.mark.few_processors
@each_format
@pytest.mark.parametrize(("tokens", "top_k", "experts", "n", "k"), SHAPES)
def test_matches_float64(target, dtype, weight_format, tokens, top_k, experts, n, k):
    weight = random_weight(target, weight_format, dtype, experts, n, k)
    x = target.randn(tokens, k, dtype=dtype) if experts % 2 else target.randn(tokens, top_k, k, dtype=dtype)
    check_expert_matmul(target, x, random_ids(target, tokens, top_k, experts), weight, n)


@pytest.mark.kernels_ci
@each_format
@pytest.mark.parametrize("tokens", [1, 4, 40])
@pytest.mark.parametrize("slots", [(), (1,), (3,)], ids=["shared", "broadcast", "own"])
def test_repeated_ids_and_ids_out_of_range(target, weight_format, tokens, slots):
    n, k = (33, 64) if weight_format == "mxfp4" else (33 if weight_format == "dense" else 24, 40)
    ids = target.randint(-1, 4, tokens, 3, dtype=torch.int64)
    ids[0] = target.tensor([1, 2**32 + 1, 1], torch.int64)
    check_expert_matmul(
        target,
        target.randn(tokens, *slots, k),
        ids,
        random_weight(target, weight_format, torch.bfloat16, 3, n, k),
        n,
    )


@pytest.mark.parametrize("tokens", [2, 40])
def test_transposed_weights_with_margins_or_an_odd_width(target, tokens):
    x, ids = target.randn(tokens, 40), random_ids(target, tokens, 2, 3)
    for n in (24, 33):
        check_expert_matmul(target, x, ids, layouts.embedded(target.randn(3, 40, n)).mT, n)


@pytest.mark.parametrize("weight_format", ["dense", "mxfp4"])
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, weight_format, layout):
    weight = random_weight(target, weight_format, torch.bfloat16, 3, 24, 64)
    inputs = target.randn(5, 2, 64), random_ids(target, 5, 2, 3), weight
    relaid = [layouts.relaid(layout, value) for value in inputs]
    assert_same(target.lanewise.expert_matmul(*relaid), target.lanewise.expert_matmul(*inputs))


@pytest.mark.parametrize(
    "sizes", [(0, 2, 3, 8, 32), (3, 0, 3, 8, 32), (3, 2, 0, 8, 32), (3, 2, 3, 0, 32), (3, 2, 3, 8, 0)]
)
def test_empty_inputs(target, sizes):
    tokens, top_k, experts, n, k = sizes
    check_expert_matmul(
        target, target.randn(tokens, k), target.randint(0, 3, tokens, top_k), target.randn(experts, n, k), n
    )


@each_format
@pytest.mark.parametrize("tokens", [1, 8, 64, 2048])
def test_full_size(gpu, weight_format, tokens):
    weight = random_weight(gpu, weight_format, torch.bfloat16, 16, 1536, 2048)
    check_expert_matmul(gpu, gpu.randn(tokens, 2048), random_ids(gpu, tokens, 4, 16), weight, 1536)
