"""The small DeepSeek V4 gives transformers' logits."""

import importlib

import pytest
import torch

from examples import deepseek_v4
from tests.support.targets import HALF_DTYPES


def compare(target, dtype):
    return deepseek_v4.compare(target.lanewise, torch.device(target.device), dtype, prefill=27, steps=6)


def test_the_command(capsys):
    assert deepseek_v4.main(["--device", "cpu"]) == 0
    assert capsys.readouterr().out.endswith("\nall within 0.0001\n")


@pytest.mark.parametrize("dtype", HALF_DTYPES.values(), ids=HALF_DTYPES)
def test_in_16_bits(target, dtype):
    assert compare(target, dtype)


def worst_rows_for_the_last_query(topk):
    return lambda x, k: topk(torch.cat([x[:, :-1], -x[:, -1:]], 1) if x.shape[1] > 1 else x, k)


def worst_experts_for_the_last_token(route):
    return lambda logits, k, **options: route(
        torch.cat([logits[:-1], -logits[-1:]]) if "bias" in options and len(logits) > 2 else logits,
        k,
        **options,
    )


def no_experts_for_the_last_token(experts):
    def wrong(x, *arguments, **options):
        return experts(torch.cat([x[:-1], 0 * x[-1:]]) if len(x) > 2 else x, *arguments, **options)

    return wrong


# For each op: the module that calls it, and what makes a wrong version of it.
MISTAKES = {
    "topk": ("transformers_support.deepseek.indexer", worst_rows_for_the_last_query),
    "moe_route": ("transformers_support.routers", worst_experts_for_the_last_token),
    "moe_experts": ("modules.experts", no_experts_for_the_last_token),
    "hyper_connection_expand": (
        "transformers_support.deepseek.streams",
        lambda op: lambda *given: op(*given[:3]),
    ),
}


@pytest.mark.parametrize("op", MISTAKES)
def test_the_comparison_notices_a_wrong_op(cpu, monkeypatch, op):
    name, spoil = MISTAKES[op]
    module = importlib.import_module(f"{cpu.lanewise.__name__}.{name}")
    monkeypatch.setattr(module, op, spoil(getattr(module, op)))
    assert not compare(cpu, torch.bfloat16)
