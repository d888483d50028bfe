"""A program written for version 1 keeps working, and the manual gives the signatures that exist."""

import re
from operator import attrgetter

import pytest

from . import manual

# Never edit a line: only add names, and arguments with defaults that move no other.
VERSION_1 = """
flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    *, s_aux=None, attn_mask=None, doc_ids=None, deterministic=False, return_lse=False)
flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0,
    *, s_aux=None, deterministic=False, return_lse=False)
flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, *, cache_seqlens=None, block_table=None,
    softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, s_aux=None, num_splits=0,
    return_lse=False)
flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_kvpacked_func(q, kv, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen,
    dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
scaled_dot_product_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False,
    *, scale=None, enable_gqa=False)
fp8_attention(q, k, v, q_scale, k_scale, v_scale, *, softmax_scale=None, causal=False)
int8_attention(q, k, v, *, softmax_scale=None, causal=False, fp8_v=False)
sparse_attention(q, kv, indices, *, s_aux=None, softmax_scale=None)
gated_delta_rule(q, k, v, g, beta, *, scale=None, initial_state=None, output_final_state=False,
    use_qk_l2norm_in_kernel=False, cu_seqlens=None)

QuantizedWeight(codes, scales, format)
from_gguf(raw, ggml_type)
quantize(weight, format)
dequantize(weight, dtype=torch.bfloat16)
linear(x, weight, bias=None)
MXFP4(blocks, scales)
mxfp4_quantize(weight)
mxfp4_dequantize(weight, dtype=torch.bfloat16)
mxfp4_matmul(x, weight, bias=None)
mxfp4_from_gguf(raw)
mxfp4_to_gguf(weight)
q4_0_matmul(x, raw, bias=None, *, int4_activations=False)
MXFP4Linear(in_features, out_features, bias=True, *, device=None, dtype=None)
MXFP4Linear.from_linear(linear)
MXFP4Linear.to_dense(self, dtype=None)
MXFP4Experts(num_experts, hidden_size, intermediate_size, bias=True, *, activation="gpt_oss", limit=7.0,
    alpha=1.702, interleaved=True, device=None, dtype=None)
MXFP4Experts.forward(self, hidden_states, top_k_index, top_k_weights)
MXFP4Experts.from_experts(experts)
MXFP4Experts.why_unfit(experts)
MXFP4Experts.to_dense(self, dtype=None)
quantize_(model, *, skip=(), progress=True)
dequantize_(model, *, dtype=None)

moe_route(logits, top_k, *, scoring="softmax", bias=None, renormalize=True, scale=1.0, num_groups=1,
    top_groups=1, ids=None)
moe_experts(x, ids, weights, gate_up, down, *, gate_up_bias=None, down_bias=None, activation="swiglu",
    limit=None, alpha=1.702, interleaved=False)
expert_matmul(x, ids, weight)

topk(x, k)
indexer_scores(q, k, weights, *, visible=None, scale=1.0)
hyper_connection_mix(x, fn, base, scale, *, iterations=20, eps=1e-6, norm_eps=1e-6)
hyper_connection_collapse(x, pre, *, gated=False, scale=1.0)
hyper_connection_expand(y, x, post, comb=None)

CPUAdamW(params, lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=1e-2, *, mode="master",
    max_grad_norm=None, seed=0, shard_over=None)
CPUAdamW.invalidate(self, param=None)
vocab_ce_loss(hidden, weight, labels, *, z_loss_weight=0.0, ignore_index=-100, num_items_in_batch=None,
    logit_scale=1.0)
vocab_ce(hidden, weight, labels, *, z_loss_weight=0.0, ignore_index=-100, num_items_in_batch=None,
    logit_scale=1.0)
fuse_loss_(model, *, z_loss_weight=0.0, logits_in_eval=False)
register_transformers(*, model=None)
unregister_transformers(model)
load_gguf(path, *, device=None, dtype=torch.bfloat16, progress=True)
load_gguf_tokenizer(path)
describe()
"""
# These took the rest of flash-attn 2's arguments later. Both forms hold.
FLASH_ATTN_ORDER = """
flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
    dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None)
flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None,
    cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None,
    causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None,
    num_splits=0, return_softmax_lse=False)
"""
PROMISED = [*manual.signatures(VERSION_1), *manual.signatures(FLASH_ATTN_ORDER)]
DOCUMENTED = dict(
    signature
    for block in manual.blocks()
    if not block.is_example
    for signature in manual.signatures(block.code)
)


@pytest.mark.parametrize(("name", "promised"), PROMISED, ids=[name for name, _ in PROMISED])
def test_version_1_still_holds(lanewise, name, promised):
    """A keyword-only argument may also gain a position."""
    now = manual.parameters_of(attrgetter(name)(lanewise))
    added = {each.name: each for each in now}
    for each in promised:
        assert added.pop(each.name) in (each, each.replace(kind=each.POSITIONAL_OR_KEYWORD))
    assert all(each.default is not each.empty for each in added.values())
    positional = [each for each in promised if each.kind != each.KEYWORD_ONLY]
    assert now[: len(positional)] == positional


def test_every_export_is_held(lanewise):
    assert {name.partition(".")[0] for name, _ in PROMISED} | {"layers"} == set(lanewise.__all__)
    assert {"Experts", "SoftmaxTopKRouter", "RMSNorm", "Rotary"} <= set(vars(lanewise.layers))


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_reference_gives_the_real_signature(lanewise, name):
    assert DOCUMENTED[name] == manual.parameters_of(attrgetter(name)(lanewise))


def test_documented_names_and_exports_are_the_same(lanewise):
    pages = {name: path.read_text() for name, path in manual.PAGES.items()}
    offered = pages.pop("CARD.md").partition("## What it offers")[2].partition("\n## ")[0]
    assert set(re.findall(r"`(\w+)`", offered)) == set(lanewise.__all__)
    text = "\n".join(pages.values())
    called = {
        *re.findall(r"\blanewise\.([A-Za-z]\w+)", text),
        *(name.partition(".")[0] for name in DOCUMENTED),
    }
    assert called <= set(lanewise.__all__) <= set(re.findall(r"\w+", text))
