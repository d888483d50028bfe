"""The small DeepSeek V4 gives transformers' logits."""

import pytest
import torch

from examples import deepseek_v4


def test_the_command(capsys):
    assert deepseek_v4.main(["--device", "cpu"]) == 0
    assert capsys.readouterr().out.count("100% within") == 2


def test_in_16_bits(target):
    assert deepseek_v4.compare(
        target.lanewise, torch.device(target.device), torch.float16, prefill=27, steps=6
    )


@pytest.mark.parametrize("op", ["topk", "hyper_connection_expand"])
def test_the_comparison_notices_a_wrong_op(lanewise, monkeypatch, op):
    right = getattr(lanewise, op)
    wrong = {"topk": lambda x, k: right(-x, k), "hyper_connection_expand": lambda *given: right(*given[:3])}
    monkeypatch.setattr(lanewise, op, wrong[op])
    assert not deepseek_v4.compare(lanewise, torch.device("cpu"), torch.float16, prefill=27, steps=6)
