"""A plain `generate` on four layers of DeepSeek V4 Flash's shape, in bf16, against stock transformers."""

from __future__ import annotations

from functools import partial
from types import ModuleType
from typing import Any

import torch

from .. import random_models
from ..settings import Settings
from ..workload import Row, Trial, Workload
from .generate import Phase, Problem, release_model

_ATTENTIONS = ("compressed_sparse_attention", "heavily_compressed_attention")  # They alternate.
_NAME, _LAYERS = "deepseek-v4-flash", 4
_PHASES = {"b1": Phase(), "32k": Phase(contexts=32)}  # The indexer scores rows only past 2,048 tokens.
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "n_routed_experts": 16,
    "num_attention_heads": 8,
    "head_dim": 64,
    "q_lora_rank": 32,
    "o_lora_rank": 16,
    "index_n_heads": 8,
}


class DeepseekProblem(Problem):
    def _shape_of(self, name: str) -> dict[str, Any]:
        """transformers' defaults are the rest of Flash's shape."""
        layers = self.settings.layers or _LAYERS
        return {
            "model_type": "deepseek_v4",
            "vocab_size": 129280,
            "num_hidden_layers": layers,
            "layer_types": [_ATTENTIONS[i % 2] for i in range(layers)],
            "mlp_layer_types": ["hash_moe"] + ["moe"] * (layers - 1),
        } | (_TINY if self.settings.tiny else {})

    def _new_model(self, dense: bool) -> Any:
        release_model()
        model = random_models.random_dense_model(self.shape, self.device)
        for module in list(model.model.layers.modules()):
            if hasattr(module, "rotary_emb"):
                module.rotary_emb = model.model.rotary_emb
            if hasattr(module, "e_score_correction_bias"):
                module.e_score_correction_bias.zero_()
            if hasattr(module, "tid2eid"):
                scores = torch.rand(len(module.tid2eid), module.num_experts, device=self.device)
                module.tid2eid.copy_(scores.topk(module.top_k).indices)
        return model


def _generate(phase: str, settings: Settings, lanewise: ModuleType, device: torch.device) -> Workload:
    """Eager is the only attention that stock has for it."""
    problem = DeepseekProblem(_NAME, _PHASES[phase], settings, lanewise, device)
    peers = [Trial("stock", partial(problem.stock, "eager", False), "eager")]
    if phase in settings.compiled_phases and device.type == "cuda":
        peers.append(Trial("stock, compiled", partial(problem.stock, "eager", True), "eager"))
    return Workload(Trial("Lanewise", problem.ours), peers, kernels=problem.kernels)


def rows(settings: Settings) -> list[Row]:
    return [
        Row(
            f"generate/{_NAME}/{phase}", partial(_generate, phase, settings), profiled=settings.count_launches
        )
        for phase in _PHASES
    ]
