"""Which decoder layers a step fuses. Fused or not, it gives eager's logits."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

FUSED = ["llama", "mistral", "qwen2_moe", "qwen3", "qwen3_moe", "gpt_oss", "granite", "granitemoe"]


def check(pair, fused_layers, *arguments, **options):
    calls = pair.spy(pair.module("decoder", "functional"), "project_qkv", lambda *a: a[4].data_ptr())
    pair.check_greedy(*arguments, **options)
    assert len(set(calls)) == fused_layers
    return pair.lanewise.describe(pair.ours)["unfused"]


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", FUSED)
def test_fused_families(native, switch, kind, packed):
    if kind == "granitemoe" and transformers.__version__.startswith("5.17."):
        assert len(check(switch(native, kind, packed), 0)) == 2  # Its router gives the ids first.
        return
    assert check(switch(native, kind, packed), 2) == {}


@pytest.mark.parametrize(("kind", "packed"), [("qwen3", False), ("gpt_oss", True)])
def test_on_every_target(target, switch, kind, packed):
    assert check(switch(target, kind, packed), 2, ["011111"], 3) == {}


@pytest.mark.parametrize("format", ["mxfp4", "q8_0", "mix"])
def test_other_formats(native, switch, format):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "tie_word_embeddings": True}
    assert check(switch(native, "qwen3_moe", format, **sizes), 2) == {}


def test_gate_and_up_in_two_formats(native, switch):
    reasons = check(switch(native, "llama", "mix"), 0).values()
    assert list(reasons) == ["its gate and up projections differ in format"] * 2


def test_an_unfused_layer_on_every_target(target, switch):
    assert len(check(switch(target, "gemma2"), 0, ["011111"], 3)) == 2


def test_more_rows_than_the_fused_ops_take(native, switch):
    assert check(switch(native), 0, ["011"] * 4 + ["111"] * 5) == {}


@pytest.mark.parametrize(
    ("kind", "settings", "fused", "why"),
    [
        ("helium", {}, 0, "computes something else"),  # It rotates neighbouring channels.
        ("smollm3", {"no_rope_layers": [1, 0]}, 1, "computes something else"),
        ("llama", {"hidden_act": "gelu"}, 0, "computes something else"),
        ("llama", {"mlp_bias": True}, 0, "has a bias"),
        ("olmo2", {}, 0, "not those of Llama's layer"),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, 0, "QK norms span more than a head"),
    ],
)
def test_layers_that_only_look_like_llama_s(native, switch, kind, settings, fused, why):
    reasons = check(switch(native, kind, **settings), fused).values()
    assert len(reasons) == 2 - fused and all(why in each for each in reasons)


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.up_proj(x)) * mlp.gate_proj(x)),
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x).clamp(max=1000)) * mlp.up_proj(x)),
        lambda mlp, x: mlp.down_proj(mlp.act_fn(mlp.gate_proj(x)) * mlp.up_proj(x)) * 1.01,
    ],
    ids=["swapped", "clamped", "scaled"],
)
def test_the_probe_sees_a_small_difference(cpu, switch, monkeypatch, change):
    pair = switch(cpu)
    monkeypatch.setattr(change, "__module__", llama.__name__)
    monkeypatch.setattr(llama.LlamaMLP, "forward", change)
    assert len(check(pair, 0)) == 2


def test_values_of_another_size_than_the_keys(cpu, switch):
    pair = switch(cpu)
    pair.ours.model.layers[0].self_attn.v_proj = torch.nn.Linear(64, 16)
    unfused = pair.lanewise.describe(pair.ours)["unfused"]
    assert unfused == {"model.layers.0": "its keys and values differ in size"}


def test_a_layer_that_is_given_another_tensor_runs_its_own_code(cpu, switch, monkeypatch):
    pair, own = switch(cpu), llama.LlamaDecoderLayer.forward

    def forward(self, *args, shift=0, **kwargs):
        return own(self, *args, **kwargs) + shift

    def call(self, *args, **kwargs):
        return torch.nn.Module.__call__(self, *args, shift=torch.ones(()), **kwargs)

    forward.__module__, forward.__wrapped__ = llama.__name__, own
    monkeypatch.setattr(llama.LlamaDecoderLayer, "forward", forward)
    monkeypatch.setattr(llama.LlamaDecoderLayer, "__call__", call)
    pair.lanewise.register_transformers(model=pair.ours)
    assert check(pair, 0) == {}
