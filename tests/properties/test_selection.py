"""The router, top-k, sampling and DeepSeek V4's ops follow their definitions at any shape and layout."""

import math

import torch

from tests.support.hyper_connection import check_collapse, check_expand, check_mix, random_parameters
from tests.support.routing import check_route
from tests.support.sampling import check_greedy, check_sample
from tests.support.selection import check_indexer, check_sparse, check_topk, indexer_inputs, sparse_inputs

from .case import for_any_case


@for_any_case
def test_router(case):
    groups, tokens = case.pick([1, case.size(8)]), case.size(40)
    experts = groups * (case.size(40) + (groups > 1))
    options = {
        "scoring": case.pick(["softmax", "sigmoid", "sqrt_softplus"]),
        "renormalize": case.flag(),
        "scale": case.pick([1.0, -2.5]),
    }
    top_groups = case.size(groups)
    top_k, logits = case.size(experts // groups * top_groups), case.floats(tokens, experts, std=2.0)
    if case.flag():
        options["ids"] = case.indices(experts, tokens, top_k)
    elif groups > 1 or case.flag():
        # Sums of 16-bit scores can tie in f32 and not in f64.
        logits, bias = (case.randn(*shape, dtype=torch.float32) for shape in ((tokens, experts), (experts,)))
        options.update(bias=0.1 * bias, num_groups=groups, top_groups=top_groups)
    check_route(case, logits, top_k, **options)


@for_any_case
def test_topk(case):
    x = case.floats(case.size(4), case.size(30000))
    x = case.pick([x, x.round(), x.sort().values, x.sort(descending=True).values])
    x[torch.rand(x.shape) < case.pick([0, 0.01, 0.99])] = case.pick([math.nan, -math.inf, math.inf, -0.0])
    check_topk(case, x, case.size(min(x.shape[1], 2048)))


@for_any_case
def test_sampling(case):
    x = case.floats(case.size(4), case.size(30000), std=case.pick([0.1, 1.0, 5.0]))
    x = case.pick([x, x.round(), x.sort().values, x.sort(descending=True).values])
    x[torch.rand(x.shape) < case.pick([0, 0.5, 0.99])] = -math.inf
    x[0, case.size(x.shape[1]) - 1] = case.pick([0.0, 9.0, math.nan, math.inf])
    options = {
        "temperature": case.pick([1.0, 0.3, 2.5]),
        "top_k": case.pick([0, case.size(2 * x.shape[1])]),
        "top_p": case.pick([1.0, 0.99, 0.7, 0.05]),
        "min_p": case.pick([0.0, 0.001, 0.3]),
    }
    check_greedy(case, x)
    check_sample(case, x, **options)


@for_any_case
def test_indexer(case):
    batch, queries, keys = case.size(2), case.size(40), case.size(600)
    q, k, weights = indexer_inputs(case, case.dtype, batch, queries, keys, case.size(70), 8 * case.size(32))
    visible = case.pick([None, case.indices(keys + 1, batch, queries)])
    if visible is not None:
        k[torch.arange(keys, device=k.device) >= visible.amax(1, keepdim=True)] = math.nan
    check_indexer(case, q, k, weights, visible=visible, scale=case.pick([1.0, -0.1]))


@for_any_case
def test_sparse_attention(case):
    shape = case.size(2), case.size(9), case.size(70), 8 * case.size(64), case.size(300), case.size(400)
    q, kv, indices = sparse_inputs(case, case.dtype, *shape)
    indices = case.indices(kv.shape[1], *indices.shape)
    for rows, listed in zip(kv, indices, strict=True):
        rows[~torch.isin(torch.arange(len(rows), device=kv.device), listed)] = math.nan
    check_sparse(case, q, kv, indices, s_aux=case.pick([None, case.floats(q.shape[2])]))


@for_any_case
def test_hyper_connections(case):
    tokens, streams, hidden = case.size(40), case.size(16), 8 * case.size(40)
    x, y = case.randn(tokens, streams, hidden, dtype=case.dtype), case.randn(tokens, hidden, dtype=case.dtype)
    check_mix(case, x, *random_parameters(case, streams, hidden, case.flag()), iterations=case.size(20))
    gated = case.flag()
    check_collapse(case, x, torch.randn_like(x) if gated else case.floats(tokens, streams), gated, 0.5)
    comb = case.pick([None, case.floats(tokens, streams, streams)])
    check_expand(case, y, x, case.floats(tokens, streams), comb)
