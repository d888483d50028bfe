"""`generate` on a switched model: our cache, step and fused layers, against eager."""

import pytest
import torch

from tests.models.tiny import DECODER, DECODERS, Pair, our_ops

FUSED = {
    "llama": {},
    "mistral": DECODERS["mistral"],
    "qwen3": DECODERS["qwen3"],
    "qwen3_moe": DECODERS["qwen3_moe"],
    "gpt_oss": DECODERS["gpt_oss"],
    "granite": {"residual_multiplier": 0.3, "attention_multiplier": 0.3},
    "granitemoe": {"residual_multiplier": 0.3, **DECODERS["granitemoe"]},
}


def switched(target, kind, settings=None, packed=False):
    pair = Pair(target, kind, DECODER | (FUSED[kind] if settings is None else settings))
    if packed:
        pair.pack()
    pair.lanewise.register_transformers(model=pair.ours)
    return pair


def assert_replayed(pair):
    expected = None if pair.device.type == "cuda" else "the CPU has no graphs"
    assert pair.lanewise.describe(pair.ours)["why_not_replayed"] == expected


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", FUSED)
def test_fused_families(target, kind, packed):
    pair = switched(target, kind, packed=packed)
    assert pair.lanewise.describe(pair.ours)["unfused"] == {}
    ops = our_ops(lambda: pair.check_generation(pair.padding("0001111", "1111111"), 8))
    assert ops["project_qkv"] == ops["step_attention"] > 0
    assert_replayed(pair)


def test_a_layer_of_another_form_runs_unfused(target):
    pair = switched(target, "gemma2", DECODERS["gemma2"])
    ops = our_ops(lambda: pair.check_generation(pair.padding("0001111", "1111111"), 8))
    assert ops["step_attention"] > 0 == ops["project_qkv"]
    assert len(pair.lanewise.describe(pair.ours)["unfused"]) == 2
    assert_replayed(pair)
