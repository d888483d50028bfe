"""int8_attention's error on a real model's activations: python -m benchmarks.int8_accuracy [MODEL]"""

from __future__ import annotations

import argparse
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from tools import local

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = Path(__file__).parent.parent / "LICENSE"


def activations(name: str, tokens: int) -> list[list[Tensor]]:
    """Each layer's q, k and v after RoPE, as [1, tokens, heads, head_size] in bf16."""
    layers = []

    def record(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        layers.append([tensor.transpose(1, 2).bfloat16() for tensor in (q, k, v)])
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    transformers.AttentionInterface.register("recording", record)
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, attn_implementation="recording")
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT.read_text(), return_tensors="pt").input_ids
    with torch.no_grad():
        model(ids[:, :tokens], use_cache=False)
    return layers


def cosine(lanewise: ModuleType, qkv: list[Tensor], fp8_v: bool) -> float:
    q, k, v = (tensor.double().transpose(1, 2) for tensor in qkv)
    exact = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    out = lanewise.int8_attention(*qkv, causal=True, fp8_v=fp8_v)
    return F.cosine_similarity(out.double().flatten(), exact.flatten(), 0).item()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.int8_accuracy", description=__doc__.partition(":")[0]
    )
    parser.add_argument("model", nargs="?", default=MODEL, help="a Hub name or a local folder")
    parser.add_argument("--tokens", type=int, default=1024)
    options, lanewise = parser.parse_args(), local.load()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = [[tensor.to(device) for tensor in qkv] for qkv in activations(options.model, options.tokens)]
    for fp8_v in (False, True):
        cosines = torch.tensor([cosine(lanewise, qkv, fp8_v) for qkv in layers])
        print(f"fp8_v={fp8_v}: the layers' cosines have mean {cosines.mean():.5f}, least {cosines.min():.5f}")


if __name__ == "__main__":
    main()
