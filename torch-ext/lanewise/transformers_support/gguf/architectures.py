"""For each GGUF architecture: its config, its own tensor names, and what its converter changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, NamedTuple

from . import reordering
from .file import GGUFFile
from .reading import Weight
from .rope import proportional_rope, rope_parameters

Settings = dict[str, Any]


class Architecture(NamedTuple):
    settings: Callable[[GGUFFile], Settings]  # `AutoConfig.for_model`'s arguments.
    # Undoes the converter's changes, given the config, a tensor's name and the tensor.
    restore: Callable[[Any, str, Weight], Weight] = lambda config, name, weight: weight
    names: Mapping[str, str] = {}
    interleaves: bool = False  # Whether the model alternates its experts' gate and up rows.


def _read(file: GGUFFile, **keys: str) -> Settings:
    return {name: file.positive(key) for name, key in keys.items()}


def _decoder(file: GGUFFile, model_type: str) -> Settings:
    """What all have but RoPE. The layers that draft further tokens (MTP) are left out, as in transformers."""
    hidden, heads, blocks = map(file.positive, ("embedding_length", "attention.head_count", "block_count"))
    layers = blocks - file.setting("nextn_predict_layers", 0)
    file.tensor(f"blk.{layers - 1}.attn_norm.weight")  # A wrong count could take hours to build.
    file.expect("rope.scaling.attn_factor", 1)
    file.discard(*(f"blk.{layer}." for layer in range(layers, blocks)))
    return {
        "model_type": model_type,
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": file.positive("attention.head_count_kv", heads),
        "head_dim": file.positive("attention.key_length", hidden // heads),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        **_read(
            file, max_position_embeddings="context_length", rms_norm_eps="attention.layer_norm_rms_epsilon"
        ),
    }


def _rotary_decoder(
    file: GGUFFile, model_type: str, keys: Mapping[str, str], has_partial_rope: bool = False
) -> Settings:
    """`keys` gives the GGUF key of each further setting."""
    for key in ("attention.head_count", "attention.head_count_kv", *keys.values()):
        if isinstance(file.setting(key, None), list):
            raise file.error(f"its layers differ in {file.architecture}.{key}, which {model_type}'s cannot")
    settings = _decoder(file, model_type) | _read(file, **keys)
    head_dim, rope = settings["head_dim"], rope_parameters(file)
    width = file.positive("rope.dimension_count", head_dim)
    if has_partial_rope and width <= head_dim:
        rope["partial_rotary_factor"] = width / head_dim
    elif width != head_dim:
        raise file.error(
            f"it rotates {width} of each head's {head_dim} dimensions, which {model_type} cannot"
        )
    return settings | {"rope_parameters": rope}


_MLP = {"intermediate_size": "feed_forward_length"}
_EXPERTS = {**_MLP, "num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
_QWEN_EXPERTS = {
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
}


def _llama(file: GGUFFile) -> Settings:
    """Mistral and Mixtral are stored under this name too."""
    if file.setting("expert_count", 0):
        return _rotary_decoder(file, "mixtral", _EXPERTS)
    return _rotary_decoder(file, "llama", _MLP) | {"mlp_bias": "blk.0.ffn_up.bias" in file.tensors}


def _qwen3_moe(file: GGUFFile) -> Settings:
    return _rotary_decoder(file, "qwen3_moe", _QWEN_EXPERTS) | {"norm_topk_prob": True}


def _gpt_oss(file: GGUFFile) -> Settings:
    settings = _rotary_decoder(file, "gpt_oss", _EXPERTS | {"sliding_window": "attention.sliding_window"})
    if settings["rope_parameters"]["rope_type"] == "yarn":  # As it was trained. Most files predate the key.
        settings["rope_parameters"].setdefault("truncate", False)
    alternating = [layer % 2 == 0 for layer in range(settings["num_hidden_layers"])]
    file.expect("attention.sliding_window_pattern", 2, alternating)
    file.expect("rope.freq_base_swa", settings["rope_parameters"]["rope_theta"])
    return settings


def _granite_moe(file: GGUFFile) -> Settings:
    settings = _rotary_decoder(file, "granitemoe", _EXPERTS | {"logits_scaling": "logit_scale"})
    return settings | {  # To llama.cpp, a scale of 0 is none.
        "attention_multiplier": file.setting("attention.scale", 0) or settings["head_dim"] ** -0.5,
        "embedding_multiplier": file.setting("embedding_scale", 0) or 1.0,
        "residual_multiplier": file.setting("residual_scale", 0) or 1.0,
    }


def _qwen35(file: GGUFFile, model_type: str, keys: Mapping[str, str]) -> Settings:
    delta_net = {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
    }
    settings = _rotary_decoder(file, model_type, {**keys, **delta_net}, has_partial_rope=True)
    rope = {"mrope_section": file.setting("rope.dimension_sections")[:3], "mrope_interleaved": True}
    is_linear = [f"blk.{layer}.ssm_a" in file.tensors for layer in range(settings["num_hidden_layers"])]
    return settings | {
        "linear_value_head_dim": file.setting("ssm.inner_size") // settings["linear_num_value_heads"],
        "layer_types": ["linear_attention" if linear else "full_attention" for linear in is_linear],
        "rope_parameters": settings["rope_parameters"] | rope,
    }


def _qwen35_moe(file: GGUFFile) -> Settings:
    shared = {"shared_expert_intermediate_size": "expert_shared_feed_forward_length"}
    return _qwen35(file, "qwen3_5_moe_text", _QWEN_EXPERTS | shared)


def _gemma4(file: GGUFFile) -> Settings:
    settings = _decoder(file, "gemma4_text")
    slides, shared = (
        file.setting("attention.sliding_window_pattern"),
        file.setting("attention.shared_kv_layers", 0),
    )
    layers, first_global = len(slides), slides.index(False)
    kv_heads, widths = (
        value if isinstance(value, list) else [value] * layers
        for value in (settings["num_key_value_heads"], file.setting("feed_forward_length"))
    )
    # These layers read an earlier one's keys and values, but some checkpoints kept their projections.
    file.discard(*(f"blk.{layer}.attn_{part}" for layer in range(layers - shared, layers) for part in "kv"))
    if has_experts := "blk.0.ffn_gate_inp.weight" in file.tensors:
        keys = {"num_experts": "expert_count", "top_k_experts": "expert_used_count"}
        settings |= _read(file, **keys, moe_intermediate_size="expert_feed_forward_length")
    local_rope = {"rope_type": "default", "rope_theta": file.positive("rope.freq_base_swa", 10000.0)}
    return settings | {
        "layer_types": ["sliding_attention" if sliding else "full_attention" for sliding in slides],
        "sliding_window": file.positive("attention.sliding_window"),
        "head_dim": file.setting("attention.key_length_swa"),
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[first_global],
        "attention_k_eq_v": not any(
            f"blk.{first_global}.attn_{v}.weight" in file.tensors for v in ("v", "qkv")
        ),
        "num_kv_shared_layers": shared,
        "rope_parameters": {"sliding_attention": local_rope, "full_attention": proportional_rope(file)},
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "enable_moe_block": has_experts,
        "hidden_size_per_layer_input": file.setting("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "final_logit_softcapping": file.setting("final_logit_softcapping", 0) or None,
    }


_POST_NORM = {"post_attention_layernorm": "post_attention_norm"}
_QWEN35_NAMES = {
    **_POST_NORM,
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_GEMMA4_NAMES = {
    **_POST_NORM,
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm": "post_ffw_norm",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}

ARCHITECTURES = {
    "llama": Architecture(_llama, reordering.restore_llama),
    "qwen2": Architecture(lambda file: _rotary_decoder(file, "qwen2", _MLP)),
    "qwen3": Architecture(lambda file: _rotary_decoder(file, "qwen3", _MLP)),
    "qwen3moe": Architecture(_qwen3_moe),
    "qwen35": Architecture(
        lambda file: _qwen35(file, "qwen3_5_text", _MLP), reordering.restore_qwen35, _QWEN35_NAMES
    ),
    "qwen35moe": Architecture(_qwen35_moe, reordering.restore_qwen35, _QWEN35_NAMES),
    "gpt-oss": Architecture(_gpt_oss, names=_POST_NORM, interleaves=True),
    "granitemoe": Architecture(_granite_moe, reordering.restore_llama),
    "gemma4": Architecture(_gemma4, names=_GEMMA4_NAMES),
}


def architecture_of(file: GGUFFile) -> Architecture:
    if file.architecture not in ARCHITECTURES:
        raise file.error(
            f"its architecture is {file.architecture!r}, but must be one of {', '.join(ARCHITECTURES)}"
        )
    if (used := file.setting("expert_used_count", 0)) and used not in range(file.setting("expert_count") + 1):
        raise file.error(f"it uses {used} of {file.setting('expert_count')} experts")
    # These two have a causal model's tensors, which would load and give nonsense.
    if not file.setting("attention.causal", True):
        raise file.error("its attention is not causal")
    if any(".hadamard." in key for key in file.metadata):
        raise file.error("its weights need a Hadamard transform of the activations")
    return ARCHITECTURES[file.architecture]
