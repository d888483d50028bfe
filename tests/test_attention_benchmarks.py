"""The serving and training rows at small sizes: ours and each peer that can run match the reference."""

import pytest
import torch

from benchmarks.workloads import attention_decode, attention_eight_bit, attention_packed, attention_training
from benchmarks.workloads.attention import Shape
from tests.test_benchmarks import measured, small_and_brief  # noqa: F401

DECODE = Shape(1, 320, batch=2, heads=4, kv_heads=2, size=64)
ENCODER = Shape(64, 64, heads=2, kv_heads=2, size=64)
DOCUMENTS = attention_packed.Documents((70, 1, 185), heads=4, kv_heads=2)
ROWS = {
    "kvcache": (attention_decode._cached, DECODE, None, False),
    "paged_append": (attention_decode._cached, DECODE, 16, True),
    "varlen_decode": (attention_decode._packed, DECODE),
    "fp8_cache": (attention_eight_bit._fp8_cache, DECODE),
    "fp8": (attention_eight_bit._fp8, DECODE),
    "packed": (attention_packed._packed, DOCUMENTS, "offsets"),
    "doc_ids": (attention_packed._packed, DOCUMENTS, "ids"),
    "masked": (attention_packed._masked, DOCUMENTS),
    "train": (attention_training._dense, DOCUMENTS.shape),
    "dropout": (attention_training._dropout, ENCODER),
    "alibi": (attention_training._alibi, ENCODER),
    "train_packed": (attention_training._packed, DOCUMENTS, "offsets"),
    "train_f32": (attention_training._packed_f32, DOCUMENTS, "offsets"),
    "train_doc_ids": (attention_training._packed, DOCUMENTS, "ids"),
}


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.filterwarnings("ignore:Flash attention kernel not used", "ignore:Both fused kernels")
@pytest.mark.parametrize("name", ROWS)
def test_rows_agree_with_their_reference(native, monkeypatch, name):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    build, *arguments = ROWS[name]
    result = measured(lambda *on: build(*arguments, *on), native.lanewise, torch.device(native.device))
    assert result.ours.problem is None
    assert [peer for peer in result.peers if peer.microseconds and peer.problem] == []
