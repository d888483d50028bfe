import math

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.calls import good_call
from tests.support.hyper_connection import check_collapse, check_expand, check_mix, random_parameters

F32 = torch.float32
SHAPES = [((1,), 4, 4096), ((2, 3), 1, 8), ((), 3, 1032), ((7,), 5, 72), ((2,), 128, 16)]


@pytest.mark.few_processors
@pytest.mark.parametrize("is_head", [False, True])
@pytest.mark.parametrize(
    ("tokens", "streams", "hidden"), [*SHAPES[:4], ((131,), 4, 200), ((17,), 16, 24), ((13,), 2, 64)], ids=str
)
def test_mix(target, dtype, tokens, streams, hidden, is_head):
    x = target.randn(*tokens, streams, hidden, dtype=dtype, std=3.0)
    check_mix(target, x, *random_parameters(target, streams, hidden, is_head))


@pytest.mark.parametrize("streams", [3, 6])
@pytest.mark.parametrize(
    "options", [{"iterations": 1}, {"iterations": 2, "eps": 0.1}, {"eps": 0.0, "norm_eps": 0.5}], ids=str
)
@pytest.mark.kernels_ci
def test_mix_options(target, streams, options):
    check_mix(target, target.randn(3, streams, 16), *random_parameters(target, streams, 16), **options)


@pytest.mark.parametrize("size", [1e-8, 1e6])
def test_mix_keeps_the_range_of_f32_parameters(target, dtype, size):
    fn, base, scale = random_parameters(target, 4, 32)
    x = target.randn(3, 4, 32, dtype=dtype) * target.tensor([1e-4, 1, 1e4], dtype)[:, None, None]
    check_mix(target, x, fn * size, base, scale / size)


def test_mix_of_zero_and_nan_tokens_and_saturated_logits(target):
    fn, base, scale = random_parameters(target, 4, 32)
    x = target.randn(4, 4, 32)
    x[0], x[2, 1, 5] = 0, math.nan
    check_mix(target, x, fn, base * 60, scale)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("tokens", "streams", "hidden"), SHAPES, ids=str)
@pytest.mark.kernels_ci
def test_collapse(target, dtype, tokens, streams, hidden, gated):
    x = target.randn(*tokens, streams, hidden, dtype=dtype)
    pre = target.randn(*x.shape, dtype=dtype, std=3.0) if gated else target.randn(*tokens, streams, dtype=F32)
    if gated:
        pre[..., 0, :4] = target.tensor([math.inf, -math.inf, 200, -200], dtype)
    check_collapse(target, x, pre, gated, -0.6)


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(("tokens", "streams", "hidden"), SHAPES, ids=str)
@pytest.mark.kernels_ci
def test_expand(target, dtype, tokens, streams, hidden, mixes):
    y, x = target.randn(*tokens, hidden, dtype=dtype), target.randn(*tokens, streams, hidden, dtype=dtype)
    post, comb = target.randn(*tokens, streams, dtype=F32), target.randn(*tokens, streams, streams, dtype=F32)
    check_expand(target, y, x, post, comb if mixes else None)


each_op = pytest.mark.parametrize(
    "name", [f"hyper_connection_{form}" for form in ("mix", "collapse", "collapse:gated", "expand")]
)


@each_op
def test_layouts_and_16_bit_weights(target, name):
    narrow = good_call(target, name).mapped(torch.Tensor.bfloat16)
    kept = {"x", "y", "pre"} if "gated" in name else {"x", "y"}
    wide = {key: value.float() for key, value in narrow.arguments.items() if key not in {*kept, "gated"}}
    for layout in layouts.ALL:
        assert_same(narrow.mapped(layout)(), narrow(**wide))


@each_op
def test_no_tokens(target, name):
    results = [good_call(target, name, tokens)() for tokens in (0, 1)]
    for empty, one in zip(*(each if name.endswith("mix") else [each] for each in results), strict=True):
        assert_same(empty, one[:0])


def test_mix_at_full_size(gpu, dtype):
    check_mix(gpu, gpu.randn(2048, 4, 4096, dtype=dtype), *random_parameters(gpu, 4, 4096))
