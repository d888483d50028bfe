"""A plain `generate` on Gemma 4 26B-A4B's shape, in bf16, against stock transformers."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch

from .. import random_models
from ..settings import Settings
from ..workload import Row, Workload
from .generate import PHASES, Problem, against_stock, release_model

_NAME = "gemma-4-26b-a4b"
_STOCK_ATTENTIONS = ("cuDNN", "sdpa", "eager")
# transformers' defaults are the rest. The head is untied, or random weights would only repeat a token.
_SHAPE = {
    "model_type": "gemma4_text",
    "tie_word_embeddings": False,
    "num_hidden_layers": 30,
    "vocab_size": 262144,
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}


class GemmaProblem(Problem):
    def _shape_of(self, name: str) -> dict[str, Any]:
        return random_models.resized(_SHAPE, self.settings.tiny, self.settings.layers)

    def _new_model(self, dense: bool) -> Any:
        """Its scales are set to give the activations and routing of the other models."""
        release_model()
        model = random_models.random_dense_model(self.shape, self.device)
        model.model.embed_tokens.embed_scale.fill_(1)
        for layer in model.model.layers:
            attention, router = layer.self_attn, layer.router
            layer.layer_scalar.fill_(1)
            attention.q_norm.weight.fill_(attention.head_dim**-0.5)
            router.scale.fill_(8 / router.scalar_root_size)
            router.per_expert_scale.fill_(1)
        return model


def _generate(phase: str, settings: Settings, lanewise: ModuleType, device: torch.device) -> Workload:
    problem = GemmaProblem(_NAME, PHASES[phase], settings, lanewise, device)
    return against_stock(problem, phase, _STOCK_ATTENTIONS)


def rows(settings: Settings) -> list[Row]:
    return [
        Row(
            f"generate/{_NAME}/{phase}", partial(_generate, phase, settings), profiled=settings.count_launches
        )
        for phase in PHASES
    ]
