"""A small random DeepSeek V4 on our ops, beside transformers' eager model: python -m examples.deepseek_v4

It packs the experts, switches the model, and compares the logits of a prefill and of some decode steps.
"""

from __future__ import annotations

import argparse
import copy
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import transformers
from torch import Tensor

from tools import local

from .near_ties import Following, shortfall

CONFIG: dict[str, Any] = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe", "moe"],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 16},
    "num_attention_heads": 4,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 8,
    "index_n_heads": 24,
    "index_topk": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "initializer_range": 0.06,
    "attn_implementation": "eager",
    "experts_implementation": "eager",
}
# On each token's logits, and on the scores of the experts and rows that it chose, relative to their largest.
BOUNDS = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def random_model(lanewise: ModuleType, device: torch.device) -> Any:
    """In f32, with experts that MXFP4 holds exactly."""
    config = transformers.DeepseekV4Config(**CONFIG)
    model: Any = transformers.DeepseekV4ForCausalLM(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("sinks", "base", "position_bias", "correction_bias")):  # These start as zeros.
            tensor.normal_(std=0.5)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).argsort()[:, : tensor.shape[1]])
        elif ".mlp.experts." in name:
            tensor.copy_(lanewise.mxfp4_dequantize(lanewise.mxfp4_quantize(tensor), torch.float32))
    return model.to(device).eval().requires_grad_(False)


def switched(lanewise: ModuleType, eager: Any, dtype: torch.dtype) -> Any:
    """Like `from_pretrained`, it leaves the norms, the sinks and the hyper-connections in f32."""
    model = copy.deepcopy(eager)
    for name, parameter in model.named_parameters():
        if "_proj" in name or name.endswith(("gate.weight", "embed_tokens.weight", "lm_head.weight")):
            parameter.data = parameter.data.to(dtype)
    lanewise.quantize_(model, format="mxfp4", skip=["*.self_attn", "*.shared_experts"], progress=False)
    lanewise.register_transformers(model=model)
    return model


def recorded_choices(model: Any) -> list[Tensor]:
    """A list to which each call appends the rows and the experts that the model chose."""
    choices: list[Tensor] = []
    for layer in model.model.layers:
        if indexer := getattr(layer.self_attn.compressor, "indexer", None):
            indexer.register_forward_hook(lambda _, __, rows: choices.append(rows))
        if not layer.mlp.is_hash:
            layer.mlp.gate.register_forward_hook(lambda _, __, routing: choices.append(routing[2]))
    return choices


@torch.no_grad()
def compare(lanewise: ModuleType, device: torch.device, dtype: torch.dtype, prefill: int, steps: int) -> bool:
    torch.manual_seed(0)
    eager = random_model(lanewise, device)
    ours = switched(lanewise, eager, dtype)
    choices = recorded_choices(ours)
    our_cache, cache = (transformers.DynamicCache(config=eager.config) for _ in range(2))
    tokens = torch.randint(eager.config.vocab_size, (2, prefill + steps)).to(device)
    errors, shortfalls = [], []
    for part in tokens.split([prefill] + [1] * steps, 1):
        choices.clear()
        logits = ours(part, cache=our_cache, use_cache=True).logits
        with Following(choices) as following:
            expected = eager(part, cache=cache, use_cache=True).logits
        errors.append((logits - expected).abs().amax(-1) / expected.abs().amax(-1))
        for scores, chosen in following.decisions:
            largest = scores.nan_to_num(neginf=0.0).abs().amax(-1).clamp(min=1e-30)
            shortfalls.append((shortfall(scores, chosen) / largest).flatten())

    prefill_errors, decode_errors, gaps = errors[0], torch.cat(errors[1:], 1), torch.cat(shortfalls)
    for name, error in (("prefill", prefill_errors), ("decode", decode_errors)):
        print(f"{name}: median error {error.median():.1e}, largest {error.max():.1e}")
    print(f"choices: {gaps.count_nonzero()} of {len(gaps)} are not eager's, by at most {gaps.max():.1e}")
    # Two scores change places when each is off by half of their gap.
    passed = all((each <= BOUNDS[dtype]).all() for each in (prefill_errors, decode_errors, gaps / 2))
    print(f"{'all' if passed else 'not all'} within {BOUNDS[dtype]:g}")
    return passed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m examples.deepseek_v4", description=__doc__.partition(":")[0]
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    device = torch.device(
        parser.parse_args(arguments).device or ("cuda" if torch.cuda.is_available() else "cpu")
    )
    dtype = torch.float32 if device.type == "cpu" else torch.float16
    print(f"Lanewise in {dtype} on {device}, against eager in torch.float32")
    return 0 if compare(local.load(), device, dtype, prefill=43, steps=10) else 1


if __name__ == "__main__":
    sys.exit(main())
