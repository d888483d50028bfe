"""A decoder layer on the fused ops, in a decode step of ours. Any other call runs the layer's own code."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..functional import decoder
from ..functional.tokenwise import suit_kernels
from ..modules.packed import is_packed
from .experts import operands_of
from .layer_forms import LayerForm, form_of_layer, norm_of
from .routers import renormalizes
from .step_mask import Softmax, StepMask


def run_decoder_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    mask = kwargs.get("attention_mask")
    if isinstance(mask, StepMask) and len(args) == 1 and not _has_more_tensors(kwargs):
        x, angles = args[0], kwargs.get("position_embeddings")
        if x.shape[:-1].numel() <= decoder.MOST_ROWS and (form := _form(layer, x, angles, mask.step.fusions)):
            return _mlp(layer, form, _attention(layer, form, x, mask, angles), mask.step.counter)
    return type(layer).forward(layer, *args, **kwargs)


def _has_more_tensors(kwargs: dict[str, Any]) -> bool:
    """The probe that recognized the layer gave it none."""
    return any(isinstance(value, Tensor) for name, value in kwargs.items() if name != "position_ids")


def _form(layer: Any, x: Tensor, angles: Any, known: dict[int, Any]) -> LayerForm | None:
    if id(layer) not in known:
        are_plain = isinstance(angles, tuple) and len(angles) == 2 and angles[0].dim() == 3
        weights = [
            each
            for name, each in layer.named_parameters()
            if name.endswith("weight") and each.is_floating_point()
        ]
        is_fit = are_plain and x.dim() == 3 and suit_kernels(x, *angles, *weights)
        form = form_of_layer(layer, angles[0].shape[-1]) if is_fit else None
        known[id(layer)] = form if isinstance(form, LayerForm) else None
    return known[id(layer)]


def _weight(linear: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    return linear._parameters["weight"], linear.weight_scales if is_packed(linear) else None, linear.bias


def _attention(layer: Any, form: LayerForm, x: Tensor, mask: StepMask, angles: Any) -> Tensor:
    attention = layer.self_attn
    weights = (*_weight(attention.q_proj), *_weight(attention.k_proj), *_weight(attention.v_proj))
    qkv = decoder.project_qkv(x, *norm_of(layer.input_layernorm), *weights)
    heads = [each.unflatten(-1, (-1, attention.head_dim)) for each in qkv]
    norms = {"norms": (attention.q_norm.weight, *norm_of(attention.k_norm))} if form.has_head_norms else {}
    softmax = Softmax(*form.softmax, getattr(attention, "sinks", None))
    out = mask.step.append_and_attend(attention.layer_idx, *heads, mask, softmax, angles=angles, **norms)
    return decoder.project_residual(out.flatten(2), *_weight(attention.o_proj), x, form.residual_scale)


def _mlp(layer: Any, form: LayerForm, x: Tensor, counter: Tensor) -> Tensor:
    mlp, norm = getattr(layer, form.mlp), norm_of(layer.post_attention_layernorm)
    if form.router is None:
        hidden = decoder.project_gated(x, *norm, *_weight(mlp.gate_proj)[:2], *_weight(mlp.up_proj)[:2])
        return decoder.project_residual(hidden, *_weight(mlp.down_proj), x, form.residual_scale)
    router = getattr(mlp, form.router)
    routing = router.weight, getattr(router, "bias", None), router.top_k, renormalizes(router), counter
    return decoder.routed_experts(x, *norm, *routing, *operands_of(mlp.experts) or (), form.residual_scale)
