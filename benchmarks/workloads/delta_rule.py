"""The gated delta rule, against flash-linear-attention on a GPU and transformers' torch code on the CPU."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..workload import Call, Contender, Row, Workload
from .attention import rotating

HEAD_SIZE = 128
Rule = Callable[..., Any]


def _fla(tokens: int) -> Rule:
    rules = importlib.import_module("fla.ops.gated_delta_rule")
    return rules.chunk_gated_delta_rule if tokens > 1 else rules.fused_recurrent_gated_delta_rule


def _transformers(tokens: int) -> Rule:
    qwen = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    return qwen.torch_chunk_gated_delta_rule if tokens > 1 else qwen.torch_recurrent_gated_delta_rule


def _reference(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
    q, k = (torch.nn.functional.normalize(x.float(), dim=-1)[..., None, :] for x in (q, k))
    rows = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None, None].exp()
        state = state + k[:, t].mT * (beta[:, t, :, None, None] * (v[:, t, :, None] - k[:, t] @ state))
        rows.append((q[:, t] @ state).flatten(1))
    return torch.stack(rows, 1) * HEAD_SIZE**-0.5


def _rule(batch: int, tokens: int, heads: int, lanewise: ModuleType, device: torch.device) -> Workload:
    """As Qwen3.5 calls it: with the L2 norms, a state in and a state out."""
    q, k, v = torch.randn(3, batch, tokens, heads, HEAD_SIZE, dtype=torch.bfloat16, device=device)
    g, beta = torch.rand(2, batch, tokens, heads, device=device)
    state = torch.randn(batch, heads, HEAD_SIZE, HEAD_SIZE, device=device) * 0.1
    inputs = [q, k, v, g * -0.1, beta.bfloat16(), state]

    def contender(name: str, find: Callable[[], Rule], setting: str = "", **options: bool) -> Contender:
        def prepare() -> list[Call]:
            rule = partial(find(), output_final_state=True, use_qk_l2norm_in_kernel=True, **options)

            def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> Tensor:
                return rule(q, k, v, g=g, beta=beta, initial_state=state)[0]

            return rotating(run, *inputs[:-1], state.mT.contiguous() if options else state)

        return Contender(name, prepare, setting, lambda out: out.flatten(2))

    if device.type == "cuda":
        fla = partial(contender, "flash-linear-attention", partial(_fla, tokens))
        peers = [fla(), fla("transposed state", state_v_first=True)]
    else:
        peers = [contender("transformers", partial(_transformers, tokens))]
    return Workload(
        contender("Lanewise", lambda: lanewise.gated_delta_rule),
        peers,
        partial(_reference, *inputs),
        read_bytes=sum(tensor.nbytes for tensor in inputs),
    )


def rows(device: torch.device) -> list[Row]:
    prefill = 4096 if device.type == "cuda" else 512
    shapes = {"b1": (1, 1), "b8": (8, 1), f"t{prefill}": (1, prefill)}
    return [
        Row(f"delta-rule/{name}", partial(_rule, batch, tokens, 32))
        for name, (batch, tokens) in shapes.items()
    ]
