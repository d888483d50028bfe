"""quantize_ and dequantize_ on whole models."""

import copy

import pytest
import torch
from torch import nn

from tests.support.bounds import assert_same


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def toy_model():
    def linear(k=32):
        return nn.Linear(k, 32)

    mlp = nn.ModuleDict({"gate": linear(), "gate_proj": linear(), "router": linear(), "odd": linear(48)})
    model = nn.ModuleDict({"embed": nn.Embedding(32, 32), "mlp": mlp, "proj": linear(), "lm_head": linear()})
    shared = linear()
    model.update({"tied": linear(), "first": shared, "second": shared, "scaled": Scaled(32, 32)})
    model.update({"encoder": nn.TransformerEncoderLayer(32, 2, 32)})
    model.tied.weight = model.embed.weight
    return model


def test_what_is_left_alone(lanewise):
    model = toy_model()
    before = copy.deepcopy(model.state_dict())
    assert lanewise.quantize_(model) == ["mlp.gate_proj", "proj"]
    untouched = [key for key in before if key not in ("mlp.gate_proj.weight", "proj.weight")]
    assert_same([model.state_dict()[key] for key in untouched], [before[key] for key in untouched])
    assert lanewise.quantize_(model) == []


@pytest.mark.parametrize(
    ("skip", "swapped"),
    [(["mlp.*"], ["proj"]), ("proj", ["mlp.gate_proj"]), (("mlp",), ["proj"]), (["*proj"], [])],
)
def test_skip_takes_globs_and_covers_what_lies_under_them(lanewise, skip, swapped):
    assert lanewise.quantize_(toy_model(), skip=skip) == swapped


def test_a_lone_layer_cannot_be_swapped_in_place(lanewise):
    with pytest.raises(RuntimeError, match=r"quantize_: .*from_linear"):
        lanewise.quantize_(nn.Linear(32, 32))
    with pytest.raises(RuntimeError, match=r"dequantize_: .*to_dense"):
        lanewise.dequantize_(lanewise.MXFP4Linear(32, 32))


def test_a_model_on_meta_takes_a_packed_checkpoint(lanewise):
    def build():
        model = nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8))
        assert lanewise.quantize_(model) == ["0", "1"]
        return model

    model, x = build(), torch.randn(3, 64)
    with torch.device("meta"):
        empty = build()
    empty.load_state_dict(model.state_dict(), assign=True)
    assert_same(empty(x), model(x))


def small_moe(model_type, **fields):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=96,
        hidden_size=64,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=32,
        num_experts_per_tok=2,
        initializer_range=0.2,
        **fields,
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()


MODELS = {"gpt_oss": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96}}


@pytest.mark.parametrize("model_type", MODELS)
def test_a_packed_moe_model_equals_the_stock_one_on_the_same_values(lanewise, model_type):
    model = small_moe(model_type, **MODELS[model_type])
    layout = {name: type(module) for name, module in model.named_modules()}
    shapes = {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + ["model.layers.0.mlp.experts"]
    assert lanewise.quantize_(model) == names
    assert model.config._is_quantized
    tokens = torch.randint(0, 96, (2, 9))
    with torch.no_grad():
        packed_logits = model(tokens).logits
        assert lanewise.dequantize_(model) == names
        torch.testing.assert_close(packed_logits, model(tokens).logits, rtol=1e-4, atol=1e-4)
    assert layout == {name: type(module) for name, module in model.named_modules()}
    assert shapes == {key: (value.shape, value.dtype) for key, value in model.state_dict().items()}
    assert not hasattr(model.config, "_is_quantized")


def clamped_after_the_activation(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return nn.functional.silu(gate).clamp(max=7.0) * up.clamp(-7.0, 7.0)


def test_experts_with_another_activation_stay_dense(lanewise):
    gelu = small_moe("qwen3_moe", **MODELS["qwen3_moe"], hidden_act="gelu")
    nearly = small_moe("qwen3_moe", **MODELS["qwen3_moe"])
    vars(nearly.model.layers[0].mlp.experts).update(limit=7.0, _apply_gate=clamped_after_the_activation)
    for model in (gelu, nearly):
        assert not any("experts" in name for name in lanewise.quantize_(model))
        with pytest.raises(RuntimeError, match="cannot be packed, because its activation"):
            lanewise.MXFP4Experts.from_experts(model.model.layers[0].mlp.experts)
