"""Each refusal is a RuntimeError that names the op, the argument, what came and what is accepted."""

import inspect
import math
import re

import pytest
import torch
from torch.utils import _pytree as pytree

from tests.support import calls, layouts
from tests.support.calls import function_name, good_call


def huge(*shape):
    """Replaces an argument by a view that is past a size limit and takes no memory."""
    return lambda tensor: tensor.new_zeros(()).expand(shape)


def both(change):
    return lambda pair: tuple(map(change, pair))


def double(tensor):
    return tensor.double()


def half(tensor):
    return tensor.half()


def drop_one(tensor):
    return tensor[1:]


def drop_a_dimension(tensor):
    return tensor[0]


def narrowed(width):
    return lambda tensor: tensor[..., :width]


# Changes to a good call, and the parts of the message in order. A function changes the argument's value.
REFUSALS = {
    "flash_attn_func": [
        ({"q": double}, "q (float64 [2, 3, 4, 64]) must be bfloat16"),
        ({"q": lambda q: q.to(torch.float8_e4m3fnuz)}, "q (float8_e4m3fnuz|must be bfloat16"),
        ({"k": half}, "k (float16|must be bfloat16, as q is"),
        ({"v": half}, "v (float16|must be bfloat16, as q is"),
        (
            {"q": drop_a_dimension},
            "q (bfloat16 [3, 4, 64]) must have shape [batch, queries, query_heads, head_size]",
        ),
        ({"k": drop_one}, "k (bfloat16 [1, 1100, 2, 64])|[2, *, *, 64]"),
        ({"v": narrowed(32)}, "v (|32]) must have shape k.shape = [2, 1100, 2, 64]"),
        ({"q": lambda q: q[:, :, :3]}, "q (|3, 64]) must have a whole number of heads|k ("),
        (dict.fromkeys("kv", huge(2, 5, 0, 64)), "q (|must have a whole number of heads"),
        (dict.fromkeys("qkv", narrowed(0)), "q (|0])|from 1"),
        (dict.fromkeys("qkv", huge(1, 1, 4, 513)), "q (|513])|to 512"),
        ({"q": huge(2, 2**28, 4, 64)}, "q (|2147483648 query rows|limit is 1073741824"),
        (dict.fromkeys("kv", huge(2, 2**32 + 1, 2, 64)), "k (|4294967297 keys|limit is 1073741824"),
        ({"s_aux": drop_one}, "s_aux (float32 [3])|[query_heads] = [4]"),
        ({"s_aux": double}, "s_aux (float64|must be bfloat16, float16 or float32"),
        ({"dropout_p": -0.1}, "dropout_p is -0.1|from 0 to 1"),
        ({"softmax_scale": math.nan}, "softmax_scale is|nan|finite"),
        ({"softmax_scale": 1e39}, "softmax_scale is 1e+39|finite"),
        ({"softcap": -1.0}, "softcap is -1|must be 0"),
        ({"softcap": math.inf}, "softcap is inf|finite"),
        ({"window_size": (-2, 0)}, "window_size holds -2|-1"),
        ({"window_size": 128}, "window_size is 128|pair"),
        ({"doc_ids": torch.zeros(2, 3).int()}, "doc_ids needs as many keys as queries|q (|k (|1100"),
        ({"v": None}, "v is None|tensor"),
        ({"q": None}, "q is a NoneType|tensor"),
    ],
    "flash_attn_func:masked": [
        ({"attn_mask": double}, "attn_mask (float64|must be bool, bfloat16, float16 or float32"),
        ({"attn_mask": lambda mask: mask.isfinite().byte()}, "attn_mask (uint8|must be bool"),
        ({"attn_mask": narrowed(2)}, "attn_mask (float32 [2, 1, 3, 2]) must broadcast|[2, 4, 3, 3]"),
        ({"attn_mask": lambda mask: mask[:, 0]}, "attn_mask (float32 [2, 3, 3]) must broadcast"),
        ({"attn_mask": lambda mask: mask[None]}, "attn_mask (float32 [1, 2, 1, 3, 3]) must broadcast"),
        ({"attn_mask": lambda mask: mask.to_sparse()}, "attn_mask is sparse"),
        ({"doc_ids": half}, "doc_ids (float16 [2, 3]) must be int32 or int64"),
        ({"doc_ids": drop_a_dimension}, "doc_ids (int32 [3])|[batch, tokens] = [2, 3]"),
    ],
    "flash_attn_with_kvcache": [
        ({"q": drop_a_dimension}, "q (|[batch, queries, query_heads, head_size]"),
        ({"k_cache": half}, "k_cache (float16|must be bfloat16, as q is"),
        ({"k_cache": drop_one}, "k_cache (|[batch, capacity, kv_heads, head_size] = [2, *, *, 64]"),
        ({"v_cache": narrowed(32)}, "v_cache (|k_cache.shape = [2, 700, 2, 64]"),
        ({"cache_seqlens": drop_one}, "cache_seqlens (int32 [1])|[batch] = [2]"),
        ({"cache_seqlens": half}, "cache_seqlens (float16|int32 or int64"),
        ({"cache_seqlens": 701}, "cache_seqlens is 701|holds 700"),
        ({"num_splits": -1}, "num_splits is -1|must be 0"),
        ({"window_size": (0, -5)}, "window_size holds -5"),
    ],
    "flash_attn_with_kvcache:append_fp8": [
        ({"k_descale": half}, "k_descale (float16|must be float32"),
        ({"v_descale": drop_one}, "v_descale (float32 [1, 2])|[batch, kv_heads] = [2, 2]"),
        ({"v_cache": torch.Tensor.bfloat16}, "v_cache (bfloat16|must be float8_e4m3fn, as k_cache is"),
        (dict.fromkeys(["k_cache", "v_cache"], torch.Tensor.bfloat16), "k_descale (|must be None"),
        ({"k_cache": lambda cache: cache.view(torch.float8_e5m2)}, "k_cache (|or be float8_e4m3fn"),
        ({"k": half}, "k (float16|must be bfloat16, as q is"),
        ({"v": half}, "v (float16|must be bfloat16, as q is"),
    ],
    "flash_attn_with_kvcache:append": [
        ({"k": None}, "k is None|tensor"),
        ({"v": None}, "v is None|tensor"),
        ({"k": half}, "k (float16|must be bfloat16, as k_cache is"),
        ({"v": half}, "v (float16|must be bfloat16, as v_cache is"),
        ({"k": drop_one}, "k (|[batch, new_keys, kv_heads, head_size] = [2, *, 2, 64]"),
        ({"v": lambda v: v[:, 1:]}, "v (|k.shape = [2, 3, 2, 64]"),
        ({"cache_seqlens": None}, "cache_seqlens is None|where k and v go"),
        ({"cache_seqlens": 238}, "cache_seqlens is 238 and 3 keys are appended|holds 240"),
        ({"block_table": drop_one}, "block_table (int64 [1, 5])|[batch, pages_per_sequence] = [2, *]"),
        ({"block_table": half}, "block_table (float16|int32 or int64"),
        ({"block_table": huge(2, 2**26)}, "block_table (|3221225472 keys|limit is 1073741824"),
        (dict.fromkeys(["k_cache", "v_cache"], huge(12, 0, 2, 64)), "k_cache (|page size of at least 1"),
        ({"v_cache": lambda cache: cache[:1].expand_as(cache)}, "v_cache (|[0, 128, 64, 1]|not be broadcast"),
    ],
    "flash_attn_with_kvcache:append_rotated": [
        ({"k": None, "v": None}, "k and v are None|rotary_cos"),
        ({"rotary_sin": None}, "rotary_sin is None|both"),
        ({"rotary_cos": None}, "rotary_cos is None|both"),
        ({"rotary_cos": huge(240, 33)}, "rotary_cos (bfloat16 [240, 33])|at most the head size of q ("),
        ({"rotary_cos": drop_a_dimension}, "rotary_cos (bfloat16 [16])|[positions, rotary_dim / 2]"),
        ({"rotary_cos": drop_one}, "rotary_cos (bfloat16 [239, 16])|240 positions"),
        ({"rotary_sin": narrowed(8)}, "rotary_sin (|rotary_cos.shape = [240, 16]"),
        ({"rotary_sin": double}, "rotary_sin (float64|float32"),
        ({"cache_batch_idx": drop_one}, "cache_batch_idx (int64 [1])|[batch] = [2]"),
        ({"cache_batch_idx": half}, "cache_batch_idx (float16|int32 or int64"),
        ({"cache_leftpad": drop_one}, "cache_leftpad (int32 [1])|[batch] = [2]"),
        ({"block_table": torch.zeros(2, 1).int()}, "cache_batch_idx came with block_table"),
    ],
    "flash_attn_varlen_func:paged": [
        ({"k": drop_a_dimension}, "k (|[pages, page_size, kv_heads, head_size] = [*, *, *, 64]"),
        ({"block_table": drop_one}, "block_table (int32 [1, 5])|[batch, pages_per_sequence] = [2, *]"),
        ({"block_table": huge(2, 2**22)}, "block_table (|2147483648 keys|limit is 1073741824"),
        ({"dropout_p": 0.1}, "dropout_p is 0.1|0 with block_table"),
    ],
    "flash_attn_varlen_func": [
        (
            {"q": lambda q: q[None]},
            "q (bfloat16 [1, 3, 4, 64]) must have shape [queries, query_heads, head_size]",
        ),
        ({"k": narrowed(32)}, "k (|[*, *, 64]"),
        ({"cu_seqlens_q": half}, "cu_seqlens_q (float16 [3]) must be int32 or int64"),
        ({"cu_seqlens_k": drop_one}, "cu_seqlens_k (int32 [2])|[batch + 1] = [3]"),
        ({"cu_seqlens_q": narrowed(0)}, "cu_seqlens_q (int32 [0])|[batch + 1]"),
        ({"max_seqlen_k": -7}, "max_seqlen_k is -7|at least 0"),
        ({"dropout_p": 1.5}, "dropout_p is 1.5|from 0 to 1"),
    ],
    "mxfp4_matmul": [
        ({"x": double}, "x (float64|must be bfloat16"),
        ({"x": narrowed(992)}, "x (bfloat16 [3, 992])|1024|weight.blocks"),
        ({"x": lambda x: x[0, 0]}, "x (bfloat16 [])|1024"),
        ({"x": huge(2**16, 2**16, 1024)}, "x (|4294967296 rows|limit is 1073741824"),
        ({"x": lambda x: x.to_sparse()}, "x is sparse|strided"),
        ({"weight": lambda pair: pair[0]}, "weight is a Tensor|pair of tensors"),
        ({"weight": lambda pair: pair[::-1]}, "weight.blocks (uint8 [40, 32])|[..., N, K/32, 16]"),
        ({"weight": lambda pair: (pair[0], pair[1][1:])}, "weight.blocks (|weight.scales (uint8 [39, 32])"),
        (
            {"weight": lambda pair: (pair[0][:, 1:], pair[1])},
            "weight.blocks (uint8 [40, 31, 16])|weight.scales",
        ),
        ({"weight": lambda pair: (pair[0].int(), pair[1])}, "weight.blocks (int32|must be uint8"),
        (
            {"weight": lambda pair: (pair[0], pair[1].view(torch.float8_e4m3fn))},
            "weight.scales (float8_e4m3fn|e8m0",
        ),
        (
            {"weight": both(lambda part: part[None])},
            "weight.scales (uint8 [1, 40, 32]) must have shape [N, K/32]",
        ),
        (
            {"weight": both(lambda part: part[:1].expand(2**24 + 1, *part.shape[1:]))},
            "output features|16777216",
        ),
        ({"bias": drop_one}, "bias (float32 [39])|[N] = [40]"),
        ({"bias": lambda bias: bias.int()}, "bias (int32|float32"),
    ],
    "q4_0_matmul": [
        ({"raw": half}, "raw (float16|must be uint8"),
        ({"raw": narrowed(17)}, "raw (uint8 [40, 17])|multiple of 18"),
        ({"raw": huge(2**24 + 1, 576)}, "raw (|output features|limit is 16777216"),
        ({"x": huge(2**30 + 1, 1024)}, "x (|rows|limit is 1073741824"),
        ({"raw": drop_a_dimension}, "raw (uint8 [576]) must have shape [N, K/32*18]"),
        ({"x": narrowed(32)}, "x (bfloat16 [3, 32])|1024"),
        ({"bias": drop_one}, "bias (float32 [39])|[40]"),
    ],
    "mxfp4_quantize": [
        ({"weight": narrowed(48)}, "weight (bfloat16 [3, 48])|multiple of 32"),
        ({"weight": double}, "weight (float64|float32"),
        ({"weight": [1.0]}, "weight is a list|tensor"),
    ],
    "mxfp4_dequantize": [
        ({"dtype": torch.int8}, "dtype is torch.int8|bfloat16"),
        ({"weight": lambda pair: (pair[0][..., :8], pair[1])}, "weight.blocks (uint8 [3, 2, 8])|16]"),
    ],
    "mxfp4_to_gguf": [({"weight": lambda pair: (pair[0], pair[1][0, 0])}, "weight.scales (uint8 [])|K/32]")],
    "mxfp4_from_gguf": [
        ({"raw": narrowed(18)}, "raw (uint8 [3, 18])|multiple of 17"),
        ({"raw": half}, "raw (float16|uint8"),
    ],
    "moe_route": [
        ({"logits": drop_a_dimension}, "logits (bfloat16 [16]) must have shape [T, E]"),
        ({"logits": double}, "logits (float64|float32"),
        ({"logits": huge(3, 4097)}, "logits (|4097 experts|limit is 4096"),
        ({"logits": huge(2**28 + 1, 16)}, "logits (|tokens|limit is 268435456"),
        ({"top_k": 17}, "top_k is 17|16 experts"),
        ({"top_k": -1}, "top_k is -1|from 0"),
        ({"scoring": "tanh"}, 'scoring is "tanh"|"softmax"'),
        ({"scale": math.inf}, "scale is inf|finite"),
        ({"num_groups": 3}, "num_groups is 3|16 experts"),
        ({"num_groups": 0}, "num_groups is 0|16 experts"),
        ({"num_groups": 16, "top_groups": 4}, "num_groups is 16|at least 2"),
        ({"num_groups": 4, "top_groups": 5}, "top_groups is 5|4"),
        ({"num_groups": 8}, "top_k is 4|only 2 experts"),
        ({"bias": torch.zeros(15)}, "bias (float32 [15])|[E] = [16]"),
        ({"ids": torch.zeros(3, 3, dtype=torch.int32)}, "ids (int32 [3, 3])|[T, top_k] = [3, 4]"),
        (
            {"ids": torch.zeros(3, 4, dtype=torch.int32), "bias": torch.zeros(16)},
            "ids replaces selection|bias",
        ),
    ],
    "moe_experts": [
        ({"x": lambda x: x[None]}, "x (bfloat16 [1, 3, 64]) must have shape [T, H]"),
        ({"x": narrowed(32)}, "x (bfloat16 [3, 32])|64|gate_up"),
        ({"weights": None}, "weights is None|tensor"),
        ({"ids": drop_one}, "ids (int32 [2, 2])|[T, top_k] = [3, *]"),
        ({"ids": lambda ids: ids.short()}, "ids (int16|int32 or int64"),
        ({"weights": narrowed(1)}, "weights (float32 [3, 1])|[3, 2]"),
        ({"gate_up": half}, "gate_up (float16|bfloat16, as x is"),
        ({"down": drop_one}, "down (bfloat16 [3, 64, 32])|[E, H, I]|gate_up ("),
        ({"down": lambda down: down.mT}, "down (bfloat16 [4, 32, 64])|[E, H, I]"),
        ({"down": drop_a_dimension}, "down (bfloat16 [64, 32]) must have shape [E, N, K]"),
        ({"down": narrowed(20)}, "down (|20])|multiple of 8"),
        ({"gate_up": huge(4097, 64, 64)}, "gate_up (|4097 experts|limit is 4096"),
        ({"gate_up_bias": narrowed(32)}, "gate_up_bias (float32 [4, 32])|[E, 2I] = [4, 64]"),
        ({"down_bias": drop_one}, "down_bias (float32 [3, 64])|[E, H] = [4, 64]"),
        ({"activation": "gelu"}, 'activation is "gelu"|"swiglu" or "gpt_oss"'),
        ({"activation": "swiglu", "alpha": 2.0}, "alpha is 2|gpt_oss"),
        ({"alpha": math.inf}, "alpha is inf|finite"),
        ({"limit": 0.0}, "limit is 0|positive"),
        ({"limit": math.nan}, "limit is|nan|positive"),
    ],
    "moe_experts:mxfp4": [
        ({"down": lambda pair: (pair[0], pair[1][1:])}, "down.blocks (|down.scales (uint8 [3, 64, 1])"),
        ({"gate_up": None}, "gate_up is a NoneType|pair of tensors"),
    ],
    "fp8_attention": [
        ({"q": half}, "q (float16|must be float8_e4m3fn"),
        ({"v": lambda v: v.view(torch.float8_e4m3fnuz)}, "v (float8_e4m3fnuz|must be float8_e4m3fn, as q is"),
        ({"k": narrowed(8)}, "k (|[batch, keys, kv_heads, head_size]"),
        ({"k_scale": 0.0}, "k_scale is 0, but must be positive"),
        ({"v_scale": math.nan}, "v_scale is nan, but must be finite"),
        ({"q_scale": 1e30, "k_scale": 1e30}, "q_scale * k_scale * softmax_scale is|must be finite"),
        ({"q_scale": torch.ones(())}, "q_scale is a tensor, but must be a number"),
    ],
    "int8_attention": [
        ({"k": half}, "k (float16|must be bfloat16, as q is"),
        ({"q": lambda q: q[:, :, :3]}, "q (|whole number of heads"),
        (dict.fromkeys("kv", huge(2, 2**30 + 1, 2, 16)), "k (|keys|limit is 1073741824"),
        (dict.fromkeys("qkv", huge(1, 1, 4, 264)), "q (|264])|to 256"),
    ],
    "topk": [
        ({"x": double}, "x (float64 [3, 4200]) must be bfloat16, float16 or float32"),
        ({"x": lambda x: x[0, 0]}, "x (bfloat16 []) must have shape [..., N]"),
        ({"x": narrowed(19)}, "k is 20, but must be from 0 to the 19 columns"),
        ({"k": -1}, "k is -1, but must be from 0"),
        ({"k": 2049}, "k is 2049, but the limit is 2048"),
        ({"x": huge(1, 2**30 + 1)}, "x (|columns|limit is 1073741824"),
    ],
    "sample": [
        ({"logits": double}, "logits (float64 [3, 700]) must be bfloat16, float16 or float32"),
        ({"logits": drop_a_dimension}, "logits (bfloat16 [700]) must have shape [batch, vocabulary]"),
        ({"logits": None}, "logits is a NoneType|tensor"),
        ({"noise": half}, "noise (float16|must be float32"),
        ({"noise": narrowed(9)}, "noise (float32 [3, 9])|logits.shape = [3, 700]"),
        ({"temperature": 0.0}, "temperature is 0|above 0"),
        ({"temperature": math.inf}, "temperature is inf|finite"),
        ({"top_k": -1}, "top_k is -1|0, for none"),
        ({"top_p": 1.5}, "top_p is 1.5|from 0 to 1"),
        ({"top_p": math.nan}, "top_p is|nan|from 0 to 1"),
        ({"min_p": -0.1}, "min_p is -0.1|from 0 to 1"),
    ],
    "greedy": [
        ({"logits": narrowed(0)}, "logits (bfloat16 [3, 0])|vocabulary of at least 1"),
        ({"logits": huge(1, 2**30 + 1)}, "logits (|columns|limit is 1073741824"),
    ],
    "indexer_scores": [
        ({"q": drop_a_dimension}, "q (|must have shape [batch, queries, heads, head_size]"),
        ({"q": huge(1, 3, 34, 264)}, "q (|multiple of 8, from 8 to 256"),
        ({"k": half}, "k (float16|must be bfloat16, as q is"),
        ({"k": narrowed(8)}, "k (|[batch, keys, head_size] = [1, *, 16]"),
        ({"weights": narrowed(8)}, "weights (|[batch, queries, heads] = [1, 3, 34]"),
        ({"weights": double}, "weights (float64|must be bfloat16, float16 or float32"),
        ({"k": huge(1, 2**30 + 1, 16)}, "k (|keys|limit is 1073741824"),
        ({"visible": narrowed(2)}, "visible (|[batch, queries] = [1, 3]"),
        ({"visible": half}, "visible (float16|must be int32 or int64"),
        ({"scale": math.inf}, "scale is inf, but must be finite"),
    ],
    "gated_delta_rule": [
        ({"q": drop_a_dimension}, "q (|must have shape [batch, tokens, key_heads, key_size]"),
        ({"k": half}, "k (float16|must be bfloat16, as q is"),
        ({"k": narrowed(8)}, "k (|q.shape = [2, 3, 1, 32]"),
        (dict.fromkeys("qk", huge(2, 3, 1, 264)), "q (|multiple of 8, from 8 to 256"),
        (dict.fromkeys("qk", huge(2, 3, 3, 32)), "v (|a multiple of the heads of q ("),
        (dict.fromkeys("qk", huge(2, 2**30 + 1, 1, 32)), "q (|tokens|limit is 1073741824"),
        ({"v": narrowed(20)}, "v (|multiple of 8, from 8 to 512"),
        ({"v": drop_one}, "v (|[batch, tokens, value_heads, value_size] = [2, 3, *, *]"),
        ({"g": narrowed(1)}, "g (|[batch, tokens, value_heads] = [2, 3, 2]"),
        ({"g": None}, "g is None, but must be a tensor"),
        ({"beta": double}, "beta (float64|must be bfloat16, float16 or float32"),
        ({"initial_state": lambda state: state.mT}, "initial_state (|key_size, value_size] = [2, 2, 32, 24]"),
        ({"cu_seqlens": torch.tensor([0, 3, 6])}, "q (|must have a batch of 1 with cu_seqlens"),
        ({"scale": math.nan}, "scale is nan, but must be finite"),
    ],
    "gated_delta_rule:packed": [
        ({"cu_seqlens": drop_one}, "initial_state (|[1, 2, 32, 24]"),
        ({"cu_seqlens": narrowed(0)}, "cu_seqlens (|must have shape [sequences + 1]"),
        ({"cu_seqlens": half}, "cu_seqlens (float16|must be int32 or int64"),
    ],
    "delta_net": [
        (dict.fromkeys("qk", huge(2, 3, 1, 136)), "q (|multiple of 8, from 8 to 128"),
        ({"z": narrowed(24)}, "z (|group * value_size] = [2, 3, 1, 48]"),
        ({"b": narrowed(1)}, "b (|a.shape"),
        ({"conv_weight": narrowed(2)}, "conv_weight (|[channels, width] = [112, 4]"),
        ({"a_log": drop_one}, "a_log (|[value_heads] = [2]"),
        ({"conv_state": half}, "conv_state (float16|must be bfloat16"),
        ({"state": drop_one}, "state (|[2, 2, 32, 24]"),
    ],
    "delta_net_step": [
        (dict.fromkeys("qkvzab", lambda x: x.repeat(1, 3, 1, 1)), "q (|9 tokens|limit is 8"),
        ({"states": drop_a_dimension}, "states (|[2, 2, 2, 32, 24]"),
        ({"conv_states": layouts.offset_by_one}, "conv_states (|must be 16-byte aligned"),
        ({"place": drop_one}, "place (|[3]"),
    ],
    "sparse_attention": [
        ({"q": drop_a_dimension}, "q (|must have shape [batch, queries, query_heads, head_size]"),
        ({"q": huge(1, 3, 34, 520)}, "q (|multiple of 8, from 8 to 512"),
        ({"kv": half}, "kv (float16|must be bfloat16, as q is"),
        ({"kv": narrowed(8)}, "kv (|[batch, rows, head_size] = [1, *, 16]"),
        ({"indices": drop_a_dimension}, "indices (|[batch, queries, listed] = [1, 3, *]"),
        ({"kv": huge(1, 2**30 + 1, 16)}, "kv (|rows|limit is 1073741824"),
        ({"indices": huge(1, 3, 2**30 + 1)}, "indices (|entries in a list|limit is 1073741824"),
        ({"indices": half}, "indices (float16|must be int32 or int64"),
        ({"s_aux": drop_one}, "s_aux (|[query_heads] = [34]"),
        ({"softmax_scale": math.nan}, "softmax_scale is nan, but must be finite"),
    ],
    "hyper_connection_mix": [
        ({"x": narrowed(60)}, "x (|hidden size that is a positive multiple of 8"),
        ({"x": huge(3, 17, 64)}, "x (|17 streams, but the limit is 16"),
        ({"x": huge(2**30 + 1, 4, 64)}, "x (|tokens|limit is 1073741824"),
        ({"x": huge(3, 4, 2**29)}, "x (|values for a token|limit is 1073741824"),
        ({"iterations": 1001}, "iterations is 1001, but must be from 1 to 1000"),
        ({"fn": drop_one}, "fn (float32 [23, 256])|[24, 256]"),
        ({"base": drop_one}, "base (|[24]"),
        ({"scale": drop_one}, "scale (|[3]"),
        ({"iterations": 0}, "iterations is 0, but must be from 1 to 1000"),
        ({"eps": -1.0}, "eps is -1, but must be at least 0"),
    ],
    "hyper_connection_collapse": [
        ({"x": huge(64)}, "x (|must have shape [..., streams, hidden]"),
        ({"x": huge(3, 129, 64)}, "x (|129 streams, but the limit is 128"),
        ({"pre": drop_one}, "pre (|[..., streams] = [3, 4]"),
        ({"gated": True}, "pre (|[..., streams, hidden] = [3, 4, 64]"),
    ],
    "hyper_connection_expand": [
        ({"y": half}, "y (float16|must be bfloat16, as x is"),
        ({"y": narrowed(8)}, "y (|[..., hidden] = [3, 64]"),
        ({"post": double}, "post (float64|must be bfloat16, float16 or float32"),
        ({"comb": narrowed(3)}, "comb (|[..., streams, streams] = [3, 4, 4]"),
    ],
    "linear": [
        ({"x": narrowed(512)}, "x (|last dimension of 1024"),
        ({"weight": lambda weight: weight.codes}, "weight is a Tensor, but must be a QuantizedWeight"),
        ({"weight": lambda weight: weight._replace(format="q2_k")}, "format is 'q2_k'"),
        ({"weight": lambda weight: weight._replace(format="q6_k")}, "weight.codes (|whole q6_k blocks"),
        (
            {"weight": lambda weight: weight._replace(format="q4_0")},
            "weight.scales (|64 bytes in each for q4_0",
        ),
        ({"weight": lambda weight: weight._replace(scales=weight.scales[1:])}, "weight.scales (|the rows of"),
        ({"weight": lambda weight: weight._replace(scales=None)}, "weight.scales is a NoneType"),
        ({"weight": lambda weight: weight.map(torch.Tensor.half)}, "weight.codes (float16|must be uint8"),
        ({"weight": lambda weight: weight.map(lambda part: part[None])}, "weight.codes (|[N, bytes]"),
        ({"bias": drop_one}, "bias (|[N] = [40]"),
    ],
    "from_gguf": [
        ({"raw": narrowed(170)}, "raw (|a multiple of 176"),
        ({"raw": half}, "raw (float16|must be uint8"),
        ({"ggml_type": 10}, "ggml_type is 10|Q4_K (12)"),
        ({"ggml_type": "q4_k"}, "ggml_type is 'q4_k'"),
    ],
    "quantize": [
        ({"weight": narrowed(48)}, "weight (|a multiple of 32"),
        ({"weight": double}, "weight is torch.float64|must be bfloat16"),
        ({"weight": lambda weight: weight[0]}, "weight is|[..., N, K]"),
        ({"format": "q4_k"}, "format is 'q4_k'|'mxfp4', 'q8_0', 'nvfp4'"),
    ],
    "dequantize": [
        ({"dtype": torch.float64}, "dtype is torch.float64"),
        ({"weight": lambda weight: weight._replace(scales=weight.scales[:, 4:])}, "weight.scales (|20 bytes"),
    ],
    "project_qkv": [
        ({"x": huge(9, 288)}, "x (|9 rows, but the limit is 8"),
        ({"x": huge(0, 288)}, "x (|must not be empty"),
        ({"x": huge(1, 16416), "norm": huge(16416)}, "x (|16416 channels, but the limit is 16384"),
        (dict.fromkeys(["x", "norm"], narrowed(256)), "x (|last dimension of 288"),
        ({"norm": half}, "norm (float16|must be bfloat16, as x is"),
        ({"norm": drop_one}, "norm (|[width] = [288]"),
        ({"epsilon": math.nan}, "epsilon is|nan|finite"),
        ({"k_scales": drop_one}, "weight.blocks (|weight.scales (uint8 [6, 9])"),
        ({"v_scales": None}, "must have scales if, and only if, it is packed"),
        ({"v_format": 99}, "no planar format has the code 99"),
        ({"v_bias": drop_one}, "bias (|[N] = [7]"),
    ],
    "project_gated": [
        ({"activation": "gpt_oss"}, 'activation is "gpt_oss"|only experts'),
        ({"up": drop_one}, "gate and up must have one shape"),
        ({"up": layouts.embedded}, "the same strides"),
        ({"gate": lambda gate: gate[:16].T.contiguous().T}, "weight (|must not be transposed"),
        ({"gate": huge(0, 288)}, "weight (|must not be empty"),
    ],
    "project_residual": [
        ({"x": double}, "x (float64|must be bfloat16"),
        ({"weight": half}, "weight (float16|must be bfloat16, as x is"),
        ({"residual": half}, "residual (float16|must be bfloat16, as x is"),
        ({"residual": drop_one}, "residual (|[..., N] = [3, 21]"),
        ({"scale": math.inf}, "scale is inf|finite"),
        ({"gate": half}, "gate (float16|must be bfloat16, as x is"),
        ({"gate": drop_one}, "gate (|[..., heads, head_size] = [3, *, *]"),
        ({"gate": lambda gate: gate[:, 1:]}, "gate (|must divide x ("),
        ({"gate": huge(3, 72, 4)}, "gate (|a size that 8 divides"),
    ],
    "project_qkvz": [
        ({"x": huge(9, 288)}, "x (|9 rows, but the limit is 8"),
        ({"fourth": narrowed(16)}, "x (|must have a last dimension of 16"),
    ],
    "routed_experts:shared": [
        ({"scale": None}, "a shared expert needs a scale"),
        ({"shared_up": None}, "a shared expert needs its router, gate, up and down"),
        ({"shared_router": huge(2, 64)}, "shared_router (|[1, hidden] = [1, 64]"),
        (dict.fromkeys(["shared_up", "shared_up_scales"], drop_one), "gate and up must have one shape"),
        (
            dict.fromkeys(["shared_down", "shared_down_scales"], drop_one),
            "weight.blocks (|the shared expert's 96 channels",
        ),
    ],
    "routed_experts": [
        ({"x": huge(9, 64)}, "x (|9 rows, but the limit is 8"),
        ({"router": huge(513, 64)}, "router (|513 experts, but the limit is 512"),
        ({"router": drop_one, "router_bias": drop_one}, "the router's 5 experts must be those of gate_up"),
        ({"router": huge(20, 64), "top_k": 17}, "top_k is 17, but must be from 1 to 16"),
        ({"top_k": 7}, "top_k is 7, but must be from 1 to 6"),
        ({"top_k": 0}, "top_k is 0, but must be from 1 to 6"),
        ({"router_bias": drop_one}, "router_bias (|[E] = [6]"),
        ({"counter": lambda counter: counter.long()}, "counter (int64|must be int32"),
        ({"counter": drop_one}, "counter (int32 [0])|[1]"),
        ({"activation": "gelu"}, 'activation is "gelu"|"swiglu" or "gpt_oss"'),
    ],
    "routed_experts:gemma": [
        ({"router_norm": drop_one}, "router_norm (|[width] = [64]"),
        ({"router_scale": math.nan}, "router_scale is nan|finite"),
        ({"expert_scales": drop_one}, "expert_scales (|[E] = [6]"),
    ],
    "post_norm": [
        ({"x": huge(9, 264)}, "x (|9 rows, but the limit is 8"),
        ({"x": huge(3, 8200)}, "x (|8200 channels, but the limit is 8192"),
        ({"x": narrowed(260)}, "x (|multiple of 8"),
        ({"residual": half}, "residual (float16|must be bfloat16, as x is"),
        ({"y": drop_one}, "y (|x.shape = [3, 264]"),
        ({"y_weight": drop_one}, "y_weight (|[width] = [264]"),
        ({"x_weight": None}, "y goes with x_weight and y_weight"),
        ({"scale": drop_one}, "scale (|[1]"),
    ],
    "step_attention": [
        ({"q_norm": None, "k_norm": None, "normalize_values": True}, "normalize_values goes with q_norm"),
        ({"q": lambda q: q[:, :, :3]}, "q (|whole number of heads"),
        ({"k": lambda k: k[:, 1:]}, "k (|[batch, tokens, kv_heads, head_size] = [2, 3, *, 64]"),
        ({"cache": half}, "cache (float16|must be bfloat16"),
        ({"cache": drop_one}, "cache (|[2, batch, kv_heads, capacity, head_size] = [2, 2, 2, *, 64]"),
        ({"cache": lambda cache: cache[:, :, :, 1:]}, "cache (|must be contiguous"),
        ({"cache": layouts.offset_by_one}, "cache (|16-byte aligned"),
        ({"place": drop_one}, "place (int64 [2])|[3]"),
        ({"lengths": lambda lengths: lengths.int()}, "lengths (int32|must be int64"),
        ({"lengths": drop_one}, "lengths (|[1 + batch] = [3]"),
        ({"k_norm": None}, "q_norm goes with k_norm"),
        ({"sin": None}, "cos with sin"),
        ({"sin": drop_one}, "sin (|cos.shape"),
        (dict.fromkeys(["cos", "sin"], narrowed(16)), "cos (|64 or half of it"),
        ({"rotated": 24}, "rotary would turn 24 channels of q (|multiple of 16"),
        ({"rotated": 128}, "rotary would turn 128 channels of q (|within a head"),
        ({"window_left": -2}, "window_size holds -2"),
    ],
    "expert_matmul": [
        ({"x": drop_a_dimension}, "x (bfloat16 [64]) must have shape [T, K] or [T, top_k, K]"),
        ({"x": huge(3, 3, 64)}, "ids (int32 [3, 2])|[3, 3]"),
        ({"weight": lambda weight: weight.mT}, "x (bfloat16 [3, 64])|24|weight ("),
        ({"ids": huge(3, 2**30)}, "ids (|rows|limit is 1073741824"),
    ],
}


def changed(target, value, change):
    if callable(change):
        return change(value)
    return change.to(target.device) if isinstance(change, torch.Tensor) else change


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        pytest.param(name, *case, id=f"{name}-{i}")
        for name in REFUSALS
        for i, case in enumerate(REFUSALS[name])
    ],
)
def test_refusals(native, name, changes, message):
    call = good_call(native, name)
    pattern = ".*".join(map(re.escape, [function_name(name) + ": ", *message.split("|")]))
    before = call.mapped(torch.clone)
    with pytest.raises(RuntimeError, match=pattern):
        call(**{key: changed(native, call.arguments.get(key), change) for key, change in changes.items()})
    assert all(map(torch.equal, call.tensors(), before.tensors()))


@pytest.mark.parametrize(
    "name",
    [
        *("int8_attention", "linear", "mxfp4_matmul", "q4_0_matmul", "moe_experts", "expert_matmul"),
        *("indexer_scores", "sparse_attention", "hyper_connection_expand", "gated_delta_rule", "delta_net"),
        *("project_gated", "project_residual", "routed_experts", "post_norm", "step_attention"),
    ],
)
def test_only_the_cpu_takes_f32_activations(target, name):
    call = good_call(target, name, dtype=torch.float32)
    if target.runs_gpu_kernels:
        with pytest.raises(RuntimeError, match=rf"{name}: \w \(float32.*bfloat16 or float16 on a GPU"):
            call()
    else:
        assert pytree.tree_leaves(call())[0].dtype == torch.float32


@pytest.mark.parametrize(
    "name",
    sorted(
        set(calls.ALL) - {"moe_route", "greedy", "mxfp4_quantize", "mxfp4_from_gguf", "quantize", "from_gguf"}
    ),
)
@pytest.mark.parametrize("elsewhere", ["cpu", "cuda:1"])
def test_tensors_on_two_devices(gpu, name, elsewhere):
    if elsewhere != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    call = good_call(gpu, name)
    for stray in call.tensors()[1:]:
        with pytest.raises(RuntimeError, match=f"is on {elsewhere}, but must be with .* on cuda:0"):
            call.replacing(stray, stray.to(elsewhere))()


@pytest.mark.parametrize("name", ["mxfp4_matmul", "flash_attn_func", "moe_experts", "mxfp4_dequantize"])
def test_a_tensor_left_on_the_meta_device(native, name):
    call = good_call(native, name)
    stray = call.tensors()[1]
    with pytest.raises(RuntimeError, match="is on meta, but must be with"):
        call.replacing(stray, stray.to("meta"))()


def test_a_learned_tensor_never_passes_for_a_number(native):
    numbers = [
        (call, key)
        for call in (good_call(native, name) for name in calls.ALL)
        for key, parameter in inspect.signature(call.function).parameters.items()
        if parameter.annotation in ("float", "float | None")
    ]
    assert {"softmax_scale", "limit", "norm_eps"} <= {key for _, key in numbers}
    for call, key in numbers:
        with pytest.raises(RuntimeError, match=f"{call.function.__name__}: {key} is"):
            call(**{key: torch.tensor(0.5, requires_grad=True)})


def test_running_out_of_memory_says_so(native):
    weight = tuple(
        part[:1].expand(2**24, *part.shape[1:])
        for part in good_call(native, "mxfp4_matmul").arguments["weight"]
    )
    with pytest.raises(RuntimeError, match=r"mxfp4_matmul: .*out of memory.*\[1073741824, 16777216\]"):
        native.lanewise.mxfp4_matmul(native.randn(1, 1024).expand(2**30, -1), weight)
