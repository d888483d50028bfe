"""One good call of every op, for the tests of rules that they all follow."""

from dataclasses import dataclass

import torch
from torch.utils import _pytree as pytree

from . import decoder, delta_rule, planar
from .attention import packed_qkv, random_qkv
from .cache import angles
from .masks import additive, random_keep
from .moe import GPT_OSS, Layer, random_ids
from .sampling import exponential
from .weights import random_mxfp4, random_q4_0, random_weight


@dataclass
class Call:
    function: object
    arguments: dict

    def __call__(self, **changes):
        return self.function(**{**self.arguments, **changes})

    def tensors(self):
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if isinstance(leaf, torch.Tensor)]

    def mapped(self, function):
        return Call(self.function, pytree.tree_map_only(torch.Tensor, function, self.arguments))

    def relaid(self, layout):
        """Leaves a call with a `place` alone: it refuses a cache in any other layout."""
        return self if "place" in self.arguments else self.mapped(layout)

    def replacing(self, old, new):
        return self.mapped(lambda tensor: new if tensor is old else tensor)


def _attention(target, dtype, tokens):
    q, k, v = random_qkv(target, dtype, 2, tokens, 1100, 4, 2, 64)
    return {"q": q, "k": k, "v": v, "causal": True, "s_aux": target.randn(4, dtype=torch.float32)}


def _masked(target, dtype, tokens):
    q, k, v = random_qkv(target, dtype, 2, tokens, tokens, 4, 2, 64)
    mask = additive(random_keep(target, 2, 1, tokens, tokens), torch.float32)
    return {"q": q, "k": k, "v": v, "attn_mask": mask, "doc_ids": target.randint(0, 2, 2, tokens)}


def _cached(target, dtype, tokens):
    q, k, v = random_qkv(target, dtype, 2, tokens, 700, 4, 2, 64)
    return {"q": q, "k_cache": k, "v_cache": v, "cache_seqlens": target.randint(0, 700, 2), "causal": True}


def _appending(target, dtype, tokens):
    """Its second run writes what its first did, so it can be repeated."""
    q, k, v = random_qkv(target, dtype, 2, tokens, tokens, 4, 2, 64)
    k_cache, v_cache = (target.randn(12, 48, 2, 64, dtype=dtype) for _ in range(2))
    return {
        "q": q,
        "k_cache": k_cache,
        "v_cache": v_cache,
        "k": k,
        "v": v,
        "cache_seqlens": target.randint(0, 90, 2),
        "block_table": torch.randperm(12)[:10].view(2, 5).to(target.device),
        "s_aux": target.randn(4, dtype=torch.float32),
        "return_lse": True,
    }


def _rotating(target, dtype, tokens):
    arguments = _appending(target, dtype, tokens)
    del arguments["block_table"]
    return arguments | {
        **{name: target.randn(3, 240, 2, 64, dtype=dtype) for name in ("k_cache", "v_cache")},
        **dict(zip(("rotary_cos", "rotary_sin"), angles(target, 240, 32), strict=True)),
        "cache_batch_idx": torch.randperm(3)[:2].to(target.device),
        "cache_leftpad": target.randint(0, 9, 2),
        "causal": True,
    }


def _paged_varlen(target, dtype, tokens):
    pages = {name: target.randn(12, 256, 2, 64, dtype=dtype) for name in "kv"}
    return _varlen(target, dtype, tokens) | pages | {"block_table": target.randint(0, 12, 2, 5)}


def _appending_fp8(target, dtype, tokens):
    arguments = _appending(target, dtype, tokens)
    caches = {name: arguments[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
    k_descale, v_descale = (target.randn(2, 2, dtype=torch.float32).exp() for _ in range(2))
    return arguments | caches | {"k_descale": k_descale, "v_descale": v_descale}


def _varlen(target, dtype, tokens):
    q, k, v = packed_qkv(target, dtype, tokens, 1100)
    offsets = {
        f"cu_seqlens_{side}": target.tensor([0, torch.randint(0, total, ()).item(), total])
        for side, total in (("q", tokens), ("k", 1100))
    }
    return {
        "q": q,
        "k": k,
        "v": v,
        **offsets,
        "max_seqlen_q": tokens,
        "max_seqlen_k": 1100,
        "return_lse": True,
    }


def _experts(weight_format):
    def arguments(target, dtype, tokens):
        layer = vars(Layer.random(target, dtype, weight_format, tokens, 2, 4, 64, 32, torch.float32))
        return {**{name: value for name, value in layer.items() if name != "options"}, **GPT_OSS}

    return arguments


def _expert_matmul(weight_format):
    return lambda target, dtype, tokens: {
        "x": target.randn(tokens, 64, dtype=dtype),
        "ids": random_ids(target, tokens, 2, 4),
        "weight": random_weight(target, weight_format, dtype, 4, 24, 64),
    }


def _matmul(name, random_weight, **options):
    return lambda target, dtype, tokens: {
        "x": target.randn(tokens, 1024, dtype=dtype),
        name: random_weight(target, 40, 1024),
        "bias": target.randn(40, dtype=torch.float32),
        **options,
    }


def _int8(target, dtype, tokens):
    return {
        **dict(zip("qkv", random_qkv(target, dtype, 2, tokens, 300, 4, 2, 16), strict=True)),
        "causal": True,
    }


def _fp8(target, dtype, tokens):
    arguments = pytree.tree_map_only(
        torch.Tensor, lambda x: x.to(torch.float8_e4m3fn), _int8(target, dtype, tokens)
    )
    return {**arguments, "q_scale": 0.5, "k_scale": 1.5, "v_scale": 3.0}


def _sparse(target, dtype, tokens):
    return {
        "q": target.randn(1, tokens, 34, 16, dtype=dtype),
        "kv": target.randn(1, 50, 16, dtype=dtype),
        "indices": target.randint(-1, 50, 1, tokens, 40 if tokens > 100 else 400),
        "s_aux": target.randn(34, dtype=torch.float32),
    }


def _indexer(target, dtype, tokens):
    return {
        "q": target.randn(1, tokens, 34, 16, dtype=dtype),
        "k": target.randn(1, 100, 16, dtype=dtype),
        "weights": target.randn(1, tokens, 34, dtype=torch.float32),
        "visible": target.randint(0, 100, 1, tokens),
    }


def _sample(target, dtype, tokens):
    return {
        "logits": target.randn(tokens, 700, dtype=dtype),
        "noise": exponential(tokens, 700).to(target.device),
        "top_k": 20,
        "top_p": 0.8,
    }


def _mix(target, dtype, tokens):
    shapes = {"fn": (24, 256), "base": (24,), "scale": (3,)}
    parameters = {name: target.randn(*shape, dtype=torch.float32, std=0.2) for name, shape in shapes.items()}
    return {"x": target.randn(tokens, 4, 64, dtype=dtype), **parameters}


def _collapse(gated):
    def arguments(target, dtype, tokens):
        x, gates = (target.randn(tokens, 4, 64, dtype=dtype) for _ in range(2))
        return {
            "x": x,
            "pre": gates if gated else target.randn(tokens, 4, dtype=torch.float32),
            "gated": gated,
        }

    return arguments


def _expand(target, dtype, tokens):
    return {
        "y": target.randn(tokens, 64, dtype=dtype),
        "x": target.randn(tokens, 4, 64, dtype=dtype),
        "post": target.randn(tokens, 4, dtype=torch.float32),
        "comb": target.randn(tokens, 4, 4, dtype=torch.float32),
    }


def _delta_rule(target, dtype, tokens):
    return delta_rule.rule_arguments(target, dtype, 2, tokens)


def _packed_delta_rule(target, dtype, tokens):
    offsets = target.tensor([0, torch.randint(0, tokens, ()).item(), tokens])
    return delta_rule.rule_arguments(target, dtype, 1, tokens, cu_seqlens=offsets)


def _delta_net(target, dtype, tokens):
    return delta_rule.net_arguments(target, dtype, 2, tokens, (1, 2))


def _step_rows(tokens):
    return (tokens - 1) % 8 + 1


def _projection(arguments, weight_format, *sizes):
    return lambda target, dtype, tokens: arguments(
        target, dtype, weight_format, _step_rows(tokens), 288, *sizes
    )


def _routed(weight_format):
    return lambda target, dtype, tokens: decoder.experts_arguments(
        target, dtype, weight_format, _step_rows(tokens), 2, 6, 64, 32, torch.float32, **GPT_OSS
    )


def _step_attention(target, dtype, tokens):
    """Its second run writes what its first did. `place` holds the address of this very cache."""
    options = {"norm": True, "angles": (2, 64), "sinks": target.randn(4, dtype=torch.float32)}
    paddings, length = (0, torch.randint(20, ()).item()), 380 if tokens < 40 else 30
    arguments = decoder.attention_arguments(
        target, dtype, _step_rows(tokens), (4, 2), 64, length, paddings, **options
    )
    arguments["cache"].nan_to_num_()
    return arguments


_DECODER = {
    "project_qkv": _projection(decoder.qkv_arguments, "mxfp4", (21, 7, 7), torch.float32),
    "project_qkv:planar": _projection(
        decoder.qkv_arguments, ("q4_0", "q8_0", "nvfp4"), (21, 7, 7), torch.float32
    ),
    "project_qkvz": _projection(decoder.qkvz_arguments, ("mxfp4", "mxfp4", "dense", "dense"), (21, 16, 3, 3)),
    "project_gated": _projection(decoder.gated_arguments, "dense", 21),
    "project_residual": _projection(decoder.residual_arguments, "dense", 21, torch.float32, 1.0, 32),
    "routed_experts": _routed("transposed"),
    "routed_experts:mxfp4": _routed("mxfp4"),
    "routed_experts:gemma": lambda target, dtype, tokens: decoder.experts_arguments(
        target,
        dtype,
        "dense",
        _step_rows(tokens),
        2,
        6,
        64,
        32,
        **decoder.gemma_routing(target, dtype, 6, 64),
    ),
    "post_norm": lambda target, dtype, tokens: decoder.post_norm_arguments(
        target, dtype, _step_rows(tokens), 264, torch.float32, has_y=True
    ),
    "routed_experts:shared": lambda target, dtype, tokens: decoder.with_shared_expert(
        target, _routed("mxfp4")(target, dtype, tokens), "mxfp4", 96
    ),
    "step_attention": _step_attention,
    "delta_net": _delta_net,
    "delta_net_step": lambda target, dtype, tokens: delta_rule.step_arguments(
        target, _delta_net(target, dtype, _step_rows(tokens)), tokens
    ),
}
# A key is a function's name, with a weight format or a form of the call after a colon where it has several.
_ARGUMENTS = {
    "flash_attn_func": _attention,
    "flash_attn_func:masked": _masked,
    "flash_attn_varlen_func": _varlen,
    "flash_attn_varlen_func:paged": _paged_varlen,
    "flash_attn_with_kvcache": _cached,
    "flash_attn_with_kvcache:append": _appending,
    "flash_attn_with_kvcache:append_rotated": _rotating,
    "flash_attn_with_kvcache:append_fp8": _appending_fp8,
    "mxfp4_matmul": _matmul("weight", random_mxfp4),
    "linear": _matmul("weight", lambda target, *shape: planar.random_weight(target, "q4_k", *shape)),
    "q4_0_matmul": _matmul("raw", random_q4_0, int4_activations=True),
    "moe_experts": _experts("transposed"),
    "moe_experts:mxfp4": _experts("mxfp4"),
    "moe_experts:nvfp4": _experts("nvfp4"),
    "expert_matmul": _expert_matmul("dense"),
    "expert_matmul:mxfp4": _expert_matmul("mxfp4"),
    "expert_matmul:q5_0": _expert_matmul("q5_0"),
    "moe_route": lambda target, dtype, tokens: {"logits": target.randn(tokens, 16, dtype=dtype), "top_k": 4},
    "vocab_ce_loss": lambda target, dtype, tokens: {
        "hidden": target.randn(tokens, 64, dtype=dtype),
        "weight": target.randn(96, 64, dtype=dtype, std=0.2),
        "labels": target.randint(0, 96, tokens, dtype=torch.int64),
    },
    "fp8_attention": _fp8,
    "int8_attention": _int8,
    "topk": lambda target, dtype, tokens: {"x": target.randn(tokens, 4200, dtype=dtype), "k": 20},
    "indexer_scores": _indexer,
    "sample": _sample,
    "greedy": lambda target, dtype, tokens: {"logits": target.randn(tokens, 700, dtype=dtype)},
    "sparse_attention": _sparse,
    "gated_delta_rule": _delta_rule,
    "gated_delta_rule:packed": _packed_delta_rule,
    "hyper_connection_mix": _mix,
    "hyper_connection_collapse": _collapse(gated=False),
    "hyper_connection_collapse:gated": _collapse(gated=True),
    "hyper_connection_expand": _expand,
    "mxfp4_quantize": lambda target, dtype, tokens: {"weight": target.randn(tokens, 64, dtype=dtype)},
    "mxfp4_dequantize": lambda target, dtype, tokens: {
        "weight": random_mxfp4(target, tokens, 64),
        "dtype": dtype,
    },
    "mxfp4_to_gguf": lambda target, dtype, tokens: {"weight": random_mxfp4(target, tokens, 64)},
    "mxfp4_from_gguf": lambda target, dtype, tokens: {
        "raw": target.randint(0, 256, tokens, 34, dtype=torch.uint8)
    },
    "quantize": lambda target, dtype, tokens: {
        "weight": target.randn(tokens, 64, dtype=dtype),
        "format": "nvfp4",
    },
    "dequantize": lambda target, dtype, tokens: {
        "weight": planar.random_weight(target, "q6_k", tokens, 256),
        "dtype": dtype,
    },
    "from_gguf": lambda target, dtype, tokens: {
        "raw": planar.random_gguf("q5_k", tokens, 256).to(target.device),
        "ggml_type": 13,
    },
    **_DECODER,
}
ALL = list(_ARGUMENTS)
DECODER = tuple(_DECODER)  # Only our own layers call them, and never under autograd or torch.compile.
PLACED = ("step_attention", "delta_net_step")  # Their `place` holds the address of another argument.
APPENDING = (
    "flash_attn_with_kvcache:append",
    "flash_attn_with_kvcache:append_fp8",
    "flash_attn_with_kvcache:append_rotated",
    *PLACED,
)
SAMPLING = ("sample", "greedy")  # They are not public, and give only integers.

# The arguments that each op gives a gradient for.
GRADIENTS = {
    "flash_attn_func": ["q", "k", "v", "s_aux"],
    "flash_attn_func:masked": ["q", "k", "v"],
    "flash_attn_varlen_func": ["q", "k", "v"],
    "mxfp4_matmul": ["x", "bias"],
    "linear": ["x", "bias"],
    "moe_experts:nvfp4": ["x", "weights"],
    "expert_matmul:q5_0": ["x"],
    "moe_experts": ["x", "weights", "gate_up", "down", "gate_up_bias", "down_bias"],
    "moe_experts:mxfp4": ["x", "weights", "gate_up_bias"],
    "expert_matmul": ["x", "weight"],
    "expert_matmul:mxfp4": ["x"],
    "moe_route": ["logits"],
    "vocab_ce_loss": ["hidden"],
}


def function_name(name):
    return name.partition(":")[0]


def good_call(target, name, tokens=3, dtype=torch.bfloat16):
    internal = target.lanewise.functional
    fused = internal.delta_rule if name.startswith("delta_net") else internal.decoder
    module = internal.sampling if name in SAMPLING else fused if name in DECODER else target.lanewise
    return Call(getattr(module, function_name(name)), _ARGUMENTS[name](target, dtype, tokens))


def loss_of(result):
    """A scalar that depends on each element of an op's differentiable result in its own way."""
    out = torch.atleast_1d(next(leaf for leaf in pytree.tree_leaves(result) if leaf.is_floating_point()))
    return (out.float() * torch.arange(out.shape[-1], device=out.device).cos()).sum()


def with_gradients(call, name):
    """Runs a call, and gives its result with every gradient that the op has."""
    inputs = {key: call.arguments[key].detach().requires_grad_() for key in GRADIENTS.get(name, [])}
    result = call(**inputs)
    return result, torch.autograd.grad(loss_of(result), list(inputs.values())) if inputs else ()


def peak_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before


def captured(function):
    """A CUDA graph of `function`, and the result that each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(
        torch.cuda.Stream()
    ):  # torch.cuda.graph would also empty the cache, which is slow.
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            return graph, function()
        finally:
            graph.capture_end()
