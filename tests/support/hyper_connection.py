"""The hyper-connections, against float64."""

import torch

from .bounds import FUNCTION_ERROR, Estimate, assert_within, spread, sum_error


def random_parameters(target, streams, hidden, is_head=False):
    outputs, token_size = streams if is_head else streams * (streams + 2), streams * hidden
    scale = target.tensor([0.7] if is_head else [0.7, -1.1, 1.6], torch.float32)
    return (
        target.randn(outputs, token_size, dtype=torch.float32, std=token_size**-0.5),
        target.randn(outputs, dtype=torch.float32),
        scale,
    )


def check_mix(target, x, fn, base, scale, iterations=20, eps=1e-6, norm_eps=1e-6):
    results = target.lanewise.hyper_connection_mix(
        x, fn, base, scale, iterations=iterations, eps=eps, norm_eps=norm_eps
    )
    n, flat, fn = x.shape[-2], x.double().flatten(-2), fn.double()
    flat = flat / (flat.square().mean(-1, keepdim=True) + norm_eps).sqrt()
    sizes = [n, n, n * n][: len(scale)]
    scales = scale.double().repeat_interleave(target.tensor(sizes))
    logits = (flat @ fn.T * scales + base.double()).split(sizes, -1)
    # A GPU holds fn to 17 bits.
    slack = spread(2**-17 * flat.abs(), fn.T) + 2 * sum_error(fn.shape[1]) * (flat.abs() @ fn.T.abs())
    slack = (slack * scales.abs()).amax(-1, keepdim=True) + 2 * FUNCTION_ERROR

    # Each result changes by a share of itself that the largest change of a logit bounds.
    expected = [(logits[0].sigmoid() + eps, slack)]
    if len(scale) == 1:
        assert results[1:] == (None, None)
    else:
        comb = logits[2].unflatten(-1, (n, n)).softmax(-1) + eps
        for dim in [-2] + [-1, -2] * (iterations - 1):
            comb = comb / (comb.sum(dim, keepdim=True) + eps)
        expected += [(2 * logits[1].sigmoid(), slack), (comb, 4 * slack[..., None])]
    for result, (value, share) in zip(results, expected, strict=False):
        assert result.dtype == torch.float32
        assert_within(result, Estimate(value, share * value))


def check_collapse(target, x, pre, gated, scale):
    terms = scale * x.double() * (pre.double().sigmoid() if gated else pre.double()[..., None])
    out = target.lanewise.hyper_connection_collapse(x, pre, gated=gated, scale=scale)
    assert out.dtype == x.dtype
    assert_within(
        out, Estimate(terms.sum(-2), (sum_error(x.shape[-2]) + FUNCTION_ERROR) * terms.abs().sum(-2))
    )


def check_expand(target, y, x, post, comb):
    streams = x.shape[-2]
    out = target.lanewise.hyper_connection_expand(y, x, post, comb)
    added = post.double()[..., None] * y.double()[..., None, :]
    matrix = (
        comb.double().mT if comb is not None else torch.eye(streams, dtype=torch.float64, device=x.device)
    )
    slack = sum_error(streams) * (added.abs() + matrix.abs() @ x.double().abs())
    assert out.dtype == x.dtype
    assert_within(out, Estimate(added + matrix @ x.double(), slack))
