"""Each DeepSeek V4 op against its counterpart in transformers."""

import math
from types import SimpleNamespace

import pytest
import torch
from transformers import DeepseekV4Config, masking_utils
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from tests.support.bounds import assert_same
from tests.support.hyper_connection import random_parameters

pytest.importorskip("transformers", minversion="5.27")


def test_topk(target):
    scores = target.randn(2, 6, 700, dtype=torch.float32).relu()
    scores[:, :3, 50:] = -math.inf
    values, indices = target.lanewise.topk(scores, 512)
    expected = modeling.select_topk_indices(scores, 512, deterministic=True)
    assert_same(indices.masked_fill(values == -math.inf, -1).long(), expected)


def test_indexer(target):
    scorer = modeling.DeepseekV4IndexerScorer(DeepseekV4Config(hidden_size=32)).to(target.device)
    q, k = target.randn(2, 3, 64, 128), target.randn(2, 90, 128)
    hidden = target.randn(2, 3, 32, dtype=torch.float32)
    scores = target.lanewise.indexer_scores(q, k, scorer.weights_proj(hidden), scale=(64 * 128) ** -0.5)
    torch.testing.assert_close(scores, scorer(q, k, hidden), rtol=1e-5, atol=1e-5)


def test_sparse_attention(target):
    q, kv = target.randn(2, 5, 4, 512, dtype=torch.float16), target.randn(2, 60, 512, dtype=torch.float16)
    indices = (torch.rand(2, 5, 60).argsort()[..., :30] - 10).clamp(min=-1).to(target.device)
    module = SimpleNamespace(
        sinks=target.randn(4, dtype=torch.float32), num_key_value_groups=4, training=False
    )
    mask = torch.where(masking_utils.build_selection_mask(indices, 60), 0.0, -math.inf)[:, None]
    rows = kv.float()[:, None]
    expected, _ = modeling.eager_attention_forward(
        module, q.float().transpose(1, 2), rows, rows, mask, 512**-0.5
    )
    out = target.lanewise.sparse_attention(q, kv, indices, s_aux=module.sinks)
    torch.testing.assert_close(out.float(), expected, rtol=1e-3, atol=1e-3)


class Doubling(torch.nn.Module):
    def forward(self, hidden_states, **_):
        return 2 * hidden_states


def test_hyper_connections(target):
    """Their decoder layer and head in f32, with the sublayers taken out."""
    sizes = {"n_routed_experts": 1, "moe_intermediate_size": 8, "num_attention_heads": 8, "q_lora_rank": 8}
    config = DeepseekV4Config(hidden_size=256, vocab_size=8, o_lora_rank=8, num_hidden_layers=1, **sizes)
    layer, head = modeling.DeepseekV4DecoderLayer(config, 0), modeling.DeepseekV4HyperHead(config)
    layer.input_layernorm = layer.post_attention_layernorm = torch.nn.Identity()
    layer.mlp = Doubling()
    layer.self_attn.forward = lambda hidden_states, **_: (2 * hidden_states, None)
    for module in (layer.attn_hc, layer.ffn_hc, head):
        values = random_parameters(target, 4, 256, module is head)
        for parameter, value in zip(module.to(target.device).parameters(), values, strict=True):
            parameter.copy_(value)

    lanewise, x = target.lanewise, target.randn(2, 3, 4, 256, dtype=torch.float16)
    mixed = lanewise.hyper_connection_mix(x, *layer.attn_hc.parameters())
    torch.testing.assert_close(mixed[1:], layer.attn_hc(x.float())[:2], rtol=1e-4, atol=0)
    expected = head(layer(x.float()))
    for module in (layer.attn_hc, layer.ffn_hc):
        pre, post, comb = lanewise.hyper_connection_mix(x, *module.parameters())
        x = lanewise.hyper_connection_expand(2 * lanewise.hyper_connection_collapse(x, pre), x, post, comb)
    out = lanewise.hyper_connection_collapse(x, lanewise.hyper_connection_mix(x, *head.parameters())[0])
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=3e-3 * expected.abs().max().item())
