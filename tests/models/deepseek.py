"""Tiny models of DeepSeek's line."""

import pytest
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from .tiny import DECODER

_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GROUPED = _EXPERTS | {
    "first_k_dense_replace": 1,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_LATENT |= {"v_head_dim": 24, "num_key_value_heads": 4}
ROUTED = {
    "deepseek_v3": DECODER | _GROUPED | _LATENT,
    "glm4_moe": DECODER | _GROUPED | {"norm_topk_prob": False},
    "glm4_moe_lite": DECODER | _GROUPED | _LATENT | {"n_group": 1, "topk_group": 1},
    "minimax_m2": DECODER | {"num_local_experts": 8, "num_experts_per_tok": 2},
}
V4 = DECODER | _EXPERTS
V4 |= {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
    "intermediate_size": 32,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "sliding_window": 5,
    "index_n_heads": 24,  # With few, all the ReLUs of two rows are often zero, and their scores tie.
    "index_head_dim": 16,
    "index_topk": 3,
    "hc_sinkhorn_iters": 3,
    "swiglu_limit": 1.5,
}
needs_compress_kv = pytest.mark.skipif(
    not hasattr(modeling_deepseek_v4, "compress_kv"), reason="this transformers keeps V4's own attention"
)


def v4_for(target):
    """Sixteen bits may swap two rows whose scores nearly tie. The example's tests allow for that."""
    return V4 | ({"index_topk": 2048} if target.runs_gpu_kernels else {})
