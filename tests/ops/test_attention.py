import math

import pytest
import torch

from tests.support import layouts
from tests.support.attention import check_attention, random_qkv
from tests.support.bounds import Estimate, assert_same, assert_within, rounding_error

CAUSAL = {"causal": True}

# batch, queries, keys, query heads, KV heads, head size. Kernels change at 16 rows for each KV head, at
# head sizes of 64, 128 and 256, at tiles of 128 rows by 64 keys, and where a few blocks face many keys.
SHAPES = {
    "one_key": ((1, 1, 1, 1, 1, 8), {}),
    "decode_64": ((2, 1, 77, 8, 2, 64), CAUSAL),
    "decode_128": ((1, 1, 129, 7, 1, 128), {}),
    "decode_256": ((1, 2, 65, 4, 2, 256), CAUSAL),
    "decode_512": ((2, 1, 49, 16, 2, 512), CAUSAL),
    "16_rows": ((1, 4, 64, 8, 2, 64), CAUSAL),
    "8_rows": ((1, 2, 96, 4, 1, 24), {}),
    "9_rows": ((1, 3, 97, 3, 1, 72), CAUSAL),
    "65_rows": ((1, 65, 95, 1, 1, 8), {}),
    "257_rows": ((1, 257, 577, 1, 1, 24), CAUSAL),
    "17_rows": ((1, 17, 63, 2, 2, 64), CAUSAL),
    "32_heads_share_one": ((1, 1, 70, 32, 1, 40), {}),
    "split_64": ((1, 1, 1300, 4, 2, 64), CAUSAL),
    "split_128": ((2, 3, 1025, 4, 1, 128), CAUSAL),
    "split_256": ((1, 1, 1100, 2, 1, 256), {}),
    "split_512": ((1, 1, 600, 2, 1, 512), {}),
    "split_window": ((1, 2, 2100, 2, 1, 64), {"window_size": (700, 0)}),
    "split_many_rows_64": ((1, 20, 1300, 3, 1, 64), CAUSAL),
    "split_many_rows_128": ((1, 33, 1100, 1, 1, 128), {}),
    "split_many_rows_256": ((1, 18, 1030, 1, 1, 256), CAUSAL),
    "prefill_127": ((1, 127, 127, 2, 1, 64), CAUSAL),
    "prefill_128": ((2, 128, 128, 1, 1, 128), CAUSAL),
    "prefill_129": ((1, 129, 129, 1, 1, 256), CAUSAL),
    "prefill_33": ((1, 33, 100, 3, 1, 512), {"window_size": (50, 0)}),
    "prefill_513": ((1, 513, 513, 1, 1, 64), CAUSAL),
    "bidirectional": ((2, 130, 257, 2, 2, 128), {}),
    "group_of_7": ((2, 45, 100, 14, 2, 64), CAUSAL),
    "chunk_after_cache": ((1, 70, 333, 4, 1, 128), CAUSAL),
    "more_queries_than_keys": ((1, 300, 70, 2, 1, 64), CAUSAL),
    "sliding_window": ((1, 321, 321, 2, 1, 64), {"causal": True, "window_size": (127, 127)}),
    "window_of_one": ((1, 140, 140, 2, 2, 128), {"window_size": (0, 0)}),
    "two_sided_window": ((1, 200, 260, 3, 1, 64), {"window_size": (37, 70)}),
    "left_bound_alone": ((1, 150, 150, 1, 1, 128), {"window_size": (20, -1)}),
    "right_bound_alone": ((1, 150, 90, 1, 1, 64), {"window_size": (-1, 5)}),
    "window_wider_than_32_bits": ((1, 40, 50, 1, 1, 64), {"window_size": (2**40, 2**31)}),
}

# One shape for each way that the work is divided.
REGIMES = {
    "few_rows": (2, 2, 90, 4, 2, 64),
    "split_keys": (1, 1, 1200, 4, 2, 128),
    "many_rows": (2, 70, 150, 4, 2, 128),
}
each_regime = pytest.mark.parametrize("shape", REGIMES.values(), ids=REGIMES)


@pytest.mark.few_processors
@pytest.mark.parametrize(("shape", "options"), SHAPES.values(), ids=SHAPES)
def test_matches_float64(target, dtype, shape, options):
    check_attention(target, *random_qkv(target, dtype, *shape), **options)


@pytest.mark.kernels_ci
@pytest.mark.parametrize("queries", [1, 37])
def test_every_option_together(target, dtype, queries):
    q, k, v = random_qkv(target, dtype, 2, queries, 67, 4, 2, 40)
    sinks = target.randn(4, dtype=torch.float32)
    check_attention(
        target, q, k, v, softmax_scale=0.3, causal=True, window_size=(40, 3), softcap=5.0, s_aux=sinks
    )


@pytest.mark.parametrize("queries", [2, 130])
@pytest.mark.parametrize("head_size", [8, 24, 56, 72, 80, 96, 120, 136, 192, 248, 264, 392, 504])
def test_head_sizes_between_the_tile_widths(target, head_size, queries):
    qkv = random_qkv(target, torch.bfloat16, 1, queries, 130, 2, 1, head_size)
    check_attention(target, *map(layouts.embedded, qkv), causal=True)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
def test_softcap(target, dtype, head_size, queries):
    q, k, v = random_qkv(target, dtype, 1, queries, 70, 2, 1, head_size)
    check_attention(target, 4 * q, k, v, causal=True, softcap=3.0)


@each_regime
@pytest.mark.parametrize("scale", [0.0, -0.2, 30.0])
def test_any_finite_scale(target, shape, scale):
    check_attention(target, *random_qkv(target, torch.float16, *shape), softmax_scale=scale, causal=True)


@each_regime
@pytest.mark.parametrize("sink_type", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_sinks_from_absent_to_dominant(target, shape, sink_type):
    sinks = target.tensor([-math.inf, -3.0, 4.0, 200.0], sink_type)
    check_attention(target, *random_qkv(target, torch.bfloat16, *shape), causal=True, s_aux=sinks)


@each_regime
@pytest.mark.parametrize("trend", [1, -1], ids=["rising", "falling"])
def test_scores_that_keep_moving_the_running_maximum(target, dtype, shape, trend):
    q, k, v = random_qkv(target, dtype, *shape)
    q[..., 0] = 8
    k[..., 0] = trend * torch.linspace(-150, 150, k.shape[1])[:, None]
    check_attention(target, q, k, v)


@each_regime
def test_scores_that_are_all_far_below_zero(target, shape):
    q, k, v = random_qkv(target, torch.float16, *shape)
    q[..., 0], k[..., 0] = 100, -200
    check_attention(target, q, k, v, causal=True)


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    ("queries", "keys", "means"), [(4, 10, [3, 3.5, 4, 4.5]), (6, 3, [0, 0, 0, 0, 0.5, 1])]
)
def test_causal_masks_align_bottom_right(target, queries, keys, means):
    q, k, v = random_qkv(target, torch.bfloat16, 1, queries, keys, 1, 1, 64)
    v[:] = torch.arange(keys)[:, None, None]
    out = target.lanewise.flash_attn_func(torch.zeros_like(q), k, v, causal=True)
    assert out[0, :, 0, 0].tolist() == means


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (70, 3), (300, 40), (3, 0), (70, 0)])
def test_a_row_with_no_key_gives_zero_and_its_sink(target, queries, keys):
    q, k, v = random_qkv(target, torch.bfloat16, 2, queries, keys, 2, 1, 64)
    sinks, blind = target.tensor([-3.0, 4.0], torch.float32), queries - keys
    for options, expected_lse in (({}, torch.full_like(sinks, -math.inf)), ({"s_aux": sinks}, sinks)):
        out, lse = check_attention(target, q, k, v, causal=True, **options)
        assert not out[:, :blind].any()
        torch.testing.assert_close(lse[:, :, :blind], expected_lse[:, None].expand(2, 2, blind))


@each_regime
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_keys_before_every_window_never_matter(target, shape, poison):
    q, k, v = random_qkv(target, torch.bfloat16, *shape)
    left = k.shape[1] // 2 - 7
    unseen = k.shape[1] - q.shape[1] - left
    results = []
    for fill in (0.0, poison):
        k[:, :unseen] = v[:, :unseen] = fill
        results.append(target.lanewise.flash_attn_func(q, k, v, window_size=(left, 0), return_lse=True))
    assert_same(*results)


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("length", [1, 37, 129])
def test_unused_cache_slots_never_matter(target, length, queries):
    q, k, v = random_qkv(target, torch.bfloat16, 2, queries, 256, 4, 2, 64)
    k[:, length:] = v[:, length:] = math.nan
    check_attention(target, q, k[:, :length], v[:, :length])


@each_regime
def test_nan_reaches_only_the_rows_that_read_it(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape)
    expected = target.lanewise.flash_attn_func(q, k, v)
    q[0, 0, 0, 5] = k[0, 50, 1, 3] = math.nan
    expected[0, 0, 0] = expected[0, :, 2:] = math.nan
    assert_same(target.lanewise.flash_attn_func(q, k, v), expected)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_long_tail_of_small_probabilities_is_not_lost(target, dtype, queries):
    keys = 8192 if target.device == "cpu" else 131072
    q, k, v = (torch.zeros_like(tensor) for tensor in random_qkv(target, dtype, 1, queries, keys, 1, 1, 64))
    q[..., 0], k[:, 0, :, 0], v[:, 1:] = 8, 9, 1
    tail = (keys - 1) / (keys - 1 + math.exp(9))
    expected = torch.full_like(q, tail, dtype=torch.float64)
    # All the small probabilities round the same way, so their errors add up.
    slack = rounding_error(expected, target.between_products(dtype)) + 1e-4
    assert_within(target.lanewise.flash_attn_func(q, k, v), Estimate(expected, slack))


@each_regime
@pytest.mark.parametrize("layout", layouts.ALL)
def test_any_layout_gives_the_same_bits(target, shape, layout):
    inputs = (*random_qkv(target, torch.bfloat16, *shape), target.randn(4))

    def run(q, k, v, sinks):
        return target.lanewise.flash_attn_func(q, k, v, causal=True, s_aux=sinks, return_lse=True)

    assert_same(run(*map(layout, inputs)), run(*inputs))


@pytest.mark.parametrize("tokens", [3, 70])
def test_usual_views(target, tokens):
    q, k, v = target.randn(2, tokens, 8, 64).split([4, 2, 2], dim=2)
    check_attention(target, q, k, v, causal=True)
    check_attention(target, *(x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)), causal=True)
    check_attention(target, q, k[:1].expand_as(k), v[:, :, :1].expand_as(v), causal=True)
    check_attention(target, q[:, :1].expand_as(q), k, v[:, :1].expand_as(v), causal=True)


@pytest.mark.parametrize("queries", [3, 40])
@pytest.mark.parametrize("dim", [0, 1, 2], ids=["batch", "token", "head"])
def test_offsets_past_32_bits(target, dim, queries):
    q, k, v = random_qkv(target, torch.bfloat16, 3, queries, 70, 3, 3, 64)
    expected = target.lanewise.flash_attn_func(q, k, v)
    assert_same(target.lanewise.flash_attn_func(layouts.far_apart(q, dim), k, v), expected)
    assert_same(target.lanewise.flash_attn_func(q, layouts.far_apart(k, dim), v), expected)
    assert_same(target.lanewise.flash_attn_func(q, k, layouts.far_apart(v, dim)), expected)


@pytest.mark.kernels_ci
@pytest.mark.parametrize(
    "shape", [(0, 3, 5, 2, 1, 64), (2, 0, 5, 2, 1, 64), (2, 3, 5, 0, 1, 64), (1, 0, 0, 2, 2, 8)]
)
def test_empty_inputs(target, shape):
    q, k, v = random_qkv(target, torch.bfloat16, *shape)
    out, lse = target.lanewise.flash_attn_func(q, k, v, return_lse=True)
    assert (out.shape, lse.shape) == (q.shape, (shape[0], shape[3], shape[1]))


@each_regime
def test_asking_for_lse_changes_nothing(target, shape):
    qkv = random_qkv(target, torch.bfloat16, *shape)
    assert_same(
        target.lanewise.flash_attn_func(*qkv), target.lanewise.flash_attn_func(*qkv, return_lse=True)[0]
    )


FULL_SIZES = {
    "qwen3_prefill": ((1, 4096, 4096, 8, 2, 128), CAUSAL),
    "gpt_oss_prefill": ((2, 2048, 2048, 16, 2, 64), {"causal": True, "window_size": (127, 0)}),
    "wide_heads": ((3, 1000, 1500, 8, 4, 256), {}),
    "gemma_4_prefill": ((2, 1000, 1500, 16, 2, 512), CAUSAL),
    "gemma_4_decode": ((3, 1, 20000, 16, 2, 512), CAUSAL),
    "many_short_sequences": ((300, 65, 65, 8, 8, 64), CAUSAL),
    "decode_32k": ((1, 1, 32768, 32, 8, 128), CAUSAL),
    "batched_decode": ((32, 2, 2049, 64, 8, 64), CAUSAL),
    "chunk_after_32k": ((1, 200, 32768, 8, 2, 128), CAUSAL),
    "batch_past_a_grid_dimension": ((66000, 1, 3, 2, 1, 8), {}),
    "heads_past_a_grid_dimension": ((1, 17, 3, 66000, 66000, 8), {}),
}


@pytest.mark.parametrize(("shape", "options"), FULL_SIZES.values(), ids=FULL_SIZES)
def test_full_size(gpu, dtype, shape, options):
    q, k, v = random_qkv(gpu, dtype, *shape)
    options = {**options, "s_aux": gpu.randn(shape[3])}
    first = check_attention(gpu, q, k, v, **options)
    for _ in range(3):
        assert_same(gpu.lanewise.flash_attn_func(q, k, v, return_lse=True, **options), first)
