"""The matmuls, the experts and the loss follow float64 at any shape, layout and mix of options."""

import math

import pytest
import torch

from tests.support import planar
from tests.support.bounds import assert_same
from tests.support.loss import check_loss, loss_inputs
from tests.support.matmul import (
    check_expert_matmul,
    check_linear,
    check_mxfp4,
    check_mxfp4_gradient,
    check_q4_0,
)
from tests.support.moe import Layer
from tests.support.weights import FORMATS, random_mxfp4, random_q4_0, random_weight, values_of

from .case import for_any_case


def product_shape(case):
    return case.size(200), case.size(300), 32 * case.size(40)


def spoil_unused_experts(weight, ids):
    """Dense values or MXFP4 scales."""
    values = weight if isinstance(weight, torch.Tensor) else weight[1]
    unused = ~torch.isin(torch.arange(len(values), device=ids.device), ids)
    values[unused] = math.nan if values.is_floating_point() else 255


@for_any_case
def test_mxfp4_matmul(case):
    m, n, k = product_shape(case)
    weight = random_mxfp4(case, n, k)
    check_mxfp4(case, case.randn(m, k, dtype=case.dtype), weight, case.pick([None, case.floats(n)]))
    check_mxfp4_gradient(case, case.randn(m, n, dtype=case.dtype), weight)


@for_any_case
def test_linear(case):
    name, (m, n, k) = case.pick(planar.ALL), product_shape(case)
    weight = planar.random_weight(case, name, n, planar.whole_blocks(name, k))
    check_linear(
        case, case.randn(m, weight.shape[1], dtype=case.dtype), weight, case.pick([None, case.floats(n)])
    )


@for_any_case
def test_planar_experts(case):
    first, second, experts = case.pick(planar.ALL), case.pick(planar.ALL), case.size(6)
    hidden, inner = (planar.whole_blocks(name, 32 * case.size(6)) for name in (first, second))
    sizes = case.size(100), case.size(4), experts, hidden, inner
    layer = Layer.random(
        case, case.dtype, "dense", *sizes, case.pick([None, case.dtype]), interleaved=case.flag()
    )
    layer.ids = case.indices(experts, *sizes[:2])
    layer.gate_up = planar.random_weight(case, first, experts, 2 * inner, hidden)
    layer.down = planar.random_weight(case, second, experts, hidden, inner)
    layer.check(case)
    layer.check_backward(case)


@for_any_case
def test_q4_0_matmul(case):
    m, n, k = product_shape(case)
    x, bias = case.randn(m, k, dtype=case.dtype), case.pick([None, case.floats(n)])
    check_q4_0(case, x, random_q4_0(case, n, k), bias, int4=case.flag())


@for_any_case
def test_mxfp4_conversions_lose_nothing(case):
    outer = [case.size(9) for _ in range(case.size(3))]
    weight, ops = random_mxfp4(case, *outer, 32 * case.size(20)), case.lanewise
    values = ops.mxfp4_dequantize(weight, case.dtype)
    assert_same(values.double(), values_of(weight))
    assert_same(values_of(ops.mxfp4_quantize(values)), values_of(weight))
    assert_same(tuple(ops.mxfp4_from_gguf(ops.mxfp4_to_gguf(weight))), weight)


@for_any_case
def test_expert_matmul(case):
    weight_format, tokens, top_k, experts = case.pick(FORMATS), case.size(150), case.size(4), case.size(9)
    n, k = case.size(200), (32 if weight_format == "mxfp4" else 8) * case.size(16)
    x = case.randn(tokens, *case.pick([(), (1,), (top_k,)]), k, dtype=case.dtype)
    ids, weight = (
        case.indices(experts, tokens, top_k),
        random_weight(case, weight_format, case.dtype, experts, n, k),
    )
    spoil_unused_experts(weight, ids)
    check_expert_matmul(case, x, ids, weight, n)


@for_any_case
def test_experts(case):
    weight_format, tokens, top_k, experts = case.pick(FORMATS), case.size(200), case.size(4), case.size(12)
    hidden, inner = ((32 if weight_format == "mxfp4" else 8) * case.size(12) for _ in range(2))
    layer = Layer.random(
        *(case, case.dtype, weight_format, tokens, top_k, experts, hidden, inner),
        bias=case.pick([None, torch.float32, torch.bfloat16]),
        activation=case.pick(["swiglu", "gpt_oss", "gelu_tanh"]),
        limit=case.pick([None, 3.0]),
        interleaved=case.flag(),
    )
    layer.ids = case.indices(experts, tokens, top_k)
    layer.weights[(layer.ids < 0) | (layer.ids >= experts)] = math.nan
    for weight in (layer.gate_up, layer.down):
        spoil_unused_experts(weight, layer.ids)
    layer.check(case)
    layer.check_backward(case)


@for_any_case
def test_vocabulary_loss(case):
    hidden, weight, labels = loss_inputs(case, case.dtype, case.size(40), case.size(200), case.size(5000))
    ignore_index = case.pick([-100, 0])
    labels[torch.rand(labels.shape) < case.pick([0, 0.3])] = ignore_index
    options = {"z_loss_weight": case.pick([0.0, 0.01]), "logit_scale": case.pick([1.0, 0.25])}
    options |= {"softcap": case.pick([0.0, 2.0]), "label_smoothing": case.pick([0.0, 0.2])}
    options |= {"reduction": case.pick(["mean", "sum", "none"]), "skip_ignored": case.flag()}
    options["bias"] = case.randn(len(weight), dtype=case.dtype) if case.flag() else None
    check_loss(case, hidden, weight, labels.to(case.index_dtype), ignore_index=ignore_index, **options)

    wild = case.indices(len(weight), len(labels))
    is_bad = ((wild < 0) | (wild >= len(weight))).any()
    if is_bad and not case.runs_gpu_kernels:
        with pytest.raises(RuntimeError, match="labels holds"):
            case.lanewise.vocab_ce_loss(hidden, weight, wild)
    else:
        assert case.lanewise.vocab_ce_loss(hidden, weight, wild).isnan() == is_bad
