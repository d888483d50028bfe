"""Models whose default settings have attention dropout train on our kernels."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from .tiny import DECODER, SMALL, Pair, build, our_ops

ENCODER = SMALL | {"num_attention_heads": 4}
MODELS = {
    "bert": (ENCODER, transformers.AutoModelForMaskedLM),
    "gpt2": (ENCODER, transformers.AutoModelForCausalLM),
    "llama": (DECODER | {"attention_dropout": 0.5}, transformers.AutoModelForCausalLM),
}


def share_masks(monkeypatch, pair):
    """Makes eager attention draw our masks, and every other dropout the same ones in any dtype."""
    module, config = pair.lanewise.functional.dropout, pair.eager.config

    def dropout(x, p=0.5, training=True, inplace=False):
        if not training or p == 0:
            return x
        if x.ndim < 4:
            return x * (torch.rand(x.shape, device=x.device) > p) / (1 - p)
        kv_heads = getattr(config, "num_key_value_heads", x.shape[1])
        return x * module.kept_scores(module.draw_seed(x, p), p, x.shape, kv_heads) / (1 - p)

    monkeypatch.setattr(F, "dropout", dropout)


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_gradients_match_eager_s_under_the_same_masks(native, monkeypatch, kind, checkpoints):
    pair = Pair(native, kind, *MODELS[kind])
    share_masks(monkeypatch, pair)
    if checkpoints:
        pair.ours.gradient_checkpointing_enable()
    mask = pair.padding("111111111000", "111111111111")
    tokens, gradients = pair.tokens(*mask.shape), []
    for model in (pair.ours, pair.eager):
        torch.manual_seed(1)
        with torch.enable_grad():
            model.train()(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    pair.assert_close(*gradients)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_switched_model_learns(native, kind):
    model = build(kind, *MODELS[kind]).to(native.device).train()
    native.lanewise.register_transformers(model=model)
    tokens = torch.randint(3, 97, (2, 16), device=native.device)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []

    @torch.enable_grad()
    def step():
        with torch.autocast(native.device, torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    calls = our_ops(step)
    assert calls["flash_attn_func"] == calls["flash_attn_backward"] == 2
    for _ in range(14):
        step()
    assert losses[-1] < losses[0] / 2


def test_eval_mode_ignores_the_rate(cpu):
    attend, module = cpu.lanewise.transformers_support.attention.attend, torch.nn.Module()
    qkv = torch.randn(3, 1, 2, 9, 8)
    plain = attend(module, *qkv, None)[0]
    assert not torch.equal(attend(module, *qkv, None, dropout=0.5)[0], plain)
    assert torch.equal(attend(module.eval(), *qkv, None, dropout=0.5)[0], plain)
