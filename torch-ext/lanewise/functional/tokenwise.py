"""The ops behind the norm, rotary and projection layers. They have no gradients, so they are not public."""

from __future__ import annotations

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import fake, wants_gradient

dense_matmul = ops.dense_matmul.default
rms_norm = ops.rms_norm.default
rotary = ops.rotary.default

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _has_kernel_dtype(tensor: Tensor) -> bool:
    dtype = tensor.dtype
    return dtype is torch.bfloat16 or dtype is torch.float16 or (dtype is torch.float32 and tensor.is_cpu)


def takes_dtype(activations: Tensor) -> bool:
    """Whether the kernels take this tensor's dtype, as it is or after autocast has cast it."""
    return _has_kernel_dtype(activations) or (
        activations.dtype is torch.float32 and torch.is_autocast_enabled(activations.device.type)
    )


def suit_kernels(*tensors: Tensor) -> bool:
    """Whether the ops above can take these: no tensor subclass, one supported dtype, and no gradient."""
    dtype = tensors[0].dtype
    for tensor in tensors:
        if tensor.dtype is not dtype or type(tensor) not in _PLAIN_TYPES:
            return False
    return _has_kernel_dtype(tensors[0]) and not wants_gradient(*tensors)


@fake("dense_matmul")
def _(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@fake("rms_norm")
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@fake("rotary")
def _(q: Tensor, k: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(heads.new_empty(heads.transpose(1, 2).shape).transpose(1, 2) for heads in (q, k))
