"""A decode step's attention against float64, and what it writes to the cache."""

import math

import pytest
import torch

from tests.support import decoder, layouts
from tests.support.bounds import assert_same
from tests.support.calls import captured
from tests.support.decoder import attention_arguments, check_attention, place_of


def check(target, dtype, *sizes, **options):
    return check_attention(target, attention_arguments(target, dtype, *sizes, **options))


@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
@pytest.mark.kernels_ci
def test_norm_rotary_and_padding(target, dtype, head_size):
    check(
        target, dtype, 2, (2, 1), head_size, 70, (0, 9), norm=True, angles=(2, head_size), weight_offset=1.0
    )


@pytest.mark.parametrize("head_size", [8, 16, 24, 48, 72, 80, 136, 240, 272, 504])
def test_heads_that_do_not_fill_their_tile(target, head_size):
    angles = (1, head_size // 2) if head_size % 16 == 0 else None
    check(target, torch.float16, 3, (2, 1), head_size, 5, norm=True, angles=angles)


@pytest.mark.parametrize("angles", [None, (1, 16), (1, 32), (2, 16)], ids=str)
def test_each_shape_of_angles_without_a_norm(target, angles):
    check(target, torch.float16, 2, (2, 2), 32, 3, (0, 0), angles=angles)


@pytest.mark.parametrize(
    ("head_size", "rotated", "angles"), [(256, 64, 64), (64, 32, 32), (64, 32, 16), (72, 16, 16), (24, 16, 8)]
)
def test_partial_rotary(target, head_size, rotated, angles):
    check(target, torch.float16, 2, (2, 1), head_size, 5, norm=True, angles=(1, angles), rotated=rotated)


# A tile has 16 rows, or 64 for RDNA3's largest heads, and each tile appends the keys that it needs.
@pytest.mark.parametrize(
    ("tokens", "heads", "head_size"),
    [(1, (1, 1), 16), (1, (17, 1), 16), (4, (8, 2), 16), (5, (7, 1), 16), (8, (6, 2), 80), (8, (9, 1), 144)],
    ids=str,
)
def test_tokens_and_gqa(target, tokens, heads, head_size):
    check(target, torch.float16, tokens, heads, head_size, 11, angles=(1, head_size))


@pytest.mark.few_processors
@pytest.mark.parametrize("length", [0, 1, 56, 57, 63, 64, 380, 700])
def test_new_keys_on_both_sides_of_a_step_or_a_split(target, length):
    check(target, torch.float16, 8, (3, 1), 16, length, spare=0)


@pytest.mark.parametrize("window", [0, 1, 63, 127, 1000])
def test_windows(target, window):
    check(target, torch.float16, 7, (3, 1), 16, 200, (0, 150), window_left=window)


def test_sinks_softcap_and_scale(target, dtype):
    sinks = target.tensor([-math.inf, 0, 3, 30], torch.float32)
    for length, options in [(2, {"scale": 0.7}), (400, {"softcap": 2.0}), (40, {"scale": -0.3})]:
        check(target, dtype, 2, (4, 2), 16, length, sinks=sinks, **options)


@pytest.mark.parametrize("first", [0, 90, 2**33])
def test_left_padding_in_a_buffer_that_starts_anywhere(target, first):
    """Padding ends before the buffer, at its start, within it, and just before the new tokens."""
    paddings = (0, first, first + 65, first + 70)
    check(target, torch.float16, 2, (2, 1), 16, first + 70, paddings, first=first)
    check(target, torch.float16, 2, (2, 1), 16, first + 70, paddings, first=first, window_left=20)


@pytest.mark.parametrize("most_keys", [-1, 1, 3000, 2**40])
def test_a_wrong_hint_changes_only_the_splits(target, most_keys):
    for length in (0, 300):
        check(target, torch.float16, 3, (2, 1), 16, length, most_keys=most_keys)


@pytest.mark.parametrize("most_keys", [1, 400])
@pytest.mark.parametrize(
    ("length", "padding"),
    [(111, 0), (2**32 + 105, 0), (99, 0), (-1, 0), (105, 106), (105, 2**32)],
    ids=["past the end", "fits in 32 bits", "before the first", "negative", "new padding", "huge padding"],
)
def test_lengths_that_do_not_fit_give_zeros_and_write_nothing(target, length, padding, most_keys):
    arguments = attention_arguments(target, torch.float16, 2, (2, 1), 16, 110, first=100, spare=0)
    changes = {"lengths": target.tensor([length, padding], torch.int64), "most_keys": most_keys}
    before = arguments["cache"].clone()
    assert_same(decoder.run(target, "step_attention", arguments | changes), torch.zeros_like(arguments["q"]))
    assert_same(arguments["cache"], before)


def test_huge_tiny_and_zero_heads_in_f16(target):
    arguments = attention_arguments(target, torch.float16, 3, (2, 1), 32, 4, norm=True, angles=(1, 32))
    for heads in (arguments["q"], arguments["k"]):
        heads[0, 0, 0, 5], heads[0, 1] = 65504, 0
        heads[0, 2] *= 1e-5
    check_attention(target, arguments | {"epsilon": 1e-12})


def test_nan_stays_in_its_head_and_its_sequence(target):
    arguments = attention_arguments(target, torch.float16, 1, (4, 2), 16, 9, (0, 0), norm=True)
    arguments["q"][0, 0, 1, 3] = arguments["k"][1, 0, 1, 15] = math.nan
    is_nan = check_attention(target, arguments).isnan().any(-1)
    assert is_nan[:, 0].tolist() == [[False, True, False, False], [False, False, True, True]]


def test_any_layout_of_heads(target):
    arguments = attention_arguments(
        target, torch.bfloat16, 2, (4, 2), 16, 9, (0, 2), norm=True, angles=(2, 8)
    )
    expected = decoder.run(target, "step_attention", arguments), arguments["cache"].clone()
    for layout in layouts.ALL:
        arguments["cache"][:, :, :, 9:] = math.nan
        relaid = {name: layout(arguments[name]) for name in ("q", "k", "v", "cos", "sin")}
        assert_same((decoder.run(target, "step_attention", arguments | relaid), arguments["cache"]), expected)


def test_a_cache_past_32_bits(target):
    arguments = attention_arguments(target, torch.float16, 2, (2, 2), 16, 9, (0, 2), spare=0)
    small, capacity = arguments["cache"], 2**25
    storage = torch.UntypedStorage(small[:, :, :, 0].nbytes * capacity, device=target.device)
    cache = small.new_empty(0).set_(storage).view(2, 2, 2, capacity, 16)
    used = cache[:, :, :, -11:].copy_(small)
    large = {"cache": cache, "place": place_of(cache), "lengths": arguments["lengths"] + capacity - 11}
    assert_same(decoder.run(target, "step_attention", arguments | large), check_attention(target, arguments))
    assert_same(used, small)


@pytest.mark.parametrize(("tokens", "heads", "head_size"), [(1, (64, 8), 64), (8, (32, 4), 128)], ids=str)
def test_a_real_layer(gpu, dtype, tokens, heads, head_size):
    options = {"norm": True, "angles": (2, head_size), "sinks": gpu.randn(heads[0], dtype=dtype)}
    for window in (-1, 127):
        check(gpu, dtype, tokens, heads, head_size, 9000, (0, 777), window_left=window, **options)


def test_a_graph_follows_a_cache_that_moves(gpu, dtype):
    def step(length, **options):
        return attention_arguments(gpu, dtype, 2, (8, 2), 64, length, norm=True, angles=(1, 64), **options)

    fixed = step(500)
    decoder.run(gpu, "step_attention", fixed)
    graph, out = captured(lambda: decoder.run(gpu, "step_attention", fixed))
    old = fixed["cache"].clone()
    for length, first in [(3, 0), (3000, 0), (3000, 2900)]:
        moved = step(length, first=first)
        for name, value in moved.items():
            if isinstance(value, torch.Tensor) and name != "cache":
                fixed[name].copy_(value)
        before = moved["cache"].clone()
        graph.replay()
        decoder.assert_attended(gpu, moved, before, out)
    assert_same(fixed["cache"], old)
