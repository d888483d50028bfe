"""The output heads whose loss can be fused, and how each becomes one dense product."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from ..functional.dispatch import autocast_dtype
from ..modules.dense_view import DenseView
from ..modules.linear import QuantizedLinear
from . import patching

_VECTOR = 8  # Elements. GEMMs are slow on rows that are not whole vectors.


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"fuse_loss_: {what}, but only the causal LM loss of a linear head, scaled or capped, can be fused"
    )


class Product(NamedTuple):
    """A head's logits are `F.linear(hidden, weight, bias)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    trained: Tensor | None = None  # The weight's last columns, where only those take a gradient.


def head_of(model: Any) -> Any:
    """The module that gives the logits: a linear layer, packed or not, or PEFT's LoRA around one."""
    head = model.get_output_embeddings()
    head = getattr(head, "_orig_mod", head)  # If it was compiled by itself.
    if _is_peft(head, "utils.other", "ModulesToSaveWrapper"):
        copies = [head.modules_to_save[name] for name in head.active_adapters if name in head.modules_to_save]
        head = copies[0] if copies and not head.disable_adapters else head.original_module
    linear = head.base_layer if _is_lora(head) else head
    if head is None or type(linear).forward not in (nn.Linear.forward, QuantizedLinear.forward):
        refuse(f"the output head is a {type(linear).__module__}.{type(linear).__name__}")
    if patching.has_foreign_forward(head) or patching.has_foreign_forward(linear):
        refuse("other code has replaced the output head's forward")
    if linear is not head:
        if head.lora_variant:
            refuse("the output head's adapter is a variant of LoRA, such as DoRA")
        for layer in (linear, *head.lora_B.values()):  # The loss reads their weights, and never calls them.
            if (hasattr(layer, "_hf_hook") and layer.weight.is_meta) or has_users_hook(layer):
                refuse("the output head has an adapter, and also a hook or an offloaded weight")
    return head


def _is_peft(module: Any, source: str, name: str) -> bool:
    kind = getattr(sys.modules.get(f"peft.{source}"), name, None)
    return kind is not None and isinstance(module, kind) and type(module).forward is kind.forward


def _is_lora(module: Any) -> bool:
    return hasattr(module, "base_layer") and _is_peft(module, "tuners.lora.layer", "Linear")


def has_users_hook(module: nn.Module) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    owners = [getattr(getattr(hook, "func", hook), "__module__", None) or "" for hook in hooks]
    return not all(
        owner.startswith(("torch.distributed.", "deepspeed.", patching.__name__)) for owner in owners
    )


def is_whole_only_when_called(head: Any) -> bool:
    """FSDP, offloading and ZeRO hold the whole weight only during a call of the head."""
    return hasattr(head, "unshard") or head.weight.is_meta or len(head.weight) != head.out_features


def dense_product(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Product:
    """A packed weight is expanded, which costs far less than one chunk's GEMM."""
    hidden = hidden.to(weight.device)
    if not hasattr(weight, "packed_blocks"):
        return Product(hidden, weight, bias)
    dtype = autocast_dtype("fuse_loss_", "hidden", hidden) or hidden.dtype  # A packed layer takes any.
    weight = weight.expand_values() if isinstance(weight, DenseView) else weight
    return Product(hidden, weight.to(dtype), None if bias is None else bias.to(dtype))


def product_of(head: Any, hidden: Tensor) -> Product:
    if not _is_lora(head):
        return dense_product(hidden, head.weight, head.bias)
    if head.disable_adapters and head.merged:
        head.unmerge()
    base = dense_product(hidden, head.base_layer.weight, head.base_layer.bias)
    names = [name for name in head.active_adapters if name in head.lora_A]
    return base if head.disable_adapters or head.merged or not names else _with_adapters(base, head, names)


def _with_adapters(base: Product, head: Any, names: list[str]) -> Product:
    """x W^T + (x A^T) B^T is one product, of [x, x A^T] and [W, B]."""
    hidden, weight, bias, _ = base
    dtype = autocast_dtype("fuse_loss_", "hidden", hidden) or weight.dtype
    lefts, rights = [], []
    for name in names:
        down, up, scale = head.lora_A[name], head.lora_B[name], head.scaling[name]
        lefts.append((down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * scale).to(dtype))
        rights.append(up.weight.to(dtype))
        if up.bias is not None:
            bias = (up.bias * scale + (0 if bias is None else bias)).to(dtype)
    padding = (0, -sum(right.shape[1] for right in rights) % _VECTOR)
    left, right = (nn.functional.pad(torch.cat(parts, -1), padding) for parts in (lefts, rights))
    trained = None if weight.requires_grad else right
    return Product(
        torch.cat([hidden.to(dtype), left], -1), torch.cat([weight.to(dtype), right], -1), bias, trained
    )
