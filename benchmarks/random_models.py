"""Models at real shapes, with random weights that are made on the device."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from .weights import Mxfp4

EOS = 0  # `generate` watches for it as in a real model, but its logit is always an unremarkable 0.

SHAPES: dict[str, dict[str, Any]] = {
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
}
_TINY = {
    "num_hidden_layers": 2,
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def shape_of(name: str, tiny: bool = False, layers: int | None = None) -> dict[str, Any]:
    return resized(SHAPES[name], tiny, layers)


def resized(shape: dict[str, Any], tiny: bool, layers: int | None) -> dict[str, Any]:
    return shape | (_TINY if tiny else {}) | ({"num_hidden_layers": layers} if layers else {})


def _skeleton(shape: dict[str, Any]) -> Any:
    import transformers  # It takes seconds, and most rows do without it.

    config = transformers.AutoConfig.for_model(**shape, eos_token_id=EOS)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.pad_token_id = EOS
    return model.eval().requires_grad_(False)


def _packed_skeleton(lanewise: ModuleType, shape: dict[str, Any]) -> Any:
    """It starts packed, so that after `dequantize_` every contender computes with the same values."""
    model = _skeleton(shape)
    lanewise.quantize_(model, format="mxfp4", progress=False)
    return model.eval().requires_grad_(False)


def _with_random_weights(model: Any, device: torch.device) -> Any:
    """Scaled so that rounding does not grow from layer to layer, which would leave no logits to check."""
    model.to_empty(device=device)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)

    torch.manual_seed(0)
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        if name.endswith("_scales"):
            stem = name.removesuffix("_scales")
            blocks = parameters.get(f"{stem}_blocks", parameters.get(stem))
            weight = Mxfp4.random(*parameter.shape[:-1], parameter.shape[-1] * 32, device=device)
            blocks.view_as(weight.blocks).copy_(weight.blocks)  # type: ignore[union-attr]
            parameter.copy_(weight.scales)
        elif "norm" in name:
            parameter.fill_(0.4 if "layernorm" in name else 1)
        elif name.endswith(("router.weight", "gate.weight")):  # A near tie is then between slight experts.
            parameter.normal_(std=8 * parameter.shape[-1] ** -0.5)
        elif "embed_tokens" in name:  # Large enough that tokens stay distinct, and choose their own experts.
            parameter.normal_(std=4)
        elif parameter.is_floating_point():
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
    model.lm_head.weight[EOS] = 0
    return model


def random_packed_model(lanewise: ModuleType, shape: dict[str, Any], device: torch.device) -> Any:
    """MXFP4 with a bf16 head, and the same weights every time. Nothing passes through the host."""
    return _with_random_weights(_packed_skeleton(lanewise, shape), device)


def random_dense_model(shape: dict[str, Any], device: torch.device) -> Any:
    """In bf16. Any buffer but the rotary's frequencies is left for the caller to fill."""
    return _with_random_weights(_skeleton(shape), device)
