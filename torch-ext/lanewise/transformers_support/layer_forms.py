"""Recognizes the decoder layers that the fused ops compute: by their structure, and then by running them."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..functional import decoder
from ..modules.packed import is_packed, portable_attributes
from . import internals
from .experts import operands_of
from .norms import form_of_norm
from .probing import agree, probe_values
from .routers import renormalizes
from .step_mask import Softmax, StepMask

_NORMS = ("input_layernorm", "post_attention_layernorm")
_QKV, _HEAD_NORMS = ("q_proj", "k_proj", "v_proj"), ("q_norm", "k_norm")
_DENSE_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}


class LayerForm(NamedTuple):
    mlp: str  # The name of the child.
    router: str | None  # The name of the MLP's child, or None for a dense MLP.
    has_head_norms: bool
    residual_scale: float
    softmax: tuple[float | None, float] = (None, 0.0)  # The scale and the softcap.


def is_decoder_layer(module: nn.Module) -> bool:
    return {"self_attn", *_NORMS} <= set(module._modules)


def form_of_layer(layer: Any, angles: int | None = None) -> LayerForm | str:
    """The form, or why the layer has none. `angles` is the width of its rotary's cosines, if known."""
    others = set(layer._modules) - {"self_attn", *_NORMS}
    if len(others) != 1 or _own_tensors(layer):
        return "it has more parts than two norms, attention and an MLP"
    name = others.pop()
    attention, mlp = layer.self_attn, getattr(layer, name)
    router = next((each for each in ("router", "gate") if set(mlp._modules) == {each, "experts"}), None)
    scale = getattr(layer, "residual_multiplier", 1.0)
    form = LayerForm(name, router, "q_norm" in attention._modules, scale)
    if why_not := _why_attention_is_unfit(attention, form) or _why_mlp_is_unfit(mlp, router):
        return why_not
    if not all(_is_norm(getattr(layer, each), attention.q_proj.in_features) for each in _NORMS):
        return "the kernel has no norm of its form"
    for width in [angles] if angles else [attention.head_dim, attention.head_dim // 2]:
        if softmax := _probe(layer, form, width):
            return form._replace(softmax=softmax[:2])
    return "it computes something else with its parts"


def _own_tensors(module: nn.Module) -> set[str]:
    return {name for name, each in (module._parameters | module._buffers).items() if each is not None}


def _is_norm(norm: Any, width: int) -> bool:
    is_plain = form_of_norm(norm) is not None and type(norm.weight) is nn.Parameter
    return is_plain and norm.weight.shape == (width,) and width <= decoder.MOST_WIDTH


def _are_projections(module: nn.Module, *names: str) -> bool:
    """Whether they are plain linear layers, and all packed or all dense."""
    layers = [getattr(module, name) for name in names]
    if all(is_packed(each) and isinstance(each, nn.Linear) and not each._modules for each in layers):
        return True
    return all(
        type(each) is nn.Linear
        and type(each.weight) is nn.Parameter
        and each.weight.is_contiguous()
        and each.in_features % 8 == 0
        for each in layers
    )


def _why_attention_is_unfit(attention: Any, form: LayerForm) -> str | None:
    head_norms = _HEAD_NORMS if form.has_head_norms else ()
    if set(attention._modules) != {*_QKV, "o_proj", *head_norms} or _own_tensors(attention) - {"sinks"}:
        return "its attention has other parts than four projections, QK norms and sinks"
    if not _are_projections(attention, *_QKV) or not _are_projections(attention, "o_proj"):
        return "its attention's projections have adapters, or are not all alike"
    if attention.k_proj.out_features != attention.v_proj.out_features:
        return "its keys and values differ in size"
    size = getattr(attention, "head_dim", 1)
    norms = [getattr(attention, name) for name in head_norms]
    if size % 16 or not all(_is_norm(norm, size) for norm in norms):
        return "16 does not divide its head size, or its QK norms span more than a head"
    if attention.q_proj.out_features % attention.k_proj.out_features or attention.k_proj.out_features % size:
        return "its projections are not whole groups of heads"
    return "its QK norms differ" if len({norm_of(norm)[1:] for norm in norms}) > 1 else None


def _why_mlp_is_unfit(mlp: Any, router: str | None) -> str | None:
    if _own_tensors(mlp) or (not router and set(mlp._modules) != _DENSE_MLP):
        return "its MLP is neither a SwiGLU nor a router with experts"
    if router:
        gate = getattr(mlp, router)
        if renormalizes(gate) is None or type(gate.weight) is not nn.Parameter:
            return "its router is not a plain softmax"
        if len(gate.weight) > decoder.MOST_EXPERTS or gate.top_k > decoder.MOST_TOP_K:
            return f"it has over {decoder.MOST_EXPERTS} experts, or chooses over {decoder.MOST_TOP_K}"
        return None if operands_of(mlp.experts) else "its experts are not on moe_experts"
    if not _are_projections(mlp, "gate_proj", "up_proj") or not _are_projections(mlp, "down_proj"):
        return "its MLP's projections have adapters, or are not all alike"
    has_extras = mlp.gate_proj.bias is not None or mlp.up_proj.bias is not None or mlp.act_fn.state_dict()
    return "its gate has a bias or parameters" if has_extras else None


def norm_of(norm: Any) -> tuple[Tensor, float, float]:
    form: Any = form_of_norm(norm)
    return norm.weight, getattr(norm, form.epsilon_name), form.weight_offset


class _ProbeStep:
    """Stands in for the cache and for attention, and notes the softmax that the layer asks for."""

    softmax: Softmax | None = None

    def update(self, key: Tensor, value: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self.noted = key, value, layer_idx
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: StepMask, softmax: Softmax) -> Tensor:
        self.softmax = softmax if self.noted[0] is key and self.noted[1] is value else None
        return _mixed(query, key, value).transpose(1, 2)


def _mixed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return query + (2 * key + 3 * value).repeat_interleave(query.shape[1] // key.shape[1], 1)


def _stand_in(seed: int, width: int | None = None) -> Callable[[Tensor], Tensor]:
    """A function that shows where in a computation it was called, and keeps large values large."""

    def run(x: Tensor) -> Tensor:
        x = x[..., (torch.arange(width or x.shape[-1], device="cpu") + seed) % x.shape[-1]]
        return x * (1 + seed / 16) + seed

    return run


def _shell(module: nn.Module, children: dict[str, Any]) -> Callable[..., Any]:
    """The module's own forward, over other children."""
    shell = object.__new__(type(module))
    vars(shell).update(portable_attributes(module), _modules=children)
    return lambda *args, **kwargs: type(module).forward(shell, *args, **kwargs)


def _probe(layer: Any, form: LayerForm, angles: int) -> Softmax | None:
    """Runs the forwards of the layer, its attention and its MLP, with stand-ins for all that has weights."""
    attention, mlp, size = layer.self_attn, getattr(layer, form.mlp), layer.self_attn.head_dim
    if angles not in (size, size // 2):
        return None
    leaves = [(name, each) for part in (layer, attention, mlp) for name, each in part._modules.items()]
    part: dict[str, Any] = {
        name: _stand_in(seed, getattr(each, "out_features", None))
        for seed, (name, each) in enumerate(leaves, 1)
    }
    if form.router:
        part[form.router] = lambda x: (None, x.cos(), x.sin())
        part["experts"] = lambda x, ids, weights: x + 2 * ids + 3 * weights
    else:
        part["act_fn"] = mlp.act_fn

    def with_stand_ins(module: nn.Module, **children: Any) -> Callable[..., Any]:
        return _shell(module, {name: part[name] for name in module._modules} | children)

    sizes = torch.tensor([[0.1], [10], [1e5]], dtype=torch.float64, device="cpu")  # The last meets any clamp.
    x = probe_values(1, 3, attention.q_proj.in_features).double() * sizes
    cos, sin = probe_values(2, 1, 3, angles).double()
    step, children = _ProbeStep(), {"self_attn": with_stand_ins(attention), form.mlp: with_stand_ins(mlp)}
    inputs = {"attention_mask": StepMask(step), "position_embeddings": (cos, sin), "position_ids": object()}
    inputs[internals.cache_keyword(type(layer).forward)] = step
    run = with_stand_ins(layer, **children)
    if not agree(lambda: run(x, **inputs), (), _expected(x, cos, sin, size, part, form)) or not step.softmax:
        return None
    is_as_fused = step.softmax.sinks is getattr(attention, "sinks", None)
    return step.softmax if is_as_fused and step.noted[2] == getattr(attention, "layer_idx", None) else None


def _expected(
    x: Tensor, cos: Tensor, sin: Tensor, size: int, part: dict[str, Any], form: LayerForm
) -> Tensor:
    normed = part["input_layernorm"](x)
    q, k, v = (part[name](normed).unflatten(-1, (-1, size)).transpose(1, 2) for name in _QKV)
    if form.has_head_norms:
        q, k = part["q_norm"](q), part["k_norm"](k)
    cos, sin = (each.repeat(1, 1, size // each.shape[-1]) for each in (cos, sin))
    q, k = (h * cos + torch.cat([-h[..., size // 2 :], h[..., : size // 2]], -1) * sin for h in (q, k))
    x = x + part["o_proj"](_mixed(q, k, v).transpose(1, 2).flatten(2)) * form.residual_scale
    normed = part["post_attention_layernorm"](x)
    if form.router:
        _, weights, ids = part[form.router](normed)
        return x + part["experts"](normed, ids, weights) * form.residual_scale
    return (
        x
        + part["down_proj"](F.silu(part["gate_proj"](normed)) * part["up_proj"](normed)) * form.residual_scale
    )
