import math
from dataclasses import replace

import pytest
import torch

from tests.support import layouts
from tests.support.bounds import assert_same
from tests.support.moe import GPT_OSS, Layer
from tests.support.weights import FORMATS, each_part, random_weight

each_format = pytest.mark.parametrize("weight_format", FORMATS)

# Tokens, top_k, experts, hidden, inner. The mean rows for each expert choose the kernel: up to 8 stream the
# weights, up to 64 take narrow tiles, and more take wide ones. From 2 tokens up, rows are grouped by expert.
SHAPES = {
    "one_token": (1, 3, 5, 288, 96),
    "one_token_long_rows": (1, 2, 2, 4128, 32),
    "one_token_long_inner": (1, 1, 2, 32, 4128),
    "two_tokens": (2, 2, 3, 96, 160),
    "top_1": (7, 1, 4, 64, 32),
    "8_rows_each": (16, 2, 4, 160, 96),
    "20_rows_each": (30, 2, 3, 160, 96),
    "50_rows_each": (50, 2, 2, 96, 160),
    "narrow_tiles_long_rows": (24, 1, 2, 1440, 32),
    "140_rows_each": (210, 2, 3, 288, 160),
}
REGIMES = {"one_token": (1, 2, 4, 64, 32), "gemv": (6, 2, 4, 64, 32), "gemm": (70, 2, 4, 64, 32)}
each_regime = pytest.mark.parametrize("shape", REGIMES.values(), ids=REGIMES)


@pytest.mark.few_processors
@each_format
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, dtype, weight_format, shape):
    options = {"bias": dtype, **GPT_OSS} if sum(shape) % 2 else {}
    Layer.random(target, dtype, weight_format, *shape, **options).check(target)


@pytest.mark.few_processors
@each_format
@pytest.mark.parametrize("name", ["one_token", "two_tokens", "20_rows_each", "50_rows_each", "140_rows_each"])
def test_gradients_match_float64(target, dtype, weight_format, name):
    options = {} if sum(SHAPES[name]) % 2 else {"bias": dtype, **GPT_OSS}
    Layer.random(target, dtype, weight_format, *SHAPES[name], **options).check_backward(target)


@pytest.mark.kernels_ci
@each_format
@pytest.mark.parametrize("tokens", [1, 30])
def test_gpt_oss_layer(target, dtype, weight_format, tokens):
    layer = Layer.random(target, dtype, weight_format, tokens, 2, 3, 64, 32, torch.float32, **GPT_OSS)
    layer.check(target)
    layer.check_backward(target)


ACTIVATIONS = {
    "swiglu": {},
    "swiglu_interleaved": {"interleaved": True},
    "swiglu_clamped": {"limit": 2.5},
    "gelu_tanh": {"activation": "gelu_tanh"},
    "gpt_oss_halves": {"activation": "gpt_oss", "limit": 2.0, "alpha": 1.2},
    "gpt_oss_unclamped": {"activation": "gpt_oss", "interleaved": True},
}


@each_regime
@each_format
@pytest.mark.parametrize("options", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_activations(target, shape, weight_format, options):
    layer = Layer.random(target, torch.float16, weight_format, *shape, torch.float32, **options)
    layer.check(target)
    layer.check_backward(target)


@each_regime
def test_small_arguments_take_any_dtype(target, shape):
    layer = Layer.random(target, torch.bfloat16, "mxfp4", *shape, torch.float16)
    for changed in (
        replace(layer, ids=layer.ids.long(), weights=layer.weights.bfloat16(), down_bias=None),
        replace(layer, weights=layer.weights.half(), gate_up_bias=None, down_bias=layer.down_bias.float()),
    ):
        changed.check(target)
        changed.check_backward(target)


@pytest.mark.parametrize("tokens", [1, 6, 70])
@pytest.mark.parametrize("weight_format", ["dense", "transposed"])
def test_dense_sizes_need_only_be_multiples_of_8(target, weight_format, tokens):
    layer = Layer.random(target, torch.float16, weight_format, tokens, 2, 3, 72, 24, torch.float16)
    layer = replace(layer, x=layouts.embedded(layer.x))
    layer.check(target)
    layer.check_backward(target)


@each_regime
@pytest.mark.parametrize("formats", [("mxfp4", "dense"), ("transposed", "mxfp4")], ids="_then_".join)
def test_the_two_weights_may_differ_in_format(target, shape, formats):
    layer = Layer.random(target, torch.float16, formats[0], *shape)
    layer = replace(layer, down=random_weight(target, formats[1], torch.float16, *shape[2:]))
    layer.check(target)
    layer.check_backward(target)


@each_format
@pytest.mark.parametrize(("tokens", "experts"), [(1, 8), (5, 8), (40, 32), (80, 8), (150, 6)])
def test_every_slot_on_one_expert(target, weight_format, tokens, experts):
    layer = Layer.random(target, torch.bfloat16, weight_format, tokens, 4, experts, 64, 32, torch.bfloat16)
    layer.ids.fill_(5)
    layer.check(target)
    layer.check_backward(target)


@each_format
@pytest.mark.parametrize("options", [{}, GPT_OSS], ids=["halves", "interleaved"])
def test_experts_that_end_in_a_partly_filled_wide_tile(gpu, dtype, weight_format, options):
    counts = gpu.tensor([256 + rest for rest in (1, 16, 17, 80, 96, 97, 128)])
    layer = Layer.random(
        gpu, dtype, weight_format, int(counts.sum()), 1, len(counts), 96, 160, dtype, **options
    )
    layer.ids[:, 0] = torch.repeat_interleave(counts)
    layer.check(gpu)
    layer.check_backward(gpu)


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [(3, 40, 300), (9, 2, 4096), (1500, 3, 7)])
def test_many_experts_or_slots(target, tokens, top_k, experts):
    layer = Layer.random(target, torch.bfloat16, "mxfp4", tokens, top_k, experts, 32, 32)
    layer.ids[0, 0] = experts - 1
    layer.check(target)


@each_regime
@each_format
def test_an_id_out_of_range_adds_nothing_whatever_its_weight(target, shape, weight_format):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape, torch.bfloat16)
    ids = layer.ids.long()
    bad = target.tensor([-1, 4, 2**32 + 1, -(2**63)], torch.int64)
    ids[::2, 0] = bad.repeat(len(ids))[: len(ids[::2])]
    ids[3::5] = 4
    layer = replace(layer, ids=ids, weights=layer.weights.masked_fill((ids < 0) | (ids > 3), math.nan))
    for changed in (layer, replace(layer, ids=torch.full_like(ids, -1))):
        changed.check(target)
        changed.check_backward(target)


@each_regime
@each_format
def test_nan_in_unused_experts_and_other_tokens_never_matters(target, shape, weight_format):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape, torch.bfloat16, **GPT_OSS)
    layer.ids[:] = target.tensor([2, 0])
    for tensor in (layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias):
        each_part(lambda part: part[1::2].fill_(math.nan if part.is_floating_point() else 255), tensor)
    layer.x[1::4, 7] = math.nan
    out = layer.check(target)
    assert out[0].isfinite().all() and out[1::4].isnan().all()


@each_regime
@each_format
@pytest.mark.parametrize("layout", [layouts.followed_by_poison, layouts.offset_by_one])
def test_experts_that_share_storage(target, shape, weight_format, layout):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape)

    def shared(part):
        one = layout(part[:1].mT).mT if weight_format == "transposed" else layout(part[:1])
        return one.expand(part.shape)

    layer = replace(layer, gate_up=each_part(shared, layer.gate_up), down=each_part(shared, layer.down))
    out = layer.check(target)
    layer.check_backward(target)
    if weight_format != "transposed":
        assert_same(
            out, layer.mapped(lambda value: layouts.relaid(torch.Tensor.contiguous, value)).run(target)
        )


@each_regime
@pytest.mark.parametrize("weight_format", ["dense", "mxfp4"])
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, shape, weight_format, layout):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape, torch.bfloat16)
    relaid, out = layer.mapped(lambda value: layouts.relaid(layout, value)), layer.run(target)
    assert_same(relaid.run(target), out)
    assert_same(relaid.run_backward(target, layout(out)), layer.run_backward(target, out))


@each_regime
@each_format
def test_offsets_past_32_bits(target, shape, weight_format):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape)
    layer.ids[:, 0] = 3

    def distant(part):
        return (
            layouts.far_apart(part.mT, 0).mT if weight_format == "transposed" else layouts.far_apart(part, 0)
        )

    out = layer.run(target)
    for name in ("gate_up", "down"):
        moved = replace(layer, **{name: each_part(distant, getattr(layer, name))})
        assert_same(moved.run(target), out)
        assert_same(moved.run_backward(target, out), layer.run_backward(target, out))


@pytest.mark.kernels_ci
@pytest.mark.parametrize("shape", [(0, 2, 3, 32, 32), (3, 0, 3, 32, 32), (3, 2, 3, 0, 32), (3, 2, 3, 32, 0)])
@pytest.mark.parametrize("weight_format", ["dense", "mxfp4"])
def test_empty_inputs(target, weight_format, shape):
    layer = Layer.random(target, torch.bfloat16, weight_format, *shape)
    zeros = torch.zeros_like(layer.x), torch.zeros_like(layer.weights)
    assert_same(layer.run(target), zeros[0])
    assert_same(layer.run_backward(target, layer.x), zeros)


def test_no_experts(target):
    layer = Layer.random(target, torch.bfloat16, "dense", 3, 2, 2, 32, 32)
    assert_same(layer.run(target, gate_up=layer.gate_up[:0], down=layer.down[:0]), torch.zeros_like(layer.x))


# Fewer experts than the models have, since the reference takes them one at a time.
MODELS = {
    "gpt_oss": (torch.bfloat16, "mxfp4", (4, 16, 2880, 2880), {"bias": torch.bfloat16, **GPT_OSS}),
    "gpt_oss_dense": (torch.bfloat16, "transposed", (4, 8, 2880, 2880), {"bias": torch.bfloat16, **GPT_OSS}),
    "qwen3": (torch.bfloat16, "dense", (8, 32, 2048, 768), {}),
    "deepseek_v4": (torch.float16, "mxfp4", (6, 16, 4096, 2048), {"limit": 10.0}),
    "zaya": (torch.float16, "dense", (1, 16, 2048, 2048), {}),
}


@pytest.mark.parametrize("tokens", [1, 8, 64, 4096])
@pytest.mark.parametrize("model", MODELS)
def test_full_size(gpu, model, tokens):
    activations, weight_format, shape, options = MODELS[model]
    layer = Layer.random(gpu, activations, weight_format, tokens, *shape, **options)
    out = layer.check(gpu)
    for _ in range(3):
        assert torch.equal(layer.run(gpu), out)
    if tokens in (8, 4096):
        layer.check_backward(gpu)
