"""The steps of DeepSeek's line, whose latent and compressed caches move into buffers that a graph holds."""

import pytest
import torch
import transformers

from tests.models.deepseek import ROUTED, needs_compress_kv, v4_for
from tests.models.tiny import our_ops

from .switched import CACHE, Streamer

PINNED = ["deepseek_v3", pytest.param("deepseek_v4", marks=needs_compress_kv)]
ROWS = ("0000000011", "0001111111", "1111111111")  # Their groups end at different steps.


@pytest.fixture
def switch_to(switch):
    """Their buffers start with room for 16 tokens, so that a short text outgrows them."""

    def switched(target, kind, packed=False, **settings):
        pair = switch(target, kind, packed, **(ROUTED.get(kind) or v4_for(target)) | settings)
        pair._monkeypatch.setattr(pair.module("pinned"), "_LEAST_CAPACITY", 16)
        for buffers in (pair.module("latent").LatentBuffers, pair.module("compressed").CompressedBuffers):
            pair.steps = pair.spy(buffers, "commit", lambda _, tokens: tokens, pair.steps)
        return pair

    return switched


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", ROUTED)
def test_steps_match_eager(native, switch_to, kind, packed):
    switch_to(native, kind, packed).check_greedy(ROWS, 9)


@needs_compress_kv
@pytest.mark.parametrize(("rows", "packed"), [(ROWS, False), (("1",), False), (("1" * 13,), True)], ids=str)
def test_v4_s_steps_match_eager(native, switch_to, rows, packed):
    switch_to(native, "deepseek_v4", packed).check_greedy(rows, 24)


@needs_compress_kv
def test_v4_scores_rows_only_once_it_has_more_than_it_may_choose(cpu, switch_to):
    pair = switch_to(cpu, "deepseek_v4", index_topk=4)
    assert not our_ops(lambda: pair.check_greedy(["1" * 14], 3))["topk"]
    assert our_ops(lambda: pair.check_greedy(["1" * 16], 2))["topk"]


@needs_compress_kv
def test_v4_s_indexer_in_16_bits(native, switch_to):
    """Against our own prefill. A near tie may divert a token, but a wrong list would divert them all."""
    pair = switch_to(native, "deepseek_v4", index_topk=3)
    pair.ours.half()
    prompt = pair.tokens(2, 21)
    calls = pair.spy(pair.module("compressed"), "best_rows")
    replayed = pair.generate(prompt, 12)
    assert calls and pair.steps == [1] * 11
    own = pair.ours(replayed.sequences[:, :-1]).logits[:, -12:]
    errors = (torch.stack(replayed.logits, 1) - own).abs().amax(-1) / own.abs().max()
    assert errors.median() < 1e-2


@pytest.mark.parametrize("kind", PINNED)
def test_the_cache_that_comes_back_is_its_own_and_ready_for_another_turn(native, switch_to, kind):
    pair = switch_to(native, kind)
    first = pair.check_greedy(ROWS, 4)
    captures = len(pair.captures)
    pair.check_greedy(ROWS, 4)  # It takes the same buffers.
    assert len(pair.captures) == captures

    mask = pair.padding(*(row + "1" * 7 for row in ROWS))
    text = torch.cat([first.sequences, pair.tokens(3, 3)], 1)
    pair.check_logits(pair.generate(text, 3, attention_mask=mask, **{CACHE: first[CACHE]}), mask)


@pytest.mark.parametrize("kind", PINNED)
def test_a_cache_survives_an_interrupt_with_a_step_queued(cpu, switch_to, kind):
    def interrupt():
        raise KeyboardInterrupt

    pair = switch_to(cpu, kind)
    cache, streamer = transformers.DynamicCache(config=pair.ours.config), Streamer(interrupt, at=4)
    prompt = pair.tokens(1, 4)
    with pytest.raises(KeyboardInterrupt):
        pair.generate(prompt, 9, streamer=streamer, **{CACHE: cache})
    pair.check_greedy(["1111"], 3)
    text = torch.cat([prompt, torch.stack(streamer.chunks[1:], 1)], 1)
    text[0, -1] = 1 + text[0, -1] % 96  # Not the token that the dropped step took.
    pair.check_logits(pair.generate(text, 6, **{CACHE: cache}), torch.ones_like(text))


@pytest.mark.parametrize("kind", PINNED)
def test_the_model_s_own_step_takes_over_midway(cpu, switch_to, kind):
    pair = switch_to(cpu, kind)
    mask = pair.padding(*ROWS)
    streamer = Streamer(lambda: pair.ours.lm_head.register_forward_hook(lambda *_: None))
    output = pair.generate(pair.tokens(*mask.shape), 8, attention_mask=mask, streamer=streamer)
    pair.check_logits(output, mask)
    assert pair.steps == [1, 1] and "forward hook" in pair.why_not


@pytest.mark.parametrize("kind", PINNED)
def test_drafts(cpu, switch_to, kind):
    if transformers.__version__.startswith("5.17."):
        pytest.skip("it checks drafts with no hook for a step")
    pair = switch_to(cpu, kind)
    prompt = pair.tokens(1, 3).repeat(1, 4)
    expected = pair.eager.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=9)
    pair.eager.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    pair.eager.lm_head.weight[::2] = 0  # So that some drafts are wrong.
    assert pair.generate(prompt, 9, assistant_model=pair.eager).sequences.equal(expected)
    assert max(pair.steps) > 1 if kind == "deepseek_v3" else "drafted" in pair.why_not


def test_an_adapter_on_the_latents_expansion(cpu, switch_to):
    import peft

    pair = switch_to(cpu, "deepseek_v3")
    for model in (pair.ours, pair.eager):
        torch.manual_seed(1)
        peft.inject_adapter_in_model(
            peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False), model
        )
    pair.check_greedy(ROWS)


def test_large_buffers_are_not_kept_between_calls(cpu, switch_to, monkeypatch):
    pair = switch_to(cpu, "deepseek_v3")
    monkeypatch.setattr(pair.module("pinned"), "_MOST_KEPT_BYTES", 10_000)
    kept = pair.spy(pair.module("store").Store, "give_back", lambda _, graphs: len(graphs.arena))
    pair.check_greedy(["111"])
    pair.check_greedy(ROWS)
    assert kept == [2 * 16 * (32 + 16) * 4, 0]
