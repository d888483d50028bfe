"""Which calls of a layer the ops can run."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from ...functional.dispatch import wants_gradient
from ...functional.tokenwise import suit_kernels


def suits(module: nn.Module, *activations: Tensor) -> bool:
    """The ops have no backward pass. Under autocast they would round an f32 residual to 16 bits."""
    if not suit_kernels(*activations) or torch.is_autocast_enabled(activations[0].device.type):
        return False
    return not (torch.is_grad_enabled() and wants_gradient(*module.parameters()))
