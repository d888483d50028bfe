"""Recognizes a whole decoder layer, and runs its two halves."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...functional import decoder
from ...functional.tokenwise import suit_kernels
from .. import internals
from ..probing import agree, probe_values
from ..step_mask import StepMask, step_among
from .attention import ProbeStep, attention_forms
from .delta_net import delta_net_forms
from .gemma import GemmaForm, form_of_gemma_layer, is_gemma_layer
from .mlp import form_of_mlp
from .parts import is_norm, norm_of, own_tensors
from .stand_ins import StandIns, probe_rows

_NORMS = ("input_layernorm", "post_attention_layernorm")
# By the name of the child: what gives its forms, and the name of its output projection.
_MIXERS: dict[str, tuple[Any, str]] = {
    "self_attn": (attention_forms, "o_proj"),
    "linear_attn": (delta_net_forms, "out_proj"),
}


class LayerForm(NamedTuple):
    children: tuple[str, str]  # The names of the mixer and the MLP.
    mixer: Any
    mlp: Any
    residual_scale: float

    def run(self, layer: Any, args: tuple[Any, ...], step: Any, inputs: dict[str, Any]) -> Tensor:
        mixer, mlp = (getattr(layer, name) for name in self.children)
        x = self.mixer.run(mixer, args[0], norm_of(layer.input_layernorm), self.residual_scale, step, inputs)
        return self.mlp.run(mlp, x, norm_of(layer.post_attention_layernorm), self.residual_scale, step)


def is_decoder_layer(module: nn.Module) -> bool:
    return set(_NORMS) <= set(module._modules) and not _MIXERS.keys().isdisjoint(module._modules)


def run_decoder_layer(layer: Any, *args: Any, **kwargs: Any) -> Any:
    step = step_among(kwargs)
    if step is not None and _are_as_probed(layer, args, kwargs):
        x, angles = args[0], kwargs.get("position_embeddings")
        if x.shape[:-1].numel() <= decoder.MOST_ROWS and (form := _form(layer, x, angles, step.fusions)):
            return form.run(layer, args, step, kwargs)
    return type(layer).forward(layer, *args, **kwargs)


def _are_as_probed(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The probe that recognized the layer gave its attention a mask of ours, and gave it no more tensors."""
    if len(args) != 1 and not (len(args) == 2 and is_gemma_layer(layer)):  # Per-layer inputs come second.
        return False
    if "self_attn" in layer._modules and not isinstance(kwargs.get("attention_mask"), StepMask):
        return False
    return not any(isinstance(value, Tensor) for name, value in kwargs.items() if name != "position_ids")


def _form(layer: Any, x: Tensor, angles: Any, known: dict[int, Any]) -> LayerForm | GemmaForm | None:
    if id(layer) not in known:
        are_plain = isinstance(angles, tuple) and len(angles) == 2 and angles[0].dim() == 3
        weights = [
            each
            for name, each in layer.named_parameters()
            if name.endswith("weight") and each.is_floating_point()
        ]
        is_fit = are_plain and x.dim() == 3 and suit_kernels(x, *angles, *weights)
        form = form_of_layer(layer, angles[0].shape[-1]) if is_fit else None
        known[id(layer)] = None if isinstance(form, str) else form
    return known[id(layer)]


def form_of_layer(layer: Any, angles: int | None = None) -> LayerForm | GemmaForm | str:
    """The form, or why the layer has none. `angles` is the width of its rotary's cosines, if known."""
    if is_gemma_layer(layer):
        return form_of_gemma_layer(layer)
    mixer_name = next(name for name in _MIXERS if name in layer._modules)
    others = set(layer._modules) - {mixer_name, *_NORMS}
    if len(others) != 1 or own_tensors(layer):
        return "it has more parts than two norms, attention and an MLP"
    names = mixer_name, others.pop()
    mixer, (forms_of, output) = getattr(layer, mixer_name), _MIXERS[mixer_name]
    mixers, mlp = forms_of(mixer, angles), form_of_mlp(getattr(layer, names[1]))
    if why_not := next((each for each in (mixers, mlp) if isinstance(each, str)), None):
        return why_not
    width = getattr(mixer, output).out_features
    if not all(is_norm(getattr(layer, name), width) for name in _NORMS):
        return "the kernel has no norm of its form"
    forms = (LayerForm(names, each, mlp, getattr(layer, "residual_multiplier", 1.0)) for each in mixers)
    probed = (_probe(layer, form, width) for form in forms)
    return next(filter(None, probed), "it computes something else with its parts")


def _probe(layer: Any, form: LayerForm, width: int) -> LayerForm | None:
    """Runs the forwards of the layer, its mixer and its MLP, with stand-ins for all that has weights."""
    x = probe_rows(width)
    cos, sin = probe_values(2, 1, 3, form.mixer.angles).double()
    mixer, mlp = (getattr(layer, name) for name in form.children)
    part, scale = StandIns(), form.residual_scale
    mixed = x + form.mixer.expected(mixer, part[layer.input_layernorm](x), part, cos, sin) * scale
    expected = mixed + form.mlp.expected(mlp, part[layer.post_attention_layernorm](mixed), part) * scale

    step, run = ProbeStep(), part.open(layer)
    inputs = {"attention_mask": StepMask(step), "position_embeddings": (cos, sin), "position_ids": object()}
    inputs[internals.cache_keyword(type(layer).forward)] = step
    probed = agree(lambda: run(x, **inputs), (), expected) and form.mixer.as_probed(mixer, step)
    return form._replace(mixer=probed) if probed else None
