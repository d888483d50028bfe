"""The norms and projections that the fused ops take, and their arguments."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...functional import decoder
from ...functional.quantized import operands
from ...modules.packed import is_packed
from ..norms import form_of_norm

Norm = tuple[Tensor, float, float]  # The weight, epsilon, and the weight's offset.


def own_tensors(module: nn.Module) -> set[str]:
    return {name for name, each in (module._parameters | module._buffers).items() if each is not None}


def is_norm(norm: Any, width: int) -> bool:
    is_plain = form_of_norm(norm) is not None and type(getattr(norm, "weight", None)) is nn.Parameter
    return is_plain and norm.weight.shape == (width,) and width <= decoder.MOST_WIDTH


def norm_of(norm: Any) -> Norm:
    form: Any = form_of_norm(norm)
    return norm.weight, getattr(norm, form.epsilon_name), form.weight_offset


def are_projections(module: nn.Module, *names: str) -> bool:
    """Whether they are plain linear layers, packed or dense."""
    return all(_is_projection(getattr(module, name)) for name in names)


def _is_projection(layer: Any) -> bool:
    if is_packed(layer):
        return isinstance(layer, nn.Linear) and not layer._modules
    is_plain = type(layer) is nn.Linear and type(layer.weight) is nn.Parameter
    return is_plain and layer.weight.is_contiguous() and layer.in_features % 8 == 0


def weight_of(linear: Any) -> tuple[Tensor, Tensor | None, int, Tensor | None]:
    weight = linear.packed() if is_packed(linear) else linear._parameters["weight"]
    return *operands("generate", "weight", weight), linear.bias
