"""The cache under our steps: it grows, slides, and comes back as transformers would leave it."""

import pytest
import torch
import transformers

from tests.models.tiny import WINDOW

from .switched import CACHE, PADDED, Streamer, script


def held(tensor):
    """How many tokens of keys and values its memory could take."""
    return tensor.untyped_storage().nbytes() // tensor[:, :, 0].nbytes


def test_it_grows_with_the_text_and_slides(pair, monkeypatch):
    monkeypatch.setattr(pair.module("kv_buffer"), "_LEAST_ROOM", 3)
    cache, sizes = transformers.DynamicCache(config=pair.ours.config), []

    def measure(input_ids, scores):
        sizes.append([held(layer.keys) // 2 for layer in cache.layers])
        return scores

    pair.check_greedy(new_tokens=14, logits_processor=[measure], **{CACHE: cache})
    full, sliding = zip(*sizes[1:], strict=True)
    assert sorted(set(full)) == [10, 13, 16, 19, 22] and set(sliding) == {WINDOW - 1 + 3}
    assert len(pair.captures) == 1


def test_a_text_that_outgrows_its_graph(pair, monkeypatch):
    monkeypatch.setattr(pair.module("session"), "_FEWEST_KEYS", 8)
    pair.check_greedy(["0111111"], 5)
    assert len(pair.captures) == 2


def test_lengths_and_batches_change_between_calls(pair):
    for rows in (["1"], PADDED, ["1" * 20], ["00000000001", "00111111111"], ["11", "11"], ["111"]):
        pair.check_greedy(rows, 3)
    assert len(pair.captures) <= 3  # A batch of 1, and one of 2 with and without a mask.


@pytest.mark.parametrize("rows", [("1100111", "1111111"), ("0101011",)])
def test_holes_in_the_mask(pair, rows):
    pair.check_greedy(rows, why_not="padding after a token")
    pair.check_greedy()


def test_a_cache_with_no_config_keeps_every_key_and_still_slides(pair):
    pair.check_greedy(new_tokens=8, **{CACHE: transformers.DynamicCache()})


@pytest.mark.parametrize("given", [False, True], ids=["returned", "given"])
@pytest.mark.parametrize("ending", ["length", "end token"])
def test_the_next_turn_continues_it(pair, given, ending):
    mask = pair.padding(*PADDED)
    prompt = pair.tokens(*mask.shape)
    options = {"attention_mask": mask, "eos_token_id": 2, **script(7, [5, 6, 7, 2], [8, 9, 4, 2])}
    options |= {"max_new_tokens": 4 if ending == "length" else 9, "return_dict_in_generate": True}
    eager = pair.eager.generate(prompt, **options)[CACHE]
    if given:
        cache = transformers.DynamicCache(config=pair.ours.config)
        text = pair.ours.generate(prompt, **options | {"return_dict_in_generate": False, CACHE: cache})
    else:
        output = pair.ours.generate(prompt, **options)
        text, cache = output.sequences, output[CACHE]

    assert type(cache) is transformers.DynamicCache and pair.steps == [1] * 3
    for ours, theirs in zip(cache.layers, eager.layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length() == 10
        assert held(ours.keys) == held(ours.values) == theirs.keys.shape[2]
        pair.assert_close(ours.keys[:, :, -4:], theirs.keys[:, :, -4:])
        pair.assert_close(ours.values[:, :, -4:], theirs.values[:, :, -4:])

    text, mask = torch.cat([text, pair.tokens(2, 2)], 1), torch.nn.functional.pad(mask, (0, 6), value=1)
    pair.check_logits(pair.generate(text, 4, attention_mask=mask, **{CACHE: cache}), mask)
    assert pair.steps == [1] * 6 and len(pair.captures) == 1


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss", "phi3"])  # Phi's values are a slice of one projection.
@pytest.mark.parametrize("tokens", [1, 2, 3 * WINDOW])
def test_a_prompt_alone_leaves_the_cache_that_transformers_would(native, switch, kind, tokens):
    pair = switch(native, kind, pad_token_id=0)
    prompt = pair.tokens(2, tokens)
    output = pair.generate(prompt, 1)
    eager = pair.eager(input_ids=prompt, use_cache=True)[CACHE]
    for ours, theirs in zip(output[CACHE].layers, eager.layers, strict=True):
        assert set(vars(ours)) - {"dtype"} == set(vars(theirs)) - {"dtype"}
        assert ours.get_seq_length() == theirs.get_seq_length() == tokens
        for name in ("keys", "values"):
            pair.assert_close(getattr(ours, name), getattr(theirs, name))
            assert held(getattr(ours, name)) == held(getattr(theirs, name))
    text = torch.cat([output.sequences, pair.tokens(2, 2)], 1)
    pair.check_logits(pair.generate(text, 3, **{CACHE: output[CACHE]}), torch.ones_like(text))


def test_a_prefill_that_raises_leaves_the_cache_s_layers_their_own_update(pair):
    cache = transformers.DynamicCache(config=pair.ours.config)
    with (
        pair.ours.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        pair.generate(pair.tokens(1, 5), 2, **{CACHE: cache})
    assert not any("update" in vars(layer) for layer in cache.layers)
    pair.check_greedy(**{CACHE: cache})


def test_an_exception_leaves_the_cache_and_the_graphs_usable(pair):
    def interrupt():
        raise KeyboardInterrupt

    cache, streamer = transformers.DynamicCache(config=pair.ours.config), Streamer(interrupt)
    with pytest.raises(KeyboardInterrupt):
        pair.generate(pair.tokens(1, 7), 9, streamer=streamer, **{CACHE: cache})
    text = torch.cat([chunk.view(1, -1) for chunk in streamer.chunks], 1).to(pair.device)
    assert cache.get_seq_length() == text.shape[1] - 1
    pair.check_logits(pair.generate(text, 3, **{CACHE: cache}), torch.ones_like(text))
    assert len(pair.captures) == 1


def test_a_model_that_starts_a_new_cache_midway(cpu, switch):
    """Phi-3 does, where its rotary changes."""
    pair = switch(cpu, "phi3", original_max_position_embeddings=10, eos_token_id=2)
    prompt, options = pair.tokens(1, 7), {"output_logits": True, "return_dict_in_generate": True}
    ours, eager = (each.generate(prompt, max_new_tokens=8, **options) for each in (pair.ours, pair.eager))
    pair.assert_close(torch.stack(ours.logits), torch.stack(eager.logits))
    assert ours[CACHE].get_seq_length() == eager[CACHE].get_seq_length() and pair.steps
