"""The gated delta net of Qwen3.5 and Qwen3-Next. All between its projections is one op.

Whatever that does not cover, such as a gradient or packed sequences, is left to the module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional.delta_rule import CONV_WIDTH, MOST_NET_HEAD_SIZE, delta_net, delta_net_step
from ..functional.tokenwise import suit_kernels
from . import cached_states, patching
from .step_mask import NotReplayableError, StepCache
from .wrappers import known_class

# Their forward asks the cache and other libraries for too much to be probed, so they are known by class.
_NETS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet")
_NORMS = ("Qwen3_5RMSNormGated", "Qwen3_5MoeRMSNormGated", "Qwen3NextRMSNormGated")
_SEPARATE = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
_INTERLEAVED = ("in_proj_qkvz", "in_proj_ba")  # Qwen3-Next's: each key head's channels lie together.
INNER_PARTS = ("conv1d", "norm")  # The children that the op stands in for.


def is_delta_net(module: nn.Module) -> bool:
    return known_class(module, _NETS) is not None


def why_net_stays(net: Any) -> str | None:
    conv, norm = net.conv1d, net.norm
    if not isinstance(conv, nn.Conv1d) or conv.kernel_size != (CONV_WIDTH,) or conv.bias is not None:
        return f"its convolution is not a plain one of width {CONV_WIDTH}"
    if not known_class(norm, _NORMS) or patching.has_foreign_forward(norm):
        return "other code has replaced its norm"
    if norm._forward_hooks or norm._forward_pre_hooks:
        return "its norm has a hook"
    if net.activation != "silu" or getattr(norm, "activation", "silu") != "silu":
        return "its activation is not SiLU"
    if any(size % 8 or size > MOST_NET_HEAD_SIZE for size in (net.head_k_dim, net.head_v_dim)):
        return f"its head sizes are not multiples of 8 up to {MOST_NET_HEAD_SIZE}"
    return None


def input_projections(net: nn.Module) -> tuple[str, ...]:
    return _SEPARATE if _SEPARATE[0] in net._modules else _INTERLEAVED


def run_delta_net(net: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    cache = kwargs.get("cache", kwargs.get("cache_params"))  # transformers renamed it.
    if args or not _suits_kernel(net, hidden_states, cache, kwargs):
        return type(net).forward(net, hidden_states, *args, **kwargs)
    x, mask = hidden_states, kwargs.get("attention_mask")
    if mask is not None:
        x = (x * mask[:, :, None]).to(x.dtype)
    projected = [getattr(net, name)(x) for name in input_projections(net)]
    if isinstance(cache, StepCache):
        return net.out_proj(run_step(net, projected, cache))
    heads, layer = _heads(net, projected), None if cache is None else cache.layers[net.layer_idx]
    if layer is None:
        out, *_ = delta_net(*heads, *_weights(net), None, None)
    elif layer.record_past:
        out = _run_and_record(net, heads, layer)
    else:
        out, conv_state, state = delta_net(*heads, *_weights(net), *_states(layer, x.dtype))
        cached_states.write(cache, net.layer_idx, conv_state, state, x.shape[1])
    return net.out_proj(out)


def run_step(net: Any, projected: Sequence[Tensor], step: Any) -> Tensor:
    """From the input projections' outputs to the output projection's input, in a decode step of ours."""
    if projected[0].shape[1] != 1:
        raise NotReplayableError("a step has several tokens, and its cache has recurrent states")
    states = step.advance_states(net.layer_idx)
    return delta_net_step(*_heads(net, projected), *_weights(net), *states)


def _suits_kernel(net: Any, x: Tensor, cache: Any, options: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or torch.is_autocast_enabled(x.device.type) or why_net_stays(net):
        return False
    if options.get("cu_seq_lens_q") is not None or options.get("seq_idx") is not None:
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in net.parameters()):
        return False
    if not (cache is None or isinstance(cache, StepCache) or cached_states.is_plain(cache, net.layer_idx)):
        return False
    weight = net.conv1d.weight  # Like the norm's, it is on "meta" if it is offloaded.
    return suit_kernels(x, weight) and weight.device == net.norm.weight.device == x.device and x.numel() > 0


def _heads(net: Any, projected: Sequence[Tensor]) -> Sequence[Tensor]:
    """q, k, v, z, a and b, as views of shape [B, T, key heads, -1]."""
    by_head = (*projected[0].shape[:2], net.num_k_heads, -1)
    if len(projected) == len(_SEPARATE):
        qkv, z, b, a = projected
        qkv_parts = qkv.split_with_sizes((net.key_dim, net.key_dim, net.value_dim), -1)
        return [each.view(by_head) for each in (*qkv_parts, z, a, b)]
    qkvz, ba = (each.view(by_head) for each in projected)
    sizes = net.head_k_dim, net.head_k_dim, *(net.value_dim // net.num_k_heads,) * 2
    return *qkvz.split_with_sizes(sizes, -1), *reversed(ba.chunk(2, -1))


def _weights(net: Any) -> tuple[Any, ...]:
    norm = net.norm
    return net.conv1d.weight.squeeze(1), net.A_log, net.dt_bias, norm.weight, norm.variance_epsilon


def _states(layer: Any, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    conv_state, state = cached_states.read(layer)
    if conv_state is not None and layer.record_past:  # It then holds any number of inputs.
        conv_state = F.pad(conv_state, (CONV_WIDTH, 0))[..., -CONV_WIDTH:]
    return None if conv_state is None else conv_state.to(dtype), state


def _run_and_record(net: Any, heads: Sequence[Tensor], layer: Any) -> Tensor:
    """For a cache that can drop drafted tokens. It keeps the convolution's inputs, and the last states."""
    conv_state, state = _states(layer, heads[0].dtype)
    tokens = heads[0].shape[1]
    kept = min(cached_states.states_to_keep(layer), tokens)
    sizes, outs, states = [tokens - kept] * (kept < tokens) + [1] * kept, [], []
    for some in zip(*(each.split(sizes, 1) for each in heads)):
        out, conv_state, state = delta_net(*some, *_weights(net), conv_state, state)
        outs.append(out)
        states.append(state)
    inputs = torch.cat([each.flatten(2) for each in heads[:3]], -1).mT
    layer.update_conv_state(inputs, conv_kernel_size=CONV_WIDTH)
    layer.update_recurrent_state(states if kept else state)
    return torch.cat(outs, 1)
