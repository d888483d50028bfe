"""The gradients of dense experts' weights and biases."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.bounds import assert_same, assert_within
from tests.support.moe import GPT_OSS, Layer, activate, weight_gradient
from tests.support.weights import random_weight

TRAINED = ("gate_up", "down", "gate_up_bias", "down_bias")


def gradient_of(target, x, ids, weight, grad):
    return torch.autograd.grad(target.lanewise.expert_matmul(x, ids, weight.requires_grad_()), weight, grad)[
        0
    ]


# Past a stage of slots, a tile of rows and a tile of columns, on each backend.
@pytest.mark.parametrize(
    ("tokens", "top_k", "n", "k"), [(3, 2, 264, 392), (300, 2, 33, 24), (1400, 3, 24, 136)]
)
def test_expert_matmul_matches_float64_and_repeats(target, dtype, tokens, top_k, n, k):
    ids = target.randint(-1, 2, tokens, top_k) * 2  # Expert 1 is idle, and a third of the slots have none.
    x, grad = (target.randn(tokens, top_k, size, dtype=dtype) for size in (k, n))
    x[ids < 0] = grad[ids < 0] = torch.nan
    weight = random_weight(target, "dense", dtype, 3, n, k)
    result = gradient_of(target, x, ids, weight, grad)
    assert_within(result, weight_gradient(grad, x, ids, 3))
    assert_same(gradient_of(target, x, ids, weight, grad), result)


def test_a_transposed_weight_gets_a_gradient_in_its_own_layout(target):
    x, grad, ids = target.randn(9, 40), target.randn(9, 2, 24), target.randint(0, 3, 9, 2)
    weight = target.randn(3, 40, 24).mT
    result = gradient_of(target, x, ids, weight, grad)
    assert result.stride() == weight.stride()
    assert_within(result, weight_gradient(grad, x[:, None].expand(-1, 2, -1), ids, 3))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_gradient_of_experts_that_share_storage_sums(native, autocast):
    # Small integers, so that every sum is exact.
    x, grad = (native.randint(-2, 3, 9, 2, size).bfloat16() for size in (16, 8))
    shared = native.randn(8, 16, dtype=torch.float32 if autocast else torch.bfloat16).requires_grad_()
    with torch.autocast(native.device, torch.bfloat16, enabled=autocast):
        out = native.lanewise.expert_matmul(x, native.randint(0, 4, 9, 2), shared.expand(4, -1, -1))
    out.backward(grad)
    assert torch.equal(shared.grad.float(), torch.einsum("trn,trk->nk", grad.float(), x.float()))


@pytest.mark.parametrize(
    ("weight_format", "options"), [("dense", {}), ("dense", GPT_OSS), ("mxfp4", GPT_OSS)]
)
def test_moe_experts_matches_float64(target, dtype, weight_format, options):
    layer = Layer.random(target, dtype, weight_format, 20, 2, 3, 64, 32, torch.float32, **options)
    layer.ids[0, 0], layer.weights[0, 0] = 3, torch.nan
    leaves = {name: getattr(layer, name) for name in TRAINED[0 if weight_format == "dense" else 2 :]}
    leaves = {name: leaf.detach().requires_grad_() for name, leaf in leaves.items()}
    grad = target.randn(*layer.x.shape, dtype=dtype)
    results = torch.autograd.grad(layer.run(target, **leaves), list(leaves.values()), grad)
    expected = layer.estimate_weight_gradients(grad)
    for name, result in zip(leaves, results, strict=True):
        assert result.dtype == leaves[name].dtype
        assert_within(result, expected[name])


def test_the_estimate_is_what_autograd_gives(cpu):
    layer = Layer.random(cpu, torch.float32, "dense", 20, 2, 3, 64, 32, torch.float32)
    gate_up, down, first_bias, down_bias = leaves = [
        getattr(layer, name).double().requires_grad_() for name in TRAINED
    ]
    chosen, grad = F.one_hot(layer.ids.long(), 3).double(), cpu.randn(20, 64, dtype=torch.float32)
    hidden = activate(*(layer.x.double() @ gate_up.mT + first_bias[:, None]).chunk(2, -1))
    out = torch.einsum(
        "eth,tre,tr->th", hidden @ down.mT + down_bias[:, None], chosen, layer.weights.double()
    )
    expected = layer.estimate_weight_gradients(grad)
    for name, gradient in zip(TRAINED, torch.autograd.grad(out, leaves, grad.double()), strict=True):
        torch.testing.assert_close(expected[name].value, gradient)


def test_no_tokens_give_zeros(native):
    layer = Layer.random(native, torch.bfloat16, "dense", 0, 2, 3, 64, 32, torch.float32)
    leaves = [getattr(layer, name).requires_grad_() for name in TRAINED]
    assert not any(each.any() for each in torch.autograd.grad(layer.run(native).sum(), leaves))


def test_enough_tiles_for_a_block_to_take_several(gpu):
    x, grad, ids = gpu.randn(4096, 1, 2056), gpu.randn(4096, 4, 768), gpu.randint(1, 64, 4096, 4)
    weight = gpu.randn(64, 768, 2056)
    result = gradient_of(gpu, x, ids, weight, grad)
    assert_within(result, weight_gradient(grad, x.expand(-1, 4, -1), ids, 64))
    assert_same(gradient_of(gpu, x, ids, weight, grad), result)
