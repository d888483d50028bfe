"""Autocast, the gradients that are refused, and training through packed weights."""

import re

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests.support import calls, layouts
from tests.support.bounds import assert_same
from tests.support.calls import function_name, good_call, loss_of, peak_bytes, with_gradients
from tests.support.moe import GPT_OSS, Layer, activate
from tests.support.weights import random_mxfp4

CAST_BY_AUTOCAST = ("q", "k", "v", "k_cache", "v_cache", "kv", "x", "y", "gate_up", "down", "weight")
# A cache that is appended to has a rule of its own.
CASTING = [
    name
    for name in calls.ALL
    if re.search("matmul|attn|experts|int8|indexer|sparse|hyper|delta_rule", name)
    and not re.search("append|gated$|routed", name)
]


@pytest.mark.parametrize("name", CASTING)
@pytest.mark.parametrize("low", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_as_linear_does(native, name, low):
    call = good_call(native, name, dtype=torch.float32)
    with torch.autocast(native.device, dtype=low):
        result, gradients = with_gradients(call, name)
    for key, value in call.arguments.items():
        if key in CAST_BY_AUTOCAST and isinstance(value, torch.Tensor):
            call.arguments[key] = value.to(low)
    expected, low_gradients = with_gradients(call, name)
    assert_same(result, expected)
    assert_same(list(gradients), [gradient.float() for gradient in low_gradients])


@pytest.mark.parametrize("name", ["moe_route", "topk", "mxfp4_quantize"])
def test_autocast_does_not_round_scores_or_weights_to_be_quantized(native, name):
    call = good_call(native, name, dtype=torch.float32)
    with torch.autocast(native.device, dtype=torch.bfloat16):
        result = call()
    assert_same(result, call())


def test_autocast_casts_shared_experts_once(native):
    call = good_call(native, "expert_matmul", dtype=torch.float32)
    with torch.autocast(native.device, dtype=torch.bfloat16):
        shapes = layouts.copied_shapes(lambda: call(weight=call.arguments["weight"][:1].expand(4, -1, -1)))
    assert sorted(shapes) == [[1, 24, 64], [3, 64]]


REFUSED = [
    ("flash_attn_func:masked", "attn_mask", "detach it"),
    *(("flash_attn_with_kvcache", key, "no backward") for key in ("q", "v_cache")),
    *(("flash_attn_with_kvcache:append", key, "no backward") for key in ("k", "s_aux")),
    ("flash_attn_with_kvcache:append_rotated", "rotary_cos", "no backward"),
    *(("q4_0_matmul", key, "no backward") for key in ("x", "bias")),
    ("int8_attention", "v", "no backward"),
    ("topk", "x", "no backward"),
    ("indexer_scores", "weights", "no backward"),
    ("sparse_attention", "s_aux", "no backward"),
    *(("gated_delta_rule", key, "no backward") for key in ("k", "initial_state")),
    ("hyper_connection_mix", "fn", "no backward"),
    ("hyper_connection_collapse", "x", "no backward"),
    ("hyper_connection_expand", "comb", "no backward"),
]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("name", "key", "remedy"), REFUSED)
def test_a_missing_gradient_raises_in_the_backward_pass(cpu, name, key, remedy, compiled):
    call = good_call(cpu, name)
    expected = call()
    if compiled:
        torch.compiler.reset()
        call.function = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    result = call(**{key: call.arguments[key].requires_grad_()})
    assert_same(result, expected)
    with pytest.raises(
        RuntimeError, match=f"{function_name(name)}: {key} requires a gradient, but .*{remedy}"
    ):
        loss_of(result).backward()


def test_lse_and_quantized_weights_carry_no_gradient(native):
    attention = good_call(native, "flash_attn_varlen_func")
    out, lse = attention(q=attention.arguments["q"].requires_grad_())
    assert out.requires_grad and not lse.requires_grad
    assert not any(
        part.requires_grad for part in native.lanewise.mxfp4_quantize(nn.Parameter(native.randn(2, 32)))
    )


def test_the_selection_bias_gets_no_gradient(native):
    logits, bias = nn.Parameter(native.randn(3, 8)), nn.Parameter(native.randn(8))
    loss_of(native.lanewise.moe_route(logits, 2, bias=bias)).backward()
    assert logits.grad.any() and bias.grad is None
    assert not native.lanewise.moe_route(logits.detach(), 2, bias=bias)[1].requires_grad


@pytest.mark.parametrize("name", calls.GRADIENTS)
def test_second_derivatives_are_refused(native, name):
    call = good_call(native, name)
    leaf = call.arguments[calls.GRADIENTS[name][0]].requires_grad_()
    with pytest.raises(RuntimeError, match="create_graph=True asks for a second derivative"):
        torch.autograd.grad(loss_of(call()), leaf, create_graph=True)


@pytest.mark.parametrize("name", calls.GRADIENTS)
def test_each_gradient_alone_is_the_same(native, name):
    call = good_call(native, name)
    for key, expected in zip(calls.GRADIENTS[name], with_gradients(call, name)[1], strict=True):
        leaf = call.arguments[key].clone().requires_grad_()
        assert_same(torch.autograd.grad(loss_of(call(**{key: leaf})), leaf)[0], expected)


def test_adapters_and_a_router_train_as_on_dequantized_weights(native):
    lanewise, tokens = native.lanewise, 24
    layer = Layer.random(native, torch.float16, "mxfp4", tokens, 2, 4, 64, 32, **GPT_OSS)
    base, wanted = random_mxfp4(native, 64, 64), native.randn(tokens, 64, dtype=torch.float32)
    start = [native.randn(*shape, dtype=torch.float32, std=0.1) for shape in ((64, 4), (4, 64), (64, 4))]

    def packed(x, logits):
        ids, weights = lanewise.moe_route(logits, 2)
        return lanewise.mxfp4_matmul(layer.run(native, x=x.half(), ids=ids, weights=weights), base)

    def plain(x, logits):
        gate_up, down, dense = (
            lanewise.mxfp4_dequantize(w, torch.float32) for w in (layer.gate_up, layer.down, base)
        )
        top, ids = logits.topk(2)
        both = torch.einsum("tkih,th->tki", gate_up[ids], x)
        hidden = activate(both[..., 0::2], both[..., 1::2], "gpt_oss", 7.0)
        return torch.einsum("tkhi,tki,tk->th", down[ids], hidden, top.softmax(-1)) @ dense.T

    def train(block):
        a, b, router = parameters = [nn.Parameter(tensor.clone()) for tensor in start]
        optimizer, x, losses = torch.optim.SGD(parameters, lr=0.02), layer.x.float() / 3, []
        for _ in range(8):
            loss = (block(x + x @ a @ b, x @ router) - wanted).square().sum(1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert losses[-1] < 0.95 * losses[0]
        return [parameter.detach() - first for parameter, first in zip(parameters, start, strict=True)]

    for ours, theirs in zip(train(packed), train(plain), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("tokens", [8, 64])
def test_backward_never_expands_a_weight(gpu, tokens):
    weight, x = random_mxfp4(gpu, 5760, 2880), gpu.randn(tokens, 2880).requires_grad_()
    assert peak_bytes(lambda: gpu.lanewise.mxfp4_matmul(x, weight).sum().backward()) < 5760 * 2880
    layer = Layer.random(gpu, torch.bfloat16, "mxfp4", tokens, 4, 32, 2880, 2880, **GPT_OSS)
    assert peak_bytes(lambda: layer.run_backward(gpu, layer.x)) < 2 * 5760 * 2880  # One expert's, in bf16.


@pytest.mark.parametrize(
    "name",
    [name for name in calls.ALL if not name.endswith(("quantize", "gguf", *calls.SAMPLING, *calls.DECODER))],
)
def test_a_tangent_is_refused_and_never_dropped(native, name):
    call = good_call(native, name)
    key, x = next(iter(call.arguments.items()))
    with pytest.raises(RuntimeError, match="forward-mode"):
        torch.func.jvp(lambda x: call(**{key: x}), (x,), (torch.ones_like(x),))
    with forward_ad.dual_level():
        assert_same(call(), call())  # Inputs with no tangent are constants.
        with torch.no_grad(), pytest.raises(RuntimeError, match="forward-mode"):
            call(**{key: forward_ad.make_dual(x, torch.ones_like(x))})
