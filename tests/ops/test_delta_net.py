"""The fused middle of a delta-net layer, against float64 and transformers' own layers."""

import pytest
import torch
from transformers import Qwen3_5TextConfig, Qwen3NextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from tests.support.bounds import assert_same
from tests.support.delta_rule import check_net, net_arguments, step_arguments

each_form = pytest.mark.parametrize("tokens", [2, 35], ids=["step", "prefill"])


@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 32, 33, 70])
def test_lengths(target, dtype, tokens):
    check_net(target, net_arguments(target, dtype, 2, tokens, (1, 2)))


@each_form
@pytest.mark.parametrize(
    ("heads", "sizes"), [((1, 1), (128, 128)), ((2, 6), (8, 8)), ((2, 2), (72, 104))], ids=str
)
def test_shapes(target, dtype, tokens, heads, sizes):
    check_net(target, net_arguments(target, dtype, 1, tokens, heads, sizes, parameters=dtype))


@each_form
def test_absent_states_are_zeros(target, dtype, tokens):
    check_net(target, net_arguments(target, dtype, 1, tokens) | {"conv_state": None, "state": None})


@each_form
def test_saturated_gates(target, dtype, tokens):
    arguments = net_arguments(target, dtype, 1, tokens)
    arguments["a"] *= 200
    arguments["z"] *= 100
    arguments["b"][..., 0] *= 200
    check_net(target, arguments)


@each_form
def test_left_padding_leaves_the_states_at_zero(target, dtype, tokens):
    arguments = net_arguments(target, dtype, 1, tokens) | {"conv_state": None, "state": None}
    for name in "qkvzab":
        arguments[name].zero_()
    assert not any(each.any() for each in target.lanewise.functional.delta_rule.delta_net(**arguments))


@pytest.mark.parametrize(("tokens", "length"), [(1, 6), (5, 2**40 + 1)])
def test_a_step_reads_one_slot_and_writes_the_other(target, dtype, tokens, length):
    ops, arguments = target.lanewise.functional.delta_rule, net_arguments(target, dtype, 2, tokens)
    out, conv_state, state = ops.delta_net(**arguments)
    step = step_arguments(target, arguments, length)
    assert_same(ops.delta_net_step(**step), out)
    for name, after in (("conv_state", conv_state), ("state", state)):
        assert_same(step[name + "s"], torch.stack([arguments[name], after]).roll(length, 0))


def test_a_step_follows_its_place(native):
    ops, arguments = native.lanewise.functional.delta_rule, net_arguments(native, torch.bfloat16, 1, 1)
    moved = step_arguments(native, arguments, 0)
    pairs = moved["conv_states"], moved["states"]
    stale = {"conv_states": torch.zeros_like(pairs[0]), "states": torch.zeros_like(pairs[1])}
    assert_same((ops.delta_net_step(**moved | stale), pairs[0][1], pairs[1][1]), ops.delta_net(**arguments))
    assert not any(each.any() for each in stale.values())


@pytest.mark.parametrize("length", [0, 1])
def test_a_place_of_zeros_has_no_states(target, length):
    ops, arguments = target.lanewise.functional.delta_rule, net_arguments(target, torch.bfloat16, 2, 1)
    step = step_arguments(target, arguments, length)
    step["place"].zero_()
    assert_same(
        ops.delta_net_step(**step), ops.delta_net(**arguments | {"conv_state": None, "state": None})[0]
    )


def _qwen3_5_inputs(layer, x):
    qkv = layer.in_proj_qkv(x).split([layer.key_dim, layer.key_dim, layer.value_dim], 2)
    return [
        each.unflatten(2, (2, -1))
        for each in (*qkv, layer.in_proj_z(x), layer.in_proj_a(x), layer.in_proj_b(x))
    ]


def _qwen3_next_inputs(layer, x):
    b, a = layer.in_proj_ba(x).unflatten(2, (2, -1)).chunk(2, 3)
    return [*layer.in_proj_qkvz(x).unflatten(2, (2, -1)).split([32, 32, 48, 48], 3), a, b]


@pytest.mark.parametrize(
    ("config", "layer_type", "inputs"),
    [
        (Qwen3_5TextConfig, Qwen3_5GatedDeltaNet, _qwen3_5_inputs),
        (Qwen3NextConfig, Qwen3NextGatedDeltaNet, _qwen3_next_inputs),
    ],
    ids=["Qwen3.5", "Qwen3-Next"],
)
@torch.no_grad()
def test_a_prefill_and_steps_match_transformers(native, config, layer_type, inputs):
    sizes = {"linear_key_head_dim": 32, "linear_value_head_dim": 16}
    sizes |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    layer = layer_type(config(hidden_size=64, **sizes), 0).to(native.device)
    layer.A_log -= 4
    layer.norm.weight.normal_()
    x, dtype = native.randn(2, 60, 64, dtype=torch.float32, std=3), torch.float16
    constants = layer.conv1d.weight[:, 0].to(dtype), layer.A_log, layer.dt_bias, layer.norm.weight
    outs, states = [], (None, None)
    for part in x.split([45, 1, 1, 8, 5], 1):
        out, *states = native.lanewise.functional.delta_rule.delta_net(
            *(each.to(dtype) for each in inputs(layer, part)),
            *constants,
            layer.norm.variance_epsilon,
            *states,
        )
        outs.append(layer.out_proj(out.float()))
    torch.testing.assert_close(torch.cat(outs, 1), layer(x), rtol=0, atol=8e-3)


def test_qwen_sizes(gpu, dtype):
    for batch, tokens in [(1, 1), (8, 1), (2, 8), (1, 150)]:
        check_net(gpu, net_arguments(gpu, dtype, batch, tokens, (16, 32), (128, 128)))
