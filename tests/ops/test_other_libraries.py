"""Agreement with references that other people wrote, run in float64 where they allow it."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from tests.support.attention import attention, random_qkv, visible
from tests.support.bounds import assert_same, assert_within
from tests.support.matmul import rounded_product
from tests.support.moe import GPT_OSS, Layer
from tests.support.weights import random_mxfp4, values_of


def transformers_class(model, name):
    pytest.importorskip("transformers")
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def assert_attention(native, qkv, expected, **options):
    ours = attention(*qkv, native.between_products(qkv[0].dtype), **options)[0]
    assert_within(native.lanewise.flash_attn_func(*qkv, **options), ours._replace(value=expected))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("causal", [False, True])
def test_torch_attention(native, dtype, queries, causal):
    qkv = random_qkv(native, dtype, 2, queries, 150, 6, 2, 64)
    mask = causal_lower_right(queries, 150)._materialize(native.device) if causal else None
    expected = F.scaled_dot_product_attention(
        *(x.double().transpose(1, 2) for x in qkv), mask, enable_gqa=True
    )
    assert_attention(native, qkv, expected.transpose(1, 2), causal=causal)


def test_gpt_oss_attention_with_sinks_and_a_window(native, dtype):
    qkv, sinks = random_qkv(native, dtype, 1, 150, 150, 8, 1, 64), native.randn(8, std=3.0)
    eager = transformers_class("gpt_oss", "eager_attention_forward")
    keep = torch.ones(150, 150, dtype=torch.bool, device=native.device).tril().triu(-127)
    assert_same(keep, visible(150, 150, window_size=(127, 0)))
    module = SimpleNamespace(num_key_value_groups=8, sinks=sinks.double(), training=False)
    expected, _ = eager(module, *(x.double().transpose(1, 2) for x in qkv), keep.double().log(), 0.125)
    assert_attention(native, qkv, expected, causal=True, window_size=(127, 127), s_aux=sinks)


def config_with(**fields):
    sizes = {"hidden_size": 64, "num_experts": 32, "num_local_experts": 32, "num_experts_per_tok": 4}
    inner = {"intermediate_size": 32, "moe_intermediate_size": 32, "hidden_act": "silu"}
    return SimpleNamespace(**sizes, **inner, _experts_implementation="eager", **fields)


V4 = {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "vocab_size": 50}
V3 = {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": True}
ROUTERS = {
    "Qwen3MoeTopKRouter": ("qwen3_moe", {"norm_topk_prob": False}, {"renormalize": False}),
    "GptOssTopKRouter": ("gpt_oss", {}, {}),
    "DeepseekV3TopkRouter": (
        "deepseek_v3",
        V3,
        {"scoring": "sigmoid", "scale": 2.5, "num_groups": 8, "top_groups": 4},
    ),
    "DeepseekV4TopKRouter": ("deepseek_v4", V4, {"scoring": "sqrt_softplus", "scale": 1.5}),
    "DeepseekV4HashRouter": ("deepseek_v4", V4, {"scoring": "sqrt_softplus", "scale": 1.5}),
}


@pytest.mark.parametrize("name", ROUTERS)
def test_transformers_routers(native, name):
    model, fields, options = ROUTERS[name]
    router = transformers_class(model, name)(config_with(**fields)).requires_grad_(False)
    for tensor in (*router.parameters(), *router.buffers()):
        tensor.normal_(std=0.2) if tensor.is_floating_point() else tensor.random_(0, 32)
    router.to(native.device)
    inputs = [native.randn(50, 64, dtype=torch.float32)]
    if hasattr(router, "tid2eid"):
        inputs.append(torch.arange(50, device=native.device))
        options = {**options, "ids": router.tid2eid}
    logits, their_weights, their_ids = router(*inputs)
    ids, weights = native.lanewise.moe_route(
        logits, 4, bias=getattr(router, "e_score_correction_bias", None), **options
    )
    # The order of a token's slots carries no meaning.
    (ids, ours), (their_ids, theirs) = ids.long().sort(stable=True), their_ids.sort(stable=True)
    assert_same(ids, their_ids)
    torch.testing.assert_close(weights.gather(1, ours), their_weights.gather(1, theirs), rtol=1e-5, atol=0)


EXPERTS = {
    "Qwen3MoeExperts": ("qwen3_moe", {}, "dense", {}),
    "DeepseekV4Experts": ("deepseek_v4", {"swiglu_limit": 2.0}, "mxfp4", {"limit": 2.0}),
    "GptOssExperts": (
        "gpt_oss",
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        "mxfp4",
        {"bias": torch.float32, **GPT_OSS},
    ),
}


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("name", EXPERTS)
def test_transformers_experts_and_their_gradients(native, dtype, name, tokens):
    model, fields, weight_format, options = EXPERTS[name]
    layer = Layer.random(native, dtype, weight_format, tokens, 4, 32, 64, 32, **options)
    module = transformers_class(model, name)(config_with(**fields)).to(native.device, torch.float64)
    state = {"gate_up_proj": values_of(layer.gate_up), "down_proj": values_of(layer.down)}
    if model == "gpt_oss":
        state = {key: weight.mT for key, weight in state.items()}
        state.update(gate_up_proj_bias=layer.gate_up_bias, down_proj_bias=layer.down_bias)
    module.load_state_dict(state)

    x, weights = layer.x.double().requires_grad_(), layer.weights.double().requires_grad_()
    out, grad = module(x, layer.ids.long(), weights), native.randn(tokens, 64, dtype=dtype)
    theirs = [out.detach(), *torch.autograd.grad(out, (x, weights), grad.double())]
    between = native.between_products(dtype)
    estimates = [layer.estimate(between), *layer.estimate_gradients(grad, between)]
    results = [layer.run(native), *layer.run_backward(native, grad)]
    for result, estimate, expected in zip(results, estimates, theirs, strict=True):
        assert_within(result, estimate._replace(value=expected))


def test_transformers_reads_the_same_checkpoint_bytes(native):
    convert = pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors
    weight = random_mxfp4(native, 3, 10, 96)
    assert_same(native.lanewise.mxfp4_dequantize(weight), convert(*weight).mT)


@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=str)
def test_torchao_quantizes_to_the_same_bytes(native, source):
    to_mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").to_mx
    weight = (torch.randn(200, 256) * 2.0 ** torch.arange(-100, 100)[:, None]).to(source)
    weight[100, :8], weight[100, 8:32] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7]), 0
    scales, blocks = to_mx(weight, torch.float4_e2m1fn_x2, 32)
    ours = native.lanewise.mxfp4_quantize(weight.to(native.device))
    assert_same(ours.blocks.flatten(1), blocks.view(torch.uint8))
    assert_same(ours.scales, scales.view(torch.uint8))


def through_gguf(function, tensor, kind):
    gguf = pytest.importorskip("gguf")
    result = getattr(gguf.quants, function)(tensor.cpu().numpy(), gguf.GGMLQuantizationType[kind])
    return torch.from_numpy(result).to(tensor.device)


def test_gguf_mxfp4_in_both_directions(native):
    lanewise, raw = (
        native.lanewise,
        through_gguf("quantize", native.randn(2, 9, 2880, dtype=torch.float32), "MXFP4"),
    )
    values = lanewise.mxfp4_dequantize(lanewise.mxfp4_from_gguf(raw), torch.float32)
    assert_same(values, through_gguf("dequantize", raw, "MXFP4"))
    blocks, scales = random_mxfp4(native, 253, 64)
    scales[:, 0] = torch.arange(253)
    theirs = through_gguf("dequantize", lanewise.mxfp4_to_gguf((blocks, scales)), "MXFP4")
    assert_same(lanewise.mxfp4_dequantize((blocks, scales), torch.float32), theirs)


@pytest.mark.parametrize("m", [1, 40])
def test_gguf_q4_0(native, dtype, m):
    raw = through_gguf("quantize", native.randn(33, 288, dtype=torch.float32), "Q4_0")
    x, weight = native.randn(m, 288, dtype=dtype), through_gguf("dequantize", raw, "Q4_0")
    assert_within(native.lanewise.q4_0_matmul(x, raw), rounded_product(x, weight.double().T))
