"""The fused ops of a decode step: their arguments, by the schemas' names, and their results in float64."""

import math
from dataclasses import dataclass
from functools import partial

import torch

from .attention import attention, random_qkv
from .bounds import (
    FUNCTION_ERROR,
    Estimate,
    assert_same,
    assert_within,
    plus,
    product,
    rdna3_error,
    rounded,
    rounding_error,
    sum_error,
    times,
)
from .matmul import mxfp4_product
from .moe import Layer, activate, summed_over_slots, through
from .routing import best
from .weights import random_weight, values_of

SLICE = 256  # A GPU normalizes this many channels at a time, and corrects their scale in the epilogue.


def run(target, name, arguments):
    return getattr(target.lanewise.functional.decoder, name)(**arguments)


def _unless_fused(target, estimate, dtype):
    """The CPU calls the plain kernels in turn, so it rounds what passes between them."""
    return estimate if target.runs_gpu_kernels else rounded(estimate, dtype)


def _after_rounding(estimate, dtype):
    """Tighter than `rounded`: the slack is zero where all that the estimate allows rounds to one value."""
    is_finite = estimate.value.isfinite()
    slack = estimate.slack.where(is_finite, 0)
    value, low, high = ((estimate.value + side * slack).to(dtype).double() for side in (0, -1, 1))
    return Estimate(value, torch.maximum(high - value, value - low).where(is_finite, 0))


def _normalized(x, weight, arguments):
    x = x.double()
    rms = (x.square().mean(-1, keepdim=True) + arguments["epsilon"]).sqrt()
    value = x / rms * (weight.double() + arguments["weight_offset"])
    return Estimate(value, (sum_error(len(weight)) + FUNCTION_ERROR) * value.abs())


def _plus_residual(target, estimate, residual, scale):
    if scale is None:
        return estimate
    value, slack = _unless_fused(target, estimate, residual.dtype)
    return plus(Estimate(value * scale, (slack + sum_error(1) * value.abs()) * abs(scale)), residual)


def weight_arguments(target, name, weight):
    parts = target.lanewise.functional.quantized.operands("test", name, weight)
    return dict(zip((name, f"{name}_scales", f"{name}_format"), parts, strict=True))


def _whole(target, arguments, name):
    data, scales, code = (arguments[name + part] for part in ("", "_scales", "_format"))
    if scales is None:
        return data
    return target.lanewise.QuantizedWeight(
        data, scales, target.lanewise.functional.formats.BY_CODE[code].name
    )


def _norm_arguments(target, dtype, rows, k, offset):
    """Each row, and each slice of a row, has its own size, so that no scale can pass for another."""
    sizes = 2.0 ** target.randint(-2, 3, rows, -(-k // SLICE)).float().repeat_interleave(SLICE, 1)[:, :k]
    x = (target.randn(rows, k, dtype=torch.float32) * sizes).to(dtype)
    return {"x": x, "norm": target.randn(k, dtype=dtype), "epsilon": 1e-5, "weight_offset": offset}


# ---- Projections


def qkv_arguments(target, dtype, weight_format, rows, k, sizes, bias=None, offset=0.0):
    """`sizes` holds each matrix's N, and `bias` is the dtype of the biases. Each may have its own format."""
    arguments = _norm_arguments(target, dtype, rows, k, offset)
    formats = [weight_format] * 3 if isinstance(weight_format, str) else weight_format
    for name, n, own in zip("qkv", sizes, formats, strict=True):
        arguments |= weight_arguments(target, name, random_weight(target, own, dtype, n, k))
        arguments[f"{name}_bias"] = bias and target.randn(n, dtype=bias)
    return arguments


QKVZ = ("first", "second", "third", "fourth")


def qkvz_arguments(target, dtype, weight_format, rows, k, sizes, offset=0.0):
    """`sizes` holds the N of two to four matrices. Each may have its own format."""
    arguments = _norm_arguments(target, dtype, rows, k, offset)
    formats = [weight_format] * len(sizes) if isinstance(weight_format, str) else weight_format
    for name, n, own in zip(QKVZ[: len(sizes)], sizes, formats, strict=True):
        arguments |= weight_arguments(target, name, random_weight(target, own, dtype, n, k))
    return arguments


def gated_arguments(target, dtype, weight_format, rows, k, n, offset=0.0):
    arguments = _norm_arguments(target, dtype, rows, k, offset)
    for name in ("gate", "up"):
        arguments |= weight_arguments(target, name, random_weight(target, weight_format, dtype, n, k))
    return arguments


def residual_arguments(target, dtype, weight_format, rows, k, n, bias=None, scale=1.0, head_size=None):
    """With `head_size` there is a gate, which lies among the queries as in Qwen3.5."""
    weight = weight_arguments(target, "weight", random_weight(target, weight_format, dtype, n, k))
    gate = head_size and target.randn(rows, 2 * k // head_size, head_size, dtype=dtype, std=3)[:, 1::2]
    return {
        "x": target.randn(rows, k, dtype=dtype),
        **weight,
        "bias": bias and target.randn(n, dtype=bias),
        "residual": target.randn(rows, n, dtype=dtype),
        "scale": scale,
        "gate": gate,
    }


def _normalized_product(target, arguments, name):
    x = arguments["x"]
    value, errors = rounded(_normalized(x, arguments["norm"], arguments), x.dtype)
    # A slice that holds a row's whole norm has its subnormals this much higher than the row would.
    errors = errors + rounding_error(torch.zeros_like(value), x.dtype) * math.sqrt(x.shape[-1] / SLICE)
    value, slack = product(value, values_of(_whole(target, arguments, name)).T, errors)
    return Estimate(value, slack + target.is_rdna3 * rdna3_error(value, SLICE))


def check_qkv(target, arguments):
    outputs = run(target, "project_qkv", arguments)
    for name, out in zip("qkv", outputs, strict=True):
        assert out.dtype == arguments["x"].dtype
        assert_within(out, plus(_normalized_product(target, arguments, name), arguments[f"{name}_bias"]))
    return outputs


def check_qkvz(target, arguments):
    outputs = run(target, "project_qkvz", arguments)
    for name, out in zip(QKVZ, outputs, strict=True):
        assert out.dtype == arguments["x"].dtype
        if name in arguments:
            assert_within(out, _normalized_product(target, arguments, name))
        else:
            assert out.shape == (len(arguments["x"]), 0)
    return outputs


def _gated(target, arguments, *names, activation="swiglu"):
    sides = (_normalized_product(target, arguments, name) for name in names)
    return through(
        partial(activate, activation=activation),
        *(_unless_fused(target, side, arguments["x"].dtype) for side in sides),
    )


def check_gated(target, arguments):
    out = run(target, "project_gated", arguments)
    assert out.dtype == arguments["x"].dtype
    assert_within(
        out, _gated(target, arguments, "gate", "up", activation=arguments.get("activation", "swiglu"))
    )
    return out


def _inexact_product(target, rows, dtype, matrix):
    value, errors = rounded(rows, dtype)
    value, slack = product(value, values_of(matrix).T, errors)
    return Estimate(value, slack + target.is_rdna3 * rdna3_error(value, SLICE))


def check_residual(target, arguments):
    out, matrix = run(target, "project_residual", arguments), _whole(target, arguments, "weight")
    if arguments["gate"] is None:
        sums = mxfp4_product(target, arguments["x"], values_of(matrix).T)
    else:
        rows = arguments["x"].double() * arguments["gate"].double().flatten(1).sigmoid()
        sums = _inexact_product(target, Estimate(rows, 4 * FUNCTION_ERROR * rows.abs()), out.dtype, matrix)
    sums = plus(sums, arguments["bias"])
    assert out.dtype == arguments["x"].dtype
    assert_within(out, _plus_residual(target, sums, arguments["residual"], arguments["scale"]))
    return out


# ---- Experts


def _router_rows(arguments):
    rows = _normalized(arguments["x"], arguments.get("router_norm", arguments["norm"]), arguments)
    return Estimate(*(part * arguments.get("router_scale", 1.0) for part in rows))


def gemma_routing(target, dtype, experts, hidden):
    """Options for `experts_arguments`."""
    return {
        "router_norm": target.randn(hidden, dtype=dtype),
        "router_scale": hidden**-0.5,
        "expert_scales": target.randn(experts, dtype=dtype),
        "scale": None,
        "activation": "gelu_tanh",
    }


def experts_arguments(
    target, dtype, weight_format, tokens, top_k, experts, hidden, inner, bias=None, offset=0.0, **options
):
    """The router is made to give each token's top k a clear lead, since its choices are not an output."""
    arguments = _norm_arguments(target, dtype, tokens, hidden, offset)
    layer = Layer.random(target, dtype, weight_format, tokens, top_k, experts, hidden, inner, bias)
    router_bias = bias and target.randn(experts, dtype=bias)
    logits = -2 * torch.rand(tokens, experts, device=target.device).double()
    logits.scatter_add_(1, layer.ids.long(), torch.full_like(logits, 3))
    rows = _router_rows(arguments | options).value.cpu()
    router = (logits if bias is None else logits - router_bias).T.cpu() @ rows.pinverse().T
    for name in ("gate_up", "down"):
        arguments |= weight_arguments(target, name, getattr(layer, name))
        arguments[f"{name}_bias"] = getattr(layer, f"{name}_bias")
    defaults = {"activation": "swiglu", "limit": None, "alpha": 1.702, "interleaved": False}
    return {
        **arguments,
        "router": router.to(target.device, dtype),
        "router_bias": router_bias,
        "top_k": top_k,
        "renormalize": True,
        "counter": target.tensor([0]),
        "scale": 1.0,
        **defaults,
        **options,
    }


def with_shared_expert(target, arguments, weight_format, inner):
    dtype, hidden = arguments["x"].dtype, arguments["x"].shape[-1]
    arguments = arguments | {"shared_router": target.randn(1, hidden, dtype=dtype, std=hidden**-0.5)}
    for name, shape in {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}.items():
        arguments |= weight_arguments(
            target, f"shared_{name}", random_weight(target, weight_format, dtype, *shape)
        )
    return arguments


def _plus_shared_expert(target, arguments, rows, sums):
    dtype = arguments["x"].dtype
    logit = rounded(_inexact_product(target, rows, dtype, arguments["shared_router"]), dtype)
    weight = logit.value.sigmoid()
    weight = Estimate(weight, logit.slack / 4 + 4 * FUNCTION_ERROR * weight)
    hidden = _gated(target, arguments, "shared_gate", "shared_up")
    out = _inexact_product(target, hidden, dtype, _whole(target, arguments, "shared_down"))
    terms = times(_unless_fused(target, out, dtype), weight), _unless_fused(target, sums, dtype)
    return summed_over_slots(Estimate(*(torch.stack(parts, 1) for parts in zip(*terms, strict=True))))


@dataclass
class _LayerOfInexactRows(Layer):
    x_slack: torch.Tensor | None = None

    def _project(self, tokens, matrix):
        return product(self.x[tokens], matrix, self.x_slack[tokens])


def _route(target, arguments, rows):
    """Gives the ids, and an estimate of their weights. Logits are rounded, as a model's own are."""
    dtype, top_k = arguments["x"].dtype, arguments["top_k"]
    value, slack = _unless_fused(target, rows, dtype)
    logits = plus(
        product(value, arguments["router"].double().T, slack * (value != 0)), arguments["router_bias"]
    )
    logits, slack = _after_rounding(logits, dtype)
    ids = best(logits, top_k)
    is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, True)
    least_favourable = best(logits + slack.where(~is_chosen, -slack), top_k)
    assert torch.equal(least_favourable.sort().values, ids.sort().values), "rounding could change the choice"

    if arguments["renormalize"]:
        logits, slack = logits.masked_fill(~is_chosen, -math.inf), slack * is_chosen
    weights = logits.softmax(-1)
    drift = (slack + (weights * slack.exp()).sum(-1, keepdim=True).log()).expm1()
    error = drift + 4 * FUNCTION_ERROR + sum_error(logits.shape[1])
    return ids, Estimate(weights.gather(1, ids), (weights * error).gather(1, ids))


def check_experts(target, arguments):
    out, x = run(target, "routed_experts", arguments), arguments["x"]
    rows = _normalized(x, arguments["norm"], arguments)
    ids, weights = _route(target, arguments, _router_rows(arguments))
    if "expert_scales" in arguments:
        scales = arguments["expert_scales"].double()[ids]
        weights = Estimate(weights.value * scales, weights.slack * scales.abs())
    # Each slot is a token of its own, so that its weight's slack can be applied to it.
    value, slack = (part.repeat_interleave(ids.shape[1], 0) for part in _after_rounding(rows, x.dtype))
    layer = _LayerOfInexactRows(
        *(value, ids.reshape(-1, 1), torch.ones_like(value[:, :1])),
        *(_whole(target, arguments, name) for name in ("gate_up", "down")),
        *(arguments["gate_up_bias"], arguments["down_bias"]),
        options={name: arguments[name] for name in ("activation", "limit", "alpha", "interleaved")},
        x_slack=slack,
    )
    slots = Estimate(
        *(part.unflatten(0, ids.shape) for part in layer.estimate(target.between_products(x.dtype)))
    )
    sums = summed_over_slots(times(slots, Estimate(*(part[..., None] for part in weights))))
    if "shared_router" in arguments:
        sums = _plus_shared_expert(target, arguments, rows, sums)
    assert out.dtype == x.dtype
    assert_within(out, _plus_residual(target, sums, x, arguments["scale"]))
    assert arguments["counter"].item() == 0
    return out


# ---- Post-norm


def post_norm_arguments(target, dtype, rows, width, scale=None, has_y=False):
    """`scale` is the dtype of the scale."""
    first, second = (_norm_arguments(target, dtype, rows, width, 0.0) for _ in range(2))
    arguments = {"residual": target.randn(rows, width, dtype=dtype), "x": first["x"], "weight": first["norm"]}
    arguments |= {"epsilon": 0.01, "scale": scale and target.randn(1, dtype=scale)}
    if has_y:
        arguments |= {
            "y": second["x"],
            "x_weight": second["norm"],
            "y_weight": target.randn(width, dtype=dtype),
        }
    return arguments


def check_post_norm(target, arguments):
    out, norm = run(target, "post_norm", arguments), arguments | {"weight_offset": 0.0}
    x, slack = arguments["x"].double(), torch.zeros_like(out, dtype=torch.float64)
    if "y" in arguments:
        terms = [_normalized(arguments[name], arguments[f"{name}_weight"], norm) for name in "xy"]
        x, slack = (first + second for first, second in zip(*terms, strict=True))
    value, own = _normalized(x, arguments["weight"], norm)
    # An input's error passes through the norm, and the errors of all move its RMS.
    rms = (x.square().mean(-1, keepdim=True) + norm["epsilon"]).sqrt()
    drift = slack.square().mean(-1, keepdim=True).sqrt() / rms
    slack = own + slack / rms * arguments["weight"].abs() + drift * value.abs()
    value, slack = plus(Estimate(value, slack), arguments["residual"])
    scale = 1.0 if arguments["scale"] is None else arguments["scale"].item()
    assert out.dtype == arguments["x"].dtype
    assert_within(out, Estimate(value * scale, (slack + sum_error(1) * value.abs()) * abs(scale)))
    return out


# ---- Attention


def place_of(cache, first=0):
    return torch.tensor([cache.data_ptr(), cache.shape[3], first], device=cache.device)


def attention_arguments(
    target,
    dtype,
    tokens,
    heads,
    head_size,
    length,
    paddings=(0,),
    first=0,
    spare=3,
    norm=False,
    angles=None,
    **options,
):
    """Every slot that no new token may see holds NaN.

    `heads` is (query heads, KV heads), `length` counts earlier tokens, and `angles` is cos's (batch, width).
    """
    batch, window = len(paddings), options.get("window_left", -1)
    q, k, v = random_qkv(target, dtype, batch, tokens, tokens, *heads, head_size)
    cache = target.randn(2, batch, heads[1], length - first + tokens + spare, head_size, dtype=dtype)
    cache[:, :, :, length - first :] = math.nan
    for sequence, padding in enumerate(paddings):
        earliest = max(first, padding, length - window if window >= 0 else 0)
        cache[:, sequence, :, : earliest - first] = math.nan
    q_norm, k_norm = target.randn(2, head_size, dtype=dtype) if norm else (None, None)
    turns = angles and target.randn(angles[0], tokens, angles[1], dtype=torch.float32, std=3)
    return {
        "q": q,
        "k": k,
        "v": v,
        "cache": cache,
        "place": place_of(cache, first),
        "lengths": target.tensor([length, *paddings], torch.int64),
        "most_keys": cache.shape[3],
        "scale": None,
        "softcap": 0.0,
        "sinks": None,
        "window_left": -1,
        "q_norm": q_norm,
        "k_norm": k_norm,
        "epsilon": 1e-5,
        "weight_offset": 0.0,
        "cos": angles and turns.cos().to(dtype),
        "sin": angles and turns.sin().to(dtype),
        **options,
    }


def _prepared(target, arguments, name):
    heads, weight = arguments[name], arguments[f"{name}_norm"]
    value, slack = heads.double(), torch.zeros_like(heads, dtype=torch.float64)
    if weight is not None:
        value, slack = _unless_fused(target, _normalized(heads, weight, arguments), heads.dtype)
    if arguments["cos"] is None:
        return Estimate(value, slack)
    rotated = arguments.get("rotated") or heads.shape[3]
    cos, sin = (
        angles.double().repeat(1, 1, rotated // angles.shape[2])[:, :, None]
        for angles in (arguments["cos"], arguments["sin"])
    )
    turned, errors = value[..., :rotated], (slack + sum_error(2) * value.abs())[..., :rotated]
    a, b = turned.chunk(2, -1)
    slack[..., :rotated] = errors * cos.abs() + errors.roll(rotated // 2, -1) * sin.abs()
    value[..., :rotated] = turned * cos + torch.cat([-b, a], -1) * sin
    return Estimate(value, slack)


def prepared_queries(target, arguments):
    """The op shows no query, but treats keys alike. So this passes them as keys, and reads the cache."""
    q = arguments["q"]
    if arguments["q_norm"] is None and arguments["cos"] is None:
        return q
    cache = q.new_empty(2, *q.transpose(1, 2).shape)
    changes = {"k": q, "v": q, "k_norm": arguments["q_norm"], "cache": cache, "place": place_of(cache)}
    run(target, "step_attention", arguments | changes | {"lengths": 0 * arguments["lengths"], "most_keys": 1})
    queries = cache[0].transpose(1, 2)
    assert_within(queries, _prepared(target, arguments, "q"))
    return queries


def assert_attended(target, arguments, expected_cache, out):
    """`expected_cache` starts as a copy of the cache from before the call."""
    cache, tokens = arguments["cache"], out.shape[1]
    (length, *paddings), first = arguments["lengths"].tolist(), arguments["place"][2].item()
    new, window = slice(length - first, length - first + tokens), arguments["window_left"]
    assert_within(cache[0, :, :, new].transpose(1, 2), _prepared(target, arguments, "k"))
    expected_cache[0, :, :, new] = cache[0, :, :, new]
    values = arguments["v"]
    if arguments.get("normalize_values"):
        unweighted = _normalized(
            values, values.new_zeros(values.shape[3]), arguments | {"weight_offset": 1.0}
        )
        values = cache[1, :, :, new].transpose(1, 2)
        assert_within(values, unweighted)
    expected_cache[1, :, :, new] = values.transpose(1, 2)
    assert_same(cache, expected_cache)

    q = prepared_queries(target, arguments)
    options = {
        "softmax_scale": arguments["scale"],
        "softcap": arguments["softcap"],
        "s_aux": arguments["sinks"],
    }
    assert out.dtype == q.dtype
    for sequence, padding in enumerate(paddings):
        earliest = max(first, padding, length - window if window >= 0 else 0)
        k, v = cache[:, sequence, None, :, earliest - first : new.stop].transpose(2, 3)
        dtype = target.between_products(q.dtype)
        expected, _ = attention(q[sequence, None], k, v, dtype, window_size=(window, 0), **options)
        assert_within(out[sequence, None], expected)


def check_attention(target, arguments):
    before = arguments["cache"].clone()
    out = run(target, "step_attention", arguments)
    assert_attended(target, arguments, before, out)
    return out
