"""Training an MoE model: one layer's experts whole, and a QLoRA step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .. import random_models
from ..workload import Row, Workload
from .training import Step, on_portable_path, step_trial

_LORA = {
    "r": 8,
    "lora_alpha": 16,
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


def _experts_step(
    shape: dict[str, Any], tokens: int, lanewise: ModuleType, device: torch.device, is_ours: bool
) -> Step:
    """Forward and backward through transformers' module, with every gradient."""
    lanewise.register_transformers()
    model = random_models.random_dense_model(shape | {"num_hidden_layers": 1, "vocab_size": 8}, device)
    model.set_experts_implementation("lanewise" if is_ours else "grouped_mm")
    mlp = model.model.layers[0].mlp
    x, grad = torch.randn(2, tokens, shape["hidden_size"], dtype=torch.bfloat16, device=device)
    _, weights, ids = mlp.gate(x)
    leaves = [each.requires_grad_() for each in (x, weights, *mlp.experts.parameters())]

    @torch.enable_grad()
    def step() -> None:
        torch.autograd.grad(mlp.experts(x, ids, weights), leaves, grad)

    return step


def _qlora_step(
    shape: dict[str, Any], tokens: int, lanewise: ModuleType, device: torch.device, is_ours: bool
) -> Step:
    """Both sides have the same values and adapters, checkpoint their activations, and run fused AdamW."""
    import peft

    model = random_models.random_packed_model(lanewise, shape, device)
    if is_ours:
        lanewise.register_transformers(model=lanewise.fuse_loss_(model))
    else:
        lanewise.dequantize_(model)
        model.set_experts_implementation("grouped_mm")
    model.activation_checkpointing_enable()
    ids = torch.randint(shape["vocab_size"], (1, tokens), device=device)
    with device:
        model = peft.get_peft_model(model, peft.LoraConfig(**_LORA)).train()  # type: ignore[arg-type]
    optimizer = torch.optim.AdamW(
        [each for each in model.parameters() if each.requires_grad], 1e-4, fused=True
    )

    @torch.enable_grad()
    def step() -> Tensor:
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _workload(
    build: Callable[..., Step], stock: str, samples: int, lanewise: ModuleType, device: torch.device
) -> Workload:
    ours, theirs = (
        step_trial(name, partial(build, lanewise, device, is_ours), device, samples)
        for name, is_ours in (("Lanewise", True), (stock, False))
    )
    return Workload(ours, [on_portable_path(ours), theirs])


def experts(shape: dict[str, Any], tokens: int, lanewise: ModuleType, device: torch.device) -> Workload:
    return _workload(partial(_experts_step, shape, tokens), "stock: grouped_mm", 21, lanewise, device)


def qlora(shape: dict[str, Any], tokens: int, lanewise: ModuleType, device: torch.device) -> Workload:
    stock = "stock on expanded weights: eager attention, grouped_mm, full logits"
    return _workload(partial(_qlora_step, shape, tokens), stock, 3, lanewise, device)


def rows() -> list[Row]:
    shapes = random_models.SHAPES
    return [
        Row("training/experts/qwen3-30b-a3b/t4096", partial(experts, shapes["qwen3-30b-a3b"], 4096)),
        Row("training/qlora/gpt-oss-20b/t2048", partial(qlora, shapes["gpt-oss-20b"], 2048)),
    ]
