"""The router in float64."""

import math

import torch
import torch.nn.functional as F

from .bounds import FUNCTION_ERROR, Estimate, assert_same, assert_within, sum_error


def scores_of(logits, scoring):
    if scoring == "softmax":
        return logits.softmax(-1)
    return logits.sigmoid() if scoring == "sigmoid" else F.softplus(logits).sqrt()


def best(values, count):
    """By value, then by lowest index, with NaN below -inf."""
    ranks = values.double().nan_to_num(nan=-math.inf, neginf=-1e300, posinf=1e300)
    return ranks.sort(dim=-1, descending=True, stable=True).indices[..., :count]


def route(
    logits,
    top_k,
    scoring="softmax",
    bias=None,
    renormalize=True,
    scale=1.0,
    num_groups=1,
    top_groups=1,
    ids=None,
):
    """Gives ids and float64 weights, which are differentiable."""
    logits = logits.double()
    scores = scores_of(logits, scoring)
    if ids is None:
        ranking = (
            logits if bias is None and num_groups == 1 else scores + (0 if bias is None else bias.double())
        )
        if num_groups > 1:
            groups = ranking.unflatten(-1, (num_groups, -1))
            kept = F.one_hot(best(groups.topk(2).values.sum(-1), top_groups), num_groups).sum(1).bool()
            ranking = groups.masked_fill(~kept[..., None], math.nan).flatten(1)
        ids = best(ranking, top_k)
    valid = (ids >= 0) & (ids < logits.shape[1])
    weights = scores.gather(1, ids.long() * valid) * valid
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return torch.where(valid, ids, -1).int(), weights * scale


def check_route(target, logits, top_k, **options):
    logits = logits.detach().requires_grad_()
    ids, weights = target.lanewise.moe_route(logits, top_k, **options)
    exact = logits.detach().double().requires_grad_()
    expected_ids, expected = route(exact, top_k, **options)
    assert_same(ids, expected_ids)
    assert weights.dtype == torch.float32
    error = 4 * FUNCTION_ERROR + sum_error(logits.shape[1])
    assert_within(weights, Estimate(expected.detach(), error * expected.detach().abs()))

    grad = target.randn(*weights.shape, dtype=torch.float32)
    (grad_logits,) = torch.autograd.grad(weights, logits, grad)
    assert grad_logits.dtype == logits.dtype
    # No score's slope exceeds the score, so each gradient is a sum of terms that these bound.
    terms = 2 * (grad * expected.detach()).abs().sum(1, keepdim=True)
    assert_within(
        grad_logits, Estimate(torch.autograd.grad(expected, exact, grad.double())[0], error * terms)
    )
