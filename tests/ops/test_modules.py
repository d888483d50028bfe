"""MXFP4Linear and MXFP4Experts, and the state dicts that they store."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.support.bounds import assert_same, assert_within
from tests.support.moe import GPT_OSS, Layer


def stored_linear():
    """A state dict as version 1 writes it. It must keep loading, so never edit it."""
    codes = bytes.fromhex("10325476 98badcfe 00000000 000000f7  01000000 00000000 00000000 00000020")
    return {
        "weight": torch.tensor([list(codes), list(codes[::-1])], dtype=torch.uint8),
        "weight_scales": torch.tensor([[128, 125], [127, 130]], dtype=torch.uint8),
        "bias": torch.tensor([0.5, -1.0], dtype=torch.bfloat16),
    }


STORED_WEIGHT = [
    [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12, *[0] * 14, 12, -12, 0.125, *[0] * 30, 0.25],
    [
        0,
        1,
        *[0] * 28,
        0.5,
        0,
        48,
        -48,
        *[0] * 14,
        -32,
        -48,
        -16,
        -24,
        -8,
        -12,
        0,
        -4,
        32,
        48,
        16,
        24,
        8,
        12,
        0,
        4,
    ],
]


def test_a_stored_linear_keeps_its_meaning(native):
    layer = native.lanewise.MXFP4Linear(64, 2, device=native.device, dtype=torch.bfloat16)
    layer.load_state_dict(stored_linear())
    out = layer(torch.eye(64, dtype=torch.bfloat16, device=native.device))
    assert_same(out, (torch.tensor(STORED_WEIGHT).T + stored_linear()["bias"]).bfloat16())
    assert_same(dict(layer.state_dict()), stored_linear())


def test_state_dicts_hold_only_plain_tensors(lanewise):
    for module in (lanewise.MXFP4Linear(64, 2), lanewise.MXFP4Experts(2, 32, 32)):
        file = io.BytesIO()
        torch.save(module.state_dict(), file)
        file.seek(0)
        assert {type(value) for value in torch.load(file, weights_only=True).values()} == {torch.Tensor}


@pytest.mark.parametrize("assign", [False, True])
def test_loading_reads_other_spellings_as_bytes(lanewise, assign):
    state = stored_linear()
    state["weight"] = state["weight"].view(torch.int8).view(2, 2, 16)
    state["weight_scales"] = state["weight_scales"].view(torch.float8_e8m0fnu)
    layer = lanewise.MXFP4Linear(64, 2, dtype=torch.bfloat16, device="meta" if assign else "cpu")
    layer.load_state_dict(state, assign=assign)
    assert_same(dict(layer.state_dict()), stored_linear())
    assert state["weight"].dtype == torch.int8


def test_loading_refuses_numbers_for_bytes(lanewise):
    layer = lanewise.MXFP4Linear(64, 2)
    with pytest.raises(RuntimeError, match=r"weight is torch\.float32, but must hold packed bytes"):
        layer.load_state_dict({**stored_linear(), "weight": torch.ones(2, 32)})
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict({**stored_linear(), "weight": torch.ones(4, 1, 16, dtype=torch.uint8)})
    assert not layer.weight.any()


@pytest.mark.parametrize("bias", [False, True])
def test_from_linear(native, dtype, bias):
    lanewise, linear = native.lanewise, nn.Linear(96, 33, bias, device=native.device, dtype=dtype).eval()
    layer, x = lanewise.MXFP4Linear.from_linear(linear), native.randn(2, 5, 96, dtype=dtype)
    assert isinstance(layer, nn.Linear) and not layer.training and layer.bias is linear.bias
    assert [tuple(weight.shape) for weight in layer.parameters()][:2] == [(33, 48), (33, 3)]
    packed = lanewise.mxfp4_quantize(linear.weight)
    assert_same(layer(x), lanewise.mxfp4_matmul(x, packed, linear.bias))
    assert_same(layer(x), lanewise.mxfp4_matmul(x, (layer.weight, layer.weight_scales), layer.bias))
    assert_same(copy.deepcopy(layer)(x), layer(x))
    assert_same(layer.to_dense().weight, lanewise.mxfp4_dequantize(packed, dtype))


def test_changing_dtype_leaves_the_bytes_alone(lanewise):
    layer = lanewise.MXFP4Linear.from_linear(nn.Linear(64, 8, bias=False))
    before = copy.deepcopy(layer.state_dict())
    assert_same(layer.half().state_dict(), before)
    assert layer.to_dense().weight.dtype == torch.float16


def test_sizes_must_be_whole_blocks(lanewise):
    with pytest.raises(RuntimeError, match="MXFP4Linear: in_features is 48, but must be a multiple of 32"):
        lanewise.MXFP4Linear.from_linear(nn.Linear(48, 8))
    with pytest.raises(RuntimeError, match="MXFP4Experts: intermediate_size is 40"):
        lanewise.MXFP4Experts(2, 64, 40)


def test_experts_load_a_gpt_oss_checkpoint(native):
    layer = Layer.random(native, torch.bfloat16, "mxfp4", 5, 2, 4, 64, 96, torch.bfloat16, **GPT_OSS)
    checkpoint = {
        "gate_up_proj_blocks": layer.gate_up[0],
        "gate_up_proj_scales": layer.gate_up[1],
        "gate_up_proj_bias": layer.gate_up_bias,
        "down_proj_blocks": layer.down[0],
        "down_proj_scales": layer.down[1],
        "down_proj_bias": layer.down_bias,
    }
    experts = native.lanewise.MXFP4Experts(4, 64, 96, device=native.device, dtype=torch.bfloat16)
    experts.load_state_dict({**checkpoint, "down_proj_blocks": layer.down[0].flatten(2)})
    assert_same(dict(experts.state_dict()), checkpoint)
    assert_same(experts(layer.x, layer.ids, layer.weights), layer.check(native))
    assert not any(parameter.requires_grad for parameter in experts.parameters())

    dense = experts.to_dense()
    assert dense.gate_up_proj.shape == (4, 64, 192)
    assert_within(dense(layer.x, layer.ids, layer.weights), layer.estimate(torch.bfloat16))
    repacked = native.lanewise.MXFP4Experts.from_experts(dense)
    assert_same(repacked.to_dense().state_dict(), dense.state_dict())
    assert (repacked.activation, repacked.limit, repacked.interleaved) == ("gpt_oss", 7.0, True)


def test_peft_trains_an_adapter_on_a_packed_layer(lanewise):
    peft = pytest.importorskip("peft")
    model = nn.Sequential(nn.Linear(64, 96), nn.Linear(96, 32))
    lanewise.quantize_(model)
    plain = copy.deepcopy(model)
    lanewise.dequantize_(plain)
    gradients, x = [], torch.randn(5, 64)
    for base in (model, plain):
        torch.manual_seed(0)
        adapted = peft.get_peft_model(
            base, peft.LoraConfig(r=4, target_modules=["0", "1"], init_lora_weights=False)
        )
        adapted(x).square().sum().backward()
        gradients.append([parameter.grad for parameter in adapted.parameters() if parameter.requires_grad])
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


WRITES = {
    "add_": lambda layer: layer.weight.data.add_(1),
    "a row": lambda layer: layer.weight.__setitem__(0, 1.0),
    "a view of a view": lambda layer: layer.weight.T.float()[:2].zero_(),
    "out": lambda layer: torch.ones(8, 64, out=layer.weight),
    "foreach": lambda layer: torch._foreach_zero_([layer.weight]),
    "init": lambda layer: nn.init.normal_(layer.weight),
    "data": lambda layer: setattr(layer.weight, "data", torch.ones(8, 64)),
    "parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 64))),
    "requires_grad": lambda layer: layer.weight.requires_grad_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_to_the_weight_is_refused_and_never_lost(lanewise, write, mode):
    layer = lanewise.MXFP4Linear.from_linear(nn.Linear(64, 8))
    before = copy.deepcopy(layer.state_dict())
    with mode(), pytest.raises(RuntimeError, match="a packed weight cannot be changed"):
        WRITES[write](layer)
    assert_same(layer.state_dict(), before)


def test_copies_of_the_weight_are_plain_tensors(lanewise):
    layer, file = lanewise.MXFP4Linear.from_linear(nn.Linear(64, 8)), io.BytesIO()
    torch.save(layer.weight, file)
    file.seek(0)
    weight = layer.weight
    for plain in (torch.load(file), copy.deepcopy(weight), weight.clone(), torch.from_numpy(weight.numpy())):
        assert (
            type(plain) is torch.Tensor
            and plain.tolist() == weight.tolist() == layer.to_dense().weight.tolist()
        )


def test_code_that_walks_parameters_by_name_gets_the_bytes(lanewise):
    layer, other = (lanewise.MXFP4Linear.from_linear(nn.Linear(64, 8)) for _ in range(2))
    x, parameters = torch.randn(3, 64), dict(layer.named_parameters())
    assert_same(torch.func.functional_call(layer, dict(other.named_parameters()), x), other(x))
    assert all(
        getattr(layer, name) is layer.get_parameter(name) is value for name, value in parameters.items()
    )
    with torch.no_grad():
        assert_same(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_a_layer_s_weight_and_scales_are_a_pair_in_compiled_code_too(lanewise):
    layer, x = lanewise.MXFP4Linear.from_linear(torch.nn.Linear(32, 8, False)), torch.randn(2, 32)

    def project(x):
        return lanewise.mxfp4_matmul(x, (layer.weight, layer.weight_scales))

    assert torch.compile(project, backend="eager", fullgraph=True)(x).equal(layer(x))
