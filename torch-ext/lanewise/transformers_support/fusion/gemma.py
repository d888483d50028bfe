"""Gemma 4's decoder layer: whether the fused ops can run it, what they would compute, and running them.

Attention and the MLP have a norm after them too. Experts run beside the MLP, and per-layer inputs after it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...functional import decoder
from ...modules.packed import is_packed
from .. import gemma, internals
from ..experts import operands_of
from ..norms import form_of_norm
from ..probing import agree, probe_values
from ..rotary import turned
from ..step_mask import Softmax, StepMask
from ..wrappers import known_class
from .attention import ProbeStep, mixed
from .mlp import why_not_gated
from .parts import are_projections, is_norm, norm_of, weight_of
from .stand_ins import StandIns, probe_rows


def is_gemma_layer(module: nn.Module) -> bool:
    return known_class(module, ("Gemma4TextDecoderLayer", "Gemma4UnifiedTextDecoderLayer")) is not None


class GemmaForm(NamedTuple):
    # Keys pass between such layers normalized and rotated, so their attention runs its own forward.
    shares_keys: bool
    has_experts: bool
    has_inputs: bool  # Per-layer inputs.
    softmax: tuple[float | None, float] = (None, 0.0)  # The scale and the softcap.

    def run(self, layer: Any, args: tuple[Any, ...], step: Any, inputs: dict[str, Any]) -> Tensor:
        x, mlp = args[0], layer.mlp
        x = _add(x, self._attend(layer, x, step, inputs), layer.post_attention_layernorm)
        gate_up = *weight_of(mlp.gate_proj)[:-1], *weight_of(mlp.up_proj)[:-1]
        hidden = decoder.project_gated(x, *norm_of(layer.pre_feedforward_layernorm), *gate_up, "gelu_tanh")
        out, beside = mlp.down_proj(hidden), list[Tensor]()
        if self.has_experts:
            weights = layer.post_feedforward_layernorm_1.weight, layer.post_feedforward_layernorm_2.weight
            beside = [_run_experts(layer, x, step), *weights]
        if not self.has_inputs:
            return _add(x, out, layer.post_feedforward_layernorm, layer.layer_scalar, *beside)
        x = _add(x, out, layer.post_feedforward_layernorm, None, *beside)
        out = layer.per_layer_projection(layer.act_fn(layer.per_layer_input_gate(x)) * args[1])
        return _add(x, out, layer.post_per_layer_input_norm, layer.layer_scalar)

    def _attend(self, layer: Any, x: Tensor, step: Any, inputs: dict[str, Any]) -> Tensor:
        attention = layer.self_attn
        if self.shares_keys:
            return attention(hidden_states=layer.input_layernorm(x), **inputs)[0]
        weights = [each for linear in _qkv(attention) for each in weight_of(linear)]
        projected = decoder.project_qkv(x, *norm_of(layer.input_layernorm), *weights)
        heads = (each.unflatten(-1, (-1, attention.head_dim)) for each in projected)
        options: dict[str, Any] = dict(zip(("cos", "sin"), inputs["position_embeddings"]))
        options.update(zip(("k_norm", "epsilon"), norm_of(attention.k_norm)))
        options.update(q_norm=attention.q_norm.weight, normalize_values=True)
        mask, softmax = inputs["attention_mask"], Softmax(*self.softmax, None)
        out = step.append_and_attend(attention.layer_idx, *heads, mask, softmax, **options)
        return attention.o_proj(out.flatten(2))


def _qkv(attention: Any) -> tuple[Any, Any, Any]:
    """With no projection for the values, they are the keys before their norm."""
    return attention.q_proj, attention.k_proj, attention.v_proj or attention.k_proj


def _add(residual: Tensor, x: Tensor, norm: Any, *more: Tensor | None) -> Tensor:
    return decoder.post_norm(residual, x, *norm_of(norm)[:2], *more)


def _run_experts(layer: Any, x: Tensor, step: Any) -> Tensor:
    router = layer.router
    return decoder.routed_experts(
        x,
        *norm_of(layer.pre_feedforward_layernorm_2),
        *(router.proj.weight, None, router.config.top_k_experts, True, step.counter),
        *(operands_of(layer.experts) or ()),
        None,
        router_norm=router.scale,
        router_scale=router.scalar_root_size,
        expert_scales=router.per_expert_scale,
    )


def form_of_gemma_layer(layer: Any) -> GemmaForm | str:
    attention = layer.self_attn
    is_read_later = attention.store_full_length_kv and bool(attention.config.num_kv_shared_layers)
    has = ("experts" in layer._modules, "per_layer_projection" in layer._modules)
    form = GemmaForm(attention.is_kv_shared_layer or is_read_later, *has)
    why_not = _why_norms_are_unfit(layer) or why_not_gated(layer.mlp) or _why_not_gelu(layer.mlp.act_fn)
    why_not = why_not or (_why_experts_are_unfit(layer) if form.has_experts else None)
    why_not = why_not or (None if form.shares_keys else _why_attention_is_unfit(attention))
    return why_not or _probe(layer, form) or "it computes something else with its parts"


def _why_norms_are_unfit(layer: Any) -> str | None:
    """The ops take one epsilon for several norms."""
    width, norms = layer.hidden_size, {name: each for name, each in layer.named_modules() if "norm" in name}
    forms = [(each, form_of_norm(each)) for each in norms.values()]
    has_widths = all(is_norm(each, width) for name, each in norms.items() if "." not in name)
    if width > decoder.MOST_POST_NORM_WIDTH or not has_widths or not all(form for _, form in forms):
        return "the kernel has no norm of its form"
    kinds = {(getattr(each, form.epsilon_name), form.weight_offset) for each, form in forms if form}
    return None if len(kinds) == 1 and kinds.pop()[1] == 0 else "its norms differ in form"


def _why_not_gelu(activation: nn.Module) -> str | None:
    """The layer's probe could not tell GELU's two forms apart."""
    x = 4 * probe_values(64).double()
    is_gelu = agree(activation.forward, (x,), F.gelu(x, approximate="tanh"))
    return None if is_gelu else "its activation is not GELU's tanh form"


def _why_attention_is_unfit(attention: Any) -> str | None:
    if not are_projections(attention, "q_proj", "k_proj", *(("v_proj",) if attention.v_proj else ())):
        return "its attention's projections have adapters, or are not all alike"
    size = attention.head_dim
    has_norms = is_norm(attention.q_norm, size) and is_norm(attention.k_norm, size)
    if size % 16 or not has_norms or attention.v_norm.state_dict():
        return "16 does not divide its head size, or the kernel lacks the norms of its heads"
    return None


def _why_experts_are_unfit(layer: Any) -> str | None:
    router = layer.router
    if not gemma.is_router(router) or is_packed(router.proj) or not are_projections(router, "proj"):
        return "its router is not a plain softmax"
    if router.scale.dtype != router.proj.weight.dtype or router.norm.state_dict():
        return "the kernel has no norm of its router's form"
    if router.proj.out_features > decoder.MOST_EXPERTS or router.config.top_k_experts > decoder.MOST_TOP_K:
        return f"it has over {decoder.MOST_EXPERTS} experts, or chooses over {decoder.MOST_TOP_K}"
    return None if operands_of(layer.experts) else "its experts are not on moe_experts"


def _probe(layer: Any, form: GemmaForm) -> GemmaForm | None:
    """Runs the forwards of the layer, its attention and its MLP, with stand-ins for all that has weights."""
    attention, part, step = layer.self_attn, StandIns(), ProbeStep()
    x, scalar = probe_rows(layer.hidden_size), probe_values(1).double()
    cos, sin = probe_values(2, 1, 3, attention.head_dim).double()
    extra = [probe_values(1, 3, layer.hidden_size_per_layer_input).double()] if form.has_inputs else []
    normed = part[layer.input_layernorm](x)
    if form.shares_keys:
        part[attention] = lambda hidden_states, **_: (hidden_states.sin(), None)
    out = normed.sin() if form.shares_keys else _expected_attention(attention, normed, part, cos, sin)
    expected = _expected_rest(layer, form, x + part[layer.post_attention_layernorm](out), part, *extra)

    inputs = {"attention_mask": StepMask(step), "position_embeddings": (cos, sin), "shared_kv_states": {}}
    inputs[internals.cache_keyword(type(layer).forward)] = step
    run = part.open(layer, layer_scalar=scalar)
    if not agree(lambda: run(x, *extra, **inputs), (), expected * scalar):
        return None
    if form.shares_keys:
        return form
    is_as_fused = step.softmax and step.softmax.sinks is None and step.noted[2] == attention.layer_idx
    return form._replace(softmax=step.softmax[:2]) if step.softmax and is_as_fused else None


def _expected_attention(attention: Any, x: Tensor, part: StandIns, cos: Tensor, sin: Tensor) -> Tensor:
    part.open(attention)
    q, k, v = (
        part[norm](part[linear](x).unflatten(-1, (-1, attention.head_dim))).transpose(1, 2)
        for linear, norm in zip(_qkv(attention), (attention.q_norm, attention.k_norm, attention.v_norm))
    )
    out = mixed(turned(q, cos, sin), turned(k, cos, sin), v)
    return part[attention.o_proj](out.transpose(1, 2).flatten(2))


def _expected_rest(layer: Any, form: GemmaForm, x: Tensor, part: StandIns, *extra: Tensor) -> Tensor:
    mlp, normed = layer.mlp, part[layer.pre_feedforward_layernorm](x)
    part.open(mlp)
    out = part[mlp.down_proj](part[mlp.act_fn](part[mlp.gate_proj](normed)) * part[mlp.up_proj](normed))
    if form.has_experts:
        part[layer.router] = lambda x: (None, x.cos(), x.sin())
        part[layer.experts] = lambda x, ids, weights: x + 2 * ids + 3 * weights
        routed = part[layer.experts](part[layer.pre_feedforward_layernorm_2](x), x.sin(), x.cos())
        out = part[layer.post_feedforward_layernorm_1](out) + part[layer.post_feedforward_layernorm_2](routed)
    x = x + part[layer.post_feedforward_layernorm](out)
    if form.has_inputs:
        out = part[layer.per_layer_projection](
            part[layer.act_fn](part[layer.per_layer_input_gate](x)) * extra[0]
        )
        x = x + part[layer.post_per_layer_input_norm](out)
    return x
