"""The gated delta rule of Qwen3.5 and Qwen3-Next.

`delta_net` is all of their layer between its projections, and `delta_net_step` is that for a graph to replay.
They have no gradients, so they are not public. kernels-src/delta_rule/params.h describes their arguments.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_numbers, fake, forward_only

CONV_WIDTH = 4
MOST_NET_HEAD_SIZE = 128
MOST_STEP_TOKENS = 8  # Up to here, the layer is one launch.

delta_net = ops.delta_net.default
delta_net_step = ops.delta_net_step.default
_gated_delta_rule = ops.gated_delta_rule.default


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """For each token: S = exp(g) * S; S += outer(k, beta * (v - k @ S)); out = scale * q @ S.

    q and k are [B, T, Hk, Dk], v and the output [B, T, Hv, Dv], and g and beta [B, T, Hv]. The states are
    [B, Hv, Dk, Dv], and the final one is f32. With `cu_seqlens` [N + 1], B is 1 and there are N states.
    """
    check_numbers("gated_delta_rule", scale=scale)
    dtype = autocast_dtype("gated_delta_rule", "q", q)
    if dtype is not None:
        q, k, v = cast(q, dtype), cast(k, dtype), cast(v, dtype)
    tensors = {
        "q": q,
        "k": k,
        "v": v,
        "g": g,
        "beta": beta,
        "initial_state": initial_state,
        "cu_seqlens": cu_seqlens,
    }
    out, state = forward_only(
        "gated_delta_rule", _gated_delta_rule, tensors, scale, output_final_state, use_qk_l2norm_in_kernel
    )
    return out, state if output_final_state else None


@fake("gated_delta_rule")
def _(q: Tensor, _k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    *_, cu_seqlens, _, output_final_state, _ = others
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    shape = (sequences, v.shape[2], q.shape[3], v.shape[3]) if output_final_state else (0,)
    return v.new_empty(v.shape), v.new_empty(shape, dtype=torch.float32)


@fake("delta_net")
def _(
    q: Tensor, _k: Tensor, v: Tensor, _z: Tensor, a: Tensor, _b: Tensor, conv_weight: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    (batch, _tokens, key_heads, key_size), group = q.shape, a.shape[3]
    state = q.new_empty((batch, key_heads * group, key_size, v.shape[3] // group), dtype=torch.float32)
    return v.new_empty(v.shape).flatten(2), q.new_empty((batch, *conv_weight.shape)), state


@fake("delta_net_step")
def _(_q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> Tensor:
    return v.new_empty(v.shape).flatten(2)
