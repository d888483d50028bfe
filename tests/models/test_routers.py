"""The routers that only switching serves, each against its own forward."""

import copy
import importlib

import pytest
import torch
import transformers

from .deepseek import ROUTED, V4
from .tiny import Pair, our_ops

CLASSES = [
    ("deepseek_v3", "DeepseekV3TopkRouter"),
    ("deepseek_v32", "DeepseekV32TopkRouter"),
    ("deepseek_v4", "DeepseekV4TopKRouter"),
    ("deepseek_v4", "DeepseekV4HashRouter"),
    ("glm4_moe", "Glm4MoeTopkRouter"),
    ("glm4_moe_lite", "Glm4MoeLiteTopkRouter"),
    ("glm4v_moe", "Glm4vMoeTextTopkRouter"),
    ("glm_moe_dsa", "GlmMoeDsaTopkRouter"),
    ("minimax", "MiniMaxTopKRouter"),
    ("minimax_m2", "MiniMaxM2TopKRouter"),
    ("minimax_m3_vl", "MiniMaxM3VLTopKRouter"),
]


@pytest.mark.parametrize(("kind", "name"), CLASSES)
def test_each_router_at_its_model_s_count_of_experts(cpu, kind, name):
    config = transformers.AutoConfig.for_model(kind).get_text_config()
    config.hidden_size, config.vocab_size = 32, 9
    stock = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)(config)
    experts, given = len(stock.weight), []
    for tensor in stock.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(std=0.2)
        else:
            tensor.copy_(torch.rand(9, experts).argsort()[:, : stock.top_k])
            given = [torch.randint(9, (2, 5))]
    if kind == "minimax_m2":
        given = [0.2 * torch.randn(experts)]
    ours, x = copy.deepcopy(stock), torch.randn(2, 5, 32)
    ours._lanewise_experts_config = None
    routers = importlib.import_module(f"{cpu.lanewise.__name__}.transformers_support.routers")

    def by_expert(logits, weights, ids):
        return logits, torch.zeros_like(logits).scatter(1, ids, weights)

    def check():
        observed = routers.run_switched_router(ours, x, *given)
        torch.testing.assert_close(by_expert(*observed), by_expert(*stock(x, *given)))

    assert our_ops(check)["moe_route"] == 1


@pytest.mark.parametrize("kind", ROUTED)
def test_a_switched_model_routes_and_trains_as_eager_does(cpu, kind):
    pair = Pair(cpu, kind, ROUTED[kind])
    cpu.lanewise.register_transformers(model=pair.ours)
    routers = list(cpu.lanewise.describe(pair.ours)["lanewise"].values()).count("router")
    assert our_ops(lambda: pair.check(pair.tokens(2, 9)))["moe_route"] == routers > 0
    pair.check_gradients()


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("glm4_moe", ROUTED["glm4_moe"] | {"num_experts_per_tok": 8}, "more experts than its best groups"),
        ("deepseek_v4", V4 | {"scoring_func": "gelu"}, "does not score with GELU"),
    ],
)
def test_a_router_that_the_kernel_cannot_run(cpu, kind, settings, reason):
    pair = Pair(cpu, kind, settings)
    pair.ours.set_attn_implementation("eager")
    cpu.lanewise.register_transformers(model=pair.ours)
    assert reason in cpu.lanewise.describe(pair.ours)["stock"]["model.layers.1.mlp.gate"]
    assert not our_ops(lambda: pair.check(pair.tokens(2, 9)))["moe_route"]
