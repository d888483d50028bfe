"""llama.cpp's name for each tensor of a transformers model."""

from __future__ import annotations

import re
from collections.abc import Mapping

# By module, or by tensor where that is not a module's `weight` or `bias`. A layer's prefix is left out.
_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.sinks": "attn_sinks.weight",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "block_sparse_moe.router": "ffn_gate_inp",
    "experts.gate_up_proj": "ffn_gate_up_exps.weight",
    "experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
    "experts.down_proj": "ffn_down_exps.weight",
    "experts.down_proj_bias": "ffn_down_exps.bias",
    "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
    "mlp.shared_expert.up_proj": "ffn_up_shexp",
    "mlp.shared_expert.down_proj": "ffn_down_shexp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}
# A converter may stack the rows of several tensors in one.
STACKED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


def gguf_name(key: str, own_names: Mapping[str, str]) -> str:
    """`key` is a state dict's. `own_names` adds to the common names, or overrides them."""
    names, prefix = {**_NAMES, **own_names}, ""
    if layer := re.fullmatch(r"model\.layers\.(\d+)\.(?:\w+\.(?=experts\.))?(.*)", key):
        prefix, key = f"blk.{layer[1]}.", layer[2]
    module, _, leaf = key.rpartition(".")
    return prefix + (names[key] if key in names else f"{names[module]}.{leaf}")


def stem(name: str) -> str:
    """blk.3.attn_q.weight's is attn_q."""
    return re.sub(r"^blk\.\d+\.", "", name).partition(".")[0]
