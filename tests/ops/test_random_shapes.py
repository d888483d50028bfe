"""Seeded draws of sizes and options, for the pairings that the chosen cases miss."""

import random

import pytest
import torch

from tests.support.attention import check_attention, random_qkv
from tests.support.attention_gradients import check_gradients
from tests.support.masks import additive, random_keep
from tests.support.moe import Layer
from tests.support.weights import FORMATS

each_seed = pytest.mark.parametrize("seed", range(16))


def size(draw, largest):
    """Small sizes are as likely as large ones."""
    return round(largest ** draw.random())


@each_seed
def test_attention(target, seed):
    draw = random.Random(seed)
    kv_heads, dtype = size(draw, 3), draw.choice(list(target.dtypes.values()))
    heads = kv_heads * size(draw, 8)
    shape = size(draw, 2), size(draw, 150), size(draw, 900), heads, kv_heads, 8 * size(draw, 32)
    check_attention(
        target,
        *random_qkv(target, dtype, *shape),
        causal=draw.random() < 0.5,
        window_size=[draw.choice([-1, size(draw, 300) - 1]) for _ in range(2)],
        softcap=draw.choice([0.0, 0.0, 2.0]),
        s_aux=target.randn(heads, std=2.0),
    )


@pytest.mark.parametrize("seed", range(8))
def test_masked_attention_and_its_gradients(target, seed):
    draw = random.Random(seed)
    queries, dtype = size(draw, 150), draw.choice(list(target.dtypes.values()))
    keys, kv_heads = draw.choice([queries, 20 + size(draw, 200)]), size(draw, 2)
    heads = kv_heads * size(draw, 5)
    qkv = random_qkv(target, dtype, 2, queries, keys, heads, kv_heads, 8 * size(draw, 32))
    keep = random_keep(target, *(draw.choice([1, extent]) for extent in (2, heads, queries)), keys)
    options = {
        "causal": draw.random() < 0.5,
        "window_size": [draw.choice([-1, 4 + size(draw, 200)]) for _ in range(2)],
        "softcap": draw.choice([0.0, 0.0, 2.0]),
        "attn_mask": draw.choice([keep, additive(keep, dtype)]),
    }
    if keys == queries:
        options["doc_ids"] = target.randint(0, 3, 2, keys).sort().values
    check_attention(target, *qkv, **options)
    check_gradients(target, *qkv, **options)


@each_seed
def test_experts(target, seed):
    draw = random.Random(seed)
    weight_format, dtype = draw.choice(FORMATS), draw.choice(list(target.dtypes.values()))
    unit, experts = 32 if weight_format == "mxfp4" else 8, size(draw, 12)
    shape = (
        size(draw, 200),
        size(draw, min(experts, 4)),
        experts,
        unit * size(draw, 12),
        unit * size(draw, 12),
    )
    options = {
        "activation": draw.choice(["swiglu", "gpt_oss"]),
        "limit": draw.choice([None, 3.0]),
        "interleaved": draw.random() < 0.5,
    }
    layer = Layer.random(target, dtype, weight_format, *shape, draw.choice([None, torch.float32]), **options)
    layer.ids = target.randint(-1, experts + 1, *shape[:2])
    layer.check(target)
    layer.check_backward(target)
